"""Run a graph's forward pass on real tensors. Autograd gives its backward."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch

from harness.graph.graph import Graph
from harness.ops.call import leaves


def execute(
    graph: Graph, inputs: Mapping[str, Any], device: str = "cpu"
) -> dict[str, torch.Tensor]:
    """Compute every tensor, by name. A block's input is a list, with a tensor for each repeat."""
    values = dict(inputs)
    for block, group in groupby(graph.nodes, lambda node: node.block):
        nodes = list(group)
        block_inputs = [tensor.name for tensor in graph.inputs if block and tensor.block is block]
        for repeat in range(block.count if block else 1):
            if block:
                values[block.carry] = values[block.output if repeat else block.input]
            values |= {name: inputs[name][repeat] for name in block_inputs}
            for node in nodes:
                result = node.instance.call.run((values[name] for name in node.inputs), device)
                values.update(zip(node.outputs, leaves(result, torch.Tensor), strict=True))
        if block:
            values[block.name] = values[block.output]
    return values
