"""A linear head and its cross-entropy, a chunk of rows at a time.

As in Liger Kernel, forward also takes each chunk's gradients, so no matmul is run twice.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.ops.composite_parts import chunk_rows
from harness.ops.recipes.compiling import fused_on_gpu

Reduce = Callable[[Tensor, str], Tensor]  # "max" or "sum", over the shards of the classes


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    cap: float = 0.0,
    first_class: int = 0,
    reduce: Reduce | None = None,
) -> Tensor:
    """The fp32 loss of `F.linear(input, weight, bias)`, whose logits are bounded by `cap` if set.

    With sharded classes, pass this shard's `first_class`, and a way to `reduce` across the shards.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean' or 'sum'")
    if target.shape != input.shape[:-1]:
        raise ValueError("target must hold one class for each row of input")
    counted = target.flatten() != ignore_index
    shares = counted / counted.sum() if reduction == "mean" else counted.float()
    classes = target.flatten() - first_class
    return _Chunked.apply(input, weight, bias, classes, shares, cap, reduce)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, weight, bias, classes, shares, cap, reduce = arguments
        rows = input.reshape(-1, input.shape[-1])
        wanted = zip((rows, weight, bias), ctx.needs_input_grad, strict=False)
        grads = [tensor.new_zeros(tensor.shape) if needed else None for tensor, needed in wanted]
        grad_rows, grad_weight, grad_bias = grads
        loss = shares.new_zeros(())
        chunk_size = len(rows) if input.is_meta else chunk_rows(len(rows))
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = F.linear(rows[chunk], weight, bias)
            in_shard = (classes[chunk] >= 0) & (classes[chunk] < len(weight))
            index = (classes[chunk] * in_shard)[:, None]
            normalizer, picked = _statistics(logits, index, in_shard, cap)
            if reduce:
                top = reduce(normalizer, "max")
                total, picked = reduce(torch.stack([(normalizer - top).exp(), picked]), "sum")
                normalizer = top + total.log()
            loss += ((normalizer - picked) * shares[chunk]).sum()
            if any(ctx.needs_input_grad):
                _overwrite_with_gradient(logits, index, in_shard, cap, normalizer, shares[chunk])
            if grad_rows is not None:
                torch.mm(logits, weight, out=grad_rows[chunk])
            if grad_weight is not None:
                grad_weight.addmm_(logits.t(), rows[chunk])
            if grad_bias is not None:
                grad_bias += logits.sum(0)
            del logits
        grad_input = None if grad_rows is None else grad_rows.view(input.shape)
        ctx.save_for_backward(grad_input, grad_weight, grad_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if saved is None else saved * grads[0] for saved in ctx.saved_tensors)
        return *scaled, None, None, None, None


def _widened(logits: Tensor, cap: float) -> Tensor:
    wide = logits.to(torch.float32, copy=True)
    return wide.div_(cap).tanh_().mul_(cap) if cap else wide


@fused_on_gpu
def _statistics(
    logits: Tensor, index: Tensor, in_shard: Tensor, cap: float
) -> tuple[Tensor, Tensor]:
    """Each row's logsumexp, and its target's logit if this shard holds that class."""
    wide = _widened(logits, cap)
    top, picked = wide.amax(1), wide.gather(1, index)[:, 0] * in_shard
    return top + wide.sub_(top[:, None]).exp_().sum(1).log(), picked


@fused_on_gpu
def _overwrite_with_gradient(
    logits: Tensor, index: Tensor, in_shard: Tensor, cap: float, normalizer: Tensor, shares: Tensor
) -> None:
    wide = _widened(logits, cap).sub_(normalizer[:, None]).exp_()
    wide.scatter_add_(1, index, -in_shard[:, None].float()).mul_(shares[:, None])
    if cap:
        wide.mul_(logits.div_(cap).tanh_().square_().neg_().add_(1))
    logits.copy_(wide)
