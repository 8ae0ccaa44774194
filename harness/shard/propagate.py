"""Carry the inputs' placements through a graph, adding the moves that its ops' strategies need."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from harness.errors import suggest
from harness.graph.graph import Block, Graph, Node
from harness.ops.call import TensorType
from harness.shard.choose import AxisStrategies, Chosen, carry_state, choose_strategies
from harness.shard.local import inner_collectives, local_op
from harness.shard.placement import WHOLE, Mesh, Placement, collectives, gradient_of
from harness.shard.sharded import Compute, Instruction, Move, Segment, Sharded, moved_name
from harness.shard.strategy import Strategy
from harness.spec.source import Problem


def propagate(graph: Graph, mesh: Mesh, given: Chosen | None = None) -> Sharded:
    """The graph as one rank of the mesh runs it. `given` fixes the strategies of its nodes."""
    return sharded_with(graph, mesh, choose_strategies(graph, mesh, given))


def sharded_with(graph: Graph, mesh: Mesh, chosen: Sequence[AxisStrategies]) -> Sharded:
    """The same, with the strategies on each axis chosen already."""
    builder = _ShardedBuilder(graph, mesh)
    strategies = (tuple([axis.by_node[i] for axis in chosen]) for i in range(len(graph.nodes)))
    pairs = zip(graph.nodes, strategies, strict=True)
    for block, members in groupby(pairs, lambda pair: pair[0].block):
        if block:
            builder.add_block(block, list(members))
        else:
            for node, own in members:
                builder.add(node, own)
    builder.close_segment()
    return Sharded(graph, mesh, tuple(builder.segments), builder.placements)


def placement_problems(graph: Graph, mesh: Mesh) -> list[Problem]:
    """What is wrong with the shards that a user wrote."""
    written = [(tensor.key, tensor.type, tensor.shard) for tensor in graph.inputs]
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


class _ShardedBuilder:
    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self.graph, self.mesh = graph, mesh
        self.placements = {
            tensor.name: mesh.place(tensor.type, tensor.shard) for tensor in graph.inputs
        }
        self.segments: list[Segment] = []
        self.instructions: list[Instruction] = []
        self.moved: dict[tuple[str, Placement, Placement], str] = {}

    def close_segment(self, block: Block | None = None, first: str = "", last: str = "") -> None:
        if self.instructions:
            self.segments.append(Segment(tuple(self.instructions), block, first, last))
        self.instructions, self.moved = [], {}

    def add_block(self, block: Block, members: list[tuple[Node, tuple[Strategy, ...]]]) -> None:
        """Every repeat runs the same instructions, so the carry has to end as it began."""
        axes = zip(self.mesh.logical_axes, self.placements[block.input], strict=True)
        carry = tuple(carry_state(self.graph, block, logical, state) for logical, state in axes)
        first = self._move(members[0][0], block.input, carry, carry)
        self.close_segment()
        self.placements[block.carry] = carry
        for node, strategies in members:
            self.add(node, strategies)
        last = block.output
        if self.graph.ends_as_it_began(block):
            last = self._move(members[-1][0], last, carry, carry)
        self.placements[block.name] = self.placements[last]
        self.close_segment(block, first, last)

    def add(self, node: Node, strategies: tuple[Strategy, ...]) -> None:
        instance, call, inputs = node.instance, node.instance.call, list(node.inputs)
        for index, name in enumerate(node.inputs):
            if index not in instance.labels.unread:
                target = tuple([strategy.operands[index] for strategy in strategies])
                gradient = tuple([strategy.gradients[index] for strategy in strategies])
                inputs[index] = self._move(node, name, target, gradient)
        for index, name in enumerate(node.outputs):
            self.placements[name] = tuple([strategy.outputs[index] for strategy in strategies])

        local, runs = local_op(instance, strategies, self.mesh.sizes)
        forward, backward = inner_collectives(self.mesh, local, strategies)
        same_seed: tuple[str, ...] = ()
        if (call.op.random and call.get("training", True)) or call.get("dropout_p"):
            axes = zip(self.mesh.axes, self.mesh.sizes, strategies, strict=True)
            same_seed = tuple(axis for axis, ranks, own in axes if ranks > 1 and not own.label)
        how = local, strategies, same_seed, runs
        self.instructions.append(
            Compute(node, tuple(inputs), node.outputs, forward, backward, *how)
        )

    def _move(self, node: Node, name: str, target: Placement, gradient: Placement) -> str:
        """The tensor in that placement. Readers that want the same one share the move."""
        source, tensor = self.placements[name], self.graph.types[name]
        if not tensor.requires_grad:
            gradient = gradient_of(target)
        if (target, gradient) == (source, gradient_of(source)):
            return name
        if (key := (name, target, gradient)) not in self.moved:
            self.moved[key] = moved = moved_name(name, len(self.placements))
            self.placements[moved] = target
            forward = collectives(self.mesh, tensor, source, target)
            back = collectives(self.mesh, tensor, gradient, gradient_of(source))
            backward = back if tensor.requires_grad else ()
            self.instructions.append(Move(node, (name,), (moved,), forward, backward, gradient))
        return self.moved[key]
