"""Carry a sharding that was chosen for eager ops over to the graph with fused kernels."""

from harness.graph.graph import Graph, Node
from harness.shard.options import (
    Strategies,
    demand_of,
    local_units,
    sharded_as,
    strategies_of,
)
from harness.shard.sharded import Sharded


def fused_like(sharded: Sharded, fused: Graph) -> Sharded:
    """Shard the `fused` graph as `sharded` shards the eager one.

    A region stays fused only if its kernel can take and leave every tensor in the placements that
    its ops did.
    """
    eager = {
        instruction.node.name: (instruction.node, instruction.strategies)
        for instruction in sharded.computes
    }
    chosen: dict[Node, Strategies] = {}
    for node in fused.nodes:
        members = dict(eager[name] for name in node.replaces or [node.name])
        matching = _matching(sharded, node, members) if node.replaces else None
        chosen |= members if matching is None else {node: matching}
    if not any(node.replaces for node in chosen):
        return sharded
    return sharded_as(fused, sharded.mesh, chosen, sharded.placements)


def _matching(sharded: Sharded, node: Node, members: dict[Node, Strategies]) -> Strategies | None:
    """The fused node's strategies that match its members' placements, or None if it has none."""
    taken = {
        name: demand_of(strategies, index)[0]
        for member, strategies in members.items()
        for index, name in enumerate(member.inputs)
    }
    matched, options = [], list(strategies_of(node.instance, [True] * len(node.inputs)))
    for axis in range(len(sharded.mesh.axes)):
        operands = tuple(taken.get(name, sharded.placements[name])[axis] for name in node.inputs)
        outputs = tuple(sharded.placements[name][axis] for name in node.outputs)
        for option in options:
            if (option.operands, option.outputs) == (operands, outputs):
                matched.append(option)
                break
        else:
            return None
    _, divides_evenly = local_units(node.instance, tuple(matched), sharded.mesh.sizes)
    return tuple(matched) if divides_evenly else None
