"""SwiGLU: the gated activation of a Llama feed-forward block."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._arguments import require_alike, require_shape
from ._indexing import load, store, tile
from ._launch import as_rows, launch, tile_choices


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


def _run(kernel: Any, outputs: int, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Both kernels take their outputs, their inputs, the inputs' row strides and the size."""
    results = tuple(inputs[0].new_empty(inputs[0].shape) for _ in range(outputs))
    matrices = [as_rows(tensor) for tensor in inputs]
    strides = [matrix.stride(0) for matrix in matrices]
    height, width = matrices[0].shape
    launch(kernel, tile_choices(height, width), *results, *matrices, *strides, height, width)
    return results


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _run(_swiglu_forward, 1, gate, up)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return _run(_swiglu_backward, 2, grad, *ctx.saved_tensors)
