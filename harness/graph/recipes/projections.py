"""Projections: the matmuls of an activation with a weight, which LoRA and narrow types apply to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from harness.graph.graph import Graph, Input, Node

_MATMUL_CATEGORIES = ("linear", "conv", "attention", "scan")


class MatmulOperands(NamedTuple):
    input: str
    weight: str
    bias: str | None
    transposed: bool  # as in `Projection`


@dataclass(frozen=True)
class Projection:
    node: Node
    input: str
    weight: Input  # a leading third dimension counts experts
    bias: str | None
    transposed: bool  # the weight is [inputs, outputs], the other way round from `F.linear`'s
    # False for the head and for routers, which recipes leave alone: errors there change decisions.
    inner: bool

    @property
    def module(self) -> str:
        return self.weight.name.removesuffix(".weight")


def readers_of(graph: Graph) -> Mapping[str, list[Node]]:
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    return readers


def projections(graph: Graph) -> Iterator[Projection]:
    """The projections whose weight no other op reads, as an embedding reads a tied head's."""
    weights, readers = {weight.name: weight for weight in graph.parameters}, readers_of(graph)
    deciding = _deciding(graph)
    for node in graph.nodes:
        if not (operands := matmul_operands(node)):
            continue
        source, name, bias, transposed = operands
        if not (weight := weights.get(name)) or len(readers[name]) > 1 or source in weights:
            continue
        shape, rows = weight.type.shape, graph.types[source].shape
        lined_up = len(rows) == 3 or node.instance.call.op.rule == "expert_matmul"
        experts = len(shape) == 3 and lined_up and shape[0] == rows[0]
        if experts or (len(shape) == 2 and len(rows) > 1):
            inner = node.outputs[0] not in deciding and "lm_head" not in name.split(".")
            yield Projection(node, source, weight, bias, transposed, inner)


def hidden_matrices(graph: Graph) -> set[str]:
    """The trained weights of inner projections, whichever op multiplies by them."""
    readers, deciding = readers_of(graph), _deciding(graph)

    def inner(node: Node) -> bool:
        return node.instance.call.op.category == "linear" and node.outputs[0] not in deciding

    return {
        weight.name
        for weight in graph.parameters
        if weight.type.requires_grad
        and weight.type.ndim > 1
        and "lm_head" not in weight.name.split(".")
        if readers[weight.name] and all(map(inner, readers[weight.name]))
    }


def matmul_operands(node: Node) -> MatmulOperands | None:
    """The operands of a linear or a plain matmul, or None for any other node."""
    call = node.instance.call
    if call.op.category != "linear" or call.in_place:
        return None
    named = dict(zip(call.operand_names, node.inputs, strict=True))
    if call.op.rule in ("linear", "expert_matmul"):
        transposed = call.op.rule != "linear"
        return MatmulOperands(node.inputs[0], named["weight"], named.get("bias"), transposed)
    if call.op.rule == "matmul" and len(call.named) == len(node.inputs):
        return MatmulOperands(node.inputs[-2], node.inputs[-1], named.get("bias"), transposed=True)
    return None


def _deciding(graph: Graph) -> set[str]:
    """The tensors that reach a choice of classes or of experts through no further matmul."""
    deciding: set[str] = set()
    for node in reversed(graph.nodes):
        op = node.instance.call.op
        chooses = op.rule == "class_loss" or op.name.endswith((".topk", "fused.cross_entropy"))
        if chooses or (
            op.category not in _MATMUL_CATEGORIES and not deciding.isdisjoint(node.outputs)
        ):
            deciding.update(node.inputs)
    return deciding
