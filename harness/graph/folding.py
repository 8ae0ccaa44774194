"""Fold runs of identical layers into blocks.

Names only propose where layers begin: `model.layers.3.mlp.silu` is in `model.layers.3`. A run is
folded when the calls and their wiring are equal, so the block computes what its layers did.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from harness.graph.graph import Block, Graph, Input, Node

_DEPTHS = 3  # of lists inside lists, as in `stages.2.blocks.5`


@dataclass(frozen=True)
class _Layer:
    path: str  # empty for nodes that cannot be part of a block
    nodes: list[Node]
    form: object = None  # equal for layers that differ only in their weights and in `reads`
    reads: tuple[str, ...] = ()  # from outside, in the order of first use
    weights: tuple[str, ...] = ()
    output: str = ""
    readers: int = 0  # of its output, outside it


def fold(graph: Graph, outputs: Collection[str]) -> Graph:
    """Fold the graph's repeated layers into blocks. `outputs` are the tensors that it returns."""
    for depth in range(_DEPTHS):
        graph, renamed = _fold(graph, list(_runs(_layers(graph, outputs, depth))))
        outputs = [renamed.get(name, name) for name in outputs]
    return graph


def _path(node: Node, depth: int) -> str:
    """The node's layer: its name up to the `depth`-th number, or "" if there is none."""
    parts = node.name.split(".")[:-1]
    numbers = [position for position, part in enumerate(parts) if part.isdecimal()]
    return ".".join(parts[: numbers[depth] + 1]) if numbers[depth:] and not node.block else ""


def _layers(graph: Graph, outputs: Collection[str], depth: int) -> Iterator[_Layer]:
    readers = Counter(name for node in graph.nodes for name in node.inputs)
    readers.update([*outputs, *(block.input for block in graph.blocks)])
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    for path, group in groupby(graph.nodes, lambda node: _path(node, depth)):
        nodes = list(group)
        yield _layer(path, nodes, readers, inputs) if path else _Layer("", nodes)


def _layer(
    path: str, nodes: list[Node], readers: Counter[str], inputs: Mapping[str, Input]
) -> _Layer:
    inside = Counter(name for node in nodes for name in node.inputs)
    made = [name for node in nodes for name in node.outputs]
    leaving = [name for name in made if inside[name] < readers[name]]
    if len(leaving) != 1:
        return _Layer("", nodes)
    weights = tuple(
        name
        for name, count in inside.items()
        if name in inputs and name.startswith(f"{path}.") and count == readers[name]
    )
    places: dict[str, object] = {name: position for position, name in enumerate(made)}
    places |= {name: (name.removeprefix(path), inputs[name].usage) for name in weights}
    reads = tuple(name for name in inside if name not in places)
    places |= {name: -1 - position for position, name in enumerate(reads)}
    calls = [(node.instance.call, [places[name] for name in node.inputs]) for node in nodes]
    [output] = leaving
    form = calls, places[output]
    return _Layer(path, nodes, form, reads, weights, output, readers[output] - inside[output])


def _runs(layers: Iterator[_Layer]) -> Iterator[list[_Layer]]:
    """Group consecutive layers that repeat one another."""
    run: list[_Layer] = []
    for layer in layers:
        carry = _carry(run[-1], layer) if run else None
        if run and (carry is None or (run[1:] and carry != _carry(*run[:2]))):
            yield run
            run = []
        run.append(layer)
    if run:
        yield run


def _carry(before: _Layer, after: _Layer) -> int | None:
    """If `after` repeats `before` on its output, the position of the one read that changes."""
    parent, _, index = before.path.rpartition(".")
    next_parent, _, next_index = after.path.rpartition(".")
    if not before.path or (next_parent, next_index) != (parent, str(int(index) + 1)):
        return None
    if before.form != after.form:
        return None
    changed = [
        position for position, name in enumerate(after.reads) if name != before.reads[position]
    ]
    uses = sum(node.inputs.count(before.output) for node in after.nodes)
    new_reads = [after.reads[position] for position in changed]
    follows = new_reads == [before.output] and uses == before.readers
    return changed[0] if follows else None


def _fold(graph: Graph, runs: list[list[_Layer]]) -> tuple[Graph, dict[str, str]]:
    """The graph with each run as a block, and the new name of each block's result."""
    inputs, types = {tensor.name: tensor for tensor in graph.inputs}, dict(graph.types)
    nodes: list[Node] = []
    renamed: dict[str, str] = {}
    for run in runs:
        first, last = run[0], run[-1]
        name = f"{first.path}-{last.path.rpartition('.')[2]}"
        if len(run) == 1 or name in types:  # a list may be run twice
            nodes += [_reading(node, renamed) for layer in run for node in layer.nodes]
            continue
        source = first.reads[_carry(first, run[1]) or 0]
        local_names = (
            *first.weights,
            *(x for node in first.nodes for x in (node.name, *node.outputs)),
        )
        inner = {old: name + old.removeprefix(first.path) for old in local_names}
        block = Block(name, len(run), renamed.get(source, source), inner[first.output])
        inner[source] = block.carry
        types |= {new: types[old] for old, new in inner.items() if old in types}
        types[name] = types[last.output]
        for weight in first.weights:
            inputs[inner[weight]] = replace(inputs[weight], name=inner[weight], block=block)
        for weight in (weight for layer in run for weight in layer.weights):
            del inputs[weight]
        for node in first.nodes:
            outputs = tuple(inner[output] for output in node.outputs)
            node = _reading(_reading(node, inner), renamed)
            nodes.append(replace(node, name=inner[node.name], outputs=outputs, block=block))
        renamed[last.output] = name
    for block in graph.blocks:  # its nodes hold it already
        object.__setattr__(block, "input", renamed.get(block.input, block.input))
    used = {*inputs, *(name for node in nodes for name in (*node.inputs, *node.outputs))}
    used |= {name for node in nodes if node.block for name in (node.block.name, node.block.carry)}
    types = {name: tensor_type for name, tensor_type in types.items() if name in used}
    return replace(graph, inputs=tuple(inputs.values()), nodes=tuple(nodes), types=types), renamed


def _reading(node: Node, renamed: Mapping[str, str]) -> Node:
    return replace(node, inputs=tuple(renamed.get(name, name) for name in node.inputs))
