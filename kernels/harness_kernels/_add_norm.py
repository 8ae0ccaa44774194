"""A residual add, fused with the norm that follows it. An RMS norm is a layer norm with no mean."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._arguments import DEFAULT_NORM_EPS, require_alike, require_shape
from ._autograd import once_differentiable
from ._indexing import load, load_repeated, span, store
from ._launch import launch
from ._partials import sum_partials
from ._tiles import (
    as_rows,
    contiguous_like,
    matrix_shape,
    resident_choices,
    row_choices,
    unit_stride,
)

# One program holds a row. At this width, that alone is all the registers of a multiprocessor.
MAX_WIDTH = 65_536
# Up to this width, backward's partial sums are HELD in registers beside the row. A wider row adds
# to them in memory, where they stay in the L2 cache.
HELD_PARTIALS_WIDTH = 8192


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float | None = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return `(normed, summed)`: `summed = input + residual`, and its RMS norm times `weight`.

    The norm is over the last dimension, and `eps` is as in `F.rms_norm`. Saves `summed`, `weight`
    and one fp32 a row for backward.
    """
    _require_arguments("add_rms_norm", input, residual, weight=weight)
    eps = DEFAULT_NORM_EPS if eps is None else float(eps)
    return _AddNorm.apply(input, residual, weight, None, eps)


def add_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """Return `(normed, summed)`: `summed = input + residual`, and its layer norm.

    The norm is over the last dimension. Saves `summed`, `weight` and two fp32 a row for backward.
    """
    _require_arguments("add_layer_norm", input, residual, weight=weight, bias=bias)
    return _AddNorm.apply(input, residual, weight, bias, float(eps))


def _require_arguments(kernel: str, input: Tensor, residual: Tensor, **vectors: Tensor) -> None:
    require_alike(kernel, input=input, residual=residual, **vectors)
    if not input.ndim or input.shape[-1] > MAX_WIDTH:
        raise ValueError(
            f"{kernel}: input has shape {list(input.shape)} but needs a last dimension "
            f"of at most {MAX_WIDTH}"
        )
    require_shape(kernel, "residual", residual, input.shape, "the shape of input")
    for name, vector in vectors.items():
        require_shape(kernel, name, vector, input.shape[-1:], "input's last dimension")


# summed  = input + residual
# centred = summed − mean(summed), or just summed for an RMS norm, which has no mean_ptr or bias_ptr
# scale   = 1 / sqrt(mean(centred²) + eps)
# normed  = centred · scale · weight + bias
# Moves 4 elements for each one of the input: reads input and residual, writes summed and normed.
@triton.jit
def _add_norm_forward(
    normed_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    input_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    input_stride: tl.tensor,
    residual_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0), ROWS)[:, None]
    columns = span(0, COLUMNS)[None, :]
    mask = (rows < height) & (columns < width)
    x = load(input_ptr, rows * input_stride + columns, mask)
    x += load(residual_ptr, rows * residual_stride + columns, mask)
    # Normalise the sum as it is stored: that is what eager does, and what backward will read.
    x = x.to(summed_ptr.dtype.element_ty).to(tl.float32)
    store(summed_ptr, rows * width + columns, x, mask)
    if mean_ptr is not None:
        mean = tl.sum(x, axis=1, keep_dims=True) / width
        store(mean_ptr, rows, mean, rows < height)
        x = tl.where(mask, x - mean, 0.0)  # mean(x²) − mean² would cancel
    scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / width + eps)
    store(scale_ptr, rows, scale, rows < height)
    normed = x * scale * load_repeated(weight_ptr, columns, width, ROWS)
    if bias_ptr is not None:
        normed += load_repeated(bias_ptr, columns, width, ROWS)
    store(normed_ptr, rows * width + columns, normed, mask)


# With unit = centred · scale and g = grad_normed · weight:
#   grad        = scale · (g − unit · mean(g · unit) − mean(g)) + grad_summed, for both addends
#   grad_weight = the sum over rows of grad_normed · unit
#   grad_bias   = the sum over rows of grad_normed
# An RMS norm has no mean(g) and no grad_bias.
# Moves 4 elements for each one: reads summed and two gradients, writes one. Each program also
# writes its part of the sums over rows, in fp32; atomics would add in a different order every run.
@triton.jit
def _add_norm_backward(
    grad_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    grad_normed_ptr: tl.tensor,
    grad_summed_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    partials_stride: tl.tensor,
    grad_normed_stride: tl.tensor,
    grad_summed_stride: tl.tensor,
    summed_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HELD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = span(0, COLUMNS)[None, :]
    inside = columns < width
    partials_ptr += tl.program_id(0).to(tl.int64) * partials_stride
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    block = tl.program_id(0).to(tl.int64)
    # Not `for`: with NumPy 2.4, Triton 3.6's interpreter cannot take a range with run-time bounds.
    while block * ROWS < height:
        rows = span(block, ROWS)[:, None]
        mask = (rows < height) & inside
        # Every read is issued before the reduction, so that their latencies overlap.
        unit = load(summed_ptr, rows * summed_stride + columns, mask)
        grad_normed = load(grad_normed_ptr, rows * grad_normed_stride + columns, mask)
        if HELD and grad_summed_ptr is not None:
            grad_summed = load(grad_summed_ptr, rows * grad_summed_stride + columns, mask)
        if mean_ptr is not None:
            unit -= load(mean_ptr, rows, rows < height)
        scale = load(scale_ptr, rows, rows < height)
        unit *= scale
        if HELD:
            grad_weight += grad_normed * unit
            grad_bias += grad_normed
        else:
            begun = inside & (rows >= tl.num_programs(0))  # a first row has nothing to add to
            _store_sum(partials_ptr, columns, grad_normed * unit, inside, begun)
        g = grad_normed * load_repeated(weight_ptr, columns, width, ROWS)
        grad = g - unit * (tl.sum(g * unit, axis=1, keep_dims=True) / width)
        if mean_ptr is not None:
            grad -= tl.sum(g, axis=1, keep_dims=True) / width
        grad *= scale
        if grad_summed_ptr is not None:
            if not HELD:  # there were no registers for it earlier
                grad_summed = load(grad_summed_ptr, rows * grad_summed_stride + columns, mask)
            grad += grad_summed
        store(grad_ptr, rows * width + columns, grad, mask)
        if not HELD and mean_ptr is not None:  # here, where the fewest registers are in use
            _store_sum(partials_ptr, columns + width, grad_normed, inside, begun)
        block += tl.num_programs(0)
    if HELD:
        store(partials_ptr, columns, tl.sum(grad_weight, axis=0, keep_dims=True), inside)
        if mean_ptr is not None:
            store(partials_ptr, columns + width, tl.sum(grad_bias, axis=0, keep_dims=True), inside)


@triton.jit
def _store_sum(
    pointer: tl.tensor, offsets: tl.tensor, row: tl.tensor, mask: tl.tensor, begun: tl.tensor
) -> None:
    store(pointer, offsets, load(pointer, offsets, begun) + row, mask)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, summed = contiguous_like(input), contiguous_like(input)
        height, width = matrix_shape(input)
        input, input_stride = as_rows(input, height, width)
        residual, residual_stride = as_rows(residual, height, width)
        scale = input.new_empty(height, dtype=torch.float32)
        mean, bias = (None, None) if bias is None else (torch.empty_like(scale), unit_stride(bias))
        launch(
            _add_norm_forward,
            row_choices(height, width),
            (normed, summed, scale, mean, input, residual, unit_stride(weight), bias),
            (input_stride, residual_stride, height, width, eps),
        )
        ctx.save_for_backward(summed, weight, scale, mean)
        ctx.set_materialize_grads(False)  # an unused output must not cost a tensor of zeros
        return normed, summed

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_normed: Tensor | None, grad_summed: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if grad_normed is None:
            return grad_summed, grad_summed, None, None, None
        summed, weight, scale, mean = ctx.saved_tensors
        grad, size = contiguous_like(summed), matrix_shape(summed)
        summed, summed_stride = as_rows(summed, *size)
        grad_normed, grad_normed_stride = as_rows(grad_normed, *size)
        grad_summed_stride = 0
        if grad_summed is not None:
            grad_summed, grad_summed_stride = as_rows(grad_summed, *size)
        choices = resident_choices(row_choices(*size, (16, 8)), grad.device)  # 32 would spill
        width = size[1]
        partials_width = width if mean is None else 2 * width  # the weight's, then the bias's
        partials = scale.new_empty(max(choices).programs * partials_width)
        chosen = launch(
            _add_norm_backward,
            choices,
            (grad, partials, grad_normed, grad_summed, summed, unit_stride(weight), scale, mean),
            (partials_width, grad_normed_stride, grad_summed_stride, summed_stride, *size),
            HELD=width <= HELD_PARTIALS_WIDTH,
        )
        if not any(ctx.needs_input_grad[2:]):
            return grad, grad, None, None, None
        sums = weight.new_empty(partials_width)
        sum_partials((1, chosen.programs, partials_width), sums, partials)
        if mean is None:
            return grad, grad, sums, None, None
        return grad, grad, *sums.split_with_sizes((width, width)), None
