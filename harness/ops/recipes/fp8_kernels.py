"""FP8's kernels one by one, for trainers that cast a tensor once and use it in several GEMMs.

They stand for the kernels' work and are there to be timed: every scale is one.
"""

from functools import lru_cache

import torch
from torch import Tensor

from harness.ops.recipes.compiling import fused_on_gpu
from harness.ops.recipes.fp8 import ALIGNMENT, cast, formats, scale_of

_BLOCK = 128  # weights have a scale for each 128 × 128, and activations for each 1 × 128


def scaled_mm(a: Tensor, b: Tensor, scaling: str = "tensor") -> Tensor:
    """FP8 [groups, m, k] times FP8 [groups, n, k], transposed, as bf16 [groups, m, n]."""
    if scaling not in ("tensor", "block"):
        raise ValueError(f'scaling is {scaling!r}, and must be "tensor" or "block"')
    if any(x.ndim != 3 or x.itemsize != 1 or not x.is_floating_point() for x in (a, b)):
        raise ValueError("it takes two FP8 tensors, [groups, m, k] and [groups, n, k]")
    if not a.is_cuda:
        return torch.bmm(a.float(), b.float().mT).bfloat16()
    (groups, m, k), n, device = a.shape, b.shape[1], a.device
    if n % ALIGNMENT or k % ALIGNMENT:
        raise NotImplementedError(f"FP8 GEMMs need n and k in multiples of {ALIGNMENT}")
    if groups > 1:
        if scaling == "block":
            raise NotImplementedError("torch has no grouped GEMM with 128 × 128 scales")
        scales = _ones(device, groups, m), _ones(device, groups, n)  # it takes one for each row
        return torch._scaled_grouped_mm(a, b.mT, *scales, out_dtype=torch.bfloat16)
    scales = _ones(device), _ones(device)
    if scaling == "block":
        depth = -(-k // _BLOCK)
        scales = _ones(device, depth, m).t(), _ones(device, -(-n // _BLOCK), depth).t()
    return torch._scaled_mm(a[0], b[0].t(), *scales, out_dtype=torch.bfloat16)[None]


def fp8_cast(input: Tensor, copies: int = 1) -> tuple[Tensor, ...]:
    """Cast [rows, cols] with a known scale. A second copy is transposed, for backward's GEMMs."""
    if copies not in (1, 2) or input.ndim != 2:
        raise ValueError("it casts [rows, cols] into 1 or 2 copies")
    return _copies(input.detach(), _ones(input.device), formats(input)[0], copies)


def fp8_scale(input: Tensor) -> Tensor:
    """The scale that brings the tensor's largest magnitude to FP8's."""
    return scale_of(input.detach(), formats(input)[0])


@fused_on_gpu
def _copies(input: Tensor, scale: Tensor, dtype: torch.dtype, copies: int) -> tuple[Tensor, ...]:
    narrow = cast(input, scale, dtype)
    return (narrow,) if copies == 1 else (narrow, narrow.t().contiguous())


@lru_cache(maxsize=16)  # so that filling them is not timed
def _ones(device: torch.device, *shape: int) -> Tensor:
    return torch.ones(shape, device=device)
