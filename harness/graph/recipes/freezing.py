"""Frozen weights, by name. A block whose repeats differ in what is frozen becomes several."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby

from harness.errors import suggest
from harness.graph.graph import Block, Graph, Input, Node
from harness.graph.recipes.rewriting import rewritten, untrained
from harness.spec.fields import MAX_OPS
from harness.spec.schema import Spec

_RANGE = re.compile(r"(\d{1,9})-(\d{1,9})")
_KEY = "train", "frozen"
Run = tuple[int, int, frozenset[str]]  # the first repeat's number, how many, and what they freeze


def freeze(spec: Spec, graph: Graph, patterns: Sequence[str]) -> Graph:
    """The graph with every weight that matches one of `patterns` frozen."""
    numbering, unused = _numbering(graph), dict.fromkeys(patterns)

    def frozen(weight: Input, repeat: int) -> bool:
        names = {weight.name, _spelled(weight, numbering, repeat)}
        matching = [
            pattern for pattern in patterns if any(matches(pattern, name) for name in names)
        ]
        for pattern in matching:
            unused.pop(pattern, None)
        return bool(matching)

    def runs_of(block: Block) -> Iterator[Run]:
        weights = [weight for weight in graph.parameters if weight.block is block]
        _, first = numbering[block]
        sets = (
            frozenset(weight.name for weight in weights if frozen(weight, repeat))
            for repeat in range(block.count)
        )
        for names, run in groupby(sets):
            yield first, (count := len(list(run))), names
            first += count

    runs = {block: list(runs_of(block)) for block in graph.blocks}
    names = {weight.name for weight in graph.parameters if not weight.block and frozen(weight, 0)}
    for pattern in unused:
        raise spec.error(
            _KEY, f"{pattern!r} matches no weight.", _remedy(pattern, graph, numbering)
        )
    if sum(len(runs[node.block]) if node.block else 1 for node in graph.nodes) > MAX_OPS:
        cause = f"the layers differ so often that the graph has over {MAX_OPS:,} ops."
        raise spec.error(_KEY, cause, "Freeze ranges of layers, as in 'layers.0-15'.")
    graph = _split(graph, runs, numbering, names)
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


def _numbering(graph: Graph) -> dict[Block, tuple[str, int]]:
    """The list that each block's repeats are in, and the first one's number there.

    An imported block is named for its range. All of a transformer's blocks are its `layers`.
    """
    numbering: dict[Block, tuple[str, int]] = {}
    counted: Counter[str] = Counter()
    for block in graph.blocks:
        stem, _, last = block.name.rpartition(".")
        if numbers := _RANGE.fullmatch(last):
            numbering[block] = stem, int(numbers[1])
        else:
            stem = "layers" if graph.tp_divides else block.name
            numbering[block] = stem, counted[stem]
            counted[stem] += block.count
    return numbering


def _spelled(weight: Input, numbering: dict[Block, tuple[str, int]], repeat: int) -> str:
    """The weight's name in a model that holds every repeat of its block."""
    if not weight.block:
        return weight.name
    stem, first = numbering[weight.block]
    return f"{stem}.{first + repeat}{weight.name.removeprefix(weight.block.name)}"


def _remedy(pattern: str, graph: Graph, numbering: dict[Block, tuple[str, int]]) -> str:
    names = [_spelled(weight, numbering, 0).removesuffix(".weight") for weight in graph.parameters]
    words = dict.fromkeys(word for name in names for word in name.split("."))
    for word in pattern.removeprefix("model.").split("."):
        if word.isidentifier() and word not in words:
            return suggest(word, [known for known in words if not known.isdecimal()])
    spans = (
        f"{stem}.{first}-{first + block.count - 1}" for block, (stem, first) in numbering.items()
    )
    return f"The model has {', '.join([*spans, *names[:3]][:8]) or 'no weights'}."


def _split(
    graph: Graph,
    runs: dict[Block, list[Run]],
    numbering: dict[Block, tuple[str, int]],
    frozen: set[str],
) -> Graph:
    """Split each block into one for each run. Adds their frozen weights' names to `frozen`."""
    inputs = [tensor for tensor in graph.inputs if not tensor.block]
    types, nodes, results = dict(graph.types), list[Node](), dict[str, str]()
    for old, group in groupby(graph.nodes, lambda node: node.block):
        body = [_renamed(node, results) for node in group]
        if not old:
            nodes += body
            continue
        weights, source = (
            [w for w in graph.inputs if w.block is old],
            results.get(old.input, old.input),
        )
        local_names = {old.carry, *(w.name for w in weights)}
        local_names |= {name for node in body for name in (node.name, *node.outputs)}
        for first, count, names in runs[old]:
            list_name, _ = numbering[old]
            span = f"{first}-{first + count - 1}" if count > 1 else str(first)
            stem = f"{list_name}.{span}" if len(runs[old]) > 1 else old.name
            new = {name: stem + name.removeprefix(old.name) for name in local_names}
            block = replace(old, name=stem, count=count, input=source, output=new[old.output])
            inputs += (replace(weight, name=new[weight.name], block=block) for weight in weights)
            nodes += (replace(_renamed(node, new), block=block) for node in body)
            types[block.carry] = types[old.carry]
            frozen.update(new[name] for name in names)
            results[old.name] = source = stem
    return replace(graph, inputs=tuple(inputs), nodes=tuple(nodes), types=types)


def _renamed(node: Node, new: Mapping[str, str]) -> Node:
    inputs, outputs = (tuple(new.get(n, n) for n in names) for names in (node.inputs, node.outputs))
    return replace(node, name=new.get(node.name, node.name), inputs=inputs, outputs=outputs)
