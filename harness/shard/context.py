"""Splits that only context parallelism may make, since only it knows the sequence dimension."""

from dataclasses import replace

from harness.graph.graph import Graph, Node
from harness.ops.instance import Instance
from harness.ops.kinds import kind_of
from harness.ops.labels import Dims, Labels
from harness.shard.placement import Collective

TOKENS = "tokens"


def over_tokens(graph: Graph, node: Node, dim: int, ranks: int) -> Labels | None:
    """Labels that split the sequence, which is `dim` of the first operand, where the op's do not.

    Attention becomes a ring. Views may merge the sequence into the batch for a loss, which does
    not care that its rows are then in another order, if its logits and its labels both are.
    """
    instance = node.instance
    if kind_of(instance).runs_as_ring(instance) and 0 <= dim == instance.outputs[0].ndim - 2:
        return _token_labels(instance, dim, dim)
    if (rows := _merged_rows(node)) and rows[1] % ranks == 0:
        losses = [reader for reader, _ in graph.readers.get(node.outputs[0], [])]
        views = (graph.producers.get(name) for loss in losses for name in loss.inputs[:2])
        for_losses = all(loss.instance.call.op.category == "loss" for loss in losses)
        if losses and for_losses and all(view and _merged_rows(view) == rows for view in views):
            return _token_labels(instance, 1, 0)
    return None


def _merged_rows(node: Node) -> tuple[int, ...] | None:
    """The batch and the sequence, if the node is a view that merges those."""
    if node.instance.call.op.rule != "regroup":
        return None
    rows, merged = node.instance.call.operands[0].shape[:2], node.instance.outputs[0].shape[:1]
    is_apart = len(rows) < 2 or node.instance.labels.operands[0][1]
    return None if is_apart or merged != (rows[0] * rows[1],) else rows


def _token_labels(instance: Instance, operand_dim: int, output_dim: int) -> Labels:
    def tokens_at(dim: int, ndim: int) -> Dims:
        return tuple(TOKENS if index == dim else None for index in range(ndim))

    operands = tuple(tokens_at(operand_dim, tensor.ndim) for tensor in instance.call.operands)
    output = tokens_at(output_dim, instance.outputs[0].ndim)
    return Labels(operands, (output,), sizes=dict.fromkeys(instance.labels.sizes, output))


def token_shard(
    instance: Instance, operand_dim: int, output_dim: int, ranks: int
) -> tuple[Instance, int]:
    """The call that one rank makes on its share of the sequence, and how often."""
    unsharded = replace(instance, labels=_token_labels(instance, operand_dim, output_dim))
    seq = unsharded.units[TOKENS]
    shard = unsharded.resized({TOKENS: seq // ranks})
    call, runs = kind_of(instance).ring_step(shard.call, seq, ranks)
    return replace(shard, call=call, labels=instance.labels), runs


def ring(
    local: Instance, axes: list[tuple[str, int]]
) -> tuple[tuple[Collective, ...], tuple[Collective, ...]]:
    """A ring's collectives over these axes and their ranks, forward and backward.

    Keys and values go round both times, and their gradients with them. With shards in zigzag
    order, each step of a causal ring costs one causal call on a shard.
    """
    passed = [local.call.operands[index] for index in kind_of(local).ring_operands]
    size = sum(tensor.nbytes for tensor in passed)
    gradient_size = sum(tensor.nbytes for tensor in passed if tensor.requires_grad)
    gathers, scatters, ranks = list[Collective](), list[Collective](), 1
    for axis, axis_ranks in reversed(axes):
        ranks *= axis_ranks
        gathers.append(Collective("all_gather", axis, ranks * size))
        if gradient_size:
            scatters.insert(0, Collective("reduce_scatter", axis, ranks * gradient_size))
    return tuple(gathers), (*gathers, *scatters) if local.has_backward else ()
