"""What only context parallelism may split, because only it knows a dimension to be the sequence."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from harness.graph.graph import Node
from harness.ops.instance import Instance
from harness.ops.labels import Dims, Labels
from harness.ops.spans import Span
from harness.shard.placement import Collective

TOKENS = "tokens"


def over_tokens(node: Node, dim: int, readers: Iterable[Node]) -> Labels | None:
    """Labels that split its first operand's sequence, which is `dim`, where its own do not.

    Attention becomes a ring. A view may merge the sequence into the batch for a loss, which does
    not care that its rows are then in another order.
    """
    instance, op = node.instance, node.instance.call.op
    if op.category == "attention" and dim == instance.outputs[0].ndim - 2:
        dims = _only(dim, dim + 2)
        return Labels((dims,) * 3, (dims,))
    merges = op.rule == "regroup" and dim == 1 and not instance.labels.operands[0][dim]
    if merges and all(each.instance.call.op.category == "loss" for each in readers):
        rows = _only(0, instance.outputs[0].ndim)
        sizes = dict.fromkeys(instance.labels.sizes, rows)
        return Labels((_only(1, instance.call.operands[0].ndim),), (rows,), sizes=sizes)
    return None


def _only(dim: int, ndim: int) -> Dims:
    return tuple(TOKENS if each == dim else None for each in range(ndim))


def shard_of(instance: Instance, labels: Labels, ranks: int) -> tuple[Instance, int]:
    """The call that one rank makes, and how often."""
    return _shard_of(instance, labels.operands, labels.outputs, tuple(labels.sizes.items()), ranks)


@lru_cache(maxsize=2**12)
def _shard_of(
    instance: Instance,
    operands: tuple[Dims, ...],
    outputs: tuple[Dims, ...],
    sizes: tuple[tuple[str, Dims], ...],
    ranks: int,
) -> tuple[Instance, int]:
    whole = replace(instance, labels=Labels(operands, outputs, sizes=dict(sizes)))
    local, runs = whole.resized({TOKENS: whole.units[TOKENS] // ranks}), 1
    call = local.call
    if call.op.category == "attention":
        runs, arguments = Span.of(call).in_ring(whole.units[TOKENS], ranks)
        call = call.with_args(**arguments)
    return replace(local, call=call, labels=instance.labels), runs


def ring(local: Instance, axis: str, ranks: int) -> tuple[tuple[Collective, ...], ...]:
    """Forward and backward. Keys and values go round both times, and their gradients with them.

    With shards in zigzag order, each step of a causal ring costs one causal call on a shard.
    """
    passed = local.call.operands[1:3]
    size = ranks * sum(each.nbytes for each in passed)
    forward = (Collective("all_gather", axis, size),)
    summed = ranks * sum(each.nbytes for each in passed if each.requires_grad)
    back = (Collective("reduce_scatter", axis, summed),) if summed else ()
    return forward, forward + back if local.has_backward else ()
