"""What each kernel computes, in plain torch: any device, meta included, and no Triton."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["add_rms_norm", "rope", "swiglu"]


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float | None = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return the RMS norm of `input + residual` over the last dimension, and the sum itself."""
    summed = input + residual
    return F.rms_norm(summed, [summed.shape[-1]], weight, eps), summed


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    return F.silu(gate) * up


def rope(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Split `input` into heads, as `[batch, heads, seq, head_dim]`, and rotate each."""
    if input.ndim == 3:
        input = input.unflatten(-1, (input.shape[-1] // cos.shape[-1], cos.shape[-1]))
    heads = input.transpose(1, 2)
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat((-second, first), dim=-1) * sin
