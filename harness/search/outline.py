"""The least time of a transformer's pieces, priced without lowering each micro-batch size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import inf

import numpy as np

from harness.costs.cost_model import CannotRun
from harness.costs.roofline import Group
from harness.layout.layout import Layout
from harness.layout.space import RECOMPUTE
from harness.measure.job import Job, jobs_of
from harness.search.sample import Op, Sample, Slot, sample_of
from harness.simulate.estimate import groups_of, joined, tier_of
from harness.simulate.schedule import Array
from harness.simulate.simulator import Simulator
from harness.simulate.step import rates_of, tiers_of

Traffic = tuple[str, Group, float]
_Way = list[tuple[Op, Job]]  # to run a region


class Outlines:
    """Times are by piece and pass, with a last row of zeros for the sends."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.prices, constants = simulator, simulator.prices, simulator.constants
        self.rates, self.tiers = rates_of(constants), tiers_of(constants)
        self.exposed = min(constants["tensor_overlap_cost"], 1)  # of traffic that is hidden
        self._samples, self._ops = cache(self._sample_of), cache(self._ops_us)
        self._ways = cache(self._ways_of)
        self._moving: dict[tuple[object, ...], Array] = {}

    def sample(self, grid: Layout) -> Sample:
        return self._samples(_single(grid.local))

    def rough_us(self, grids: Sequence[Layout]) -> list[Array]:
        """For each, its products and its traffic."""
        self._prefetch(dict.fromkeys(grid.local for grid in grids), whole=False)
        pairs = zip(grids, self._moving_us(grids), strict=True)
        return [self._ops(grid.local, False, False)[0] + moving for grid, moving in pairs]

    def times_us(self, grid: Layout, whole: bool, recompute: str) -> Array:
        """The `whole` has the other ops too, each region at its fastest."""
        ops: Array = self._ops(grid.local, whole, True)[RECOMPUTE.index(recompute)]
        return ops + self._moving_us([grid])[0]

    def traffic_us(self, kind: str, group: Group, size: float) -> float:
        rate = float(self.tiers[tier_of(self.prices.cluster, kind, group)])
        return rate * self.prices.collective(kind, group, size).time_us

    def _sample_of(self, single: Layout) -> Sample:
        programs, impls = self.simulator.programs, self.simulator.impls
        nodes = programs.graph_of(single, None).nodes if impls else ()
        kernels = frozenset((each.kernel_name, "eager") for each in nodes if each.kernel_name)
        return sample_of(programs.get(single), programs.get(single, kernels))

    def _ways_of(self, local: Layout, whole: bool) -> list[tuple[int, list[_Way]]]:
        """Each region's piece, and the ways to run it."""

        def way(ops: list[Op], impl: str) -> _Way:
            return [(op, job) for op in ops for job in jobs_of(op.at(local.micro_batch), impl)]

        sample, impls = self.sample(local), self.simulator.impls
        return [
            (piece, [way(eager, "eager"), *(way([fused], impl) for impl in impls if fused)])
            for piece, eager, fused in (sample.regions if whole else sample.products)
        ]

    def _prefetch(self, locals_: Iterable[Layout], whole: bool) -> None:
        regions = (ways for local in locals_ for _, ways in self._ways(local, whole))
        jobs = dict.fromkeys(job for ways in regions for way in ways for _, job in way)
        self.simulator.demands.op_prices.prefetch(jobs)

    def _op_us(self, op: Op, job: Job) -> float:
        try:
            price = self.simulator.demands.price(job, op.kind)
            return float(op.step.runs * self.rates[op.kind] * price.time_us)
        except CannotRun:  # lowering will say so, or do without the kernel
            return 0 if job.impl == "eager" else inf

    def _ops_us(self, local: Layout, whole: bool, reruns: bool) -> Array:
        """By mode of recompute, which adds nothing without `reruns`."""
        sample = self.sample(local)

        def passes_us(way: _Way) -> list[float]:
            """Forward, then backward in each mode."""
            found = [0.0] * (1 + len(RECOMPUTE))
            for op, job in way:
                time_us = self._op_us(op, job)
                found[0] += 0 if job.backward else time_us
                for mode in range(len(RECOMPUTE)):
                    if job.backward or (reruns and sample.reruns[op.step][mode]):
                        found[1 + mode] += time_us
            return found

        self._prefetch([local], whole)
        times = np.zeros((len(sample.eager.pieces) + 1, 1 + len(RECOMPUTE)))
        for piece, ways in self._ways(local, whole):
            times[piece] += [min(each) for each in zip(*map(passes_us, ways), strict=True)]
        return np.array([times[:, [0, 1 + mode]] for mode in range(len(RECOMPUTE))])

    def _moving_us(self, grids: Sequence[Layout]) -> list[Array]:
        keys = [(each.local, *map(each.stride, ("tp", "cp", "dp"))) for each in grids]
        new = {key: grid for key, grid in zip(keys, grids, strict=True) if key not in self._moving}
        traffic = {key: list(self._traffic(grid)) for key, grid in new.items()}
        self.prices.prefetch(collectives=(each for own in traffic.values() for *_, each in own))
        for key, grid in new.items():
            self._moving[key] = times = np.zeros((len(self.sample(grid).eager.pieces) + 1, 2))
            for slot, share, collective in traffic[key]:
                times[slot] += share * self.traffic_us(*collective)
        return [self._moving[key] for key in keys]

    def _traffic(self, grid: Layout) -> Iterator[tuple[Slot, float, Traffic]]:
        """Each collective, with how much of its time is left at the least."""
        spec, sample = self.simulator.spec, self.sample(grid)
        groups = dict(groups_of(sample.eager, grid))
        for (slot, collectives), count in sample.traffic.items():
            for kind, group, size, axis in joined(collectives, groups):
                hides = axis == "cp" or spec.train.overlap == "all"
                hides = hides or bool(slot[1] and spec.framework.hides_backward_tp)
                share = self.exposed if hides and kind != "all_to_all" else 1
                if axis != "dp":
                    yield slot, count * share, (kind, group, size * grid.micro_batch)


@lru_cache(maxsize=2**14)
def _single(local: Layout) -> Layout:
    return replace(local, micro_batch=1)
