"""Index arithmetic: where each point of a kernel's iteration space lies in each tensor.

The space starts as one axis over an output's elements. Every position is an affine function of the
axes. Where a view would need a division or a remainder, an axis is split in two instead and the
work starts again, so a kernel ends up with the fewest axes that its views allow.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple, TypeVar

from ._region import Declined, Shape, row_major

# The pieces of a cat that one program computes side by side. Each takes its own registers.
MOST_LANES = 8

Result = TypeVar("Result")


class Index(NamedTuple):
    """The position `offset + sum(stride * axis)`."""

    offset: int
    strides: Shape


class _Refined(Exception):
    """Raised to start again on a finer space."""

    def __init__(self, space: "IterationSpace") -> None:
        self.space = space


@dataclass(frozen=True)
class IterationSpace:
    """The axes that a kernel iterates over."""

    sizes: Shape
    unrolled: tuple[bool, ...]  # such an axis is written out, value by value, in the kernel

    @property
    def looped(self) -> Shape:
        """The sizes that the programs have to cover."""
        return tuple(1 if out else n for n, out in zip(self.sizes, self.unrolled, strict=True))

    def lanes(self) -> list[Index]:
        """One index for each value of the unrolled axes. Together they reach every position."""
        row_strides = row_major(self.sizes)
        strides = tuple(
            stride if n > 1 else 0 for stride, n in zip(row_strides, self.looped, strict=True)
        )
        starts = [
            range(0, n * stride, stride)
            for n, stride, out in zip(self.sizes, row_strides, self.unrolled, strict=True)
            if out
        ]
        return [Index(sum(offsets), strides) for offsets in product(*starts)]

    def last(self, index: Index) -> int:
        """The highest position that `index` reaches."""
        axes = zip(self.sizes, index.strides, strict=True)
        return index.offset + sum((size - 1) * stride for size, stride in axes)

    def count(self, index: Index) -> int:
        """How many different positions `index` reaches."""
        return prod(size for size, stride in zip(self.sizes, index.strides, strict=True) if stride)

    def through(self, index: Index, shape: Shape, strides: Shape, offset: int = 0) -> Index:
        """Map `index`, a row-major position in `shape`, to the position that `strides` give it."""
        new_strides, left, start = [0] * len(self.sizes), list(index.strides), index.offset
        dims = _merged(shape, strides)
        for size, stride in reversed(dims):
            start, first = divmod(start, size)
            offset, last = offset + first * stride, first
            for axis, axis_stride in enumerate(left):
                if axis_stride % size == 0:
                    left[axis] //= size
                    continue
                if axis_stride * (self.sizes[axis] - 1) >= size:
                    raise self.split(axis, size, axis_stride)
                last += axis_stride * (self.sizes[axis] - 1)
                new_strides[axis], left[axis] = axis_stride * stride, 0
            if last >= size:
                raise Declined("a slice runs across the rows of a reshape")
        return Index(offset, tuple(new_strides))

    def split(self, axis: int, period: int, stride: int) -> Exception:
        """The exception to raise so that `axis`, moving by `stride`, restarts at each `period`."""
        size, inner = self.sizes[axis], period // stride
        if period % stride or inner < 2 or size % inner or size == inner:
            return Declined("two views group the same elements in ways that do not nest")
        sizes = (*self.sizes[:axis], size // inner, inner, *self.sizes[axis + 1 :])
        return _Refined(
            IterationSpace(sizes, (*self.unrolled[:axis], False, *self.unrolled[axis:]))
        )

    def unroll(self, axis: int) -> Exception:
        """The exception to raise so that each value of `axis` gets lines of its own."""
        space = IterationSpace(
            self.sizes, (*self.unrolled[:axis], True, *self.unrolled[axis + 1 :])
        )
        if prod(space.sizes) > MOST_LANES * prod(space.looped):
            return Declined(f"a cat does not divide into at most {MOST_LANES} equal parts")
        return _Refined(space)

    def overlap(self, first: Index, second: Index, shape: Shape) -> bool:
        """Whether two indices may reach the same position."""
        if first.strides == second.strides:
            axes = sorted(zip(first.strides, self.sizes, strict=True), reverse=True)
            return _reaches(first.offset - second.offset, [axis for axis in axes if axis[0]])
        for dim in range(len(shape)):
            low, high = sorted(self.along(index, shape, dim) for index in (first, second))
            if self.last(low) < high.offset:
                return False
        return True

    def along(self, index: Index, shape: Shape, dim: int) -> Index:
        """The coordinate of `index` in dimension `dim` of `shape`."""
        return self.through(index, shape, tuple(int(other == dim) for other in range(len(shape))))


def refined(elements: int, build: Callable[[IterationSpace], Result]) -> Result:
    """`build` on the coarsest space that will do. Two spare axes of size 1 can stand for a tile."""
    space = IterationSpace((1, 1, elements), (False,) * 3)
    while True:
        try:
            return build(space)
        except _Refined as finer:
            space = finer.space


def _merged(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Each dimension's (size, stride), with contiguous neighbours merged and sizes of 1 dropped."""
    dims: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if dims and dims[-1][1] == size * stride:
            size *= dims.pop()[0]
        dims.append((size, stride))
    return dims


def _reaches(distance: int, axes: Sequence[tuple[int, int]]) -> bool:
    """Whether two points can lie `distance` apart. `axes` are (stride, size), largest first."""
    if not axes:
        return distance == 0
    (stride, size), rest = axes[0], axes[1:]
    slack = sum(inner_stride * (count - 1) for inner_stride, count in rest)
    low, high = -((slack - distance) // stride), (distance + slack) // stride
    moves = range(max(low, 1 - size), min(high, size - 1) + 1)
    return any(_reaches(distance - move * stride, rest) for move in moves)
