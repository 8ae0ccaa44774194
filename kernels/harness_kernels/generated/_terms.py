"""Resolve a region's views and cats, which leaves arithmetic on values at known positions."""

from dataclasses import dataclass
from itertools import accumulate, combinations
from math import gcd

from ._region import Apply, Cat, Constant, Declined, Region, View, row_major
from ._space import Index, Space


@dataclass(frozen=True, slots=True)
class Term:
    """A step's value at one index. A step that is read at two, as a chunk's source is, has two."""

    at: int
    index: Index


class Terms:
    """Every term that the outputs need, when the space runs over the elements of output `root`."""

    def __init__(self, region: Region, root: int, space: Space) -> None:
        self.region, self.space = region, space
        # For each step and each of its indices, the terms that it is made from.
        self.reads: list[dict[Index, list[Term]]] = [{} for _ in region.steps]
        self._pull(root, space.lanes())
        for at in reversed(region.outputs):
            if not self.reads[at]:
                self._pull(at, self._pushed(at))
        for at in region.outputs:
            if not self._tiles(at, list(self.reads[at])):
                raise Declined("the outputs do not have one element for each point of the kernel")
        for at in region.inputs:
            if self._overlap(at, list(self.reads[at])):
                raise Declined("part of an input would be read twice")

    def covers(self, at: int) -> bool:
        """Whether all of this input is read."""
        return sum(map(self.space.count, self.reads[at])) == self.region.kind(at).numel

    def _pull(self, output: int, indices: list[Index]) -> None:
        pending = [Term(output, index) for index in indices]
        while pending:
            term = pending.pop()
            if term.index not in (reads := self.reads[term.at]):
                reads[term.index] = sources = self._sources(term.at, term.index)
                pending += sources

    def _sources(self, at: int, index: Index) -> list[Term]:
        step = self.region.steps[at]
        if isinstance(step, View):
            source = self.space.through(index, step.kind.shape, step.strides, step.offset)
            return [Term(step.operands[0], source)]
        if isinstance(step, Cat):
            return [self._piece(step, index)]
        anywhere = Index(0, (0,) * len(index.strides))
        return [
            Term(each, index if self.region.kind(each).shape else anywhere)
            for each in step.operands
        ]

    def _piece(self, cat: Cat, index: Index) -> Term:
        """The piece that holds all of `index`. The space is refined until one does."""
        space, shapes = self.space, [self.region.kind(each).shape for each in cat.operands]
        along = space.along(index, cat.kind.shape, cat.dim)
        ends = list(accumulate(shape[cat.dim] for shape in shapes))
        for at, shape, end in zip(cat.operands, shapes, ends, strict=True):
            start, strides = end - shape[cat.dim], row_major(shape)
            if start <= along.offset and space.last(along) < end:
                offset = -start * strides[cat.dim]
                return Term(at, space.through(index, cat.kind.shape, strides, offset))
        step, unit = max(along.strides), gcd(*ends)
        axis = along.strides.index(step)
        raise space.unroll(axis) if step >= unit else space.split(axis, unit, step)

    def _pushed(self, output: int) -> list[Index]:
        """Indices for an output that the root does not read, from a value that both read."""
        known = [list(each) for each in self.reads]
        for at, step in enumerate(self.region.steps[: output + 1]):
            if known[at] or not isinstance(step, Apply | View):
                continue
            sources = (
                each
                for each in step.operands
                if self.region.kind(each).numel == step.kind.numel
                and not isinstance(self.region.steps[each], Constant)
                and self._tiles(each, known[each])
            )
            if (source := next(sources, None)) is not None:
                known[at] = [self._inverse(step, index) for index in known[source]]
        return known[output]

    def _inverse(self, step: Apply | View, index: Index) -> Index:
        if isinstance(step, Apply):
            return index
        shape = step.kind.shape
        order = sorted(range(len(shape)), key=lambda dim: -step.strides[dim])
        strides = tuple(row_major(shape)[dim] for dim in order)
        return self.space.through(index, tuple(shape[dim] for dim in order), strides)

    def _tiles(self, at: int, indices: list[Index]) -> bool:
        """Whether they reach each element once, and from one point of the space."""
        points = self.space.count(self.space.lanes()[0])
        return (
            len(indices) * points == self.region.kind(at).numel
            and all(self.space.count(index) == points for index in indices)
            and not self._overlap(at, indices)
        )

    def _overlap(self, at: int, indices: list[Index]) -> bool:
        shape = self.region.kind(at).shape
        return any(self.space.overlap(*pair, shape) for pair in combinations(indices, 2))
