"""A residual add, fused with the RMS norm that follows it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._arguments import DEFAULT_NORM_EPS, require_alike, require_shape
from ._indexing import load, span, store
from ._launch import as_rows, launch, unit_stride, whole_rows

# One program holds a row. At this width, that alone is all the registers of a multiprocessor.
MAX_WIDTH = 65_536


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float | None = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return `(normed, summed)`: `summed = input + residual`, and its RMS norm times `weight`.

    The norm is over the last dimension, and `eps` is as in `F.rms_norm`. Saves `summed`, `weight`
    and one fp32 a row for backward.
    """
    require_alike("add_rms_norm", input=input, residual=residual, weight=weight)
    if not input.ndim or input.shape[-1] > MAX_WIDTH:
        raise ValueError(
            f"add_rms_norm: input has shape {list(input.shape)} but needs a last dimension "
            f"of at most {MAX_WIDTH}"
        )
    require_shape("add_rms_norm", "residual", residual, input.shape, "the shape of input")
    require_shape("add_rms_norm", "weight", weight, input.shape[-1:], "input's last dimension")
    eps = DEFAULT_NORM_EPS if eps is None else float(eps)
    return _AddRMSNorm.apply(input, residual, weight, eps)


# summed = input + residual
# scale  = 1 / sqrt(mean(summed²) + eps)
# normed = summed · scale · weight
# Moves 4 elements for each one of the input: reads input and residual, writes summed and normed.
@triton.jit
def _add_rms_norm_forward(
    normed_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    input_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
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
    summed = load(input_ptr, rows * input_stride + columns, mask)
    summed += load(residual_ptr, rows * residual_stride + columns, mask)
    weight = load(weight_ptr, columns, columns < width)
    # Normalise the sum as it is stored: that is what eager does, and what backward will read.
    summed = summed.to(summed_ptr.dtype.element_ty).to(tl.float32)
    store(summed_ptr, rows * width + columns, summed, mask)
    scale = tl.rsqrt(tl.sum(summed * summed, axis=1, keep_dims=True) / width + eps)
    store(normed_ptr, rows * width + columns, summed * scale * weight, mask)
    store(scale_ptr, rows, scale, rows < height)


# With unit = summed · scale and g = grad_normed · weight:
#   grad        = scale · (g − unit · mean(g · unit)) + grad_summed, for input and residual alike
#   grad_weight = the sum over rows of grad_normed · unit
# Moves 4 elements for each one: reads summed and two gradients, writes one. Each program also
# writes one fp32 row, its part of grad_weight; atomics would add in a different order every run.
@triton.jit
def _add_rms_norm_backward(
    grad_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    grad_normed_ptr: tl.tensor,
    grad_summed_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    grad_normed_stride: tl.tensor,
    grad_summed_stride: tl.tensor,
    summed_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = span(0, COLUMNS)[None, :]
    weight = load(weight_ptr, columns, columns < width)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    block = tl.program_id(0).to(tl.int64)
    # Not `for`: with NumPy 2.4, Triton 3.6's interpreter cannot take a range with run-time bounds.
    while block * ROWS < height:
        rows = span(block, ROWS)[:, None]
        mask = (rows < height) & (columns < width)
        # Every read is issued before the reduction, so that their latencies overlap.
        scale = load(scale_ptr, rows, rows < height)
        unit = load(summed_ptr, rows * summed_stride + columns, mask) * scale
        grad_normed = load(grad_normed_ptr, rows * grad_normed_stride + columns, mask)
        if grad_summed_ptr is not None:
            grad_summed = load(grad_summed_ptr, rows * grad_summed_stride + columns, mask)
        g = grad_normed * weight
        grad = scale * (g - unit * (tl.sum(g * unit, axis=1, keep_dims=True) / width))
        if grad_summed_ptr is not None:
            grad += grad_summed
        store(grad_ptr, rows * width + columns, grad, mask)
        grad_weight += grad_normed * unit
        block += tl.num_programs(0)
    partial = tl.sum(grad_weight, axis=0, keep_dims=True)
    store(
        partials_ptr, span(tl.program_id(0), 1)[:, None] * width + columns, partial, columns < width
    )


def _resident_programs(device: torch.device, warps: int) -> int:
    """As many backward programs as run at once; more would only add partials to write and sum."""
    if device.type != "cuda":
        return 2  # the interpreter: the fewest that still leave partials to sum
    # At up to 128 registers a thread, a multiprocessor's 65,536 hold 16 warps.
    return torch.cuda.get_device_properties(device).multi_processor_count * (16 // warps)


class _AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, summed = input.new_empty(input.shape), input.new_empty(input.shape)
        input, residual = as_rows(input), as_rows(residual)
        height, width = input.shape
        scale = input.new_empty(height, dtype=torch.float32)
        launch(
            _add_rms_norm_forward,
            whole_rows(height, width),
            *(normed, summed, scale, input, residual, unit_stride(weight)),
            *(input.stride(0), residual.stride(0)),
            *(height, width, eps),
        )
        ctx.save_for_backward(summed, weight, scale)
        ctx.set_materialize_grads(False)  # an unused output must not cost a tensor of zeros
        return normed, summed

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_normed: Tensor | None, grad_summed: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if grad_normed is None:
            return grad_summed, grad_summed, None, None
        summed, weight, scale = ctx.saved_tensors
        grad = summed.new_empty(summed.shape)
        summed, grad_normed = as_rows(summed), as_rows(grad_normed)
        grad_summed = None if grad_summed is None else as_rows(grad_summed)
        height, width = summed.shape
        tiling = whole_rows(height, width)
        programs = min(tiling.programs, _resident_programs(grad.device, tiling.warps))
        partials = scale.new_empty(programs, width)
        launch(
            _add_rms_norm_backward,
            tiling._replace(programs=programs),
            *(grad, partials, grad_normed, grad_summed, summed, unit_stride(weight), scale),
            *(0 if x is None else x.stride(0) for x in (grad_normed, grad_summed, summed)),
            *(height, width),
        )
        grad_weight = partials.sum(0).to(weight.dtype) if ctx.needs_input_grad[2] else None
        return grad, grad, grad_weight, None
