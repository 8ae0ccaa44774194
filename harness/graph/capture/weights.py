"""Weights that a graph holds in another form than the model does."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from harness.ops.call import TensorType


@dataclass(frozen=True)
class Relaid:
    """The formula of a weight, from the parameter `source` of the same module."""

    source: str
    transposed: bool = False
    half: int | None = None  # which half of the last dimension, after that
    offset: float = 0.0  # Gemma's norms store their weights less one
    # A dimension, the sizes of the projections in it, and the groups that share those out.
    packed: tuple[int, tuple[int, ...], int] | None = None

    def __call__(self, stored: Callable[[str], torch.Tensor], wanted: TensorType) -> torch.Tensor:
        weight = self.arranged(stored(self.source)).reshape(wanted.shape) + self.offset
        if self.packed:
            dim, sizes, groups = self.packed
            runs = [piece.unflatten(dim, (groups, -1)) for piece in weight.split(sizes, dim)]
            weight = torch.cat(runs, dim + 1).flatten(dim, dim + 1)
        return weight.contiguous()

    def arranged(self, weight: torch.Tensor) -> torch.Tensor:
        weight = weight.mT if self.transposed else weight
        return weight if self.half is None else weight.chunk(2, -1)[self.half]
