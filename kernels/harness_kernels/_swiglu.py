"""SwiGLU: the gated activation of a Llama feed-forward block."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._arguments import require_alike, require_shape
from ._autograd import once_differentiable
from ._indexing import load, store, tile
from ._launch import launch
from ._tiles import as_rows, contiguous_like, matrix_shape, tile_choices


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`. Saves only `gate` and `up` for backward."""
    require_alike("swiglu", gate=gate, up=up)
    require_shape("swiglu", "up", up, gate.shape, "the shape of gate")
    return _SwiGLU.apply(gate, up)


# out = gate · sigmoid(gate) · up
# Moves 3 elements for each one of the result: reads gate and up, writes out.
@triton.jit
def _swiglu_forward(
    out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = tile(height, width, ROWS, COLUMNS)
    gate = load(gate_ptr, rows * gate_stride + columns, mask)
    up = load(up_ptr, rows * up_stride + columns, mask)
    store(out_ptr, rows * width + columns, gate * tl.sigmoid(gate) * up, mask)


# With s = sigmoid(gate), recomputed because that is cheaper than reading it:
#   grad_gate = grad · up · s · (1 + gate · (1 − s))
#   grad_up   = grad · gate · s
# Moves 5 elements for each one: reads grad, gate and up, writes both gradients.
@triton.jit
def _swiglu_backward(
    grad_gate_ptr: tl.tensor,
    grad_up_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    grad_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = tile(height, width, ROWS, COLUMNS)
    grad = load(grad_ptr, rows * grad_stride + columns, mask)
    gate = load(gate_ptr, rows * gate_stride + columns, mask)
    up = load(up_ptr, rows * up_stride + columns, mask)
    s = tl.sigmoid(gate)
    store(grad_gate_ptr, rows * width + columns, grad * up * s * (1 + gate * (1 - s)), mask)
    store(grad_up_ptr, rows * width + columns, grad * (gate * s), mask)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out, size = contiguous_like(gate), matrix_shape(gate)
        gate, gate_stride = as_rows(gate, *size)
        up, up_stride = as_rows(up, *size)
        numbers = gate_stride, up_stride, *size
        launch(_swiglu_forward, tile_choices(*size), (out, gate, up), numbers)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up, size = contiguous_like(gate), contiguous_like(up), matrix_shape(gate)
        grad, grad_stride = as_rows(grad, *size)
        gate, gate_stride = as_rows(gate, *size)
        up, up_stride = as_rows(up, *size)
        launch(
            _swiglu_backward,
            tile_choices(*size),
            (grad_gate, grad_up, grad, gate, up),
            (grad_stride, gate_stride, up_stride, *size),
        )
        return grad_gate, grad_up
