"""The host side of `_indexing`: tensors as rows, and the tiles that cover them."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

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
    columns = min(power_of_two(width), TILE_COLUMNS)
    rows = elements // columns
    return Tiling(blocks(height, rows) * blocks(width, columns), rows, columns, warps)


@lru_cache(maxsize=1024)
def tile_choices(height: int, width: int) -> tuple[Tiling, ...]:
    """Tilings for elementwise kernels.

    One 16-byte access a thread; two, for faster memory; and two in half as many programs.
    """
    return tiles(height, width), tiles(height, width, 2048, 4), tiles(height, width, 4096, 8)


def whole_rows(height: int, width: int, per_thread: int = 16, least_rows: int = 1) -> Tiling:
    """Tiles for a kernel that reduces along a row, and keeps it in registers to read it once."""
    columns = power_of_two(width)
    rows = max(TILE_WARPS * WARP * per_thread // columns, least_rows)
    warps = min(rows * columns // (per_thread * WARP), MOST_WARPS)
    return Tiling(blocks(height, rows) if width else 0, rows, columns, warps)


@lru_cache(maxsize=1024)
def row_choices(
    height: int, width: int, per_thread: tuple[int, ...] = (16, 8, 32), least_rows: int = 1
) -> tuple[Tiling, ...]:
    """Whole-row tilings.

    More elements a thread make the reduction cheaper; fewer let more threads be resident.
    """
    return tuple(dict.fromkeys(whole_rows(height, width, n, least_rows) for n in per_thread))


@lru_cache(maxsize=1024)
def chunk_choices(height: int, width: int, least_rows: int = 1) -> tuple[Tiling, ...]:
    """Tiles for a kernel that walks along its rows, 16 elements a thread at a time.

    Many warps finish a row sooner, which counts when rows are few; few have cheaper reductions.
    """
    chunks = (min(width, warps * WARP * 16 // least_rows) for warps in (8, 4, MOST_WARPS))
    return tuple(dict.fromkeys(whole_rows(height, chunk, 16, least_rows) for chunk in chunks))


@lru_cache(maxsize=1024)
def resident_choices(
    choices: tuple[Tiling, ...], device: torch.device, strips: int = 1
) -> tuple[Tiling, ...]:
    """`choices` for a kernel that loops over rows and keeps partial sums, in `strips` of columns.

    The kernel gets as many programs as run at once: more would only add partials to write and sum.
    """
    turns = (max(resident_programs(device, tiling) // strips, 1) for tiling in choices)
    return tuple(
        tiling._replace(programs=min(tiling.programs, strips * count))
        for tiling, count in zip(choices, turns, strict=True)
    )


def resident_programs(device: torch.device, tiling: Tiling) -> int:
    """The programs that run at once.

    Each takes up to eight registers for each element of its tile, of a multiprocessor's 65,536.
    """
    if not processors(device):
        return 2  # the interpreter: the fewest that still leave partials to sum
    return processors(device) * max(65_536 // (8 * tiling.rows * tiling.columns), 1)


def processors(device: torch.device) -> int:
    """The device's multiprocessors; none unless it is a GPU."""
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 0


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor` with neighbours in its last dimension adjacent in memory; a copy only if need be."""
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    """The height and width of `tensor` as rows of its last dimension."""
    *leading, width = tensor.shape or (1,)
    return math.prod(leading), width


def as_rows(tensor: Tensor, height: int, width: int) -> tuple[Tensor, int]:
    """A tensor that holds these unit-stride rows, and their stride; a copy only if need be."""
    if tensor.is_contiguous():  # a kernel takes only the address, so a view would be wasted time
        return tensor, width
    matrix = unit_stride(tensor.reshape(height, width))
    return matrix, matrix.stride(0)


def contiguous_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
