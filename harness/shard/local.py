"""An op as one rank runs it, and the collectives inside it."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from harness.ops.instance import Instance
from harness.ops.kinds import kind_of
from harness.shard.context import TOKENS, ring, token_shard
from harness.shard.placement import Collective, Mesh
from harness.shard.strategy import Strategy


def local_op(
    instance: Instance, strategies: Sequence[Strategy], sizes: Sequence[int]
) -> tuple[Instance, int]:
    """The op at one rank's shapes, on a mesh of these sizes, and how often the rank runs it."""
    parts: dict[str, int] = {}
    token_dims = None
    for strategy, ranks in zip(strategies, sizes, strict=True):
        if label := strategy.label:
            parts[label] = parts.get(label, 1) * ranks
            if label == TOKENS:
                token_dims = strategy.operands[0], strategy.outputs[0]
    return _divided(instance, tuple(parts.items()), token_dims)


@lru_cache(maxsize=2**16)  # layouts share most of their shards
def _divided(
    instance: Instance, parts: tuple[tuple[str, int], ...], token_dims: tuple[int, int] | None
) -> tuple[Instance, int]:
    by_label = dict(parts)
    units = {label: count // by_label.get(label, 1) for label, count in instance.units.items()}
    local = instance.resized(units)
    return token_shard(local, *token_dims, by_label[TOKENS]) if token_dims else (local, 1)


def inner_collectives(
    mesh: Mesh, local: Instance, strategies: Sequence[Strategy]
) -> tuple[tuple[Collective, ...], tuple[Collective, ...]]:
    """What an op's shards exchange while it runs, forward and backward: a ring, or statistics."""
    axes = list(zip(mesh.axes, mesh.sizes, strategies, strict=True))
    ring_axes = [(axis, ranks) for axis, ranks, strategy in axes if strategy.label == TOKENS]
    if ring_axes and kind_of(local).ring_operands:
        return ring(local, ring_axes)
    forward = tuple(
        Collective("all_reduce", axis, _statistics_bytes(local, strategy.label))
        for axis, ranks, strategy in axes
        if ranks > 1 and strategy.label in local.labels.exchanges
    )
    # Batch norm's backward needs two sums over the batch as well; a loss's needs nothing.
    return forward, forward if local.call.op.category == "batchnorm" and local.has_backward else ()


def _statistics_bytes(local: Instance, label: str | None) -> int:
    labels = local.labels
    dims = zip(labels.operands[0], local.call.operands[0].shape, strict=True)
    indices = prod(size for name, size in dims if name and name in labels.exchanged_over)
    return 4 * labels.exchanges[label or ""] * indices
