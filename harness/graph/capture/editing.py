"""Rebuild a graph node by node."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from harness.errors import OpError
from harness.graph.arguments import Ref, make_call
from harness.graph.graph import Graph, Input, Node
from harness.graph.memory import Memory
from harness.ops.call import Call
from harness.ops.infer import infer
from harness.ops.registry import Op, builtin


def function_of(node: Node) -> str:
    """`add` for `torch.add`, `Tensor.add` or `aten.add.Tensor`."""
    return node.instance.call.op.name.split(".")[:2][-1]


class Editor:
    """Collects the nodes of a graph that replaces `graph`. Its readers follow a renamed tensor."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.types = graph, dict(graph.types)
        self.inputs = {tensor.name: tensor for tensor in graph.inputs}
        self.nodes: list[Node] = []
        self._stand_ins: dict[str, str] = {}
        self._names = {node.name for node in graph.nodes}

    def ref(self, name: str) -> Ref:
        name = self._stand_ins.get(name, name)
        return Ref(name, self.types[name])

    def declare(self, tensor: Input) -> Ref:
        self.inputs[tensor.name], self.types[tensor.name] = tensor, tensor.type
        return Ref(tensor.name, tensor.type)

    def substitute(self, names: Iterable[str], refs: Iterable[Ref]) -> None:
        """From now on, whatever reads one of `names` reads its counterpart in `refs`."""
        self._stand_ins.update(zip(names, (ref.name for ref in refs), strict=True))

    def keep(self, node: Node) -> None:
        """Copy the node, inferring it again if its operands' shapes or strides have changed."""
        inputs = tuple([self._stand_ins.get(name, name) for name in node.inputs])
        call, types = node.instance.call, [self.types[name] for name in inputs]
        pairs = list(zip(types, call.operands, strict=True))
        if all((new.shape, new.strides) == (old.shape, old.strides) for new, old in pairs):
            self.nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
            return
        operands = [replace(new, requires_grad=old.requires_grad) for new, old in pairs]
        args, kwargs = call.fill(operands)
        try:
            instance = infer(Call(call.op, args, kwargs))
        except OpError:
            if call.op.name != "Tensor.view":
                raise
            instance = infer(Call(builtin().op("torch.reshape"), args, kwargs))
        self.append(replace(node, instance=instance, inputs=inputs))

    def add(self, beside: Node, op: Op | str, *args: Any, **kwargs: Any) -> list[Ref]:
        """A new node in the module and the block of `beside`."""
        call, refs = make_call(builtin().op(op) if isinstance(op, str) else op, args, kwargs)
        instance, op = infer(call), call.op.name
        count = len(instance.outputs)
        stem = f"{beside.name.rpartition('.')[0]}.{op.split('.')[:2][-1]}".removeprefix(".")
        name, number = stem, 1
        while name in self._names or name in self.types:
            name = f"{stem}#{(number := number + 1)}"
        self._names.add(name)
        outputs = (name,) if count == 1 else tuple(f"{name}.{index}" for index in range(count))
        inputs = tuple(ref.name for ref in refs)
        self.append(
            replace(beside, name=name, op=op, instance=instance, inputs=inputs, outputs=outputs)
        )
        return [Ref(output, self.types[output]) for output in outputs]

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.types.update(zip(node.outputs, node.instance.outputs, strict=True))

    def finish(self) -> Graph:
        """The new graph. If it has no blocks yet, without the nodes that nothing needs any more."""
        results, nodes = tuple(self.ref(name).name for name in self.graph.results), self.nodes
        if not self.graph.blocks and results:
            nodes = Memory(nodes).needed(nodes, (*results, *self.inputs))
        inputs = tuple(self.inputs.values())
        return replace(
            self.graph, inputs=inputs, nodes=tuple(nodes), types=self.types, results=results
        )
