"""Rebuild a graph with other inputs and some nodes replaced, updating what requires gradients."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from harness.graph.arguments import Ref, make_call
from harness.graph.graph import Block, Graph, Input, Node
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.registry import builtin

Rewrite = Callable[["Rewriter", Node], object]  # adds what stands for the node, under its outputs


def rewritten(graph: Graph, inputs: Iterable[Input], rewrites: Mapping[Node, Rewrite]) -> Graph:
    """The graph with these inputs, and with `rewrites` applied to their nodes."""
    inputs = tuple(inputs)
    writer = Rewriter({tensor.name: tensor.type for tensor in inputs})
    types = writer.types
    for block, group in groupby(graph.nodes, lambda node: node.block):
        nodes, start = list(group), len(writer.nodes)
        # Later repeats pass a gradient back if the block trains anything, though the first may not.
        # Where layers alternate, any of them may come after one that trains.
        alternates = graph.layer_order and any(t.block and t.type.requires_grad for t in inputs)
        first = block and (
            types[block.input].requires_grad or (alternates and _is_interleaved(graph, block))
        )
        for carried in (bool(first), True) if block else (False,):
            del writer.nodes[start:]
            if block:
                types[block.carry] = replace(graph.types[block.carry], requires_grad=carried)
            for node in nodes:
                rewrites.get(node, Rewriter.keep)(writer, node)
            if block:
                types[block.name] = types[block.output]
                if carried or block.count == 1 or not types[block.name].requires_grad:
                    break
    return replace(graph, inputs=inputs, nodes=tuple(writer.nodes), types=types)


def _is_interleaved(graph: Graph, block: Block) -> bool:
    """Whether a block that stands later in the graph has a layer before one of this block's."""
    last = len(graph.layers) - graph.layers[::-1].index(block)
    return any(
        graph.blocks.index(other) > graph.blocks.index(block) for other in graph.layers[:last]
    )


def untrained(weight: Input) -> Input:
    return replace(weight, type=replace(weight.type, requires_grad=False))


class Rewriter:
    """Collects the nodes and tensor types of a graph that is being rebuilt."""

    def __init__(self, types: dict[str, TensorType]) -> None:
        self.types = types
        self.nodes: list[Node] = []
        self._viewed: dict[str, str] = {}  # for a view, the tensor that it was taken of

    def ref(self, name: str | None) -> Ref | None:
        return Ref(name, self.types[name]) if name else None

    def keep(self, node: Node) -> None:
        """Copy the node, inferring it again if its operands' `requires_grad` has changed."""
        call = node.instance.call
        operands = tuple(
            replace(old, requires_grad=self.types[name].requires_grad)
            for name, old in zip(node.inputs, call.operands, strict=True)
        )
        if operands != call.operands:
            node = replace(node, instance=infer(Call(call.op, *call.fill(operands))))
        self._append(node)

    def add(self, beside: Node, name: str, op: str, *args: Any, out: str = "", **named: Any) -> Ref:
        """A new node with the block and role of `beside`. Its result is `out`, or else `name`."""
        given = {key: value for key, value in named.items() if value is not None}
        call, refs = make_call(builtin().op(op), args, given)
        inputs, out = tuple(ref.name for ref in refs), out or name
        self._append(
            replace(beside, name=name, op=op, instance=infer(call), inputs=inputs, outputs=(out,))
        )
        return Ref(out, self.types[out])

    def drop(self, node: Node) -> None:
        """Leave the node out, because another node's rewrite does its work."""

    def _append(self, node: Node) -> None:
        instance = node.instance
        self.nodes.append(node)
        self.types.update(zip(node.outputs, instance.outputs, strict=True))
        for name, alias in zip(node.outputs, instance.aliases, strict=True):
            if alias is not None:
                self._viewed[name] = node.inputs[alias]
        # What is overwritten with a result has that result's gradient from now on.
        base = node.inputs[0] if instance.call.in_place and instance.has_backward else None
        while base:
            self.types[base] = replace(self.types[base], requires_grad=True)
            base = self._viewed.get(base)
