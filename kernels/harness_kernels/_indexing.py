"""The index arithmetic and memory access that every kernel shares.

A kernel sees a tensor as rows with unit stride. Triton's program ids, ranges and small integer
arguments are 32-bit, and `row * stride` in 32 bits wraps at 2^31 elements. So every index starts
in `span`, which is 64-bit, and whatever a kernel multiplies it by is widened with it.
"""

import triton
import triton.language as tl


@triton.jit
def span(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices in the `block`-th run of SIZE."""
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def tile(
    height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], and which of them exist.

    Tiles are numbered in memory order on grid axis 0; the other axes stop at 65,535.
    """
    across = (width - 1) // COLUMNS + 1
    rows = span(tl.program_id(0) // across, ROWS)[:, None]
    columns = span(tl.program_id(0) % across, COLUMNS)[None, :]
    return rows, columns, (rows < height) & (columns < width)


@triton.jit
def load(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read as fp32, with zeros outside the mask."""
    tl.static_assert(offsets.dtype == tl.int64, "offsets must derive from span()")
    return tl.load(pointer + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_repeated(
    pointer: tl.tensor, columns: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Read a vector once for each row of a tile.

    The repeats come from the cache, straight to the threads that need them. Read only once, the
    vector would be spread over all threads in small pieces and exchanged through shared memory.
    """
    columns = tl.broadcast_to(columns, (ROWS, columns.shape[1]))
    return load(pointer, columns, columns < width)


@triton.jit
def load_indices(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read as int64, with zeros outside the mask."""
    tl.static_assert(offsets.dtype == tl.int64, "offsets must derive from span()")
    return tl.load(pointer + offsets, mask=mask, other=0).to(tl.int64)


@triton.jit
def store(pointer: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Round to the tensor's dtype and write."""
    tl.static_assert(offsets.dtype == tl.int64, "offsets must derive from span()")
    tl.store(pointer + offsets, values.to(pointer.dtype.element_ty), mask=mask)
