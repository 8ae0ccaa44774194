"""How a tensor lies on a mesh, and the collectives that change it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

from harness.ops.call import TensorType

WHOLE, PARTIAL = -1, -2
# For each mesh axis: the dimension that it splits, WHOLE, or PARTIAL for a sum still to be taken.
# Where several axes split one dimension, the earlier axis makes the coarser split.
Placement = tuple[int, ...]


@dataclass(frozen=True)
class Mesh:
    axes: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    # For each axis, the names that stand for it in a graph's shards. By default, its own.
    logical: tuple[tuple[str, ...], ...] | None = None

    @property
    def logical_axes(self) -> tuple[tuple[str, ...], ...]:
        return self.logical or tuple((axis,) for axis in self.axes)

    def place(self, tensor: TensorType, shard: Mapping[str, int]) -> Placement:
        return tuple(state_on(logical, tensor, shard) for logical in self.logical_axes)

    def local(self, kind: TensorType, placement: Placement) -> TensorType:
        shape = list(kind.shape)
        for ranks, dim in zip(self.sizes, placement, strict=True):
            if dim >= 0:
                shape[dim] //= ranks
        return kind.resized(tuple(shape))

    def parts(self, placement: Placement, dim: int) -> int:
        return prod(size for size, split in zip(self.sizes, placement, strict=True) if split == dim)


def state_on(logical: tuple[str, ...], tensor: TensorType, shard: Mapping[str, int]) -> int:
    """How a tensor with this `shard` lies on the mesh axis that these names stand for."""
    dims = [dim for name, dim in shard.items() if name in logical]
    return dims[-1] % tensor.ndim if dims else WHOLE


class Collective(NamedTuple):
    kind: str
    axis: str
    bytes: int  # the whole buffer, as nccl-tests counts it


class AxisChange(NamedTuple):
    """One axis goes from one state to another."""

    axis: int
    before: int
    after: int

    @property
    def kind(self) -> str | None:
        """None if each device can do it alone, by keeping a slice or a share."""
        if self.before == WHOLE:
            return None
        if self.before == PARTIAL:
            return "all_reduce" if self.after == WHOLE else "reduce_scatter"
        return "all_gather" if self.after == WHOLE else "all_to_all"


@cache
def gradient_of(placement: Placement) -> Placement:
    """Every term of a sum has the same gradient."""
    return tuple(WHOLE if state == PARTIAL else state for state in placement)


@cache
def changes(source: Placement, target: Placement) -> tuple[AxisChange, ...]:
    """The way from one placement to another. What shrinks the tensor goes first."""
    order = [None, "reduce_scatter", "all_to_all", "all_reduce", "all_gather"]
    now, found = list(source), []
    while tuple(now) != target:
        direct = sorted(_direct(now, target), key=lambda change: order.index(change.kind))
        way = direct[:1] or _together(now, target)
        if not way:  # a finer split is in the way
            blocked = (
                axis
                for axis, dim in enumerate(now)
                if dim >= 0 and _axes(now, dim) != _axes(target, dim)[: len(_axes(now, dim))]
            )
            way = [AxisChange(axis := max(blocked), now[axis], WHOLE)]
        for change in way:
            found.append(change)
            now[change.axis] = change.after
    return tuple(found)


def collectives(
    mesh: Mesh, kind: TensorType, source: Placement, target: Placement
) -> tuple[Collective, ...]:
    size = kind.nbytes // prod(n for n, dim in zip(mesh.sizes, source, strict=True) if dim >= 0)
    found = []
    for change in changes(source, target):
        ranks, before = mesh.sizes[change.axis], size
        size = size * (ranks if change.before >= 0 else 1) // (ranks if change.after >= 0 else 1)
        if change.kind and ranks > 1:
            found.append(Collective(change.kind, mesh.axes[change.axis], max(before, size)))
    return tuple(found)


def _axes(placement: Placement | list[int], dim: int) -> list[int]:
    return [axis for axis, state in enumerate(placement) if state == dim]


def _direct(now: list[int], target: Placement) -> Iterator[AxisChange]:
    """An axis can leave or join a dimension only as its finest split."""
    for axis, (before, after) in enumerate(zip(now, target, strict=True)):
        leaves = before < 0 or _axes(now, before)[-1] == axis
        if after >= 0:
            joins = _axes(now, after) == _axes(target[:axis], after)
        else:
            joins = after == WHOLE or before == WHOLE
        if before != after and leaves and joins:
            yield AxisChange(axis, before, after)


def _together(now: list[int], target: Placement) -> list[AxisChange]:
    """The finest splits of one dimension, if they all become the next splits of one other.

    They go finest first, so each takes its part of every shard that the coarser ones will make.
    """
    for before in sorted({state for state in now if state >= 0}):
        axes = _axes(now, before)
        if (after := target[axes[-1]]) >= 0 and after != before:
            joined, wanted = _axes(now, after), _axes(target[: axes[-1] + 1], after)
            moving = wanted[len(joined) :]
            if joined + moving == wanted and axes[-len(moving) :] == moving:
                return [AxisChange(axis, before, after) for axis in reversed(moving)]
    return []
