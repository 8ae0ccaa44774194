"""Resolve a region's views and cats, which leaves arithmetic on values at known positions."""

from dataclasses import dataclass
from itertools import accumulate, combinations
from math import gcd

from ._region import ApplyOp, CatOp, ConstantOp, Declined, Region, ViewOp, row_major
from ._space import Index, IterationSpace


@dataclass(frozen=True, slots=True)
class Term:
    """An op's value at one index. An op read at two indices, as a chunk's source is, has two."""

    op_id: int
    index: Index


class TermGraph:
    """Every term that the outputs need, when the space runs over the elements of output `root`."""

    def __init__(self, region: Region, root: int, space: IterationSpace) -> None:
        self.region, self.space = region, space
        # For each op and each of its indices, the terms that it is made from.
        self.reads: list[dict[Index, list[Term]]] = [{} for _ in region.ops]
        self._pull(root, space.lanes())
        for op_id in reversed(region.outputs):
            if not self.reads[op_id]:
                self._pull(op_id, self._pushed(op_id))
        for op_id in region.outputs:
            if not self._tiles(op_id, list(self.reads[op_id])):
                raise Declined("the outputs do not have one element for each point of the kernel")
        for op_id in region.inputs:
            if self._overlap(op_id, list(self.reads[op_id])):
                raise Declined("part of an input would be read twice")

    def covers(self, op_id: int) -> bool:
        """Whether all of this input is read."""
        return sum(map(self.space.count, self.reads[op_id])) == self.region.meta(op_id).numel

    def _pull(self, output: int, indices: list[Index]) -> None:
        pending = [Term(output, index) for index in indices]
        while pending:
            term = pending.pop()
            if term.index not in (reads := self.reads[term.op_id]):
                reads[term.index] = sources = self._sources(term.op_id, term.index)
                pending += sources

    def _sources(self, op_id: int, index: Index) -> list[Term]:
        op = self.region.ops[op_id]
        if isinstance(op, ViewOp):
            source = self.space.through(index, op.meta.shape, op.strides, op.offset)
            return [Term(op.operands[0], source)]
        if isinstance(op, CatOp):
            return [self._piece(op, index)]
        anywhere = Index(0, (0,) * len(index.strides))
        return [
            Term(operand, index if self.region.meta(operand).shape else anywhere)
            for operand in op.operands
        ]

    def _piece(self, cat: CatOp, index: Index) -> Term:
        """The piece that holds all of `index`. The space is refined until one does."""
        space, shapes = self.space, [self.region.meta(operand).shape for operand in cat.operands]
        along = space.along(index, cat.meta.shape, cat.dim)
        ends = list(accumulate(shape[cat.dim] for shape in shapes))
        for op_id, shape, end in zip(cat.operands, shapes, ends, strict=True):
            start, strides = end - shape[cat.dim], row_major(shape)
            if start <= along.offset and space.last(along) < end:
                offset = -start * strides[cat.dim]
                return Term(op_id, space.through(index, cat.meta.shape, strides, offset))
        stride, unit = max(along.strides), gcd(*ends)
        axis = along.strides.index(stride)
        raise space.unroll(axis) if stride >= unit else space.split(axis, unit, stride)

    def _pushed(self, output: int) -> list[Index]:
        """Indices for an output that the root does not read, from a value that both read."""
        known = [list(reads) for reads in self.reads]
        for op_id, op in enumerate(self.region.ops[: output + 1]):
            if known[op_id] or not isinstance(op, ApplyOp | ViewOp):
                continue
            sources = (
                operand
                for operand in op.operands
                if self.region.meta(operand).numel == op.meta.numel
                and not isinstance(self.region.ops[operand], ConstantOp)
                and self._tiles(operand, known[operand])
            )
            if (source := next(sources, None)) is not None:
                known[op_id] = [self._inverse(op, index) for index in known[source]]
        return known[output]

    def _inverse(self, op: ApplyOp | ViewOp, index: Index) -> Index:
        if isinstance(op, ApplyOp):
            return index
        shape = op.meta.shape
        order = sorted(range(len(shape)), key=lambda dim: -op.strides[dim])
        strides = tuple(row_major(shape)[dim] for dim in order)
        return self.space.through(index, tuple(shape[dim] for dim in order), strides)

    def _tiles(self, op_id: int, indices: list[Index]) -> bool:
        """Whether `indices` reach each of the op's elements once, from one point of the space."""
        points = self.space.count(self.space.lanes()[0])
        return (
            len(indices) * points == self.region.meta(op_id).numel
            and all(self.space.count(index) == points for index in indices)
            and not self._overlap(op_id, indices)
        )

    def _overlap(self, op_id: int, indices: list[Index]) -> bool:
        shape = self.region.meta(op_id).shape
        return any(self.space.overlap(*pair, shape) for pair in combinations(indices, 2))
