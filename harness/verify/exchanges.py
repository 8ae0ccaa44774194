"""Ops whose shards are not the op at a smaller size: they mask rows, or talk while they run.

Each is called with its instruction, the function that computes that instruction's own call, the
local operands and the rank's links. It issues the collectives that the instruction lists.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.shard.context import TOKENS
from harness.shard.sharded import Compute
from harness.verify.links import Links
from harness.verify.ring import ring_attention

Function = Callable[..., Any]
Exchange = Callable[[Compute, Function, list[Tensor], Links], list[Tensor]]


def exchange_for(instruction: Compute) -> Exchange | None:
    op = instruction.instance.call.op
    if op.rule == "embedding" and instruction.axes_splitting(["v"]):
        return _embedding
    if op.category == "attention" and instruction.axes_splitting([TOKENS]):
        return ring_attention
    if op.rule == "linear_loss" and instruction.axes_splitting(["classes"]):
        return _linear_loss
    if instruction.axes_splitting(instruction.instance.labels.exchanges):
        return {"loss": _class_loss, "batchnorm": _batch_norm}[op.category]
    return None


def _own(indices: Tensor, size: int, axes: list[int], links: Links) -> tuple[Tensor, Tensor]:
    """Global indices as local ones, and which of them are another rank's."""
    local = indices - _shard_number(axes, links) * size
    return local.clamp(0, size - 1), (local < 0) | (local >= size)


def _shard_number(axes: list[int], links: Links) -> int:
    number = 0
    for axis in axes:
        number = number * links.mesh.sizes[axis] + links.at[axis]
    return number


def _total(tensor: Tensor, axes: list[int], links: Links, maximum: bool = False) -> Tensor:
    for axis in axes:
        tensor = links.all_reduce(tensor, axis, maximum)
    return tensor


def _embedding(
    instruction: Compute, function: Function, tensors: list[Tensor], links: Links
) -> list[Tensor]:
    local, foreign = _own(tensors[0], len(tensors[1]), instruction.axes_splitting(["v"]), links)
    args, kwargs = instruction.instance.call.fill([local, tensors[1]])
    return [function(*args, **kwargs).masked_fill_(foreign[..., None], 0)]


def _class_loss(
    instruction: Compute, function: Function, tensors: list[Tensor], links: Links
) -> list[Tensor]:
    """The op itself, over this rank's classes, gives each row's log of summed exponentials."""
    call, labels = instruction.instance.call, instruction.instance.labels
    axes, (logits, target) = instruction.axes_splitting(labels.exchanges), tensors
    dim = labels.operands[0].index(instruction.strategies[axes[0]].label)
    local, foreign = _own(target, logits.shape[dim], axes, links)
    logits, picked = _Pick.apply(logits, dim, local.unsqueeze(dim))
    picked = picked.view(target.shape).float()
    args, kwargs = call.with_args(reduction="none", ignore_index=-100).fill([logits, local])
    own = function(*args, **kwargs).view(target.shape) + picked
    top = _total(own.detach(), axes, links, maximum=True)
    terms = torch.stack([(own - top).exp(), picked.masked_fill(foreign, 0)])
    # Every rank goes on with the same sums, so their gradient needs no exchange.
    summed, picked = terms + (_total(terms.detach(), axes, links) - terms.detach())
    ignored = target == call.get("ignore_index", -100)
    losses = (top + summed.log() - picked).masked_fill(ignored, 0)
    reduction = call.get("reduction", "mean")
    if reduction != "none":
        losses = losses.sum() / ((~ignored).sum() if reduction == "mean" else 1)
    return [losses.to(instruction.instance.outputs[0].dtype)]


def _linear_loss(
    instruction: Compute, function: Function, tensors: list[Tensor], links: Links
) -> list[Tensor]:
    axes, (args, kwargs) = (
        instruction.axes_splitting(["classes"]),
        instruction.instance.call.fill(tensors),
    )

    def reduce(tensor: Tensor, how: str) -> Tensor:
        return _total(tensor, axes, links, maximum=how == "max")

    first = _shard_number(axes, links) * len(tensors[1])
    return [function(*args, **kwargs, first_class=first, reduce=reduce)]


class _Pick(torch.autograd.Function):
    """The logits, and one of each row. Backward makes no second tensor of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
        ctx.dim, ctx.index = dim, index
        return logits.view_as(logits), logits.gather(dim, index)

    @staticmethod
    def backward(ctx: Any, of_all: Tensor, of_picked: Tensor) -> tuple[Tensor, None, None]:
        return of_all.scatter_add_(ctx.dim, ctx.index, of_picked), None, None


def _batch_norm(
    instruction: Compute, function: Function, tensors: list[Tensor], links: Links
) -> list[Tensor]:
    call, axes = (
        instruction.instance.call,
        instruction.axes_splitting(instruction.instance.labels.exchanges),
    )
    named = dict(zip(call.operand_names, tensors, strict=True))
    x, ranks = tensors[0], torch.Size(map(links.ranks, axes)).numel()

    if ranks == 1:  # the axes count only micro-batches
        return [call.run(tensors)]

    def mean(values: list[Tensor]) -> Tensor:
        return _total(torch.stack(values).float(), axes, links) / ranks

    with torch.no_grad():
        centre, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        centre, square = mean([centre, variance + centre.square()])
        variance, count = (square - centre.square()).clamp_min(0), x.numel() // x.shape[1] * ranks
        unbiased = variance * count / max(count - 1, 1)
        for name, value in (("running_mean", centre), ("running_var", unbiased)):
            if name in named:
                named[name].lerp_(value.to(named[name].dtype), call.get("momentum", 0.1))
    weights = named.get("weight"), named.get("bias")
    return [_Normalise.apply(x, *weights, centre, variance, call.get("eps", 1e-5), mean)]


class _Normalise(torch.autograd.Function):
    """Batch norm by statistics of the whole batch. `mean` averages over the ranks that share it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *statistics: Any) -> Tensor:
        centre, variance, ctx.eps, ctx.mean = statistics
        weight, bias = (each if each is None else each.float() for each in (weight, bias))
        ctx.save_for_backward(x, torch.ones_like(centre) if weight is None else weight)
        ctx.statistics = centre, variance
        return F.batch_norm(x, centre, variance, weight, bias, eps=ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        (x, weight), (centre, variance) = ctx.saved_tensors, ctx.statistics
        scale = (variance + ctx.eps).rsqrt()
        of_x, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, centre, variance, centre, scale, False, ctx.eps, [True] * 3
        )
        # That held the statistics fixed. Through them, each element also loses a line in x.
        slope, level = ctx.mean([of_weight, of_bias]) * weight * scale * x.shape[1] / x.numel()
        slope, along = slope * scale, (-1, *[1] * (x.ndim - 2))
        of_x.addcmul_(x, slope.view(along), value=-1).add_((slope * centre - level).view(along))
        found = zip((of_x, of_weight, of_bias), ctx.needs_input_grad, strict=False)
        return *(each if needed else None for each, needed in found), None, None, None, None
