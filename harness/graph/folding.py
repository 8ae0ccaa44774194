"""Fold a model's layers into blocks, one for each kind of layer.

Names only propose where layers begin: `model.layers.3.mlp.silu` is in `model.layers.3`. Layers are
of one kind when their calls and their wiring are equal, but for fractions that change no cost. A
block has those of its first layer.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

from harness.graph.graph import Block, Graph, Input, Node, block_name
from harness.ops.call import TensorType

_DEPTHS = 3  # of lists inside lists, as in `stages.2.blocks.5`
MIXING = ("attention", "scan", "softmax")  # the categories of op that mix a sequence's tokens


@dataclass(frozen=True)
class _Layer:
    path: str  # empty for nodes that cannot be part of a block
    nodes: list[Node]
    form: object = None  # equal for layers that differ only in their weights and in `reads`
    reads: tuple[str, ...] = ()  # from outside, in the order of first use
    weights: tuple[str, ...] = ()
    output: str = ""
    readers: int = 0  # of its output, outside it
    carry: str = ""  # the one of `reads` that the layer before it made

    @property
    def kind(self) -> object:
        return self.form, tuple(None if name == self.carry else name for name in self.reads)


def fold(graph: Graph) -> Graph:
    """The graph with its layers in blocks. Of a transformer's, even one that has no equal."""
    position = {node.name: place for place, node in enumerate(graph.nodes)}
    starts: list[tuple[int, str]] = []
    for grouped, depth in (*((_chains, depth) for depth in range(_DEPTHS)), (_singles, 0)):
        chains = list(grouped(graph, _layers(graph, depth)))
        graph, blocks = _fold(graph, chains)
        starts += ((position[first], block) for first, block in blocks.items())
    order = tuple(block for _, block in sorted(starts))
    is_plain = all(block.count > 1 for block in graph.blocks) and len([*groupby(order)]) == len(
        graph.blocks
    )
    return graph if is_plain else replace(graph, layer_order=order)


def _path(node: Node, depth: int) -> str:
    """The node's layer: its name up to the `depth`-th number, or "" if there is none."""
    if node.block:
        return ""
    parts = node.name.split(".")[:-1]
    numbers = [position for position, part in enumerate(parts) if part.isdecimal()]
    return ".".join(parts[: numbers[depth] + 1]) if numbers[depth:] else ""


def _layers(graph: Graph, depth: int) -> Iterator[_Layer]:
    readers = Counter(name for node in graph.nodes for name in node.inputs)
    readers.update([*graph.results, *(block.input for block in graph.blocks)])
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
    calls = tuple(
        (_form(node.instance.call.signature), *[places[name] for name in node.inputs])
        for node in nodes
    )
    [output] = leaving
    form = calls, places[output]
    return _Layer(path, nodes, form, reads, weights, output, readers[output] - inside[output])


@lru_cache(maxsize=2**12)
def _form(signature: str) -> str:
    """A call's signature without its fractions, such as a scale or a rate that rises by layer."""
    return re.sub(r"-?\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)", "", signature)


def _chains(graph: Graph, layers: Iterator[_Layer]) -> Iterator[list[_Layer]]:
    """Group the consecutive layers of a list that each pass one tensor to the next alone."""
    chain: list[_Layer] = []
    for layer in layers:
        if (
            chain
            and _follows(graph, chain[-1], layer)
            and (chain[0].carry or _starts(graph, chain, layer))
        ):
            chain.append(replace(layer, carry=chain[-1].output))
            continue
        yield from _foldable(chain)
        chain = [layer]
    yield from _foldable(chain)


def _singles(graph: Graph, layers: Iterator[_Layer]) -> Iterator[list[_Layer]]:
    """Each layer by itself. A transformer's that joined no chain can still be recomputed."""
    made = {*graph.producers, *(block.name for block in graph.blocks)}
    for layer in layers:
        result = graph.types[layer.output] if layer.path and _has(layer, MIXING) else None
        alike = (
            n for n in layer.reads if result and n in made and _is_like(graph.types[n], result)
        )
        yield [replace(layer, carry=next(alike, ""))]


def _is_like(first: TensorType, second: TensorType) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _has(layer: _Layer, categories: tuple[str, ...]) -> bool:
    return any(node.instance.call.op.category in categories for node in layer.nodes)


def _follows(graph: Graph, before: _Layer, after: _Layer) -> bool:
    parent, _, index = before.path.rpartition(".")
    if not before.path or after.path != f"{parent}.{int(index) + 1}".removeprefix("."):
        return False
    uses = sum(node.inputs.count(before.output) for node in after.nodes)
    return uses == before.readers and _is_like(
        graph.types[before.output], graph.types[after.output]
    )


def _starts(graph: Graph, chain: list[_Layer], second: _Layer) -> bool:
    """Find the first layer's carry: a read shaped like its result, which the next layer lacks."""
    first, weights = chain[0], {weight.name for weight in graph.parameters}
    shape = graph.types[first.output].shape
    alike = [
        name for name in first.reads if graph.types[name].shape == shape and name not in weights
    ]
    if first.form == second.form:
        alike = [first.reads[second.reads.index(first.output)]]
    if carry := min(alike, key=lambda name: name in second.reads, default=""):
        chain[0] = replace(first, carry=carry)
    return bool(carry)


def _foldable(chain: list[_Layer]) -> Iterator[list[_Layer]]:
    """A transformer's layers together, whatever their kinds. Of others, the runs of equal ones."""
    for _, group in groupby(chain, lambda layer: _has(layer, ("linear",))):
        layers = list(group)
        mixers = [layer for layer in layers if _has(layer, MIXING)]
        if mixers[1:] or (mixers and layers[0].path.endswith(".0")):
            runs = [layers]
        else:
            runs = [list(run) for _, run in groupby(layers, lambda layer: layer.kind)]
        yield from (run if run[1:] else [replace(run[0], carry="")] for run in runs)


def _fold(graph: Graph, chains: list[list[_Layer]]) -> tuple[Graph, dict[str, str]]:
    """The graph with each chain as blocks, and the block of each layer, by its first node."""
    inputs, types = {tensor.name: tensor for tensor in graph.inputs}, dict(graph.types)
    nodes: list[Node] = []
    renamed: dict[str, str] = {}
    blocks: dict[str, str] = {}
    for chain in chains:
        kinds: dict[object, list[_Layer]] = {}
        for layer in chain if chain[0].carry else ():
            kinds.setdefault(layer.kind, []).append(layer)
        if not kinds or any(_name(run) in types for run in kinds.values()):  # a list may run twice
            nodes += [_reading(node, renamed) for layer in chain for node in layer.nodes]
            continue
        source = renamed.get(chain[0].carry, chain[0].carry)
        for run in kinds.values():
            first, name = run[0], _name(run)
            made = (x for node in first.nodes for x in (node.name, *node.outputs))
            inner = {old: name + old.removeprefix(first.path) for old in (*first.weights, *made)}
            paths = tuple(layer.path for layer in run)
            block = Block(name, len(run), source, inner[first.output], paths=paths)
            inner[first.carry] = block.carry
            types |= {new: types[old] for old, new in inner.items() if old in types}
            types[name] = types[run[-1].output]
            held = {weight: inputs.pop(weight) for layer in run for weight in layer.weights}
            for weight in first.weights:
                inputs[inner[weight]] = replace(held[weight], name=inner[weight], block=block)
            for node in first.nodes:
                outputs = tuple(inner[output] for output in node.outputs)
                node = _reading(node, renamed | inner)
                nodes.append(replace(node, name=inner[node.name], outputs=outputs, block=block))
            blocks |= {layer.nodes[0].name: name for layer in run}
            source = name
        renamed[chain[-1].output] = source
    for block in graph.blocks:  # its nodes hold it already
        object.__setattr__(block, "input", renamed.get(block.input, block.input))
    used = {*inputs, *(name for node in nodes for name in (*node.inputs, *node.outputs))}
    used |= {name for node in nodes if node.block for name in (node.block.name, node.block.carry)}
    folded = replace(
        graph,
        inputs=tuple(inputs.values()),
        nodes=tuple(nodes),
        types={name: tensor_type for name, tensor_type in types.items() if name in used},
        results=tuple(renamed.get(name, name) for name in graph.results),
    )
    return folded, blocks


def _name(run: list[_Layer]) -> str:
    return block_name([layer.path for layer in run])


def _reading(node: Node, renamed: Mapping[str, str]) -> Node:
    if renamed.keys().isdisjoint(node.inputs):
        return node
    return replace(node, inputs=tuple(renamed.get(name, name) for name in node.inputs))
