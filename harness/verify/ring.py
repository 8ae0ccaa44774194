"""Attention over a sequence that is split between ranks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from harness.ops.spans import Span
from harness.shard.context import TOKENS
from harness.shard.sharded import Compute
from harness.verify.links import Links


def ring_attention(step: Compute, _: Any, tensors: list[Tensor], links: Links) -> list[Tensor]:
    """It moves and keeps what a ring does, but takes all of its steps in one masked call."""
    call, axis = step.node.instance.call, [each.label for each in step.strategies].index(TOKENS)

    def attend(query: Tensor, *passed: Tensor) -> Tensor:
        key, value = (_Gathered.apply(each, axis, links) for each in passed)
        keys = torch.arange(key.shape[-2], device=key.device)
        queries = keys.chunk(links.ranks(axis))[links.at[axis]]
        mask = Span.of(call).mask(queries, keys)
        named = {name: call.get(name) for name in ("dropout_p", "scale", "enable_gqa")}
        given = {name: value for name, value in named.items() if value is not None}
        return F.scaled_dot_product_attention(query, key, value, mask, **given)

    return [checkpoint(attend, *tensors, use_reentrant=False)]


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: int, links: Links) -> Tensor:
        ctx.axis, ctx.links = axis, links
        return links.all_gather(tensor, axis, tensor.ndim - 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.links.reduce_scatter(gradient, ctx.axis, gradient.ndim - 2), None, None
