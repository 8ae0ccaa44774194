"""A model's random weights and data, which every rank can draw for itself."""

import zlib
from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from harness.graph.graph import Graph, Input
from harness.ops.call import TensorType
from harness.ops.samples import domains_of, sample


class Values:
    """Draws a graph's inputs, each seeded by its name, so that all ranks draw the same."""

    def __init__(self, graph: Graph, device: str) -> None:
        self.graph, self.device = graph, device

    def draw(
        self, graph_input: Input, repeat: int = 0, shard_type: TensorType | None = None
    ) -> Tensor:
        """The whole input or, given a shard's type, values that are valid for that shard."""
        domain = self._domains.get(graph_input.name)
        drawn = sample(
            shard_type or graph_input.type, self._generator(graph_input.name, repeat), domain
        ).detach()
        if graph_input.usage == "data" or domain is not None or not drawn.is_floating_point():
            return drawn
        # Activations keep their scale from layer to layer, and no two norms are alike.
        shape = graph_input.type.shape
        memory = drawn.as_strided([(shard_type or graph_input.type).extent], [1])
        if len(shape) > 1:
            memory *= (shape[1] if len(shape) == 3 else prod(shape[1:]) or 1) ** -0.5
        else:
            memory.copy_(memory.float() / 10 + (not graph_input.name.endswith(("bias", "mean"))))
        return drawn

    def signs(self, graph_input: Input, repeat: int) -> Tensor:
        """A random sign for each element of the input, the same at every call."""
        dense_type = TensorType(graph_input.type.shape, graph_input.type.dtype)
        return sample(dense_type, self._generator(f"{graph_input.name} signs", repeat)).sign()

    def loss_gradient(self, name: str) -> Tensor:
        """The loss's gradient for one of the graph's results: a mean, with uneven weights."""
        result = self.graph.types[name]
        if not result.ndim:
            return torch.ones((), dtype=result.dtype, device=self.device)
        drawn = sample(
            TensorType(result.shape, result.dtype), self._generator(name, -1), "positive"
        )
        return drawn / max(result.numel, 1)

    def _generator(self, name: str, repeat: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(f"{name} {repeat}".encode()))

    @cached_property
    def _domains(self) -> dict[str, Any]:
        """Each input's valid values: those of the first op that limits them, through views.

        Casts and padding are followed too.
        """
        origins = {graph_input.name: graph_input.name for graph_input in self.graph.inputs}
        domains = dict[str, Any]()
        for node in self.graph.nodes:
            call = node.instance.call
            for name, domain in zip(node.inputs, domains_of(call), strict=True):
                if name in origins and domain is not None:
                    domains.setdefault(origins[name], domain)
            passes = call.op.category == "reshape" or call.op.rule in ("cast", "pad")
            if passes and node.inputs and node.inputs[0] in origins:
                origins |= dict.fromkeys(node.outputs, origins[node.inputs[0]])
        return domains


def results_of(graph: Graph) -> list[str]:
    """The floating-point tensors that the graph ends in: the trained ones, if there are any."""
    names = [name for name in _unread(graph) if graph.types[name].dtype.is_floating_point]
    return [name for name in names if graph.types[name].requires_grad] or names


def _unread(graph: Graph) -> Iterator[str]:
    read = {name for node in graph.nodes for name in node.inputs}
    read |= {block.input for block in graph.blocks}
    for node in graph.nodes:
        if not node.block and read.isdisjoint(node.outputs):
            yield from node.outputs
    yield from (block.name for block in graph.blocks if block.name not in read)
