"""Add up the programs' fp32 partial sums of a gradient, and round the total, in one launch."""

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from ._indexing import load, span, store
from ._launch import launch
from ._tiles import Tiling, blocks, power_of_two

# A tile of 64 rows has 32 columns: one cache line a row, and 128 programs for a width of 4,096.
TILE_ELEMENTS, MOST_ROWS, WARPS = 2048, 64, 4


# total[group, column] = the sum over rows of partials[group, row, column], in a fixed order
# A second gradient of the same shape, such as a shift's beside a scale's, shares the launch.
@triton.jit
def _sum_partials(
    total_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    second_total_ptr: tl.tensor,
    second_partials_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    strips = (width - 1) // COLUMNS + 1
    group = span(tl.program_id(0) // strips, 1)[:, None]
    columns = span(tl.program_id(0) % strips, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    second_total = tl.zeros((ROWS, COLUMNS), tl.float32)
    block = tl.zeros((), tl.int64)
    while block * ROWS < height:
        rows = span(block, ROWS)[:, None]
        offsets = (group * height + rows) * width + columns
        mask = (rows < height) & (columns < width)
        total += load(partials_ptr, offsets, mask)
        if second_total_ptr is not None:
            second_total += load(second_partials_ptr, offsets, mask)
        block += 1
    at, inside = group * width + columns, columns < width
    store(total_ptr, at, tl.sum(total, axis=0, keep_dims=True), inside)
    if second_total_ptr is not None:
        store(second_total_ptr, at, tl.sum(second_total, axis=0, keep_dims=True), inside)


def sum_partials(
    shape: tuple[int, int, int],
    total: Tensor,
    partials: Tensor,
    second_total: Tensor | None = None,
    second_partials: Tensor | None = None,
) -> None:
    """Write to `total` the sum over height of `partials`, of `shape` [groups, height, width]."""
    tensors = total, partials, second_total, second_partials
    launch(_sum_partials, _choices(*shape), tensors, shape[1:])


@lru_cache(maxsize=1024)
def _choices(groups: int, height: int, width: int) -> tuple[Tiling]:
    rows = min(power_of_two(height), MOST_ROWS)
    columns = TILE_ELEMENTS // rows
    return (Tiling(groups * blocks(width, columns), rows, columns, WARPS),)
