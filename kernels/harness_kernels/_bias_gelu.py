"""The bias of a GPT feed-forward block's first matmul, fused with the GELU that follows it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._arguments import require_alike, require_one_of, require_shape
from ._autograd import once_differentiable
from ._indexing import load, load_repeated, span, store, tile
from ._launch import launch
from ._math import exp, normal_cdf
from ._partials import sum_partials
from ._tiles import (
    as_rows,
    blocks,
    contiguous_like,
    matrix_shape,
    resident_choices,
    tile_choices,
    unit_stride,
)


def bias_gelu(input: Tensor, bias: Tensor, approximate: str = "none") -> Tensor:
    """Return `F.gelu(input + bias, approximate)`. Saves only `input` and `bias` for backward."""
    require_alike("bias_gelu", input=input, bias=bias)
    require_shape("bias_gelu", "bias", bias, input.shape[-1:], "input's last dimension")
    require_one_of("bias_gelu", "approximate", approximate, ("none", "tanh"))
    return _BiasGELU.apply(input, bias, approximate == "tanh")


@triton.jit
def _normal(x: tl.tensor, TANH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The normal distribution's Φ(x), or its tanh approximation, and the derivative of that."""
    if TANH:
        # (1 + tanh(z)) / 2 = sigmoid(2z), where 2z = sqrt(8/π) · (x + 0.044715 x³)
        cdf = 1 / (1 + exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
        density = cdf * (1 - cdf) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        cdf = normal_cdf(x)
        density = exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2π)
    return cdf, density


# With x = input + bias: out = x · Φ(x)
# Moves 2 elements for each one of the result: reads input, writes out.
@triton.jit
def _bias_gelu_forward(
    out_ptr: tl.tensor,
    input_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    input_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TANH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = tile(height, width, ROWS, COLUMNS)
    x = load(input_ptr, rows * input_stride + columns, mask)
    x += load_repeated(bias_ptr, columns, width, ROWS)
    cdf, _ = _normal(x, TANH)
    store(out_ptr, rows * width + columns, x * cdf, mask)


# grad_input = grad · (Φ(x) + x · Φ′(x)), and grad_bias is its sum over rows.
# Moves 3 elements for each one: reads grad and input, writes grad_input. A program walks down one
# strip of columns, taking turns with the others on that strip, and writes its part of grad_bias.
@triton.jit
def _bias_gelu_backward(
    grad_input_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    input_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_stride: tl.tensor,
    input_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TANH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    strips = (width - 1) // COLUMNS + 1
    turn = tl.program_id(0) // strips
    columns = span(tl.program_id(0) % strips, COLUMNS)[None, :]
    bias = load_repeated(bias_ptr, columns, width, ROWS)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    block = turn.to(tl.int64)
    while block * ROWS < height:
        rows = span(block, ROWS)[:, None]
        mask = (rows < height) & (columns < width)
        grad = load(grad_ptr, rows * grad_stride + columns, mask)
        x = load(input_ptr, rows * input_stride + columns, mask) + bias
        cdf, density = _normal(x, TANH)
        grad *= cdf + x * density
        store(grad_input_ptr, rows * width + columns, grad, mask)
        grad_bias += grad
        block += tl.num_programs(0) // strips
    partial = tl.sum(grad_bias, axis=0, keep_dims=True)
    store(partials_ptr, span(turn, 1)[:, None] * width + columns, partial, columns < width)


class _BiasGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor, tanh: bool) -> Tensor:
        ctx.save_for_backward(input, bias)
        ctx.tanh = tanh
        out, size = contiguous_like(input), matrix_shape(input)
        input, stride = as_rows(input, *size)
        tensors = out, input, unit_stride(bias)
        launch(_bias_gelu_forward, tile_choices(*size), tensors, (stride, *size), TANH=tanh)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        input, bias = ctx.saved_tensors
        grad_input = contiguous_like(input)
        height, width = matrix_shape(input)
        grad, grad_stride = as_rows(grad, height, width)
        input, input_stride = as_rows(input, height, width)
        tilings = tile_choices(height, width)
        strips = blocks(width, tilings[0].columns) or 1  # all have the same columns
        choices = resident_choices(tilings, grad.device, strips)
        partials = grad.new_empty(max(choices).programs // strips * width, dtype=torch.float32)
        chosen = launch(
            _bias_gelu_backward,
            choices,
            (grad_input, partials, grad, input, unit_stride(bias)),
            (grad_stride, input_stride, height, width),
            TANH=ctx.tanh,
        )
        if not ctx.needs_input_grad[1]:
            return grad_input, None, None
        grad_bias = contiguous_like(bias)
        sum_partials((1, chosen.programs // strips, width), grad_bias, partials)
        return grad_input, grad_bias, None
