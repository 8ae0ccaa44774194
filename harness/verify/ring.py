"""Attention over a sequence that is split between ranks.

It moves, keeps and computes what a ring does, but gathers the keys in one collective.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.ops.call import TensorType
from harness.ops.spans import Span
from harness.shard.context import TOKENS
from harness.shard.sharded import Compute, Sharded
from harness.verify.links import Links


class _Run(NamedTuple):
    """Positions of neighbouring queries, and of the keys that any of them sees."""

    queries: range
    keys: range


def folded_axis(sharded: Sharded) -> int | None:
    """The axis of causal attention, if all of its shards can be halved."""
    rings = (
        instruction
        for instruction in sharded.computes
        if instruction.instance.call.op.category == "attention"
    )
    causal = (
        instruction for instruction in rings if Span.of(instruction.node.instance.call).is_causal
    )
    axes = (axis for instruction in causal for axis in instruction.axes_splitting([TOKENS]))
    if (axis := next(axes, None)) is None:
        return None
    dims = ((name, at[axis]) for name, at in sharded.placements.items() if at[axis] >= 0)
    return None if any(sharded.types[name].shape[dim] % 2 for name, dim in dims) else axis


def ring_attention(
    instruction: Compute, _: Any, tensors: list[Tensor], links: Links
) -> list[Tensor]:
    call, (query, key, value) = instruction.node.instance.call, tensors
    span, [axis] = Span.of(call), instruction.axes_splitting([TOKENS])
    runs = list(_runs(span, query.shape[-2], axis, links))
    named = {name: call.get(name) for name in ("dropout_p", "scale", "enable_gqa")}
    given = {name: value for name, value in named.items() if value is not None}
    implied = [_implied(span, run, query) for run in runs]

    def shared(key: Tensor, value: Tensor) -> list[Tensor]:
        """All keys and values, then the masks."""
        masked = (run for run, each in zip(runs, implied, strict=True) if each is None)
        both = links.all_gather(torch.cat([key, value], -1), axis, key.ndim - 2)
        return [both, *(_mask(span, run, key.dtype, key.device) for run in masked)]

    parts = []
    both, *masks = made = shared(key.detach(), value.detach())
    seen = iter(_Seen.apply(key, value, both, runs, axis, links))
    for own, how in zip(query.chunk(len(runs), -2), implied, strict=True):
        how = {"attn_mask": masks.pop(0)} if how is None else how
        parts.append(F.scaled_dot_product_attention(own, next(seen), next(seen), **how, **given))
    return [_Joined.apply(instruction.instance.outputs[0], shared, made, key, value, *parts)]


def _runs(span: Span, shard: int, axis: int, links: Links) -> Iterator[_Run]:
    ranks, own = links.ranks(axis), links.at[axis]
    places = (own, 2 * ranks - 1 - own) if axis == links.folded else (own,)
    length = shard // len(places)
    for place in places:
        queries = range(place * length, (place + 1) * length)
        yield _Run(queries, span.reach(queries, shard * ranks))


def _implied(span: Span, run: _Run, query: Tensor) -> dict[str, Any] | None:
    """Arguments that say what a mask would, so that the kernel can skip what nothing sees."""
    if span.is_local:
        return None
    if not span.is_causal or run.keys == run.queries:
        return {"is_causal": span.is_causal}
    if not query.is_cuda:
        return None
    from torch.nn.attention.bias import causal_lower_right  # which imports the compiler

    return {"attn_mask": causal_lower_right(len(run.queries), len(run.keys))}


def _mask(span: Span, run: _Run, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Additive, so that the kernel saves this very tensor."""
    seen = span.mask(*(torch.arange(each.start, each.stop, device=device) for each in run))
    return torch.full(seen.shape, -inf, dtype=dtype, device=device).masked_fill_(seen, 0)


class _Seen(torch.autograd.Function):
    """Each run's keys and values. Their gradients go home in one collective."""

    @staticmethod
    def forward(
        ctx: Any, key: Tensor, value: Tensor, both: Tensor, *how: Any
    ) -> tuple[Tensor, ...]:
        ctx.runs, ctx.axis, ctx.links = how
        ctx.rows, ctx.widths = both.shape[:-1], [key.shape[-1], value.shape[-1]]
        pair = both.split(ctx.widths, -1)
        return tuple(_rows(each, run.keys).detach() for run in ctx.runs for each in pair)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needed = [at for at in range(2) if ctx.needs_input_grad[at]]
        widths = [ctx.widths[at] for at in needed]
        total = gradients[0].new_zeros(*ctx.rows, sum(widths))
        for at, summed in zip(needed, total.split(widths, -1), strict=True):
            for run, gradient in zip(ctx.runs, gradients[at::2], strict=True):
                _rows(summed, run.keys).add_(gradient)
        own = ctx.links.reduce_scatter(total, ctx.axis, total.ndim - 2)
        found = dict(zip(needed, own.split(widths, -1), strict=True))
        return tuple(map(found.get, range(6)))


class _Joined(torch.autograd.Function):
    """The runs' results as one tensor.

    Until backward, what their kernels saved gives up its memory if it can be had again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        kind: TensorType,
        shared: Callable[[Tensor, Tensor], list[Tensor]],
        made: list[Tensor],
        key: Tensor,
        value: Tensor,
        *parts: Tensor,
    ) -> Tensor:
        joined = key.new_empty_strided(kind.shape, kind.layout)
        for place, part in zip(joined.chunk(len(parts), -2), parts, strict=True):
            place.copy_(part)
        ctx.shared, ctx.count = shared, len(parts)
        ctx.save_for_backward(key, value, joined, *made, *parts)
        for each in (*made, *parts):
            if each.untyped_storage().nbytes() == each.nbytes:  # no kernel has padded it
                each.untyped_storage().resize_(0)
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        key, value, joined, *emptied = ctx.saved_tensors
        again = [*ctx.shared(key, value), *joined.chunk(ctx.count, -2)]
        for each, values in zip(emptied, again, strict=True):
            if not each.untyped_storage().nbytes():
                each.untyped_storage().resize_(each.nbytes)
                each.data.copy_(values)
        return None, None, None, None, None, *gradient.chunk(ctx.count, -2)


def _rows(tensor: Tensor, rows: range) -> Tensor:
    return tensor.narrow(-2, rows.start, len(rows))
