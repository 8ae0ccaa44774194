"""Ops on a dimension that packs several projections, such as queries, keys and values.

Tensor parallelism needs a share of each on every rank. So the dimension holds `groups` equal runs,
each with a share of every projection, as Megatron-LM lays them out. With one group, as on a rank,
these are torch's own ops.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def packed_split(input: Tensor, sizes: Sequence[int], dim: int, groups: int) -> tuple[Tensor, ...]:
    runs = input.unflatten(dim, (groups, -1))
    pieces = runs.split([size // groups for size in sizes], dim + 1)
    return tuple(piece.flatten(dim, dim + 1) for piece in pieces)


def packed_cat(tensors: Sequence[Tensor], dim: int, groups: int) -> Tensor:
    if groups == 1:
        return torch.cat(list(tensors), dim)
    runs = [tensor.unflatten(dim, (groups, -1)) for tensor in tensors]
    return torch.cat(runs, dim + 1).flatten(dim, dim + 1)


def packed_view(input: Tensor, shape: Sequence[int], dim: int, groups: int) -> Tensor:
    """A reshape that takes `dim` apart, with the packed projections along the first new size."""
    runs = input.unflatten(dim, (groups, shape[dim], -1))
    return runs.transpose(dim, dim + 1).reshape(tuple(shape))
