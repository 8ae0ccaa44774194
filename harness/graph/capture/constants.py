"""Make an input of each tensor that no sample or weight affects, such as rotary tables and masks.

Every pipeline stage can then have it, and context parallelism can shard it. Its time is left out.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from harness.graph.capture.editing import Editor, function_of
from harness.graph.graph import Graph, Input, Node
from harness.graph.memory import Memory
from harness.ops.call import TensorType, leaves


@dataclass(frozen=True)
class Computed:
    """The formula of a constant: the ops that the model makes it with."""

    nodes: tuple[Node, ...]
    result: str

    def __call__(self, stored: Callable[[str], torch.Tensor], wanted: TensorType) -> torch.Tensor:
        values: dict[str, torch.Tensor] = {}
        for node in self.nodes:
            read, types = _read(node), node.instance.call.operands
            values |= {name: stored(name) for name in read if name not in values}
            operands = (
                values[name] if name in read else torch.empty(tensor.shape, dtype=tensor.dtype)
                for name, tensor in zip(node.inputs, types, strict=True)
            )
            results = leaves(node.instance.call.run(operands), torch.Tensor)
            values.update(zip(node.outputs, results, strict=True))
        value = values[self.result]
        value = value.reshape(value.shape[value.ndim - wanted.ndim :])
        # It was made for another batch, and is the same for every sample.
        sizes = zip(value.shape, wanted.shape, strict=True)
        first = tuple(slice(None if made == size else 1) for made, size in sizes)
        return value[first].expand(wanted.shape).contiguous()


def with_constant_inputs(graph: Graph) -> Graph:
    memory = Memory(graph.nodes)
    varying = _varying(graph, memory)
    constant = [node for node in graph.nodes if node not in varying]
    made = {name for node in constant for name in node.outputs}
    editor, known = Editor(graph), dict[object, Input]()
    for name in dict.fromkeys(name for node in varying for name in node.inputs if name in made):
        nodes = memory.needed(constant, [name])
        tensor_type = TensorType(_shape(graph, name), graph.types[name].dtype)
        if (key := (_form(nodes, name), tensor_type)) not in known:
            formula = Computed(tuple(nodes), name)
            known[key] = Input(f"constant#{len(known) + 1}", tensor_type, "data", formula=formula)
        editor.substitute([name], [editor.declare(known[key])])
    for node in graph.nodes:
        editor.keep(node)
    read = {name for node in varying for name in node.inputs}
    for tensor in graph.inputs:
        if tensor.usage == "buffer" and tensor.name not in read:  # only formulas need it now
            del editor.inputs[tensor.name]
    return editor.finish()


def _read(node: Node) -> list[str]:
    """The operands whose values matter to the node."""
    if function_of(node) in ("zeros_like", "ones_like", "full_like", "empty_like"):
        return []
    return [name for i, name in enumerate(node.inputs) if i not in node.instance.labels.unread]


def _varying(graph: Graph, memory: Memory) -> dict[Node, None]:
    """The nodes that touch memory which depends on data, weights, a layer's buffers or chance."""
    layers = {layer for weight in graph.parameters if (layer := _layer_of(weight.name))}
    owners = {t.name for t in graph.inputs if t.usage != "buffer" or _layer_of(t.name) in layers}
    owners.update(map(memory.owner, graph.results))
    owners.update(tensor.name for tensor in graph.inputs if memory.is_overwritten(tensor.name))
    while True:
        found: dict[Node, None] = {}
        again = False
        for node in graph.nodes:
            instance = node.instance
            read = _read(node)
            made = [memory.owner(name) for name in node.outputs]
            if instance.call.op.random or not owners.isdisjoint([*map(memory.owner, read), *made]):
                found[node] = None
                again |= instance.call.in_place and not owners.issuperset(made)
                owners.update(made)
        if not again:
            return found


def _layer_of(name: str) -> str | None:
    found = re.match(r"(.*?\.)?\d+\.", name)
    return found[0] if found else None


def _shape(graph: Graph, name: str) -> tuple[int, ...]:
    """The constant's shape, without leading ones if all its readers would broadcast it anyway."""
    shape = graph.types[name].shape
    for reader, index in graph.readers[name]:
        call = reader.instance.call
        others = (operand for i, operand in enumerate(call.operands) if i != index)
        if call.op.rule != "broadcast" or all(other.ndim < len(shape) for other in others):
            return shape
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape


def _form(nodes: list[Node], result: str) -> object:
    """Equal for constants that are computed alike."""
    places = {name: place for place, name in enumerate(x for node in nodes for x in node.outputs)}
    calls = [(node.instance.call, *(places.get(x, x) for x in _read(node))) for node in nodes]
    return (*calls, places[result])
