"""What work and memory belong to, and how many of each of those a pipeline's chunks have."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from harness.layout.layout import Layout
from harness.layout.stages import Array, LayerOrder
from harness.spec.knobs import Affects, cache_key

# As a chunk runs them: the layers that it recomputes come first.
MODES = ("full", "selective", "none")
_PER_SEGMENT = len(MODES) + 1
_stages_key = cache_key(Affects.STAGES, "recompute_blocks")


class GroupPlace(NamedTuple):
    """Where a parameter group is read."""

    segment: int
    first_segment: int  # that reads the same weights: an earlier one, if they are tied
    repeated: bool  # each repeat of the segment has weights of its own


@dataclass(frozen=True, eq=False)
class Owners:
    """Numbers the owners of a rank program's work and memory.

    Each segment has one for its repeats under each mode of recompute, and one for all its repeats.
    The parameter groups follow, and last the chunk itself. Make one with `owners_of`.
    """

    order: LayerOrder
    groups: tuple[GroupPlace, ...]
    _counts: dict[object, Array] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return self.chunk + 1

    @staticmethod
    def segment(segment: int, recompute: str | None = None) -> int:
        return _PER_SEGMENT * segment + (MODES.index(recompute) if recompute else len(MODES))

    def group(self, group: int) -> int:
        return _PER_SEGMENT * len(self.order.blocks) + group

    @property
    def group_columns(self) -> slice:
        return slice(self.group(0), self.chunk)

    @property
    def chunk(self) -> int:
        return self.group(len(self.groups))

    def counts(self, layout: Layout) -> Array:
        """How many of each owner each chunk has."""
        if (key := _stages_key(layout)) not in self._counts:
            self._counts[key] = self.counts_of(layout.pp, *self.order.cut(layout), layout.recompute)
        return self._counts[key]

    def counts_of(self, pp: int, repeats: Array, recomputed: Array, recompute: str) -> Array:
        """The same, from arrays by chunk and segment. `recomputed` may have more dimensions."""
        counts = np.zeros((*recomputed.shape[:-1], len(self)))

        def segments(mode: str | None) -> slice:
            return slice(self.segment(0, mode), self.group(0), _PER_SEGMENT)

        counts[..., segments(recompute)] = recomputed
        counts[..., segments("none")] += repeats - recomputed
        counts[..., segments(None)] = repeats
        counts[..., self.chunk] = 1
        for index, (segment, first, repeated) in enumerate(self.groups):
            held = repeats[:, segment] if repeated else repeats[:, segment] > 0
            if first != segment:  # a rank holds tied weights once
                has_first = repeats[:, first].reshape(-1, pp).any(0)
                held = held * ~np.tile(has_first, len(repeats) // pp)
            counts[..., self.group(index)] = held
        return counts


owners_of = lru_cache(maxsize=2**8)(Owners)  # programs that share them share their counts too
