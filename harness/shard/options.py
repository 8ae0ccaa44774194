"""The choices of per-op sharding: each op's strategies on a mesh, and each input's placements."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product

from harness.graph.graph import Block, Graph, Input, Node
from harness.ops.call import TensorType
from harness.ops.instance import Instance
from harness.shard.placement import PARTIAL, WHOLE, Mesh, Placement, gradient_of
from harness.shard.propagate import propagate
from harness.shard.sharded import Sharded
from harness.shard.strategy import Strategy, passing, replicated, split

Strategies = tuple[Strategy, ...]  # one for each mesh axis
MERGED = ("elementwise", "broadcast", "reshape", "transfer")


@dataclass
class Options:
    """The variables of the per-op search, which are numbered, and the options of each.

    `starts` and `sizes` give each variable's first option and its number of options. `ops` and
    `tensors` give a variable's number, with an entry for each of its options.
    """

    base: Sharded  # decides the axes that are not free, and is where the search starts
    free: Collection[int]
    merge: bool
    starts: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    ops: dict[Node, tuple[int, Sequence[Strategies]]] = field(default_factory=dict)
    tensors: dict[str, tuple[int, Sequence[Placement]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._given = {
            instruction.node: instruction.strategies for instruction in self.base.computes
        }
        self._legal = cache(self._strategies)

    def place(self, name: str, tensor: TensorType, kept: bool) -> None:
        """Add a variable for an input or a block's carry, which is never a partial sum."""
        mesh, given = self.base.mesh, gradient_of(self.base.placements[name])
        states = (
            (WHOLE, *range(tensor.ndim)) if axis in self.free and not kept else (state,)
            for axis, state in enumerate(given)
        )
        placements = [
            placement
            for placement in product(*states)
            if all(size % mesh.parts(placement, dim) == 0 for dim, size in enumerate(tensor.shape))
            if tensor.numel or placement == given
        ]
        self.tensors[name] = self._variable(placements, given), placements

    def close(self, block: Block) -> None:
        """Give a block's result the variable of its carry or, if it runs once, of its output."""
        loops = self.base.graph.ends_as_it_began(block)
        self.tensors[block.name] = self.tensors[block.carry if loops else block.output]

    def add(self, node: Node) -> None:
        """Add an op, with a variable of its own unless it can share its producer's."""
        given = self._given[node]
        sums = tuple(
            tuple(
                any(placement[axis] == PARTIAL for placement in self.tensors[name][1])
                for name in node.inputs
            )
            if axis in self.free
            else given[axis]
            for axis in range(len(given))
        )
        legal = self._legal(node.instance, sums)
        self.ops[node] = self._following(node, legal) or (self._variable(legal, given), legal)
        variable, options = self.ops[node]
        for index, name in enumerate(node.outputs):
            self.tensors[name] = variable, [outputs_of(option, index) for option in options]

    def _variable(self, options: Sequence[object], start: object) -> int:
        self.sizes.append(len(options))
        self.starts.append(options.index(start) if start in options else 0)
        return len(self.sizes) - 1

    def _following(
        self, node: Node, options: Sequence[Strategies]
    ) -> tuple[int, Sequence[Strategies]] | None:
        """Let a cheap op share its producer's variable, if it accepts all that one's placements."""
        if not (self.merge and node.inputs and node.instance.call.op.category in MERGED):
            return None
        operands = node.instance.call.operands
        index = max(range(len(operands)), key=lambda position: operands[position].numel)
        if index in node.instance.labels.unread:
            return None
        variable, placements = self.tensors[node.inputs[index]]
        # Where several would do, the one with the fewest partial sums.
        ordered = sorted(
            options,
            key=lambda option: -sum(strategy.operands.count(PARTIAL) for strategy in option),
        )
        by_placement = {demand_of(option, index)[0]: option for option in ordered}
        if set(placements) <= by_placement.keys() and len(set(placements)) > 1:
            return variable, [by_placement[placement] for placement in placements]
        return None

    def _strategies(
        self, instance: Instance, axes: tuple[Strategy | tuple[bool, ...], ...]
    ) -> list[Strategies]:
        """The op's strategies on the whole mesh that divide its sizes evenly.

        Each of `axes` is either a fixed strategy, or says which operands may be partial sums.
        """
        by_axis = [
            [axis] if isinstance(axis, Strategy) else list(strategies_of(instance, axis))
            for axis in axes
        ]
        sizes = self.base.mesh.sizes
        return [option for option in product(*by_axis) if local_units(instance, option, sizes)[1]]


def strategies_of(instance: Instance, may_be_partial: Sequence[bool]) -> Iterator[Strategy]:
    """Every strategy of an op on one mesh axis, whatever that axis's size."""
    labels, count = instance.labels, len(instance.call.operands)
    yield replicated(instance)
    read = (dims for index, dims in enumerate(labels.operands) if index not in labels.unread)
    for label in dict.fromkeys(label for dims in read for label in dims if label):
        if instance.units.get(label, 1) > 1 and label not in labels.whole:
            yield split(instance, label)
    alone = [tuple(i == j for j in range(count)) for i in range(count) if may_be_partial[i]]
    for partial in dict.fromkeys([*alone, (True,) * count] if alone else ()):
        if through := passing(instance, partial):
            yield through


def local_units(
    instance: Instance, strategies: Strategies, sizes: Sequence[int]
) -> tuple[Mapping[str, int], bool]:
    """Each label's size on one device, and whether every split was even."""
    units, even = dict(instance.units), True
    for strategy, ranks in zip(strategies, sizes, strict=True):
        if strategy.label:
            units[strategy.label], rest = divmod(units[strategy.label], ranks)
            even = even and not rest
    return units, even


def outputs_of(strategies: Strategies, index: int) -> Placement:
    return tuple(strategy.outputs[index] for strategy in strategies)


def demand_of(strategies: Strategies, index: int) -> tuple[Placement, Placement]:
    """The placement that operand `index` must have, and the one that its gradient is left in."""
    return (
        tuple(strategy.operands[index] for strategy in strategies),
        tuple(strategy.gradients[index] for strategy in strategies),
    )


def sharded_as(
    graph: Graph, mesh: Mesh, chosen: Mapping[Node, Strategies], placements: Mapping[str, Placement]
) -> Sharded:
    """Shard the `chosen` nodes by their strategies, with inputs and carries at `placements`."""

    def shard(name: str) -> dict[str, int]:
        return {
            axis: dim for axis, dim in zip(mesh.axes, placements[name], strict=True) if dim >= 0
        }

    blocks = {block.name: replace(block, shard=shard(block.carry)) for block in graph.blocks}

    def block_of(member: Input | Node) -> Block | None:
        return member.block and blocks[member.block.name]

    inputs = tuple(
        replace(tensor, shard=shard(tensor.name), block=block_of(tensor)) for tensor in graph.inputs
    )
    nodes = {replace(node, block=block_of(node)): strategies for node, strategies in chosen.items()}
    placed = replace(graph, inputs=inputs, nodes=tuple(nodes), placed=True)
    return propagate(placed, Mesh(mesh.axes, mesh.sizes), nodes)


def shared_memory(nodes: Sequence[Node]) -> set[str]:
    """Tensors whose memory is read by more than one op, under this name or as another view."""
    readers = Counter(name for node in nodes for name in node.inputs)
    shared = {name for name, count in readers.items() if count > 1}
    for node in nodes:
        for name, alias in zip(node.outputs, node.instance.aliases, strict=True):
            if alias is not None and (node.inputs[alias] in shared or len(node.outputs) > 1):
                shared.add(name)
    return shared
