"""Run a graph's forward pass on real tensors. Autograd gives its backward."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch

from harness.graph.graph import Graph, Node
from harness.ops.call import leaves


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
