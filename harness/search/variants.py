"""The pipelines × recompute options of a grid, as arrays of what their ranks hold and run."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.layout.layout import Layout
from harness.layout.space import Pipeline, RecomputeOption, Space, with_options
from harness.layout.stages import Array
from harness.program.owners import Owners
from harness.simulate.schedule import in_flight

Options = tuple[RecomputeOption, ...]
_MOST_RANGES = 6  # into which the numbers of recomputed layers are grouped


class _Counts(NamedTuple):
    """One pipeline's counts of the owners. Each array starts with the recompute option."""

    options: list[RecomputeOption]
    own: Array  # then by rank, of those that may end last
    before: Array  # in the chunks before each of those ranks' first
    first_rank: Array  # then by chunk


@dataclass(frozen=True, eq=False)
class Variants:
    """A grid's variants: its pipelines, each under each of its recompute options.

    Arrays start with the variant and end with the owner. A variant may stand for a range of numbers
    of recomputed layers: it then has the work of the fewest, and the memory of the most.
    """

    options: list[tuple[Pipeline, RecomputeOption]]
    own: Array  # what each of the ranks that may end last runs for a micro-batch
    before: Array  # what the chunks before each one's first run
    defers_weight_gradients: NDArray[np.bool_]
    vpp: Array
    continues: NDArray[np.bool_]  # whether its range follows that of the variant before it
    holdings: Array  # the distinct counts of parameter groups that a first rank has
    holds: NDArray[np.intp]  # which of those each variant's has
    _first_ranks: dict[Pipeline, Array]
    _in_flight: dict[int, Array] = field(default_factory=dict)

    def in_flight(self, micro_batches: int) -> Array:
        """The owners whose activations the first rank holds, at one of its fullest moments."""
        if micro_batches not in self._in_flight:
            self._in_flight[micro_batches] = np.concatenate(
                [
                    _fullest(*pipeline[:3], micro_batches) @ counts
                    for pipeline, counts in self._first_ranks.items()
                ]
            )
        return self._in_flight[micro_batches]


def variants_of(space: Space, owners: Owners, pipelines: tuple[Pipeline, ...]) -> Variants:
    in_ranges = space.searches_layers
    counts = {
        line: _counts(owners, line._replace(schedule=""), space.recompute_options(line), in_ranges)
        for line in pipelines
    }
    own = np.concatenate([counted.own for counted in counts.values()])
    holdings, holds = np.unique(own[:, 0, owners.group_columns], axis=0, return_inverse=True)
    options = [(line, option) for line, counted in counts.items() for option in counted.options]
    return Variants(
        options,
        own,
        before=np.concatenate([counted.before for counted in counts.values()]),
        defers_weight_gradients=np.array([line.schedule == "zero_bubble" for line, _ in options]),
        vpp=np.array([line.vpp for line, _ in options]),
        continues=np.array([in_ranges and (one.recompute_layers or 0) > 1 for _, one in options]),
        holdings=holdings,
        holds=holds.ravel(),
        _first_ranks={line: counted.first_rank for line, counted in counts.items()},
    )


@lru_cache(maxsize=2**10)
def mean_rank(owners: Owners, pipelines: tuple[Pipeline, ...]) -> tuple[Array, Array, bool]:
    """The best case among the pipelines, for their mean rank.

    Gives its counts of the owners, those of the chunks before it, and whether it may put off its
    weights' gradients.
    """
    paths = []
    for pipeline in pipelines:
        counts = owners.counts(with_options(Layout(), pipeline))
        first = counts[: pipeline.pp]
        paths.append([counts.sum(0), (first.cumsum(0) - first).sum(0)])
    own, before = np.min(paths, 0) / pipelines[0].pp
    return own, before, any(pipeline.schedule == "zero_bubble" for pipeline in pipelines)


@lru_cache(maxsize=2**12)
def _counts(owners: Owners, pipeline: Pipeline, options: Options, in_ranges: bool) -> _Counts:
    order, pp = owners.order, pipeline.pp
    stages = order.stage_layers(with_options(Layout(), pipeline))
    repeats = order.repeats(stages)

    def counts_under(options: list[RecomputeOption]) -> Array:
        """By option, by chunk of a rank, and by rank."""
        by_mode = []
        for mode, alike in groupby(options, lambda option: option.recompute):
            most = [option.recompute_layers or len(order.layers) for option in alike]
            by_mode.append(owners.counts_of(pp, repeats, order.recomputed(stages, most), mode))
        return np.concatenate(by_mode).reshape(len(options), pipeline.vpp, pp, len(owners))

    partial = [option for option in options if in_ranges and option.recompute_layers]
    width = -(-len(partial) // _MOST_RANGES) or 1
    ranges = [[option] for option in options[: len(options) - len(partial)]]
    ranges += (partial[start : start + width] for start in range(0, len(partial), width))
    fewest = [own[0] for own in ranges]
    running = counts_under(fewest)
    holding = counts_under([own[-1] for own in ranges]) if width > 1 else running
    # Of the ranks between the ends, the last of those with the most layers waits longest.
    layers = np.reshape(stages, (-1, pp)).sum(0)
    ranks = sorted({0, *sorted(range(1, pp - 1), key=layers.__getitem__)[-1:], pp - 1})
    before = running[:, 0].cumsum(1) - running[:, 0]
    return _Counts(fewest, running.sum(1)[:, ranks], before[:, ranks], holding[:, :, 0])


@lru_cache(maxsize=2**14)
def _fullest(pp: int, schedule: str, vpp: int, micro_batches: int) -> Array:
    """The micro-batches in each of the first rank's chunks, when that rank holds the most."""
    moments = in_flight(schedule, pp, vpp, micro_batches, ranks=1)[0]
    return moments[np.lexsort((moments[:, 0], moments.sum(-1)))[-1]].copy()
