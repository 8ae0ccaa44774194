"""Softmax along any dimension, of any width."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._arguments import require_alike
from ._autograd import once_differentiable
from ._indexing import load, span, store
from ._launch import launch
from ._math import exp
from ._tiles import as_rows, chunk_choices, contiguous_like, row_choices

# A tile up to this size stays in registers, and is read once. Backward holds two tensors.
HELD_FORWARD, HELD_BACKWARD = 32_768, 16_384
# Along another dimension than the last, it is neighbouring rows that are adjacent in memory. This
# many fill a 32-byte sector, the least that a GPU reads.
ADJACENT_ROWS = 16


def softmax(input: Tensor, dim: int = -1) -> Tensor:
    """Return `F.softmax(input, dim)`. Saves only its result for backward."""
    require_alike("softmax", input=input)
    rank = max(input.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"softmax: dim is {dim} but input has shape {list(input.shape)}")
    return _Softmax.apply(input, dim % rank)


@triton.jit
def top_and_total(
    pointer: tl.tensor,
    starts: tl.tensor,
    step: tl.tensor,
    present: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's maximum and its sum of exp(x − maximum), in one pass of COLUMNS at a time."""
    top = tl.full(starts.shape, float("-inf"), tl.float32)
    totals = tl.zeros((starts.shape[0], COLUMNS), tl.float32)
    chunk = tl.zeros((), tl.int64)
    while chunk * COLUMNS < width:
        columns = span(chunk, COLUMNS)[None, :]
        x = load(pointer, starts + columns * step, present & (columns < width))
        x = tl.where(columns < width, x, float("-inf"))
        higher = tl.maximum(top, tl.max(x, axis=1, keep_dims=True))
        shift = tl.where(higher == float("-inf"), 0.0, higher)  # a masked prefix must not give NaN
        totals = totals * exp(top - shift) + exp(x - shift)
        top = higher
        chunk += 1
    return top, tl.sum(totals, axis=1, keep_dims=True)


@triton.jit
def _starts(rows: tl.tensor, stride: tl.tensor, inner: tl.tensor) -> tl.tensor:
    """Where each row begins in `[outer, width, inner]`. Triton folds an `inner` of 1 away."""
    return rows // inner * stride + rows % inner


# out = exp(x − max(x)) / sum(exp(x − max(x)))
# Moves 2 elements for each one: reads x, writes out. A row that is not HELD is read twice.
@triton.jit
def _softmax_forward(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    HELD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0), ROWS)[:, None]
    columns = span(0, COLUMNS)[None, :]
    x_starts, out_starts = _starts(rows, x_stride, inner), _starts(rows, out_stride, inner)
    if HELD:
        mask = (rows < height) & (columns < width)
        x = tl.where(columns < width, load(x_ptr, x_starts + columns * inner, mask), float("-inf"))
        x = exp(x - tl.max(x, axis=1, keep_dims=True))
        x *= 1 / tl.sum(x, axis=1, keep_dims=True)
        store(out_ptr, out_starts + columns * inner, x, mask)
    else:
        top, total = top_and_total(x_ptr, x_starts, inner, rows < height, width, COLUMNS)
        chunk = tl.cast((width - 1) // COLUMNS, tl.int64)
        while chunk >= 0:  # from the end, which is the likeliest to be still in the cache
            columns = span(chunk, COLUMNS)[None, :]
            mask = (rows < height) & (columns < width)
            x = load(x_ptr, x_starts + columns * inner, mask)
            store(out_ptr, out_starts + columns * inner, exp(x - top) * (1 / total), mask)
            chunk -= 1


# grad_x = out · (grad − sum(grad · out))
# Moves 3 elements for each one: reads grad and out, writes grad_x. Unless HELD, reads both twice.
@triton.jit
def _softmax_backward(
    grad_x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_stride: tl.tensor,
    out_stride: tl.tensor,
    grad_x_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    HELD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0), ROWS)[:, None]
    grad_starts, out_starts = _starts(rows, grad_stride, inner), _starts(rows, out_stride, inner)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    chunk = tl.zeros((), tl.int64)
    if not HELD:
        while chunk * COLUMNS < width:
            columns = span(chunk, COLUMNS)[None, :]
            mask = (rows < height) & (columns < width)
            grad = load(grad_ptr, grad_starts + columns * inner, mask)
            products += grad * load(out_ptr, out_starts + columns * inner, mask)
            chunk += 1
        dot = tl.sum(products, axis=1, keep_dims=True)
        chunk -= 1
    while chunk >= 0:
        columns = span(chunk, COLUMNS)[None, :]
        mask = (rows < height) & (columns < width)
        grad = load(grad_ptr, grad_starts + columns * inner, mask)
        out = load(out_ptr, out_starts + columns * inner, mask)
        if HELD:
            dot = tl.sum(grad * out, axis=1, keep_dims=True)
        offsets = _starts(rows, grad_x_stride, inner) + columns * inner
        store(grad_x_ptr, offsets, out * (grad - dot), mask)
        chunk -= 1


def _run(kernel: Any, most_held: int, dim: int, *inputs: Tensor) -> Tensor:
    """Launch either softmax kernel: both take their output, inputs, outer strides and sizes."""
    result = contiguous_like(inputs[0])
    shape = result.shape or (1,)
    outer, width, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    matrices, strides = zip(*[as_rows(x, outer, width * inner) for x in inputs], strict=True)
    height, least_rows = outer * inner, 1 if inner == 1 else ADJACENT_ROWS
    held = width * least_rows <= most_held
    launch(
        kernel,
        (row_choices if held else chunk_choices)(height, width, least_rows=least_rows),
        (result, *matrices),
        (*strides, width * inner, height, width, inner),
        HELD=held,
    )
    return result


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int) -> Tensor:
        out = _run(_softmax_forward, HELD_FORWARD, dim, input)
        ctx.save_for_backward(out)
        ctx.dim = dim
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _run(_softmax_backward, HELD_BACKWARD, ctx.dim, grad, *ctx.saved_tensors), None
