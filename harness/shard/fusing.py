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
    """A region is fused only if its kernel takes and leaves every tensor as its ops did."""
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
    taken = {
        name: demand_of(strategies, index)[0]
        for member, strategies in members.items()
        for index, name in enumerate(member.inputs)
    }
    found, options = [], list(strategies_of(node.instance, [True] * len(node.inputs)))
    for axis in range(len(sharded.mesh.axes)):
        operands = tuple(taken.get(name, sharded.placements[name])[axis] for name in node.inputs)
        outputs = tuple(sharded.placements[name][axis] for name in node.outputs)
        found += [each for each in options if (each.operands, each.outputs) == (operands, outputs)][
            :1
        ]
    whole = len(found) == len(sharded.mesh.axes)
    return (
        tuple(found)
        if whole and local_units(node.instance, tuple(found), sharded.mesh.sizes)[1]
        else None
    )
