"""What each kernel computes, in plain torch: any device, meta included, and no Triton."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "bias_gelu",
    "cross_entropy",
    "rope",
    "softmax",
    "swiglu",
]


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
    if cos.ndim == 3:  # a table for each sequence, shared by its heads
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat((-second, first), dim=-1) * sin


def add_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """Return the layer norm of `input + residual` over the last dimension, and the sum itself."""
    summed = input + residual
    return F.layer_norm(summed, [summed.shape[-1]], weight, bias, eps), summed


def bias_gelu(input: Tensor, bias: Tensor, approximate: str = "none") -> Tensor:
    """Return `gelu(input + bias)`."""
    return F.gelu(input + bias, approximate=approximate)


def softmax(input: Tensor, dim: int = -1) -> Tensor:
    """Return the softmax along `dim`."""
    return F.softmax(input, dim)


def cross_entropy(
    input: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Return the loss of `[rows, vocab]` logits against class indices, in at least fp32."""
    logits = input.to(torch.promote_types(input.dtype, torch.float32))
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)
