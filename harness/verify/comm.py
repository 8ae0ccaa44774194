"""One rank's collectives along the axes of a mesh, and the log of those that it has issued."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from harness.shard.placement import PARTIAL, WHOLE, Collective, Mesh, Placement, changes


class Channel(Protocol):
    """The process group along one axis. Tensors are flat and contiguous, and results come first."""

    size: int
    index: int

    def all_reduce(self, tensor: Tensor, maximum: bool = False) -> None: ...
    def all_gather(self, whole: Tensor, part: Tensor) -> None: ...
    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None: ...
    def all_to_all(self, received: Tensor, sent: Tensor) -> None: ...


@dataclass(frozen=True)
class MeshComm:
    """One rank's collectives on a mesh. Axes go by position, and `coordinate` is the rank's own.

    An axis without a channel has one rank, and one that also counts micro-batches is longer than
    its channel. On the `zigzag_axes` a shard is two slices, equally far from the start and from the
    end, which balances causal attention.
    """

    mesh: Mesh
    coordinate: tuple[int, ...]
    channels: Mapping[int, Channel]
    log: list[Collective] = field(default_factory=list)
    zigzag_axes: frozenset[int] = frozenset()

    def ranks(self, axis: int) -> int:
        return self.channels[axis].size if axis in self.channels else 1

    def all_reduce(self, tensor: Tensor, axis: int, maximum: bool = False) -> Tensor:
        if self.ranks(axis) == 1:
            return tensor
        total = tensor.clone(memory_format=torch.contiguous_format)
        self._issue("all_reduce", axis, total).all_reduce(total.view(-1), maximum)
        return total

    def all_gather(self, tensor: Tensor, axis: int, dim: int) -> Tensor:
        parts = tensor.new_empty(self.ranks(axis), *tensor.shape)
        self._issue("all_gather", axis, parts).all_gather(parts.view(-1), _flat(tensor))
        return self.joined(parts, axis, dim)

    def reduce_scatter(self, tensor: Tensor, axis: int, dim: int) -> Tensor:
        parts = self._stacked_shards(tensor, axis, dim)
        part = tensor.new_empty(parts.shape[1:])
        self._issue("reduce_scatter", axis, parts).reduce_scatter(part.view(-1), _flat(parts))
        return part

    def all_to_all(self, tensor: Tensor, axis: int, join: int, split: int) -> Tensor:
        """Shards of dimension `join` become shards of dimension `split`."""
        parts = self._stacked_shards(tensor, axis, split)
        received = tensor.new_empty(parts.shape)
        self._issue("all_to_all", axis, parts).all_to_all(received.view(-1), _flat(parts))
        return self.joined(received, axis, join)

    def reshard(self, tensor: Tensor, source: Placement, target: Placement) -> Tensor:
        """The same value in another placement. The result may be a view of the tensor."""
        axis_changes = changes(source, target)
        for index, (axis, before, after) in enumerate(axis_changes):
            if self.mesh.sizes[axis] == 1:
                continue
            if before == WHOLE and after == PARTIAL:
                tensor = torch.zeros_like(tensor) if self.coordinate[axis] else tensor
            elif before == WHOLE:
                tensor = self._shard(tensor, axis, after, self.coordinate[axis])
            elif before == PARTIAL and after == WHOLE:
                tensor = self.all_reduce(tensor, axis)
            elif before == PARTIAL:
                tensor = self.reduce_scatter(tensor, axis, after)
            elif after == WHOLE:
                tensor = self.all_gather(tensor, axis, before)
            else:
                later = (change.axis for change in axis_changes[index:] if change.after == after)
                coarser = prod(self.mesh.sizes[other] for other in later if other < axis)
                shards = tensor.unflatten(after, (coarser, tensor.shape[after] // coarser))
                shards = self.all_to_all(shards, axis, before + (before > after), after + 1)
                tensor = shards.flatten(after, after + 1)
        return tensor

    def joined(self, parts: Tensor, axis: int, dim: int) -> Tensor:
        """The whole tensor, from every rank's shard stacked along a new first dimension."""
        if axis not in self.zigzag_axes:
            return parts.movedim(0, dim).flatten(dim, dim + 1)
        early, late = (half.unbind() for half in parts.chunk(2, dim + 1))
        return torch.cat([*early, *reversed(late)], dim)

    def _stacked_shards(self, tensor: Tensor, axis: int, dim: int) -> Tensor:
        ranks = self.ranks(axis)
        if axis not in self.zigzag_axes:
            return tensor.unflatten(dim, (ranks, tensor.shape[dim] // ranks)).movedim(dim, 0)
        return torch.stack([self._shard(tensor, axis, dim, rank) for rank in range(ranks)])

    def _shard(self, tensor: Tensor, axis: int, dim: int, index: int) -> Tensor:
        if axis not in self.zigzag_axes:
            return tensor.chunk(self.mesh.sizes[axis], dim)[index]
        slices = tensor.chunk(2 * self.mesh.sizes[axis], dim)
        return torch.cat([slices[index], slices[-1 - index]], dim)

    def _issue(self, kind: str, axis: int, whole: Tensor) -> Channel:
        self.log.append(Collective(kind, self.mesh.axes[axis], whole.nbytes))
        return self.channels[axis]


def volumes(collectives: Iterable[Collective]) -> Counter[tuple[str, str]]:
    """The total bytes of each kind of collective on each axis."""
    totals: Counter[tuple[str, str]] = Counter()
    for kind, axis, size in collectives:
        totals[kind, axis] += size
    return totals


def _flat(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1)
