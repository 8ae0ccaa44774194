"""The host side of `_indexing`: tensors as rows, the tiles that cover them, and the launch."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

# Four warps with eight elements a thread: one 16-byte access to each bf16 tensor. An H100 needs
# about 15 KB in flight on each multiprocessor (3.35 TB/s × 600 ns / 132), and the 16 such programs
# that fit on one ask for 32 KB of every operand.
TILE_ELEMENTS = 1024
TILE_WARPS = 4
# One warp's access. Wider tiles coalesce no better, and idle more threads at the end of a row.
TILE_COLUMNS = 256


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


def tiles(height: int, width: int) -> Tiling:
    """Tiles for a kernel whose elements are independent."""
    columns = min(_power_of_two(width), TILE_COLUMNS)
    rows = TILE_ELEMENTS // columns
    return Tiling(_blocks(height, rows) * _blocks(width, columns), rows, columns, TILE_WARPS)


def whole_rows(height: int, width: int) -> Tiling:
    """Tiles for a kernel that reduces along a row, and keeps it in registers to read it once."""
    columns = _power_of_two(width)
    rows = max(TILE_ELEMENTS // columns, 1)
    # 16 elements a thread leave registers for several fp32 rows. AMD allows 16 warps at most.
    warps = min(max(columns // (16 * 32), TILE_WARPS), 16)
    return Tiling(_blocks(height, rows) if width else 0, rows, columns, warps)


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor` with neighbours in its last dimension adjacent in memory; a copy only if need be."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix of unit-stride rows; a view whenever they are evenly spaced."""
    *leading, width = tensor.shape or (1,)
    return unit_stride(tensor.reshape(math.prod(leading), width))


def launch(kernel: Any, tiling: Tiling, *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one."""
    first = args[0]
    interpreted = not isinstance(kernel, triton.JITFunction)
    if not (first.is_cuda or (interpreted and first.is_cpu)):
        raise ValueError(
            f"Triton kernels need tensors on a CUDA or ROCm device, not on {first.device}. Use "
            "harness_kernels.reference, or, for the CPU, set TRITON_INTERPRET=1 before Triton is "
            "imported."
        )
    if tiling.programs:
        with torch.cuda.device_of(first):
            kernel[(tiling.programs,)](*args, **constants, **tiling.options())


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
