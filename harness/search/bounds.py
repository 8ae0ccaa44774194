"""Lower bounds on the step's time and memory, for many layouts at once.

They have no model of their own. A step takes no less if it has more work, so the formulas of
`simulate/` give a bound when they are given only a part of the work.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from harness.costs.cost_model import CannotRun
from harness.layout.layout import Layout
from harness.layout.space import Space, ZeroOption, with_options
from harness.layout.stages import Array
from harness.program.owners import MODES
from harness.program.program import LocalProgram
from harness.program.work import Lane, Phase
from harness.search.essentials import EssentialWork
from harness.search.variants import Variants, mean_rank, variants_of
from harness.simulate.memory import State, bytes_by_group, least_bytes, state_of
from harness.simulate.passes import Load, Running, pass_times
from harness.simulate.schedule import earliest_ends
from harness.simulate.simulator import Simulator
from harness.simulate.step import hiding_passes

_NEVER_SHORT = 1e9  # passes to hide behind
_NEAR = 1.5  # grids whose first bounds are within this factor get their second ones together


class Front(NamedTuple):
    """The bounds of a grid that no other beats in both time and memory."""

    step_s: Array
    bytes: Array

    def least_s(self, limit_bytes: float) -> float:
        return float(self.step_s.min(initial=np.inf, where=self.bytes <= limit_bytes))


class GridBounds(NamedTuple):
    """The bounds of one grid's layouts. The arrays go by ZeRO option and variant."""

    grid: Layout
    zeros: Sequence[ZeroOption]
    variants: Variants
    step_s: Array
    bytes: Array

    def front(self) -> "Front":
        finite = np.isfinite(self.step_s)
        order = (step_s := self.step_s[finite]).argsort()
        sizes = self.bytes[finite][order]
        is_leaner = np.diff(np.minimum.accumulate(sizes), prepend=np.inf) < 0
        return Front(step_s[order[is_leaner]], sizes[is_leaner])

    def layouts(self, limit_bytes: float) -> Iterator[tuple[float, Layout]]:
        """The layouts that may fit, by ascending bound.

        Of the ranges of recomputed layers that may fit, only the first is given.
        """
        fits = self.bytes <= limit_bytes
        fits[:, 1:] &= ~(self.variants.continues[1:] & fits[:, :-1])
        bounds_s, places = self.step_s[fits], np.argwhere(fits)
        for index in bounds_s.argsort(kind="stable"):
            zero, variant = places[index]
            options = self.zeros[zero], *self.variants.options[variant]
            yield float(bounds_s[index]), with_options(self.grid, *options)


class Bounds:
    """Three bounds for each grid of a space, each tighter and costlier than the one before."""

    def __init__(self, simulator: Simulator, essentials: EssentialWork, space: Space) -> None:
        self.simulator, self.essentials, self.space = simulator, essentials, space
        self.constants = simulator.constants
        self._series = {grid: series for series in space.series for grid in series}
        self._fronts: dict[tuple[Layout, float], Front] = {}
        self._of_all_work: dict[tuple[Layout, float], GridBounds] = {}
        self._variants = cache(partial(variants_of, space))
        self._zero: dict[object, tuple[list[Layout], Array]] = {}

    @cached_property
    def of_mean_rank(self) -> dict[Layout, float]:
        """From the essential work of the mean pipeline rank, with no ZeRO or recompute."""
        bounds: dict[Layout, float] = {}
        by_sharding: dict[object, list[Layout]] = defaultdict(list)
        for series in self.space.series:
            by_sharding[series[0].local_key, series[0].order] += series
        for grids in by_sharding.values():
            try:
                sums = self.essentials.pass_sums(grids)
            except CannotRun:  # opening a grid will say so
                bounds |= dict.fromkeys(grids, 0.0)
                continue
            owners = self.essentials.local(grids[0]).program.owners
            ranks = [mean_rank(owners, self.space.pipelines(grid)) for grid in grids]
            own, before, defers = map(np.array, zip(*ranks, strict=True))
            load, waiting = (Load.of((sums * n).sum(-1)[..., None, None]) for n in (own, before))
            running = self._running(grids, 2)._replace(
                defers_weight_gradients=defers[:, None, None]
            )
            bounds.update(zip(grids, self._seconds(load, waiting, running).tolist(), strict=True))
        return bounds

    def of_essentials(self, grid: Layout, limit_bytes: float) -> float:
        """From the essential work of the busiest rank, with ZeRO, recompute and the sends.

        It is infinite if no layout on the grid can fit within the limit.
        """
        limit = max(limit_bytes, self.simulator.limit_bytes)  # which then serves all lower ones
        if (grid, limit) not in self._fronts:
            first, pipelines = self.of_mean_rank, self.space.pipelines(grid)
            grids = [
                other
                for other in self._series[grid]
                if first[grid] <= first[other] <= _NEAR * first[grid]
                if self.space.pipelines(other) is pipelines and self.essentials.alike(grid, other)
            ]
            sums = self.essentials.pass_sums(grids) + self.essentials.send_sums(grids)
            local = self.essentials.local(grid)
            kept = self.essentials.kept_bytes(list(map(self._keeping_least, grids)))
            for bounds in self._of_grids(grids, local, sums, kept, limit):
                self._fronts[bounds.grid, limit] = bounds.front()
        return self._fronts[grid, limit].least_s(limit_bytes)

    def of_all_work(self, grid: Layout, limit_bytes: float) -> GridBounds:
        """For each layout on the grid, from all the work of its busiest rank."""
        limit, simulator = max(limit_bytes, self.simulator.limit_bytes), self.simulator
        if (key := (grid, limit)) not in self._of_all_work:
            local = simulator.program(grid)
            sums = simulator.sums(simulator.pass_estimates(local, grid), local)[:, :, None]
            kept = simulator.program(self._keeping_least(grid)).activation_bytes.kept[None]
            [self._of_all_work[key]] = self._of_grids([grid], local, sums, kept, limit)
        return self._of_all_work[key]

    def _keeping_least(self, grid: Layout) -> Layout:
        """Selective recompute is bounded by the memory that it leaves with all its modules."""
        return replace(grid, recompute_modules=self.space.modules) if self.space.modules else grid

    def _of_grids(
        self, grids: Sequence[Layout], local: LocalProgram, sums: Array, kept: Array, limit: float
    ) -> Iterator[GridBounds]:
        """For grids of one series. Arrays go by grid, ZeRO option and variant.

        Layouts that cannot fit within the limit may be left at an infinite time.
        """
        space, owners, zeros = self.space, local.program.owners, self.space.zero_options(grids[0])
        variants = self._variants(owners, space.pipelines(grids[0]))
        layouts, held = self._under_zero(grids[0], local)
        state = State(*(part[:, variants.holds] for part in state_of(variants.holdings, held)))
        in_flight = np.array(
            [variants.in_flight(grid.micro_batches(space.graph)) for grid in grids]
        )
        activations = (in_flight @ kept[:, :, None]).swapaxes(1, 2) * (1 - local.offloaded_share)
        memory = least_bytes(state, activations, local.framework, self.constants) * (1 - 1e-9)

        step_s, fits = np.full(memory.shape, np.inf), np.asarray((memory <= limit).any(0))
        if fits.any():
            rows, columns = np.flatnonzero(fits.any(1)), np.flatnonzero(fits.any(0))
            fitting = [layouts[row] for row in rows]
            times = self._times_s(grids, local, sums, fitting, variants, columns)
            step_s[:, rows[:, None], columns] = times
        for grid, own_s, own_bytes in zip(grids, step_s, memory, strict=True):
            yield GridBounds(grid, zeros, variants, own_s, own_bytes)

    def _under_zero(self, grid: Layout, local: LocalProgram) -> tuple[list[Layout], Array]:
        """The series' first grid under each ZeRO option, and the bytes of its parameter groups."""
        first = self._series[grid][0]
        if (key := (first, local.parameters)) not in self._zero:
            layouts = [with_options(first, zero) for zero in self.space.zero_options(first)]
            self._zero[key] = (
                layouts,
                np.array([bytes_by_group(local, layout) for layout in layouts]),
            )
        return self._zero[key]

    def _times_s(
        self,
        grids: Sequence[Layout],
        local: LocalProgram,
        sums: Array,
        zeros: Sequence[Layout],
        variants: Variants,
        chosen: np.ndarray,
    ) -> Array:
        """By grid, by the ZeRO option of each of `zeros`, and by each `chosen` variant."""
        running = self._running(grids, 4)
        if self.space.modules:  # the cheapest of them may cost less than the usual one
            owners = local.program.owners
            segments, sums = range(len(owners.order.blocks)), sums.copy()
            selective, none = ([owners.segment(n, mode) for n in segments] for mode in MODES[1:])
            sums[..., selective] = sums[..., none]
        # Any rank gives a bound. The one with the most work on its path gives about the best.
        work_us = sums[: len(Lane), : Phase.STEP_START, 0].sum((0, 1))
        paths = np.ravel(running.micro_batches)[0] * variants.own[chosen] + variants.before[chosen]
        ranks = (paths @ work_us).argmax(1)
        own, before = variants.own[chosen, ranks].T, variants.before[chosen, ranks].T

        load, waiting = (_load(sums, counts, np.s_[:, None]) for counts in (own, before))
        weights = _load(self.essentials.parameter_sums(local, zeros), own, np.s_[None, :])
        lanes = load.lanes._replace(data=weights.lanes.data, optimizer=weights.lanes.optimizer)

        # Under ZeRO-2 and 3, two kinds of communication hide behind the same passes, and so a
        # longer pass could make a shorter step. Letting one hide wholly rules that out.
        passes = hiding_passes(grids[0].pp, variants.vpp[chosen, None, None], running.micro_batches)
        stages = np.reshape([layout.zero for layout in zeros], (-1, 1, 1, 1))
        running = running._replace(
            defers_weight_gradients=variants.defers_weight_gradients[chosen, None, None],
            overlaps_data=np.reshape([*map(self.simulator.overlaps_data, zeros)], stages.shape),
            hiding_passes=np.where(stages > 1, _NEVER_SHORT, passes),
        )
        return self._seconds(
            load._replace(lanes=lanes, data_units=weights.data_units), waiting, running
        )

    def _running(self, grids: Sequence[Layout], more_dimensions: int) -> Running:
        counts = [(g.micro_batches(self.space.graph), g.dp * g.tp * g.cp) for g in grids]
        running = Running(*np.transpose(counts).reshape(2, -1, *[1] * more_dimensions))
        return running._replace(dispatch_hides=self.simulator.dispatch_hides)

    def _seconds(self, own: Load, before: Load, running: Running) -> Array:
        """When a rank can end at the earliest, from its `own` load and that `before` it."""
        times = pass_times(own, running, self.constants)
        waits = pass_times(before, running._replace(overlaps_data=False), self.constants)
        ends_us = earliest_ends(times[:3], waits[:3], running.micro_batches)
        return (ends_us[..., 0, 0] + times.finish[..., 0]) / 1e6


def _load(sums: Array, counts: Array, dimensions: tuple[slice | None, ...]) -> Load:
    """Of one rank for each column of `counts`. `dimensions` spreads the layouts of `sums`."""
    flat = sums.reshape(-1, len(counts)) @ counts
    return Load.of(flat.reshape(*sums.shape[:-1], -1, 1, 1)[:, :, *dimensions])
