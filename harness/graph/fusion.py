"""Replace runs of ops with the fused kernels that compute the same."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness.graph.arguments import Ref, make_call
from harness.graph.graph import Graph, Node
from harness.ops.call import TensorType
from harness.ops.infer import infer
from harness.ops.registry import builtin


@dataclass(frozen=True)
class Pattern:
    """Steps read `outputs = function(inputs)`. Each but the first reads an earlier result."""

    inputs: str
    outputs: str
    steps: tuple[str, ...]


PATTERNS = {
    "add_rms_norm": Pattern(
        "x residual weight", "normed sum", ("sum = add x residual", "normed = rms_norm sum weight")
    ),
    "swiglu": Pattern("gate up", "out", ("act = silu gate", "out = mul act up")),
    "rope": Pattern(
        "x cos sin",
        "out",
        (
            "heads = transpose x",
            "direct = mul heads cos",
            "low high = chunk heads",
            "negated = neg high",
            "swapped = cat negated low",
            "crossed = mul swapped sin",
            "out = add direct crossed",
        ),
    ),
}


def fuse(graph: Graph, kernels: Collection[str] = tuple(PATTERNS)) -> Graph:
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    carried = {name for block in graph.blocks for name in (block.input, block.output)}
    position = {node: index for index, node in enumerate(graph.nodes)}
    changes: dict[Node, Node | None] = {}
    for first in graph.nodes:
        for kernel in kernels:
            pattern = PATTERNS[kernel]
            members, names = _match(pattern, first, readers)
            if not members or changes.keys() & members:
                continue
            inputs, outputs = (
                [names[word] for word in words.split()]
                for words in (pattern.inputs, pattern.outputs)
            )
            last = max(members, key=position.__getitem__)
            inner = {name for node in members for name in node.outputs} - set(outputs)
            # The kernel stands where the last op stood, and writes only the pattern's outputs.
            if inner & (carried | set(inputs)) or any(
                reader not in members and (name in inner or position[reader] < position[last])
                for name in (*inner, *outputs)
                for reader in readers[name]
            ):
                continue
            refs = tuple(Ref(name, graph.types[name]) for name in inputs)
            settings = _settings(kernel, members, [ref.type for ref in refs])
            if settings is not None:
                call, _ = make_call(builtin().op(f"fused.{kernel}"), refs, settings)
                fused = replace(
                    last,
                    op=call.op.name,
                    instance=infer(call),
                    inputs=tuple(inputs),
                    outputs=tuple(outputs),
                    replaces=tuple(node.name for node in members),
                )
                changes |= dict.fromkeys(members) | {last: fused}
    return replace(graph, nodes=tuple(filter(None, (changes.get(n, n) for n in graph.nodes))))


def _match(
    pattern: Pattern, first: Node, readers: Mapping[str, list[Node]]
) -> tuple[list[Node], dict[str, str]]:
    members: list[Node] = []
    names: dict[str, str] = {}
    for step in pattern.steps:
        outputs, (function, *inputs) = (side.split() for side in step.split("="))
        known = [names[word] for word in inputs if word in names]
        for node in readers[known[0]] if members else [first]:
            if node.block is first.block and (
                found := _fits(node, function, inputs, outputs, names)
            ):
                members.append(node)
                names = found
                break
        else:
            return [], {}
    return members, names


def _fits(
    node: Node, function: str, inputs: list[str], outputs: list[str], names: dict[str, str]
) -> dict[str, str] | None:
    call = node.instance.call
    if call.op.name.rpartition(".")[2] != function or call.in_place or "alpha" in call.named:
        return None
    if (len(node.inputs), len(node.outputs)) != (len(inputs), len(outputs)):
        return None
    for tensors in _orders(node.inputs, function):
        pairs = dict(zip(inputs + outputs, tensors + node.outputs, strict=True))
        if all(names.get(word, name) == name for word, name in pairs.items()):
            return names | pairs
    return None


def _orders(inputs: tuple[str, ...], function: str) -> Iterator[tuple[str, ...]]:
    yield inputs
    if function in ("add", "mul"):
        yield inputs[::-1]


def _settings(kernel: str, members: list[Node], inputs: list[TensorType]) -> dict[str, Any] | None:
    """The kernel's other arguments, or None if it does not cover these shapes and dimensions."""
    first, second = inputs[:2]
    if first.dtype.itemsize > 4 or any(each.dtype != first.dtype for each in inputs):
        return None
    if kernel == "rope":
        swap, _, chunk, _, cat = (node.instance.call for node in members[:5])
        covered = (
            first.ndim == 4
            and first.dtype.is_floating_point
            and first.shape[3] % 2 == 0
            and {swap.get("dim0") % 4, swap.get("dim1") % 4} == {1, 2}
            and chunk.get("dim") % 4 == cat.get("dim") % 4 == 3
            and all(t.shape == first.shape[1::2] and not t.requires_grad for t in inputs[1:])
        )
        return {} if covered else None
    if first.shape != second.shape or not first.ndim:
        return None
    if kernel == "swiglu":
        return {}
    return {"eps": members[1].instance.call.get("eps")} if inputs[2].ndim == 1 else None
