"""Choose each op's strategy, one mesh axis at a time, moving as few bytes as the op allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from math import gcd, prod

from harness.graph.graph import CONTEXT, ULYSSES, Block, Graph, Node
from harness.ops.instance import Instance
from harness.shard.context import TOKENS, over_tokens
from harness.shard.gradients import summed_late
from harness.shard.placement import PARTIAL, WHOLE, Mesh, state_on
from harness.shard.strategy import Strategy, continuing, split

Chosen = Mapping[Node, tuple[Strategy, ...]]  # a strategy for each mesh axis
Units = Mapping[str, int]  # for each of an op's labels, the most parts that it can still split into


@dataclass(frozen=True, eq=False)
class AxisStrategies:
    """Each node's strategy on one mesh axis. Equal ones are one object, so they compare quickly."""

    by_node: tuple[Strategy, ...]


_interned = lru_cache(maxsize=2**10)(AxisStrategies)


def choose_strategies(
    graph: Graph, mesh: Mesh, given: Chosen | None = None
) -> tuple[AxisStrategies, ...]:
    """The strategies on each axis of the mesh. Nodes that are in `given` keep theirs.

    Axes affect each other only where they split the same label, and it does not divide by all of
    them. So each is first chosen alone, which layouts then share.
    """
    axes = list(zip(mesh.logical_axes, mesh.sizes, strict=True))
    if given is None:
        alone = tuple(_chosen_alone(graph, logical, ranks) for logical, ranks in axes)
        shared = _shared_labels(graph, alone).items()
        if all(units % prod(mesh.sizes[axis] for axis in on) == 0 for on, units in shared):
            return alone
    left, found = [dict(node.instance.units) for node in graph.nodes], []
    for axis, (logical, ranks) in enumerate(axes):
        fixed = None if given is None else {node: own[axis] for node, own in given.items()}
        found.append(chosen := _choose_on_axis(graph, logical, ranks, left, fixed))
        for units, strategy in zip(left, chosen.by_node, strict=True):
            if strategy.label and strategy.label != TOKENS:
                units[strategy.label] //= ranks
    return tuple(found)


@lru_cache(maxsize=2**12)
def _chosen_alone(graph: Graph, logical: tuple[str, ...], ranks: int) -> AxisStrategies:
    return _choose_on_axis(graph, logical, ranks, [node.instance.units for node in graph.nodes])


@lru_cache(maxsize=2**12)
def _shared_labels(graph: Graph, chosen: tuple[AxisStrategies, ...]) -> dict[tuple[int, ...], int]:
    """For each set of axes that split one label together, the most parts that they can make."""
    found: dict[tuple[int, ...], int] = {}
    for index, label, axes in _labels_on_several_axes(chosen):
        found[axes] = gcd(found.get(axes, 0), graph.nodes[index].instance.units[label])
    return found


@lru_cache(maxsize=2**10)
def _labels_on_several_axes(
    chosen: tuple[AxisStrategies, ...],
) -> list[tuple[int, str, tuple[int, ...]]]:
    """The node's index, the label and the axes."""
    found = []
    for index, strategies in enumerate(zip(*(axis.by_node for axis in chosen), strict=True)):
        labels = [strategy.label for strategy in strategies]
        for label in set(labels):
            if label and label != TOKENS and labels.count(label) > 1:
                found.append((index, label, tuple(a for a, on in enumerate(labels) if on == label)))
    return found


def _choose_on_axis(
    graph: Graph,
    logical: tuple[str, ...],
    ranks: int,
    units: Sequence[Units],
    given: Mapping[Node, Strategy] | None = None,
) -> AxisStrategies:
    """`logical` are the names in the graph's shards that stand for this axis."""
    types, weights = graph.types, {weight.name for weight in graph.parameters}
    states = {tensor.name: state_on(logical, tensor.type, tensor.shard) for tensor in graph.inputs}
    is_context = CONTEXT in logical and not graph.placed
    chosen: dict[Node, Strategy] = {}
    returned: dict[str, int] = {}  # results that go back to shards of the sequence

    def choose(node: Node, units: Units) -> Strategy:
        held = scattered = tuple([states[name] for name in node.inputs])
        if is_context and held and (labels := over_tokens(graph, node, held[0], ranks)):
            heads = node.instance.labels.outputs[0][-3] if node.role == "mixer" else None
            if ULYSSES in logical and heads and units[heads] % ranks == 0:
                returned[node.outputs[0]] = held[0]
                return split(node.instance, heads)
            return split(replace(node.instance, labels=labels), TOKENS)
        if given and node in given:
            return given[node]
        if node.block and PARTIAL in held:
            # A sum that is shaped like the carry may be scattered like it, for half the bytes.
            carry = node.block.carry
            scattered = tuple(
                states[carry]
                if state == PARTIAL and types[name].shape == types[carry].shape
                else state
                for name, state in zip(node.inputs, held, strict=True)
            )
        is_weight = tuple([name in weights for name in node.inputs])
        divisible = tuple([label for label, count in units.items() if count % ranks == 0])
        if node.shard and {*held} == {WHOLE} and not node.replaces:
            dim = state_on(logical, types[node.outputs[0]], node.shard)
            label = node.instance.labels.outputs[0][dim] if dim >= 0 else None
            if label in divisible:
                return split(node.instance, label)
        return _cheapest(node.instance, held, scattered, is_weight, ranks, divisible)

    for block, members in groupby(zip(graph.nodes, units, strict=True), lambda pair: pair[0].block):
        if block:
            states[block.carry] = carry_state(graph, block, logical, states[block.input])
        for node, own in members:
            chosen[node] = strategy = choose(node, own)
            states.update(zip(node.outputs, strategy.outputs, strict=True))
            states.update(returned)
        if block:
            states[block.name] = states[
                block.carry if graph.ends_as_it_began(block) else block.output
            ]
    return _interned(tuple((summed_late(graph, chosen) if given is None else chosen).values()))


def carry_state(graph: Graph, block: Block, logical: tuple[str, ...], of_input: int) -> int:
    """How the tensor that passes between a block's repeats lies on one axis."""
    if block.shard is None:
        return WHOLE if of_input == PARTIAL else of_input
    return state_on(logical, graph.types[block.carry], block.shard)


@lru_cache(maxsize=2**16)  # layouts ask the same of most ops
def _cheapest(
    instance: Instance,
    states: tuple[int, ...],
    scattered: tuple[int, ...],
    is_weight: tuple[bool, ...],
    ranks: int,
    divisible: tuple[str, ...],
) -> Strategy:
    """The strategy that moves the fewest bytes of weights, and then of other operands."""

    def moved_bytes(strategy: Strategy) -> tuple[float, float]:
        """Of the weights, and of the other operands."""
        moved = [0.0, 0.0]
        for tensor, weight, before, after in zip(
            instance.call.operands, is_weight, states, strategy.operands, strict=True
        ):
            if before not in (WHOLE, after):
                # Against an all-gather: an all-reduce moves twice, an all-to-all one shard.
                shares = {(True, True): 2, (False, False): 1 / ranks}
                moved[not weight] += (
                    shares.get((before == PARTIAL, after == WHOLE), 1) * tensor.nbytes
                )
        return moved[0], moved[1]

    units = dict.fromkeys(divisible, ranks)
    starts = dict.fromkeys((states, scattered))
    options = [option for start in starts for option in continuing(instance, start, ranks, units)]
    if instance.call.in_place:  # other views of that memory keep their placement
        options = [option for option in options if option.operands[0] == states[0]] or options
    return min(options, key=moved_bytes)
