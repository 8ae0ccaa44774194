"""The launches that turn a backward kernel's partial sums into broadcast operands' gradients."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from math import prod

import torch
from torch import Tensor

from ._region import row_major
from ._source import Partials

# `sum_partials` gives each strip of columns one program, which suits partial sums up to this tall.
MOST_PARTIAL_ROWS = 1024

Sum = tuple[Callable[..., None], list[str]]  # a function, and the names of the tensors it takes


def sums_of(partials: Mapping[str, Partials]) -> list[Sum]:
    """One launch for every two gradients that `sum_partials` can write, and two for any other."""
    from .._partials import sum_partials

    sums: list[Sum] = []
    by_shape: dict[tuple[int, int, int], list[str]] = defaultdict(list)
    for name, layout in partials.items():
        if shape := _stacked_rows(layout):
            by_shape[shape] += layout.tensor, name
        else:
            sums.append((partial(_sum_in_torch, layout), [layout.tensor, name]))
    for shape, names in by_shape.items():
        add = partial(sum_partials, shape)
        sums += [(add, names[start : start + 4]) for start in range(0, len(names), 4)]
    return sums


def _stacked_rows(layout: Partials) -> tuple[int, int, int] | None:
    """The partials' [groups, height, width], if they sum down rows into a dense gradient."""
    shape, first, end = layout.shape, layout.summed[0], layout.summed[-1] + 1
    groups, height, width = prod(shape[:first]), prod(shape[first:end]), prod(shape[end:])
    dense = layout.strides == row_major(shape[:first] + shape[end:]) and not layout.offset
    fits = width > 1 and height <= MOST_PARTIAL_ROWS and layout.dtype == torch.float32
    return (groups, height, width) if dense and fits else None


def _sum_in_torch(layout: Partials, gradient: Tensor, partials: Tensor) -> None:
    total = partials.sum(layout.summed)
    gradient.as_strided(total.shape, layout.strides, layout.offset).copy_(total)
