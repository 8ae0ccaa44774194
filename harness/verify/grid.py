"""Which ranks lie along which axes."""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class RankGrid:
    """The size of each axis, outermost first. An axis that is not listed has size 1."""

    sizes: dict[str, int]

    @property
    def devices(self) -> int:
        return prod(self.sizes.values())

    def ranks(self, *axes: str) -> int:
        return prod(self.sizes.get(axis, 1) for axis in axes)

    def index(self, rank: int, axis: str) -> int:
        return rank // self.stride(axis) % self.ranks(axis)

    def stride(self, axis: str) -> int:
        names = [*self.sizes, axis]
        return self.ranks(*names[names.index(axis) + 1 : -1])

    def members(self, *axes: str) -> NDArray:
        """A row for each group of ranks that differ on these axes alone."""
        order = np.argsort([axis in axes for axis in self.sizes], kind="stable")
        ranks = np.arange(self.devices).reshape(*self.sizes.values() or [()])
        return ranks.transpose(order).reshape(-1, self.ranks(*axes))
