"""Attention over a sequence that is split between ranks.

This communicates, saves and computes what ring attention does, but gathers the keys in one
collective.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.ops.call import TensorType
from harness.ops.sinks import attend
from harness.ops.spans import Span
from harness.shard.context import TOKENS
from harness.shard.sharded import Compute, Sharded
from harness.verify.comm import MeshComm


class _QueryBlock(NamedTuple):
    """The positions of consecutive queries, and of the keys that any of them sees."""

    queries: range
    keys: range


def zigzag_axes_of(sharded: Sharded) -> frozenset[int]:
    """The axes that split causal attention, if every shard on them can be halved for zigzag."""
    attentions = (
        instruction
        for instruction in sharded.computes
        if instruction.instance.call.op.category == "attention"
    )
    causal = (
        instruction
        for instruction in attentions
        if Span.of(instruction.node.instance.call).is_causal
    )
    axes = frozenset(axis for attention in causal for axis in attention.axes_splitting([TOKENS]))
    sizes = (
        sharded.types[name].shape[placement[axis]]
        for name, placement in sharded.placements.items()
        for axis in axes
        if placement[axis] >= 0
    )
    return frozenset() if any(size % 2 for size in sizes) else axes


def ring_attention(
    instruction: Compute, _: Any, tensors: list[Tensor], comm: MeshComm
) -> list[Tensor]:
    call, (query, key, value) = instruction.node.instance.call, tensors[:3]
    sinks = tensors[3] if tensors[3:] else None
    span, axes = Span.of(call), instruction.axes_splitting([TOKENS])
    blocks = list(_query_blocks(span, query.shape[-2], axes, comm))
    named = {name: call.get(name) for name in ("dropout_p", "scale", "enable_gqa")}
    options = {name: value for name, value in named.items() if value is not None}
    implied = [
        _mask_free_arguments(span, block, query.is_cuda and sinks is None) for block in blocks
    ]

    def gather(key: Tensor, value: Tensor) -> list[Tensor]:
        """All keys and values, then the masks."""
        masked = (
            block for block, arguments in zip(blocks, implied, strict=True) if arguments is None
        )
        keys_values = torch.cat([key, value], -1)
        for axis in reversed(axes):
            keys_values = comm.all_gather(keys_values, axis, key.ndim - 2)
        return [keys_values, *(_mask(span, block, key.dtype, key.device) for block in masked)]

    parts = []
    keys_values, *masks = gathered = gather(key.detach(), value.detach())
    visible = iter(_VisibleKeys.apply(key, value, keys_values, blocks, axes, comm))
    for queries, masking in zip(query.chunk(len(blocks), -2), implied, strict=True):
        masking = {"attn_mask": masks.pop(0)} if masking is None else masking
        parts.append(attend(queries, next(visible), next(visible), sinks, **masking, **options))
    return [
        _JoinBlocks.apply(instruction.instance.outputs[0], gather, gathered, key, value, *parts)
    ]


def _query_blocks(span: Span, shard: int, axes: list[int], comm: MeshComm) -> Iterator[_QueryBlock]:
    ranks, rank = 1, 0
    for axis in axes:
        ranks, rank = ranks * comm.ranks(axis), rank * comm.ranks(axis) + comm.coordinate[axis]
    positions = (rank, 2 * ranks - 1 - rank) if comm.zigzag_axes else (rank,)
    length = shard // len(positions)
    for position in positions:
        queries = range(position * length, (position + 1) * length)
        yield _QueryBlock(queries, span.reach(queries, shard * ranks))


def _mask_free_arguments(span: Span, block: _QueryBlock, on_cuda: bool) -> dict[str, Any] | None:
    """Arguments that stand for the mask, so that the kernel can skip hidden blocks; or None."""
    if span.is_local:
        return None
    if not span.is_causal or block.keys == block.queries:
        return {"is_causal": span.is_causal}
    if not on_cuda:
        return None
    from torch.nn.attention.bias import causal_lower_right  # which imports the compiler

    return {"attn_mask": causal_lower_right(len(block.queries), len(block.keys))}


def _mask(span: Span, block: _QueryBlock, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The block's mask. It is additive, so that the kernel saves this very tensor."""
    seen = span.mask(*(torch.arange(rows.start, rows.stop, device=device) for rows in block))
    return torch.full(seen.shape, -inf, dtype=dtype, device=device).masked_fill_(seen, 0)


class _VisibleKeys(torch.autograd.Function):
    """The keys and values that each block sees. One reduce-scatter returns their gradients."""

    @staticmethod
    def forward(
        ctx: Any, key: Tensor, value: Tensor, keys_values: Tensor, *settings: Any
    ) -> tuple[Tensor, ...]:
        ctx.blocks, ctx.axes, ctx.comm = settings
        ctx.rows, ctx.widths = keys_values.shape[:-1], [key.shape[-1], value.shape[-1]]
        pair = keys_values.split(ctx.widths, -1)
        return tuple(_rows(tensor, block.keys).detach() for block in ctx.blocks for tensor in pair)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needed = [index for index in range(2) if ctx.needs_input_grad[index]]
        widths = [ctx.widths[index] for index in needed]
        total = gradients[0].new_zeros(*ctx.rows, sum(widths))
        for index, summed in zip(needed, total.split(widths, -1), strict=True):
            for block, gradient in zip(ctx.blocks, gradients[index::2], strict=True):
                _rows(summed, block.keys).add_(gradient)
        for axis in ctx.axes:
            total = ctx.comm.reduce_scatter(total, axis, total.ndim - 2)
        grads = dict(zip(needed, total.split(widths, -1), strict=True))
        return tuple(map(grads.get, range(6)))


class _JoinBlocks(torch.autograd.Function):
    """The blocks' results as one tensor.

    Until backward, it frees the storage of what their kernels saved, where that can be rebuilt.
    """

    @staticmethod
    def forward(
        ctx: Any,
        output_type: TensorType,
        gather: Callable[[Tensor, Tensor], list[Tensor]],
        gathered: list[Tensor],
        key: Tensor,
        value: Tensor,
        *parts: Tensor,
    ) -> Tensor:
        joined = key.new_empty_strided(output_type.shape, output_type.layout)
        for target, part in zip(joined.chunk(len(parts), -2), parts, strict=True):
            target.copy_(part)
        ctx.gather, ctx.count = gather, len(parts)
        ctx.save_for_backward(key, value, joined, *gathered, *parts)
        for tensor in (*gathered, *parts):
            if tensor.untyped_storage().nbytes() == tensor.nbytes:  # no kernel has padded it
                tensor.untyped_storage().resize_(0)
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        key, value, joined, *emptied = ctx.saved_tensors
        rebuilt = [*ctx.gather(key, value), *joined.chunk(ctx.count, -2)]
        for tensor, values in zip(emptied, rebuilt, strict=True):
            if not tensor.untyped_storage().nbytes():
                tensor.untyped_storage().resize_(tensor.nbytes)
                tensor.data.copy_(values)
        return None, None, None, None, None, *gradient.chunk(ctx.count, -2)


def _rows(tensor: Tensor, rows: range) -> Tensor:
    return tensor.narrow(-2, rows.start, len(rows))
