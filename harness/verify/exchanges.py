"""Ops whose shards are not just the op at a smaller size: they mask rows, or communicate.

Each `Exchange` takes its instruction, the function that computes that instruction's local call, the
local operands and the rank's collectives. It issues the collectives that the instruction lists.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.shard.context import TOKENS
from harness.shard.sharded import Compute
from harness.verify.comm import MeshComm
from harness.verify.ring import ring_attention

Function = Callable[..., Any]
Exchange = Callable[[Compute, Function, list[Tensor], MeshComm], list[Tensor]]


def exchange_for(instruction: Compute) -> Exchange | None:
    """How to run an instruction that needs more than its local call, else None."""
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


def _local_indices(
    indices: Tensor, size: int, axes: list[int], comm: MeshComm
) -> tuple[Tensor, Tensor]:
    """Global indices as local ones, and a mask of those that belong to another rank."""
    local = indices - _shard_number(axes, comm) * size
    return local.clamp(0, size - 1), (local < 0) | (local >= size)


def _shard_number(axes: list[int], comm: MeshComm) -> int:
    number = 0
    for axis in axes:
        number = number * comm.mesh.sizes[axis] + comm.coordinate[axis]
    return number


def _all_reduce(tensor: Tensor, axes: list[int], comm: MeshComm, maximum: bool = False) -> Tensor:
    for axis in axes:
        tensor = comm.all_reduce(tensor, axis, maximum)
    return tensor


def _embedding(
    instruction: Compute, function: Function, tensors: list[Tensor], comm: MeshComm
) -> list[Tensor]:
    local, remote = _local_indices(
        tensors[0], len(tensors[1]), instruction.axes_splitting(["v"]), comm
    )
    args, kwargs = instruction.instance.call.fill([local, tensors[1]])
    return [function(*args, **kwargs).masked_fill_(remote[..., None], 0)]


def _class_loss(
    instruction: Compute, function: Function, tensors: list[Tensor], comm: MeshComm
) -> list[Tensor]:
    """A loss whose classes are sharded.

    The op itself, run on this rank's classes, gives each row's local log-sum-exp.
    """
    call, labels = instruction.instance.call, instruction.instance.labels
    axes, (logits, target) = instruction.axes_splitting(labels.exchanges), tensors
    dim = labels.operands[0].index(instruction.strategies[axes[0]].label)
    local, remote = _local_indices(target, logits.shape[dim], axes, comm)
    logits, picked = PickTargets.apply(logits, dim, local.unsqueeze(dim))
    picked = picked.view(target.shape).float()
    args, kwargs = call.with_args(reduction="none", ignore_index=-100).fill([logits, local])
    log_sum_exp = function(*args, **kwargs).view(target.shape) + picked
    maximum = _all_reduce(log_sum_exp.detach(), axes, comm, maximum=True)
    terms = torch.stack([(log_sum_exp - maximum).exp(), picked.masked_fill(remote, 0)])
    # Every rank goes on with the same sums, so their gradient needs no exchange.
    summed, picked = terms + (_all_reduce(terms.detach(), axes, comm) - terms.detach())
    ignored = target == call.get("ignore_index", -100)
    losses = (maximum + summed.log() - picked).masked_fill(ignored, 0)
    reduction = call.get("reduction", "mean")
    if reduction != "none":
        losses = losses.sum() / ((~ignored).sum() if reduction == "mean" else 1)
    return [losses.to(instruction.instance.outputs[0].dtype)]


def _linear_loss(
    instruction: Compute, function: Function, tensors: list[Tensor], comm: MeshComm
) -> list[Tensor]:
    axes = instruction.axes_splitting(["classes"])
    args, kwargs = instruction.instance.call.fill(tensors)

    def reduce(tensor: Tensor, reduction: str) -> Tensor:
        return _all_reduce(tensor, axes, comm, maximum=reduction == "max")

    first = _shard_number(axes, comm) * len(tensors[1])
    return [function(*args, **kwargs, first_class=first, reduce=reduce)]


class PickTargets(torch.autograd.Function):
    """The logits, and each row's target logit. Backward makes no second logits-sized tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
        ctx.dim, ctx.index = dim, index
        return logits.view_as(logits), logits.gather(dim, index)

    @staticmethod
    def backward(ctx: Any, logits_grad: Tensor, picked_grad: Tensor) -> tuple[Tensor, None, None]:
        return logits_grad.scatter_add_(ctx.dim, ctx.index, picked_grad), None, None


def _batch_norm(
    instruction: Compute, function: Function, tensors: list[Tensor], comm: MeshComm
) -> list[Tensor]:
    call = instruction.instance.call
    axes = instruction.axes_splitting(instruction.instance.labels.exchanges)
    named = dict(zip(call.operand_names, tensors, strict=True))
    x, ranks = tensors[0], torch.Size(map(comm.ranks, axes)).numel()

    if ranks == 1:  # the axes count only micro-batches
        return [call.run(tensors)]

    def mean(values: list[Tensor]) -> Tensor:
        return _all_reduce(torch.stack(values).float(), axes, comm) / ranks

    with torch.no_grad():
        centre, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        centre, square = mean([centre, variance + centre.square()])
        variance, count = (square - centre.square()).clamp_min(0), x.numel() // x.shape[1] * ranks
        unbiased = variance * count / max(count - 1, 1)
        for name, value in (("running_mean", centre), ("running_var", unbiased)):
            if name in named:
                named[name].lerp_(value.to(named[name].dtype), call.get("momentum", 0.1))
    weights = named.get("weight"), named.get("bias")
    return [_SyncBatchNorm.apply(x, *weights, centre, variance, call.get("eps", 1e-5), mean)]


class _SyncBatchNorm(torch.autograd.Function):
    """Batch norm with the whole batch's statistics. `mean` averages over the batch's ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *statistics: Any) -> Tensor:
        centre, variance, ctx.eps, ctx.mean = statistics
        weight, bias = (tensor if tensor is None else tensor.float() for tensor in (weight, bias))
        ctx.save_for_backward(x, torch.ones_like(centre) if weight is None else weight)
        ctx.statistics = centre, variance
        return F.batch_norm(x, centre, variance, weight, bias, eps=ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        (x, weight), (centre, variance) = ctx.saved_tensors, ctx.statistics
        scale = (variance + ctx.eps).rsqrt()
        x_grad, weight_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, centre, variance, centre, scale, False, ctx.eps, [True] * 3
        )
        # That call held the statistics fixed. Their own gradient subtracts a term linear in x.
        slope, intercept = (
            ctx.mean([weight_grad, bias_grad]) * weight * scale * x.shape[1] / x.numel()
        )
        slope, per_channel = slope * scale, (-1, *[1] * (x.ndim - 2))
        x_grad.addcmul_(x, slope.view(per_channel), value=-1).add_(
            (slope * centre - intercept).view(per_channel)
        )
        grads = zip((x_grad, weight_grad, bias_grad), ctx.needs_input_grad, strict=False)
        return *(grad if needed else None for grad, needed in grads), None, None, None, None
