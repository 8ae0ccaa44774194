"""Carry the inputs' placements through a graph, moving as few bytes as each op allows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from math import prod

from harness.errors import suggest
from harness.graph.graph import CONTEXT, Block, Graph, Node
from harness.ops.call import TensorType
from harness.ops.instance import Instance
from harness.ops.labels import Labels
from harness.shard.context import TOKENS, over_tokens, ring, shard_of
from harness.shard.gradients import Chosen, summed_late
from harness.shard.placement import (
    PARTIAL,
    WHOLE,
    Collective,
    Mesh,
    Placement,
    collectives,
    gradient_of,
)
from harness.shard.sharded import Compute, Move, Segment, Sharded, Step
from harness.shard.strategy import Strategy, continuing, split
from harness.spec.source import Problem


def propagate(
    graph: Graph,
    mesh: Mesh,
    roles: Mapping[str, str | tuple[str, ...]] | None = None,
    chosen: Chosen | None = None,
) -> Sharded:
    """`roles` gives the mesh axes of each name in the graph's shards; by default, that name.

    `chosen` fixes the strategies of the nodes that it holds.
    """
    roles = {axis: axis for axis in mesh.axes} if roles is None else roles
    axes = {name: (each,) if isinstance(each, str) else each for name, each in roles.items()}
    state = _State(graph, mesh, axes, chosen or {})
    for block, group in groupby(graph.nodes, lambda node: node.block):
        nodes = list(group)
        if block:
            state.add_block(block, nodes)
        else:
            for node in nodes:
                state.add(node)
    state.close()
    if chosen is None and (better := summed_late(graph, state.chosen)) != state.chosen:
        return propagate(graph, mesh, roles, better)
    types = {name: mesh.local(state.types[name], at) for name, at in state.placements.items()}
    return Sharded(graph, mesh, tuple(state.segments), state.placements, types)


def placement_problems(graph: Graph, mesh: Mesh) -> list[Problem]:
    """What is wrong with the shards that a user wrote."""
    written = [(each.key, each.type, each.shard) for each in graph.inputs]
    written += [(b.key, graph.types[b.carry], b.shard or {}) for b in graph.blocks]
    found = ((key, _misplaced(kind, shard, mesh)) for key, kind, shard in written)
    return [Problem(("model", *key), *why) for key, why in found if why]


def _misplaced(kind: TensorType, shard: Mapping[str, int], mesh: Mesh) -> tuple[str, str] | None:
    for axis, dim in shard.items():
        if axis not in mesh.axes:
            remedy = f"Declare it: [mesh] axes = {{ {axis} = 2 }}."
            return f"no mesh axis {axis!r}.", suggest(axis, mesh.axes) if mesh.axes else remedy
        if not -kind.ndim <= dim < kind.ndim:
            return f"{kind} has no dimension {dim}.", "Dimensions count from 0."
    placement = tuple(shard[axis] % kind.ndim if axis in shard else WHOLE for axis in mesh.axes)
    for dim, size in enumerate(kind.shape):
        if size % (parts := mesh.parts(placement, dim)):
            cause = f"dimension {dim} of {kind} does not divide into {parts} equal shards."
            return cause, f"Shard it over fewer devices, or make it a multiple of {parts}."
    return None


class _State:
    def __init__(
        self, graph: Graph, mesh: Mesh, roles: Mapping[str, tuple[str, ...]], chosen: Chosen
    ) -> None:
        self.graph, self.mesh, self.roles, self.chosen = graph, mesh, roles, dict(chosen)
        self.context = () if graph.placed else roles.get(CONTEXT, ())
        self.types = dict(graph.types)  # global
        self.placements = {each.name: self._place(each.type, each.shard) for each in graph.inputs}
        self.weights = {each.name for each in graph.parameters}
        self.segments: list[Segment] = []
        self.steps: list[Step] = []
        self.moved: dict[tuple[str, Placement, Placement], str] = {}

    def close(self, block: Block | None = None, first: str = "", last: str = "") -> None:
        if self.steps:
            self.segments.append(Segment(tuple(self.steps), block, first, last))
        self.steps, self.moved = [], {}

    def add_block(self, block: Block, nodes: list[Node]) -> None:
        """Every repeat runs the same steps, so the carry has to end as it began."""
        carry = gradient_of(self.placements[block.input])
        if block.shard is not None:
            carry = self._place(self.types[block.carry], block.shard)
        first = self._move(nodes[0], block.input, carry, carry)
        self.close()
        self.placements[block.carry] = carry
        for node in nodes:
            self.add(node)
        last = block.output
        if block.count > 1:
            last = self._move(nodes[-1], last, carry, carry)
        self.placements[block.name] = self.placements[last]
        self.close(block, first, last)

    def add(self, node: Node) -> None:
        instance = node.instance
        units, chosen, tokens = dict(instance.units), [], None
        for axis, (name, ranks) in enumerate(zip(self.mesh.axes, self.mesh.sizes, strict=True)):
            if name in self.context and (labels := self._over_tokens(node, axis)):
                chosen.append(split(replace(instance, labels=labels), TOKENS))
                tokens = labels, name, ranks
                continue
            given = self.chosen.get(node)
            chosen.append(strategy := given[axis] if given else self._choose(node, axis, units))
            if strategy.label:
                units[strategy.label] //= ranks
        self.chosen[node] = tuple(chosen)
        inputs = tuple(
            name
            if index in instance.labels.unread
            else self._move(
                node,
                name,
                tuple(each.operands[index] for each in chosen),
                tuple(each.gradients[index] for each in chosen),
            )
            for index, name in enumerate(node.inputs)
        )
        for index, name in enumerate(node.outputs):
            self.placements[name] = tuple(each.outputs[index] for each in chosen)

        local, call = instance.resized(units), instance.call
        local, runs = shard_of(local, tokens[0], tokens[2]) if tokens else (local, 1)
        by_axis = list(zip(self.mesh.axes, self.mesh.sizes, chosen, strict=True))
        forward, backward = exchanges(self.mesh, local, chosen)
        draws = (call.op.random and call.get("training", True)) or call.get("dropout_p")
        seeded = tuple(axis for axis, n, each in by_axis if draws and n > 1 and not each.label)
        if tokens and call.op.category == "attention":
            forward, backward = ring(local, *tokens[1:])
        how = local, tuple(chosen), seeded, runs
        self.steps.append(Compute(node, inputs, node.outputs, forward, backward, *how))

    def _place(self, kind: TensorType, shard: Mapping[str, int]) -> Placement:
        dims = {axis: dim for name, dim in shard.items() for axis in self.roles.get(name, ())}
        return tuple(dims[axis] % kind.ndim if axis in dims else WHOLE for axis in self.mesh.axes)

    def _over_tokens(self, node: Node, axis: int) -> Labels | None:
        if not node.inputs or (dim := self.placements[node.inputs[0]][axis]) < 0:
            return None
        readers = (each for each in self.graph.nodes if node.outputs[0] in each.inputs)
        return over_tokens(node, dim, readers)

    def _choose(self, node: Node, axis: int, units: Mapping[str, int]) -> Strategy:
        states = tuple(self.placements[name][axis] for name in node.inputs)
        ranks, scattered = self.mesh.sizes[axis], states
        if node.block and PARTIAL in states:
            # A sum that is shaped like the carry may be scattered like it, for half the traffic.
            carry = node.block.carry
            scattered = tuple(
                self.placements[carry][axis]
                if state == PARTIAL and self.types[name].shape == self.types[carry].shape
                else state
                for name, state in zip(node.inputs, states, strict=True)
            )
        weights = tuple(name in self.weights for name in node.inputs)
        divisible = tuple(label for label, count in units.items() if count % ranks == 0)
        return _cheapest(node.instance, states, scattered, weights, ranks, divisible)

    def _move(self, node: Node, name: str, target: Placement, gradient: Placement) -> str:
        """The tensor in that placement. Readers that want the same one share the move."""
        source, kind = self.placements[name], self.types[name]
        if not kind.requires_grad:
            gradient = gradient_of(target)
        if (target, gradient) == (source, gradient_of(source)):
            return name
        if (key := (name, target, gradient)) not in self.moved:
            self.moved[key] = moved = f"{name}\0{len(self.placements)}"  # no spec can write this
            self.placements[moved], self.types[moved] = target, kind
            forward = collectives(self.mesh, kind, source, target)
            back = collectives(self.mesh, kind, gradient, gradient_of(source))
            backward = back if kind.requires_grad else ()
            self.steps.append(Move(node, (name,), (moved,), forward, backward, gradient))
        return self.moved[key]


def exchanges(
    mesh: Mesh, local: Instance, strategies: Sequence[Strategy]
) -> tuple[tuple[Collective, ...], tuple[Collective, ...]]:
    """The statistics that an op's shards swap, forward and backward."""
    forward = tuple(
        Collective("all_reduce", axis, _exchanged_bytes(local, each.label))
        for axis, ranks, each in zip(mesh.axes, mesh.sizes, strategies, strict=True)
        if ranks > 1 and each.label in local.labels.exchanges
    )
    # Batch norm's backward needs two sums over the batch as well; a loss's needs nothing.
    return forward, forward if local.call.op.category == "batchnorm" and local.has_backward else ()


@lru_cache(maxsize=2**16)  # layouts ask the same of most ops
def _cheapest(
    instance: Instance,
    states: tuple[int, ...],
    scattered: tuple[int, ...],
    weights: tuple[bool, ...],
    ranks: int,
    divisible: tuple[str, ...],
) -> Strategy:
    """Weights stay where they were put, if the op can run so. Then the least traffic wins."""

    def cost(strategy: Strategy) -> tuple[float, float]:
        moved, operands = [0.0, 0.0], instance.call.operands
        for kind, weight, before, after in zip(
            operands, weights, states, strategy.operands, strict=True
        ):
            if before not in (WHOLE, after):
                # Against an all-gather: an all-reduce moves twice, an all-to-all one shard.
                share = {(True, True): 2, (False, False): 1 / ranks}
                moved[not weight] += share.get((before == PARTIAL, after == WHOLE), 1) * kind.nbytes
        return moved[0], moved[1]

    units = dict.fromkeys(divisible, ranks)
    ways = dict.fromkeys((states, scattered))
    options = [each for way in ways for each in continuing(instance, way, ranks, units)]
    if instance.call.in_place:  # other views of that memory keep their placement
        options = [each for each in options if each.operands[0] == states[0]] or options
    return min(options, key=cost)


def _exchanged_bytes(local: Instance, label: str | None) -> int:
    labels = local.labels
    dims = zip(labels.operands[0], local.call.operands[0].shape, strict=True)
    indices = prod(size for each, size in dims if each and each in labels.exchanged_over)
    return 4 * labels.exchanges[label or ""] * indices
