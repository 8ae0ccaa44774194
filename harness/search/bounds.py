"""Lower bounds on the step's time and memory, for many layouts at once.

They have no model of their own. A step takes no less if it has more work, so the formulas of
`simulate/` give a bound when they are given only a part of the work.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from harness.costs.cost_model import CannotRun
from harness.layout.layout import Layout
from harness.layout.space import Space, with_options
from harness.layout.stages import Array
from harness.program.program import LocalProgram
from harness.search.essentials import EssentialWork
from harness.search.variants import Variants, mean_rank, variants_of
from harness.simulate.memory import Footprint, group_bytes, state_of
from harness.simulate.passes import Load, Running, pass_times
from harness.simulate.schedule import earliest_ends
from harness.simulate.simulator import Simulator
from harness.simulate.step import hiding_passes

_NEVER_SHORT = 1e9  # passes to hide behind
_NEAR = 1.3  # grids whose first bounds are within this factor get their second ones together


class GridBounds(NamedTuple):
    """The bounds of a grid's layouts, by ZeRO option and variant."""

    zeros: list[Layout]
    variants: Variants
    step_s: Array
    bytes: Array

    def least_s(self, limit_bytes: float) -> float:
        return float(self.step_s.min(initial=np.inf, where=self.bytes <= limit_bytes))

    def layouts(self, limit_bytes: float) -> Iterator[tuple[float, Layout]]:
        """Those that may fit, by ascending bound. Of ranges of recomputed layers, the first."""
        fits = self.bytes <= limit_bytes
        fits[:, 1:] &= ~(self.variants.continues[1:] & fits[:, :-1])
        bounds = zip(self.step_s[fits].tolist(), np.argwhere(fits).tolist(), strict=True)
        for bound_s, (zero, variant) in sorted(bounds):
            yield bound_s, with_options(self.zeros[zero], *self.variants.options[variant])


class Bounds:
    """Three for each grid of a space, each tighter and costlier than the one before."""

    def __init__(self, simulator: Simulator, essentials: EssentialWork, space: Space) -> None:
        self.simulator, self.essentials, self.space = simulator, essentials, space
        self.constants = simulator.constants
        self.of_all_work = cache(self._of_all_work)
        self._series = {grid: series for series in space.series for grid in series}
        self._of_essentials: dict[Layout, GridBounds] = {}

    @cached_property
    def of_mean_rank(self) -> dict[Layout, float]:
        """From the essential work of the mean rank, with no ZeRO or recompute."""
        bounds: dict[Layout, float] = {}
        by_sharding = defaultdict(list)
        for series in self.space.series:
            by_sharding[series[0].local_key, series[0].order].append(series)
        for several in by_sharding.values():
            grids = [grid for series in several for grid in series]
            try:
                sums, owners = (
                    self.essentials.sums(grids),
                    self.essentials.local(grids[0]).program.owners,
                )
            except CannotRun:  # opening a grid will say so
                bounds |= dict.fromkeys(grids, 0.0)
                continue
            paths = np.array([mean_rank(owners, self.space.pipelines(grid)) for grid in grids])
            own, before = (
                Load.of(load[..., None, None]) for load in np.einsum("fpgo,gso->sfpg", sums, paths)
            )
            defers = [
                any(p.schedule == "zero_bubble" for p in self.space.pipelines(g)) for g in grids
            ]
            running = self._running(grids, 2)._replace(
                defers_weight_gradients=np.reshape(defers, (-1, 1, 1))
            )
            bounds.update(zip(grids, self._seconds(own, before, running).tolist(), strict=True))
        return bounds

    def of_essentials(self, grid: Layout) -> GridBounds:
        """From the essential work of the ranks that may end last."""
        if grid not in self._of_essentials:
            first, pipelines = self.of_mean_rank, self.space.pipelines(grid)
            grids = [
                other
                for other in self._series[grid]
                if other not in self._of_essentials and first[other] <= _NEAR * first[grid]
                if self.space.pipelines(other) is pipelines and self.essentials.alike(grid, other)
            ]
            sums = self.essentials.sums(grids) + self.essentials.send_sums(grids)
            kept = self.essentials.kept_bytes(grids)
            tables = self._tables(grids, self.essentials.local(grid), sums, kept)
            self._of_essentials.update(zip(grids, tables, strict=True))
        return self._of_essentials[grid]

    def _of_all_work(self, grid: Layout) -> GridBounds:
        local = self.simulator.program(grid)
        sums = self.simulator.sums(self.simulator.pass_estimates(local, grid), local)
        [table] = self._tables([grid], local, sums[:, :, None], local.activation_bytes.kept[None])
        return table

    def _tables(
        self, grids: Sequence[Layout], local: LocalProgram, sums: Array, kept: Array
    ) -> Iterator[GridBounds]:
        """For grids that differ only in their micro-batch. Arrays go by grid, zero and variant."""
        simulator, space, owners = self.simulator, self.space, local.program.owners
        options = tuple((line, space.recompute_options(line)) for line in space.pipelines(grids[0]))
        variants, zeros = (
            variants_of(owners, options, space.searches_layers),
            space.zero_options(grids[0]),
        )
        sharded = [with_options(grids[0], zero) for zero in zeros]
        counts = [grid.micro_batches(space.graph) for grid in grids]

        held = np.array([group_bytes(local, layout) for layout in sharded])
        state = state_of(variants.own[:, 0, owners.group_columns], held)
        activations = np.array(
            [[variants.in_flight(n) @ own] for n, own in zip(counts, kept, strict=True)]
        )
        memory = Footprint(state, activations).memory(self.constants).total * (1 - 1e-9)

        def load(sums: Array, counts: Array, at: tuple[slice | None, ...]) -> Load:
            return Load.of(
                np.tensordot(sums, counts, (-1, -1))[
                    (slice(None), slice(None), *at, slice(None), None)
                ]
            )

        by_grid, by_zero = (slice(None), None), (None, slice(None))
        weights = load(simulator.parameter_sums(local, sharded), variants.own, by_zero)
        own, before = (load(sums, paths, by_grid) for paths in (variants.own, variants.before))
        lanes = own.lanes._replace(data=weights.lanes.data, optimizer=weights.lanes.optimizer)
        running = self._running(grids, 4)
        # Under ZeRO-2 and 3, two kinds of communication hide behind the same passes, and so a
        # longer pass could make a shorter step. Letting one hide wholly rules that out.
        passes = hiding_passes(grids[0].pp, variants.vpp[:, None, None], running.micro_batches)
        stages = np.reshape([zero.zero for zero in zeros], (-1, 1, 1, 1))
        running = running._replace(
            defers_weight_gradients=variants.defers_weight_gradients[:, None, None],
            overlaps_data=np.reshape(
                [simulator.overlaps_data(one) for one in sharded], stages.shape
            ),
            hiding_passes=np.where(stages > 1, _NEVER_SHORT, passes),
        )
        step_s = self._seconds(
            own._replace(lanes=lanes, data_units=weights.data_units), before, running
        )
        for grid, times, sizes in zip(grids, step_s, memory, strict=True):
            yield GridBounds([with_options(grid, zero) for zero in zeros], variants, times, sizes)

    def _running(self, grids: Sequence[Layout], more_dimensions: int) -> Running:
        counts = [(g.micro_batches(self.space.graph), g.dp * g.tp * g.cp) for g in grids]
        return Running(*np.transpose(counts).reshape(2, -1, *[1] * more_dimensions))

    def _seconds(self, own: Load, before: Load, running: Running) -> Array:
        """When the last of some ranks can end, from their `own` load and that `before` them."""
        times = pass_times(own, running, self.constants)
        waits = pass_times(before, running._replace(overlaps_data=False), self.constants)
        ends_us = earliest_ends(times[:3], waits[:3], running.micro_batches)
        return (ends_us[..., 0, :] + times.finish).max(-1) / 1e6
