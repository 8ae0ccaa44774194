"""Run a graph's forward pass on real tensors. Autograd gives its backward."""

from collections.abc import Mapping
from functools import reduce
from itertools import groupby
from typing import Any

import torch

from harness.graph.graph import Graph, Input, Node
from harness.ops.call import leaves


def weights_from(graph: Graph, module: torch.nn.Module) -> dict[str, Any]:
    """The weights, buffers and constants of a graph, from the module that it was taken from."""

    def value(tensor: Input, name: str) -> torch.Tensor:
        owner, _, attribute = name.removeprefix("self.").rpartition(".")

        def stored(name: str) -> torch.Tensor:
            return reduce(getattr, filter(None, f"{owner}.{name}".split(".")), module)  # type: ignore[return-value]

        return tensor.formula(stored, tensor.type) if tensor.formula else stored(attribute)

    return {
        tensor.name: [
            value(tensor, path + tensor.name.removeprefix(block.name)) for path in block.paths
        ]
        if (block := tensor.block)
        else value(tensor, tensor.name)
        for tensor in graph.inputs
        if (tensor.usage != "data" or tensor.formula) and tensor.name in graph.readers
    }


def execute(
    graph: Graph, inputs: Mapping[str, Any], device: str = "cpu"
) -> dict[str, torch.Tensor]:
    """Compute every tensor, by name. A block's input is a list, with a tensor for each repeat."""
    values = dict(inputs)
    groups = [
        (block, list(nodes)) for block, nodes in groupby(graph.nodes, lambda node: node.block)
    ]

    def run(nodes: list[Node]) -> None:
        for node in nodes:
            result = node.instance.call.run((values[name] for name in node.inputs), device)
            values.update(zip(node.outputs, leaves(result, torch.Tensor), strict=True))

    for block, nodes in groups:
        if not block:
            run(nodes)
            continue
        carry = values[block.input]
        for layer, repeat in graph.in_place_of[block]:
            values[layer.carry] = carry
            values |= {t.name: inputs[t.name][repeat] for t in graph.inputs if t.block is layer}
            run(dict(groups)[layer])
            carry = values[layer.output]
        values[block.name] = carry
    return values
