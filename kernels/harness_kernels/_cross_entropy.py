"""Cross-entropy over any vocabulary, with the gradient written over the logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._arguments import require_alike, require_indices, require_one_of, require_shape
from ._autograd import once_differentiable
from ._indexing import load, load_indices, span, store, tile
from ._launch import launch
from ._math import exp
from ._softmax import top_and_total
from ._tiles import chunk_choices, contiguous_like, tile_choices, unit_stride


def cross_entropy(
    input: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Return `F.cross_entropy(input.float(), target, ...)` for `[rows, vocab]` logits.

    **Backward overwrites `input` with its gradient**, so read the logits before it, or pass a
    clone. Autograd raises if anything still needs them, a second backward included. A leaf, or a
    view of one, is left alone. A target outside the vocabulary gives NaN, since raising would
    wait for the device. Saves `input`, `target` and two fp32 a row.
    """
    require_alike("cross_entropy", input=input)
    if input.ndim != 2 or not input.shape[1]:
        raise ValueError(
            f"cross_entropy: input has shape {list(input.shape)} but must be [rows, vocab], "
            "with vocab positive"
        )
    require_indices("cross_entropy", "target", target, input.device)
    require_shape("cross_entropy", "target", target, input.shape[:1], "one class for each row")
    require_one_of("cross_entropy", "reduction", reduction, ("mean", "sum", "none"))
    return _CrossEntropy.apply(input, target, ignore_index, reduction, _may_overwrite(input))


def _may_overwrite(logits: Tensor) -> bool:
    """Whether the logits are an activation whose loss autograd would notice."""
    owner = logits if logits._base is None else logits._base
    # Under hooks, such as checkpointing's, autograd does not check that a saved tensor is intact.
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return not (owner.is_leaf or hooked)


# With top = max(x): loss = log(sum(exp(x − top))) + top − x[target]
# Backward gets the two terms apart, because their sum would round to the precision of a large top.
# Moves 1 element for each logit: reads it.
@triton.jit
def _cross_entropy_forward(
    loss_ptr: tl.tensor,
    counted_ptr: tl.tensor,
    top_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    x_ptr: tl.tensor,
    target_ptr: tl.tensor,
    x_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ignore_index: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0), ROWS)[:, None]
    present = rows < height
    target = load_indices(target_ptr, rows, present)
    counted, known = target != ignore_index, (target >= 0) & (target < width)
    picked = load(x_ptr, rows * x_stride + target, present & known)
    top, total = top_and_total(x_ptr, rows * x_stride, 1, present, width, COLUMNS)
    loss = tl.where(known, tl.log(total) + (top - picked), float("nan"))
    store(loss_ptr, rows, tl.where(counted, loss, 0.0), present)
    store(top_ptr, rows, top, present)
    store(log_total_ptr, rows, tl.log(total), present)
    if counted_ptr is not None:
        store(counted_ptr, rows, counted, present)


# grad_x = grad · (softmax(x) − onehot(target)) / count, or 0 in an ignored row
# Moves 2 elements for each logit: reads it, and writes its gradient, usually in the same place.
# While `rehearsing`, it does the same work but writes back what it read, so that it can be tuned.
@triton.jit(do_not_specialize=["rehearsing"])
def _cross_entropy_backward(
    grad_x_ptr: tl.tensor,
    x_ptr: tl.tensor,
    target_ptr: tl.tensor,
    top_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    count_ptr: tl.tensor,
    grad_x_stride: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ignore_index: tl.tensor,
    rehearsing: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = tile(height, width, ROWS, COLUMNS)
    present = rows < height
    x = load(x_ptr, rows * x_stride + columns, mask)
    target = load_indices(target_ptr, rows, present)
    grad = load(grad_ptr, rows * grad_stride, present)
    if count_ptr is not None:
        grad /= tl.load(count_ptr)
    grad = tl.where((target >= 0) & (target < width), grad, float("nan"))
    grad = tl.where(target == ignore_index, 0.0, grad)
    chance = exp(x - load(top_ptr, rows, present) - load(log_total_ptr, rows, present))
    grad_x = grad * tl.where(columns == target, chance - 1, chance)
    store(grad_x_ptr, rows * grad_x_stride + columns, tl.where(rehearsing != 0, x, grad_x), mask)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, target: Tensor, ignore_index: int, reduction: str, overwrite: bool
    ) -> Tensor:
        x = unit_stride(input)
        height, width = x.shape
        losses = x.new_empty(height, dtype=torch.float32)
        top, log_total = torch.empty_like(losses), torch.empty_like(losses)
        counted = torch.empty_like(losses) if reduction == "mean" else None
        launch(
            _cross_entropy_forward,
            chunk_choices(height, width),
            (losses, counted, top, log_total, x, unit_stride(target)),
            (x.stride(0), height, width, ignore_index),
        )
        count = None if counted is None else counted.sum()
        ctx.save_for_backward(input, target, top, log_total, count)
        ctx.ignore_index, ctx.overwrite = ignore_index, overwrite
        if reduction == "none":
            return losses
        return losses.sum() if count is None else losses.sum() / count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, target, top, log_total, count = ctx.saved_tensors
        x = unit_stride(input)
        height, width = x.shape
        x_stride = x.stride()[0]
        rows_overlap = height > 1 and x_stride < width
        if (ctx.overwrite or x is not input) and not rows_overlap:
            torch.autograd.graph.increment_version(x)  # whatever saved the logits now raises
            grad_x, grad_x_stride = x.detach(), x_stride
        else:
            grad_x, grad_x_stride = contiguous_like(x), width
        grad_stride = grad.stride(0) if grad.ndim else 0
        numbers = grad_x_stride, x_stride, grad_stride, height, width, ctx.ignore_index
        launch(
            _cross_entropy_backward,
            tile_choices(height, width),
            (grad_x, x, unit_stride(target), top, log_total, grad, count),
            (*numbers, 0),
            rehearsal=(*numbers, 1),
        )
        return grad_x, None, None, None, None
