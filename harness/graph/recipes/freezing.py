"""Frozen weights, by name. A block whose repeats differ in what is frozen becomes several."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby
from typing import NamedTuple

from harness.errors import suggest
from harness.graph.graph import Block, Graph, Input, Node, block_name
from harness.graph.recipes.rewriting import rewritten, untrained
from harness.spec.fields import MAX_OPS
from harness.spec.schema import Spec

_RANGE = re.compile(r"(\d{1,9})-(\d{1,9})")
_KEY = "train", "frozen"


class _Kind(NamedTuple):
    """Layers of one block that freeze the same weights."""

    block: Block
    frozen: frozenset[str]
    run: int  # counts the block's runs of such layers; 0 where layers alternate anyway


def freeze(spec: Spec, graph: Graph, patterns: Sequence[str]) -> Graph:
    """The graph with every weight that matches one of `patterns` frozen."""
    layers, unused = list(_layers(graph)), dict.fromkeys(patterns)

    def frozen(weight: Input, path: str = "") -> bool:
        names = {weight.name, _spelled(weight, path)}
        matching = [
            pattern for pattern in patterns if any(matches(pattern, name) for name in names)
        ]
        for pattern in matching:
            unused.pop(pattern, None)
        return bool(matching)

    def frozen_in(layer: tuple[Block, str]) -> tuple[Block, frozenset[str]]:
        weights = (weight for weight in graph.parameters if weight.block is layer[0])
        return layer[0], frozenset(weight.name for weight in weights if frozen(weight, layer[1]))

    kinds: dict[_Kind, list[str]] = {}  # with the paths of their layers
    order = []
    for run, ((block, own), group) in enumerate(groupby(layers, frozen_in)):
        for _, path in group:
            order.append(kind := _Kind(block, own, 0 if graph.layer_order else run))
            kinds.setdefault(kind, []).append(path)
    names = {weight.name for weight in graph.parameters if not weight.block and frozen(weight)}
    for pattern in unused:
        raise spec.error(_KEY, f"{pattern!r} matches no weight.", _remedy(pattern, graph, layers))
    copies = Counter(kind.block for kind in kinds)
    if sum(copies[node.block] if node.block else 1 for node in graph.nodes) > MAX_OPS:
        cause = f"the layers differ so often that the graph has over {MAX_OPS:,} ops."
        raise spec.error(_KEY, cause, "Freeze ranges of layers, as in 'layers.0-15'.")
    stems = {
        kind: block_name(paths) if copies[kind.block] > 1 else kind.block.name
        for kind, paths in kinds.items()
    }
    graph = _split(graph, kinds, stems, names)
    if graph.layer_order:
        graph = replace(graph, layer_order=tuple(map(stems.__getitem__, order)))
    graph = rewritten(graph, (untrained(w) if w.name in names else w for w in graph.inputs), {})
    if not graph.trainable_params:
        raise spec.error(
            _KEY, "every weight is frozen.", "Leave some to train, or use `lora` alone."
        )
    return graph


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern is a run of the name's dotted words. `*` is any text, `0-3` a range.

    Hugging Face's leading `model.` is optional.
    """
    words, wanted = name.split("."), pattern.removeprefix("model.")
    for low, high in (m.groups() for word in wanted.split(".") if (m := _RANGE.fullmatch(word))):
        inside = (word.isdecimal() and int(low) <= int(word) <= int(high) for word in words)
        words = [f"{low}-{high}" if yes else word for word, yes in zip(words, inside, strict=True)]
    return any(fnmatchcase(f".{'.'.join(parts)}.", f"*.{wanted}.*") for parts in (words, [name]))


def _layers(graph: Graph) -> Iterator[tuple[Block, str]]:
    """Each layer's block, and its path in a model that holds every repeat.

    All of a transformer family's blocks are its `layers`.
    """
    counted: Counter[object] = Counter()
    for block in graph.layers:
        stem = "layers" if graph.tp_divides else block.name
        yield block, block.paths[counted[block]] if block.paths else f"{stem}.{counted[stem]}"
        counted.update((block, stem))


def _spelled(weight: Input, path: str) -> str:
    """The name of a block's weight in the layer at `path`."""
    return path + weight.name.removeprefix(weight.block.name) if weight.block else weight.name


def _remedy(pattern: str, graph: Graph, layers: list[tuple[Block, str]]) -> str:
    first: dict[Block | None, str] = dict(reversed(layers))
    spelled = (_spelled(weight, first.get(weight.block, "")) for weight in graph.parameters)
    names = [name.removesuffix(".weight") for name in spelled]
    words = dict.fromkeys(word for name in names for word in name.split("."))
    for word in pattern.removeprefix("model.").split("."):
        if word.isidentifier() and word not in words:
            return suggest(word, [known for known in words if not known.isdecimal()])
    lists = groupby((path for _, path in layers), lambda path: path.rpartition(".")[0])
    spans = (block_name(list(paths)) for _, paths in lists)
    return f"The model has {', '.join([*spans, *names[:3]][:8]) or 'no weights'}."


def _split(
    graph: Graph, kinds: dict[_Kind, list[str]], stems: dict[_Kind, str], frozen: set[str]
) -> Graph:
    """Make a block of each kind, named by `stems`. Adds their frozen weights' names to `frozen`."""
    inputs = [tensor for tensor in graph.inputs if not tensor.block]
    types, nodes, results = dict(graph.types), list[Node](), dict[str, str]()
    for old, group in groupby(graph.nodes, lambda node: node.block):
        body = [_renamed(node, results) for node in group]
        if not old:
            nodes += body
            continue
        weights = [weight for weight in graph.inputs if weight.block is old]
        source = results.get(old.input, old.input)
        local_names = {old.carry, *(weight.name for weight in weights)}
        local_names |= {name for node in body for name in (node.name, *node.outputs)}
        for kind in (kind for kind in kinds if kind.block is old):
            stem, paths = stems[kind], tuple(kinds[kind])
            new = {name: stem + name.removeprefix(old.name) for name in local_names}
            block = replace(old, name=stem, count=len(paths), input=source, output=new[old.output])
            block = replace(block, paths=paths if old.paths else ())
            inputs += (replace(weight, name=new[weight.name], block=block) for weight in weights)
            nodes += (replace(_renamed(node, new), block=block) for node in body)
            types[block.carry] = types[old.carry]
            frozen.update(new[name] for name in kind.frozen)
            results[old.name] = source = stem
    return replace(graph, inputs=tuple(inputs), nodes=tuple(nodes), types=types)


def _renamed(node: Node, new: Mapping[str, str]) -> Node:
    inputs, outputs = (tuple(new.get(n, n) for n in names) for names in (node.inputs, node.outputs))
    return replace(node, name=new.get(node.name, node.name), inputs=inputs, outputs=outputs)
