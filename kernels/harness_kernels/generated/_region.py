"""A region, which a kernel is generated from: a few ops over tensors of known shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch

from ._templates import Template

Shape = tuple[int, ...]


class Declined(ValueError):
    """One kernel cannot compute a function correctly, or not without moving extra bytes."""


class TensorMeta(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    dtype: torch.dtype
    strides: Shape
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorMeta":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.requires_grad)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def packed(self) -> "TensorMeta":
        """This tensor with its dimensions in the same memory order, but no gaps and no repeats."""
        order = list(range(len(self.shape)))
        if all(stride or size < 2 for size, stride in zip(self.shape, self.strides, strict=True)):
            order.sort(key=lambda dim: -self.strides[dim])
        strides = row_major([self.shape[dim] for dim in order])
        return self._replace(strides=tuple(strides[order.index(dim)] for dim in sorted(order)))


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class RegionOp:
    meta: TensorMeta
    operands: tuple[int, ...] = ()  # the ids of earlier ops; an op's id is its position


class InputOp(RegionOp):
    """The region's next argument."""


class DrawOp(RegionOp):
    """Uniform random numbers, each a function of the seed and of its position."""


@dataclass(frozen=True)
class ConstantOp(RegionOp):
    value: float = 0


@dataclass(frozen=True)
class ApplyOp(RegionOp):
    """An elementwise op. Its operands are constants or have its shape."""

    template: Template = field(kw_only=True)


@dataclass(frozen=True)
class ViewOp(RegionOp):
    """Any reshape, permutation, slice or broadcast: `as_strided` of the operand, row-major."""

    strides: Shape = ()
    offset: int = 0


@dataclass(frozen=True)
class CatOp(RegionOp):
    dim: int = 0


@dataclass(frozen=True)
class Region:
    ops: tuple[RegionOp, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> list[int]:
        return [op_id for op_id, op in enumerate(self.ops) if isinstance(op, InputOp)]

    @property
    def draws(self) -> list[int]:
        return [op_id for op_id, op in enumerate(self.ops) if isinstance(op, DrawOp)]

    def meta(self, op_id: int) -> TensorMeta:
        return self.ops[op_id].meta
