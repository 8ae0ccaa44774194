"""The host side of `_indexing`: tensors as rows, the tiles that cover them, and the launch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import _tuning

# Four warps with eight elements a thread: one 16-byte access to each bf16 tensor. An H100 needs
# about 15 KB in flight on each multiprocessor (3.35 TB/s × 600 ns / 132), and the 16 such programs
# that fit on one ask for 32 KB of every operand.
TILE_ELEMENTS = 1024
TILE_WARPS = 4
# One warp's access. Wider tiles coalesce no better, and idle more threads at the end of a row.
TILE_COLUMNS = 256
WARP = 32  # threads; AMD's 64 share the same elements
MOST_WARPS = 16  # AMD's limit


class Tiling(NamedTuple):
    programs: int
    rows: int
    columns: int
    warps: int

    def options(self) -> dict[str, int]:
        # Fused multiply-add is asked for by name: Triton 3.10 turns it off, and 3.9 warns of that.
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "num_warps": self.warps,
            "enable_fp_fusion": True,
        }


def tiles(
    height: int, width: int, elements: int = TILE_ELEMENTS, warps: int = TILE_WARPS
) -> Tiling:
    """Tiles for a kernel whose elements are independent."""
    columns = min(_power_of_two(width), TILE_COLUMNS)
    rows = elements // columns
    return Tiling(blocks(height, rows) * blocks(width, columns), rows, columns, warps)


@lru_cache(maxsize=1024)
def tile_choices(height: int, width: int) -> tuple[Tiling, ...]:
    """One 16-byte access a thread; two, for faster memory; and two in half as many programs."""
    return tiles(height, width), tiles(height, width, 2048, 4), tiles(height, width, 4096, 8)


def whole_rows(height: int, width: int, per_thread: int = 16, least_rows: int = 1) -> Tiling:
    """Tiles for a kernel that reduces along a row, and keeps it in registers to read it once."""
    columns = _power_of_two(width)
    rows = max(TILE_WARPS * WARP * per_thread // columns, least_rows)
    warps = min(rows * columns // (per_thread * WARP), MOST_WARPS)
    return Tiling(blocks(height, rows) if width else 0, rows, columns, warps)


@lru_cache(maxsize=1024)
def row_choices(
    height: int, width: int, per_thread: tuple[int, ...] = (16, 8, 32), least_rows: int = 1
) -> tuple[Tiling, ...]:
    """More elements a thread make the reduction cheaper; fewer let more threads be resident."""
    return tuple(dict.fromkeys(whole_rows(height, width, n, least_rows) for n in per_thread))


@lru_cache(maxsize=1024)
def chunk_choices(height: int, width: int, least_rows: int = 1) -> tuple[Tiling, ...]:
    """Tiles for a kernel that walks along its rows, 16 elements a thread at each step.

    Many warps finish a row sooner, which counts when rows are few; few have cheaper reductions.
    """
    chunks = (min(width, warps * WARP * 16 // least_rows) for warps in (8, 4, MOST_WARPS))
    return tuple(dict.fromkeys(whole_rows(height, chunk, 16, least_rows) for chunk in chunks))


def resident_programs(device: torch.device, tiling: Tiling) -> int:
    """As many programs as run at once, for a kernel that loops over rows and keeps partial sums.

    More would only add partials to write and sum. Such a kernel takes up to eight registers for
    each element of its tile, of a multiprocessor's 65,536.
    """
    if device.type != "cuda":
        return 2  # the interpreter: the fewest that still leave partials to sum
    each = max(65_536 // (8 * tiling.rows * tiling.columns), 1)
    return torch.cuda.get_device_properties(device).multi_processor_count * each


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor` with neighbours in its last dimension adjacent in memory; a copy only if need be."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix of unit-stride rows; a view whenever they are evenly spaced."""
    *leading, width = tensor.shape or (1,)
    return unit_stride(tensor.reshape(math.prod(leading), width))


def launch(
    kernel: Any,
    choices: Tiling | Sequence[Tiling],
    *args: Any,
    rehearsal: Sequence[Any] | None = None,
    **constants: Any,
) -> Tiling:
    """Run `kernel` with the fastest of `choices`, and return that one.

    It runs on the device of its first argument, which need not be the current one. Tuning runs it
    many times, so a kernel that overwrites an input gives harmless arguments as `rehearsal`.
    """
    require_device(kernel, args[0])
    choices = [choices] if isinstance(choices, Tiling) else choices
    if not choices[0].programs:
        return choices[0]

    def run(tiling: Tiling, args: Sequence[Any] = rehearsal or args) -> None:
        kernel[(tiling.programs,)](*args, **constants, **tiling.options())

    with torch.cuda.device_of(args[0]):
        tiling = _tuning.choose(kernel, choices, run, args, constants)
        run(tiling, args)
    return tiling


def require_device(kernel: Any, tensor: Tensor) -> None:
    interpreted = not isinstance(kernel, triton.JITFunction)
    if not (tensor.is_cuda or (interpreted and tensor.is_cpu)):
        raise ValueError(
            f"Triton kernels need tensors on a CUDA or ROCm device, not on {tensor.device}. Use "
            "harness_kernels.reference, or, for the CPU, set TRITON_INTERPRET=1 before Triton is "
            "imported."
        )


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
