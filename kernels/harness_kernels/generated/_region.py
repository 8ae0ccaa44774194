"""What a kernel is generated from: a few steps over tensors of known shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch

from ._templates import Template

Shape = tuple[int, ...]


class Declined(ValueError):
    """One kernel cannot do this correctly, or not without moving more bytes than it has to."""


class Kind(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    dtype: torch.dtype
    strides: Shape
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Kind":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.requires_grad)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def packed(self) -> "Kind":
        """The same order of dimensions in memory, with no gaps and no repeats."""
        order = list(range(len(self.shape)))
        if all(stride or size < 2 for size, stride in zip(self.shape, self.strides, strict=True)):
            order.sort(key=lambda dim: -self.strides[dim])
        strides = row_major([self.shape[dim] for dim in order])
        return self._replace(strides=tuple(strides[order.index(dim)] for dim in sorted(order)))


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Step:
    kind: Kind
    operands: tuple[int, ...] = ()  # earlier steps, by position


class Input(Step):
    """The region's next argument."""


class Draw(Step):
    """Uniform random numbers, each a function of the seed and of its position."""


@dataclass(frozen=True)
class Constant(Step):
    value: float = 0


@dataclass(frozen=True)
class Apply(Step):
    """An elementwise op. Its operands are constants or have its shape."""

    template: Template = field(kw_only=True)


@dataclass(frozen=True)
class View(Step):
    """Any reshape, permutation, slice or broadcast: `as_strided` of the operand, row-major."""

    strides: Shape = ()
    offset: int = 0


@dataclass(frozen=True)
class Cat(Step):
    dim: int = 0


@dataclass(frozen=True)
class Region:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> list[int]:
        return [at for at, step in enumerate(self.steps) if isinstance(step, Input)]

    @property
    def draws(self) -> list[int]:
        return [at for at, step in enumerate(self.steps) if isinstance(step, Draw)]

    def kind(self, at: int) -> Kind:
        return self.steps[at].kind
