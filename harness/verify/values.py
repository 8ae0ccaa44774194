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
    def __init__(self, graph: Graph, device: str) -> None:
        self.graph, self.device = graph, device

    def draw(self, each: Input, repeat: int = 0, kind: TensorType | None = None) -> Tensor:
        """The whole tensor or, given a shard's type, values that are fit for one."""
        domain = self._domains.get(each.name)
        drawn = sample(kind or each.type, self._generator(each.name, repeat), domain).detach()
        if each.usage == "data" or domain is not None or not drawn.is_floating_point():
            return drawn
        # Activations keep their scale from layer to layer, and no two norms are alike.
        shape, memory = each.type.shape, drawn.as_strided([(kind or each.type).extent], [1])
        if len(shape) > 1:
            memory *= (shape[1] if len(shape) == 3 else prod(shape[1:]) or 1) ** -0.5
        else:
            memory.copy_(memory.float() / 10 + (not each.name.endswith(("bias", "mean"))))
        return drawn

    def signs(self, each: Input, repeat: int) -> Tensor:
        """One for each element, and the same whenever they are asked for."""
        kind = TensorType(each.type.shape, each.type.dtype)
        return sample(kind, self._generator(f"{each.name} signs", repeat)).sign()

    def slope(self, name: str) -> Tensor:
        """The loss's gradient for one of the graph's results: a mean, with uneven weights."""
        kind = self.graph.types[name]
        if not kind.ndim:
            return torch.ones((), dtype=kind.dtype, device=self.device)
        drawn = sample(TensorType(kind.shape, kind.dtype), self._generator(name, -1), "positive")
        return drawn / max(kind.numel, 1)

    def _generator(self, name: str, repeat: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(f"{name} {repeat}".encode()))

    @cached_property
    def _domains(self) -> dict[str, Any]:
        """What the first op that cares asks of each input, through any views and casts."""
        origins, found = {each.name: each.name for each in self.graph.inputs}, dict[str, Any]()
        for node in self.graph.nodes:
            call = node.instance.call
            for name, domain in zip(node.inputs, domains_of(call), strict=True):
                if name in origins and domain is not None:
                    found.setdefault(origins[name], domain)
            passes = call.op.category == "reshape" or call.op.rule in ("cast", "pad")
            if passes and node.inputs and node.inputs[0] in origins:
                origins |= dict.fromkeys(node.outputs, origins[node.inputs[0]])
        return found


def results_of(graph: Graph) -> list[str]:
    """The floating-point tensors that the graph ends in: the trained ones, if there are any."""
    found = [name for name in _unread(graph) if graph.types[name].dtype.is_floating_point]
    return [name for name in found if graph.types[name].requires_grad] or found


def _unread(graph: Graph) -> Iterator[str]:
    read = {name for node in graph.nodes for name in node.inputs}
    read |= {block.input for block in graph.blocks}
    for node in graph.nodes:
        if not node.block and read.isdisjoint(node.outputs):
            yield from node.outputs
    yield from (block.name for block in graph.blocks if block.name not in read)
