"""What can be chosen: each op's strategies on a mesh, and each input's placements."""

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
    """Variables are numbered. Each list here has an entry for each option of its variable."""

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

    def place(self, name: str, kind: TensorType, kept: bool) -> None:
        """An input or a block's carry, which is never a partial sum."""
        mesh, given = self.base.mesh, gradient_of(self.base.placements[name])
        states = (
            (WHOLE, *range(kind.ndim)) if axis in self.free and not kept else (state,)
            for axis, state in enumerate(given)
        )
        found = [
            each
            for each in product(*states)
            if all(size % mesh.parts(each, dim) == 0 for dim, size in enumerate(kind.shape))
            if kind.numel or each == given
        ]
        self.tensors[name] = self._variable(found, given), found

    def close(self, block: Block) -> None:
        self.tensors[block.name] = self.tensors[block.carry if block.count > 1 else block.output]

    def add(self, node: Node) -> None:
        given = self._given[node]
        sums = tuple(
            tuple(
                any(each[axis] == PARTIAL for each in self.tensors[name][1]) for name in node.inputs
            )
            if axis in self.free
            else given[axis]
            for axis in range(len(given))
        )
        found = self._legal(node.instance, sums)
        self.ops[node] = self._following(node, found) or (self._variable(found, given), found)
        variable, options = self.ops[node]
        for index, name in enumerate(node.outputs):
            self.tensors[name] = variable, [outputs_of(each, index) for each in options]

    def _variable(self, options: Sequence[object], start: object) -> int:
        self.sizes.append(len(options))
        self.starts.append(options.index(start) if start in options else 0)
        return len(self.sizes) - 1

    def _following(
        self, node: Node, options: Sequence[Strategies]
    ) -> tuple[int, Sequence[Strategies]] | None:
        """A cheap op joins the op before it, if it can take that one's result however it lies."""
        if not (self.merge and node.inputs and node.instance.call.op.category in MERGED):
            return None
        operands = node.instance.call.operands
        index = max(range(len(operands)), key=lambda each: operands[each].numel)
        if index in node.instance.labels.unread:
            return None
        variable, placements = self.tensors[node.inputs[index]]
        # Where several would do, the one with the fewest partial sums.
        ordered = sorted(options, key=lambda each: -sum(s.operands.count(PARTIAL) for s in each))
        taking = {demand_of(each, index)[0]: each for each in ordered}
        if set(placements) <= taking.keys() and len(set(placements)) > 1:
            return variable, [taking[each] for each in placements]
        return None

    def _strategies(
        self, instance: Instance, axes: tuple[Strategy | tuple[bool, ...], ...]
    ) -> list[Strategies]:
        """An axis is a strategy that is given, or says which operands may be partial sums."""
        each_axis = [
            [axis] if isinstance(axis, Strategy) else list(strategies_of(instance, axis))
            for axis in axes
        ]
        sizes = self.base.mesh.sizes
        return [each for each in product(*each_axis) if local_units(instance, each, sizes)[1]]


def strategies_of(instance: Instance, may_be_partial: Sequence[bool]) -> Iterator[Strategy]:
    """On one axis, whatever its size."""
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
    """What is left of each label on one device, and whether they all divided."""
    units, even = dict(instance.units), True
    for strategy, ranks in zip(strategies, sizes, strict=True):
        if strategy.label:
            units[strategy.label], rest = divmod(units[strategy.label], ranks)
            even = even and not rest
    return units, even


def outputs_of(strategies: Strategies, index: int) -> Placement:
    return tuple(each.outputs[index] for each in strategies)


def demand_of(strategies: Strategies, index: int) -> tuple[Placement, Placement]:
    """How an operand must lie, and how its gradient is left."""
    return (
        tuple(each.operands[index] for each in strategies),
        tuple(each.gradients[index] for each in strategies),
    )


def sharded_as(
    graph: Graph, mesh: Mesh, chosen: Mapping[Node, Strategies], at: Mapping[str, Placement]
) -> Sharded:
    """The `chosen` nodes, in a graph whose shards are written as these placements."""

    def shard(name: str) -> dict[str, int]:
        return {axis: dim for axis, dim in zip(mesh.axes, at[name], strict=True) if dim >= 0}

    blocks = {each.name: replace(each, shard=shard(each.carry)) for each in graph.blocks}

    def block_of(each: Input | Node) -> Block | None:
        return each.block and blocks[each.block.name]

    inputs = tuple(replace(e, shard=shard(e.name), block=block_of(e)) for e in graph.inputs)
    nodes = {replace(node, block=block_of(node)): each for node, each in chosen.items()}
    placed = replace(graph, inputs=inputs, nodes=tuple(nodes), placed=True)
    return propagate(placed, Mesh(mesh.axes, mesh.sizes), nodes)


def shared_memory(nodes: Sequence[Node]) -> set[str]:
    """Tensors whose memory is read by more than one op, under this name or as another view."""
    readers = Counter(name for node in nodes for name in node.inputs)
    found = {name for name, count in readers.items() if count > 1}
    for node in nodes:
        for name, alias in zip(node.outputs, node.instance.aliases, strict=True):
            if alias is not None and (node.inputs[alias] in found or len(node.outputs) > 1):
                found.add(name)
    return found
