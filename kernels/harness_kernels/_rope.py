"""Rotary position embedding, fused with the split into heads."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._arguments import require_alike, require_shape
from ._autograd import once_differentiable
from ._indexing import load, store, tile
from ._launch import launch
from ._tiles import tile_choices, unit_stride


def rope(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `x * cos + rotate_half(x) * sin`, where `x` is `input` with its heads before `seq`.

    `input` is `[batch, seq, heads * head_dim]` or `[batch, seq, heads, head_dim]`. `cos` and `sin`
    are `[seq, head_dim]` or, as transformers makes them, `[1 or batch, seq, head_dim]`. The result
    is `[batch, heads, seq, head_dim]`, and lies in memory as batch, seq, heads, head_dim. Saves
    only `cos` and `sin`, which get no gradient.
    """
    require_alike("rope", input=input, cos=cos, sin=sin)
    if input.ndim not in (3, 4):
        raise ValueError(
            f"rope: input has shape {list(input.shape)} but must be "
            "[batch, seq, heads * head_dim] or [batch, seq, heads, head_dim]"
        )
    if cos.ndim not in (2, 3) or cos.shape[-1] % 2 or not cos.shape[-1]:
        raise ValueError(
            f"rope: cos has shape {list(cos.shape)} but must be [seq, head_dim] or "
            "[batch, seq, head_dim], with head_dim even and positive"
        )
    batch, seq, *_, last = input.shape
    head_dim = last if input.ndim == 4 else cos.shape[-1]
    if input.ndim == 3 and last % head_dim:
        raise ValueError(
            f"rope: input's last dimension, {last}, is not a multiple of "
            f"head_dim, which is {head_dim} in cos"
        )
    if cos.ndim == 2:
        require_shape("rope", "cos", cos, (seq, head_dim), "the [seq, head_dim] of input")
    else:
        shape = 1 if cos.shape[0] == 1 else batch, seq, head_dim
        require_shape("rope", "cos", cos, shape, "the [1 or batch, seq, head_dim] of input")
    require_shape("rope", "sin", sin, cos.shape, "the shape of cos")
    for name, table in (("cos", cos), ("sin", sin)):
        if table.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"rope: {name} requires grad but gets none; pass {name}.detach()")
    return _Rope.apply(input, cos, sin)


# With 1 and 2 for the halves of a head, forward is a 2 × 2 matrix and backward its transpose:
#   out1 = x1 · cos1 − x2 · sin1      grad_x1 = grad1 · cos1 + grad2 · sin2
#   out2 = x2 · cos2 + x1 · sin2      grad_x2 = grad2 · cos2 − grad1 · sin1
# Moves 2 elements for each one of the result: reads x, writes out. All heads of a token share a
# row of cos and sin, which therefore comes from the cache.
@triton.jit
def _rope_rotate(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    batch_stride: tl.tensor,
    seq_stride: tl.tensor,
    head_stride: tl.tensor,
    cos_batch_stride: tl.tensor,
    cos_seq_stride: tl.tensor,
    sin_batch_stride: tl.tensor,
    sin_seq_stride: tl.tensor,
    height: tl.tensor,
    heads: tl.tensor,
    seq: tl.tensor,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # A row is one head of one token, so tiles stay full when a rank has only a head or two.
    rows, first, mask = tile(height, HALF, ROWS, COLUMNS)
    second = first + HALF
    token, head = rows // heads, rows % heads
    batch, position = token // seq, token % seq
    start = batch * batch_stride + position * seq_stride + head * head_stride
    x1 = load(x_ptr, start + first, mask)
    x2 = load(x_ptr, start + second, mask)
    cos_start = batch * cos_batch_stride + position * cos_seq_stride
    cos1 = load(cos_ptr, cos_start + first, mask)
    cos2 = load(cos_ptr, cos_start + second, mask)
    sin_start = batch * sin_batch_stride + position * sin_seq_stride
    sin1 = load(sin_ptr, sin_start + first, mask)
    sin2 = load(sin_ptr, sin_start + second, mask)
    if BACKWARD:
        sin1, sin2 = -sin2, -sin1
    store(out_ptr, rows * (2 * HALF) + first, x1 * cos1 - x2 * sin1, mask)
    store(out_ptr, rows * (2 * HALF) + second, x2 * cos2 + x1 * sin2, mask)


def _rotate(
    out: Tensor, x: Tensor, strides: tuple[int, ...], cos: Tensor, sin: Tensor, *, backward: bool
) -> None:
    """Write `out` as batch, seq, heads, head_dim. `strides` are x's, along the first three."""
    cos, sin = unit_stride(cos), unit_stride(sin)
    seq, head_dim = cos.shape[-2:]
    height, half = x.numel() // head_dim, head_dim // 2
    heads = height // (x.shape[0] * seq or 1)
    launch(
        _rope_rotate,
        tile_choices(height, half),
        (out, x, cos, sin),
        (*strides, *_table_strides(cos), *_table_strides(sin), height, heads, seq),
        HALF=half,
        BACKWARD=backward,
    )


def _table_strides(table: Tensor) -> tuple[int, int]:
    """A cos or sin table's batch and seq strides. One without a batch serves every sequence."""
    strides = table.stride()
    return strides[0] if table.ndim == 3 and table.shape[0] > 1 else 0, strides[-2]


# The split into heads and the transpose are strides here: as views, each would be a node of the
# autograd graph, and take the host about as long as the launch.
class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.shape = input.shape
        batch, seq, *widths = input.shape
        x, head_dim = unit_stride(input), cos.shape[-1]
        shape = batch, math.prod(widths) // head_dim, seq, head_dim
        out = torch.empty_permuted(shape, (0, 2, 1, 3), dtype=x.dtype, device=x.device)
        strides = x.stride()[:3] if x.ndim == 4 else (*x.stride()[:2], head_dim)
        _rotate(out, x, strides, cos, sin, backward=False)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad_input, grad = grad.new_empty(ctx.shape), unit_stride(grad)
        batch_stride, head_stride, seq_stride, _ = grad.stride()
        strides = batch_stride, seq_stride, head_stride
        _rotate(grad_input, grad, strides, *ctx.saved_tensors, backward=True)
        return grad_input, None, None
