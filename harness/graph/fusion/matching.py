"""Find the patterns in a graph, and make a fused node of each."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial

import torch

from harness.graph.fusion.facts import Facts
from harness.graph.fusion.fused_op import FusedOp, compose_labels, wire
from harness.graph.fusion.patterns import PATTERNS, kernel_of, reference_of
from harness.graph.graph import Node
from harness.ops.call import Call, TensorType
from harness.ops.instance import Instance, Saved
from harness.ops.labels import Labels
from harness.ops.registry import FUSED

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SYNONYMS = {
    "view": ("reshape", "flatten", "unflatten"),
    "float": ("to", "type"),
    "cat": ("concat",),
}


def matches(facts: Facts) -> Iterator[Node]:
    """A fused node for each match. It takes the place and the name of its last member."""
    position = {node: place for place, node in enumerate(facts.graph.nodes)}
    forms = [
        (name, _statements(form)) for name, pattern in PATTERNS.items() for form in pattern.forms
    ]
    taken: set[Node] = set()
    for last in facts.graph.nodes:
        for kernel, statements in forms if last.outputs else ():
            (result, *_), _ = statements[-1]
            for matched, names in _match(statements, {result: last.outputs[0]}, last, facts):
                members = sorted(set(matched.values()), key=position.__getitem__)
                if not taken.isdisjoint(members) or not _closed(kernel, members, names, facts):
                    continue
                readers = (r for n in members for out in n.outputs for r in facts.readers[out])
                if any(r not in members and position[r] < position[last] for r in readers):
                    continue
                if fused := _fused(kernel, matched, members, names, facts):
                    taken.update(members)
                    yield fused


def _statements(form: str) -> list[tuple[list[str], list[str]]]:
    """Parse a pattern's form into (outputs, [function, *inputs]) pairs."""
    sides = (statement.split("=") for statement in form.split(";"))
    return [(outputs.split(), call.split()) for outputs, call in sides]


def _match(
    statements: list[tuple[list[str], list[str]]], names: dict[str, str], last: Node, facts: Facts
) -> Iterator[tuple[dict[str, Node], dict[str, str]]]:
    """Each way to match the statements to nodes, and their variables to tensors."""
    if not statements:
        yield {}, names
        return
    outputs, (function, *inputs) = statements[-1]
    node = facts.producers.get(names[outputs[0]])
    if node is None or node.block is not last.block or node in facts.pinned:
        return
    call = facts.instance(node).call
    if call.op.name.rpartition(".")[2] not in (function, *_SYNONYMS.get(function, ())):
        return
    if (len(node.inputs), len(node.outputs)) != (len(inputs), len(outputs)) or call.in_place:
        return
    if call.get("alpha", 1) != 1 or (function == "add" and call.args[2:]):  # add(x, alpha, y)
        return
    commutes = function in ("add", "mul")
    for tensors in (node.inputs, node.inputs[::-1]) if commutes else (node.inputs,):
        pairs = dict(zip(inputs + outputs, tensors + node.outputs, strict=True))
        if all(names.get(word, name) == name for word, name in pairs.items()):
            for matched, known in _match(statements[:-1], names | pairs, last, facts):
                yield matched | {outputs[0]: node}, known


def _closed(kernel: str, members: list[Node], names: dict[str, str], facts: Facts) -> bool:
    """Whether the kernel covers the ops' inputs and outputs, and overwrites nothing needed."""
    pattern = PATTERNS[kernel]
    inputs, outputs = ([names[w] for w in x.split()] for x in (pattern.inputs, pattern.outputs))
    made = {name for node in members for name in node.outputs}
    if made.intersection(inputs) or not set(facts.leaving(members)) <= set(outputs):
        return False
    if kernel != "cross_entropy":
        return True
    # Backward overwrites the logits, so nothing else may need them or what they are a view of.
    name, reader = inputs[0], facts.readers[inputs[0]][0]
    while (producer := facts.producers.get(name)) and facts.only_for(name, reader):
        instance, index = producer.instance, producer.outputs.index(name)
        if (
            len(producer.inputs) + index in instance.saved_on_gpu.tensors
            or len(producer.outputs) > 1
        ):
            return False
        if (alias := instance.aliases[index]) is None:
            return True
        name, reader = producer.inputs[alias], producer
    # The kernel spares a graph's input, but not a block's result.
    return producer is None and any(tensor.name == name for tensor in facts.graph.inputs)


def _fused(
    kernel: str, matched: dict[str, Node], members: list[Node], names: dict[str, str], facts: Facts
) -> Node | None:
    """The fused node for a match, or None if the kernel does not cover its types or settings."""
    pattern, loss = PATTERNS[kernel], kernel == "cross_entropy"
    params, words = pattern.inputs.split(), f"{pattern.inputs} {pattern.outputs}".split()
    tensors = tuple(names[word] for word in words)
    inputs, outputs = tensors[: len(params)], tensors[len(params) :]
    operands, results = ([facts.graph.types[name] for name in group] for group in (inputs, outputs))
    first = operands[0]
    if first.dtype not in _DTYPES or not (first.ndim and first.numel):
        return None
    if not loss and any(tensor.dtype != first.dtype for tensor in operands + results):
        return None
    calls = {word: facts.instance(node).call for word, node in matched.items()}
    if (settings := pattern.settings(calls, operands)) is None:
        return None
    if any(_as_written(kernel, result) != result for result in results):
        return None

    calls_and_tensors = [(facts.instance(n), n.inputs, n.outputs) for n in members]
    wired, numbers = wire(calls_and_tensors, [*dict.fromkeys(inputs)])
    sizes = {"heads": (numbers[outputs[0]], slice(1, 2))} if kernel == "rope" else {}
    taken, given = ([numbers[name] for name in group] for group in (inputs, outputs))
    labels = compose_labels(wired, taken, given, sizes)
    saved = Saved(
        tuple(words.index(word) for word in pattern.saves.split()),
        ((0, Fraction(4 * pattern.statistics, first.shape[-1])),) if pattern.statistics else (),
    )
    tensor_names = (*params, "out", "out1")
    saves = tuple(tensor_names[index] for index in saved.tensors)
    op = FusedOp(
        FUSED + kernel,
        reference_of(kernel),
        pattern.category,
        "fused",
        params=(*params, *settings),
        domain={"target": ["input", -1]} if loss else {},
        saves=(*saves, "stat") if pattern.statistics else saves,
        overwrites=loss,
        kernel=partial(kernel_of, kernel),
        labels=_with_rows(labels) if loss else labels,
    )
    saved = saved if any(result.requires_grad for result in results) else Saved()
    # Both terms of a sum get one gradient.
    summed = pattern.category == "layernorm" and first.requires_grad and operands[1].requires_grad
    instance = Instance(
        Call(op, (*operands, *settings.values()), {}),
        tuple(results),
        (None,) * len(results),
        op.labels,
        saved,
        saved,
        handed_on=frozenset({1}) if summed else frozenset(),
    )
    replaces = tuple(node.name for node in members)
    return replace(
        members[-1],
        op=op.name,
        instance=instance,
        inputs=inputs,
        outputs=outputs,
        replaces=replaces,
    )


def _as_written(kernel: str, result: TensorType) -> TensorType:
    """The result with the strides that the kernel gives it. Rope's heads lie inside its tokens."""
    if kernel != "rope":
        return replace(result, strides=None)
    _, heads, seq, width = result.shape
    strides = seq * heads * width, width, heads * width, 1
    dims = zip(result.shape, strides, result.layout, strict=True)
    return replace(result, strides=tuple(new if size > 1 else old for size, new, old in dims))


def _with_rows(labels: Labels) -> Labels:
    """Label the dimensions that the view merges, so that they count as rows and can be split."""
    *leading, classes = labels.operands[0]
    rows = tuple(label or f"rows{dim}" for dim, label in enumerate(leading))
    return replace(
        labels,
        operands=((*rows, classes), rows),
        outputs=(rows if labels.outputs[0] else (),),
        averaged=frozenset(rows if labels.averaged else ()),
        exchanged_over=rows,
    )
