"""Rotary position embedding, fused with the split into heads."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._arguments import require_alike, require_shape
from ._indexing import load, store, tile
from ._launch import launch, tile_choices, unit_stride


def rope(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `x * cos + rotate_half(x) * sin`, where `x` is `input` with its heads before `seq`.

    `input` is `[batch, seq, heads * head_dim]` or `[batch, seq, heads, head_dim]`; `cos` and `sin`
    are `[seq, head_dim]`. The result is `[batch, heads, seq, head_dim]`, and lies in memory as
    batch, seq, heads, head_dim. Saves only `cos` and `sin`, which get no gradient.
    """
    require_alike("rope", input=input, cos=cos, sin=sin)
    if input.ndim not in (3, 4):
        raise ValueError(
            f"rope: input has shape {list(input.shape)} but must be "
            "[batch, seq, heads * head_dim] or [batch, seq, heads, head_dim]"
        )
    if cos.ndim != 2 or cos.shape[1] % 2 or not cos.shape[1]:
        raise ValueError(
            f"rope: cos has shape {list(cos.shape)} but must be [seq, head_dim], "
            "with head_dim even and positive"
        )
    if input.ndim == 3:
        heads, remainder = divmod(input.shape[2], cos.shape[1])
        if remainder:
            raise ValueError(
                f"rope: input's last dimension, {input.shape[2]}, is not a multiple of "
                f"head_dim, which is {cos.shape[1]} in cos"
            )
        input = input.unflatten(2, (heads, cos.shape[1]))
    for name, table in (("cos", cos), ("sin", sin)):
        require_shape("rope", name, table, input.shape[1::2], "the [seq, head_dim] of input")
        if table.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"rope: {name} requires grad but gets none; pass {name}.detach()")
    return _Rope.apply(input.transpose(1, 2), cos, sin)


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
    head_stride: tl.tensor,
    seq_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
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
    cos1 = load(cos_ptr, position * cos_stride + first, mask)
    cos2 = load(cos_ptr, position * cos_stride + second, mask)
    sin1 = load(sin_ptr, position * sin_stride + first, mask)
    sin2 = load(sin_ptr, position * sin_stride + second, mask)
    if BACKWARD:
        sin1, sin2 = -sin2, -sin1
    store(out_ptr, rows * (2 * HALF) + first, x1 * cos1 - x2 * sin1, mask)
    store(out_ptr, rows * (2 * HALF) + second, x2 * cos2 + x1 * sin2, mask)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool) -> Tensor:
    """Rotate `[batch, heads, seq, head_dim]`, read in whatever order the first three lie."""
    x, cos, sin = unit_stride(x), unit_stride(cos), unit_stride(sin)
    batch, heads, seq, head_dim = x.shape
    # In this order, merging the heads of a gradient again is a view.
    out = torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype, device=x.device)
    height, half = batch * seq * heads, head_dim // 2
    launch(
        _rope_rotate,
        tile_choices(height, half),
        *(out, x, cos, sin),
        *(*x.stride()[:3], cos.stride(0), sin.stride(0)),
        *(height, heads, seq),
        HALF=half,
        BACKWARD=backward,
    )
    return out


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(grad, *ctx.saved_tensors, backward=True), None, None
