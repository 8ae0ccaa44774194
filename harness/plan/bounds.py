"""The least that a grid's steps can take, found far more cheaply than a step is priced."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from harness.costs.prices import CannotRun
from harness.costs.roofline import Group
from harness.measure.job import Job, jobs_of
from harness.ops.instance import Instance
from harness.plan import demand, zero
from harness.plan.demand import (
    BACKWARD,
    BLOCKING,
    FORWARD,
    RECOMPUTE,
    SEND,
    TIERS,
    kind_of,
    tier_of,
)
from harness.plan.layout import Layout
from harness.plan.memory import Memory, footprints
from harness.plan.pricer import Pricer
from harness.plan.program import Program
from harness.plan.schedule import Array, by_rank
from harness.plan.space import Space
from harness.plan.stages import cut
from harness.plan.timing import rates_of, stragglers, tiers_of
from harness.shard.placement import Collective
from harness.shard.sharded import Compute, Sharded

Slot = tuple[int, int]  # a segment, and 0 for its forward or 1 for its backward


class _Outline(NamedTuple):
    """What a micro-batch of one sample does, whichever ops are fused. It grows with the samples."""

    sharded: Sharded
    products: list[tuple[int, Compute, str]]  # each with its segment and the batch's label
    traffic: Counter[tuple[Slot, Collective]]


class Bounds:
    """They leave out all waiting and what follows the last backward, and hide what may overlap."""

    def __init__(self, pricer: Pricer) -> None:
        self.pricer, self.prices, constants = pricer, pricer.prices, pricer.constants
        self._rates, self._tiers = rates_of(constants), tiers_of(constants)
        self._exposed = min(constants["tensor_overlap_cost"], 1)
        self._outline, self._products_us = cache(self._outline_of), cache(self._products_us_of)
        self._paths: dict[object, tuple[Array, Array]] = {}
        self._weights: dict[object, Array] = {}
        self._states: dict[object, Array] = {}
        self._rough: dict[tuple[Space, Layout], float] = {}

        # From a line's rows and tiers to its forward and backward.
        self._passes = np.zeros((demand.ROWS, TIERS, 2))
        for way, start in ((0, FORWARD), (1, BACKWARD), (1, RECOMPUTE)):
            ops = slice(start, start + BLOCKING)
            self._passes[ops, 0, way] = self._rates[ops]
            self._passes[[start + BLOCKING, SEND], :, way] = self._tiers
            beside = [start + demand.BESIDE_MATMUL, start + demand.BESIDE_ATTENTION]
            self._passes[beside, :, way] = self._exposed * self._tiers

    def rough_s(self, space: Space, grids: Iterable[Layout]) -> list[float]:
        """Without lowering any of them: from products, attention and the traffic around those."""
        grids = list(grids)
        if not space.graph.tp_divides:  # only a transformer's ops all grow with the batch alike
            return [0.0] * len(grids)
        new = [grid for grid in grids if (space, grid) not in self._rough]
        locals_ = [grid.local for grid in new]
        traffic = [list(self._traffic(*each)) for each in zip(new, locals_, strict=True)]
        self.prices.foresee(
            (job for local in dict.fromkeys(locals_) for *_, job in self._jobs(local)),
            (collective for each in traffic for *_, collective in each),
        )
        for grid, local, collectives in zip(new, locals_, traffic, strict=True):
            times = self._products_us(local).copy()
            for slot, share, collective in collectives:
                times[slot] += share * self._traffic_us(*collective)
            sharded = self._outline(_single(local)).sharded
            self._rough[space, grid] = float(self._ends_s(space, grid, sharded, times[None]).min())
        return [self._rough[space, grid] for grid in grids]

    def variants_s(self, space: Space, grid: Layout) -> Array:
        """By shape and saving, from all ops and the traffic of every micro-batch."""
        program, savings = self.pricer.program(grid), space.savings(grid)
        surely = [
            "none"
            if each["recompute_layers"] or space.may_spare(each["recompute"])
            else each["recompute"]
            for each in savings
        ]
        by_mode = {
            mode: self._ops_us(program, replace(grid, recompute=mode)) for mode in set(surely)
        }
        ops = np.array([by_mode[mode] for mode in surely])
        weights = self._weights_us(space, program, grid)
        # Whichever of the two hides behind the other still costs this share of its time.
        cost = min(self.pricer.constants["overlap_cost"], 1)
        cost = 1 if self.pricer.spec.train.overlap == "none" else cost
        return np.maximum(
            self._ends_s(space, grid, program.sharded, ops + cost * weights),
            self._ends_s(space, grid, program.sharded, weights + cost * ops, waits=False),
        )

    def least_bytes(self, space: Space, shape: Layout) -> Array:
        """For each saving, on the first rank: its state goes by ZeRO, and the rest by recompute."""
        program, savings = self.pricer.program(shape), space.savings(shape)

        def by(*keys: str) -> list[Memory]:
            settings = [tuple((key, each[key]) for key in keys) for each in savings]
            found = {
                each: next(footprints(program, replace(shape, **dict(each)), [0])).tensors
                for each in set(settings)
            }
            return [found[each] for each in settings]

        own = (chunk.repeats for chunk in cut(program.sharded, shape)[:: shape.pp])
        key = (
            space,
            program.holdings,
            shape.dp,
            shape.tp,
            shape.cp,
            *map(sum, zip(*own, strict=True)),
        )
        if key not in self._states:
            self._states[key] = np.array([m.total - _passing(m) for m in by("zero", "zero_group")])
        passing = [*map(_passing, by("recompute", "recompute_layers"))]
        return (self._states[key] + passing) * (1 + self.pricer.constants["allocator"])

    def _ops_us(self, program: Program, layout: Layout) -> Array:
        """A row for each piece, and one for the sends."""
        lines = self.pricer.demands.of(program, layout, weights=False).lines[:, :, :TIERS]
        times = np.tensordot(lines[len(program.pieces) :], self._passes)
        return times if layout.pp > 1 else np.vstack([times, (0, 0)])

    def _weights_us(self, space: Space, program: Program, grid: Layout) -> Array:
        """For each saving, what ZeRO moves of a layer's weights in every pass."""
        grid = replace(grid, micro_batch=1, sp=False)
        if (key := (space, grid, program.holdings)) not in self._weights:
            stages = [(each["zero"], each["zero_group"]) for each in space.savings(grid)]
            found = {
                (stage, group): [
                    (holding.piece, each)
                    for holding in program.holdings
                    if holding.repeated
                    for each in zero.traffic(
                        program, replace(grid, zero=stage, zero_group=group), holding
                    )
                    if each[0] <= zero.Moment.EACH_BACKWARD
                ]
                for stage, group in set(stages)
            }
            self.prices.foresee(collectives=(each[1:] for own in found.values() for _, each in own))
            times = {stage: np.zeros((len(program.pieces) + 1, 2)) for stage in found}
            for stage, own in found.items():
                for piece, each in own:
                    times[stage][piece, each[0]] += self._traffic_us(*each[1:])
            self._weights[key] = np.array([times[each] for each in stages])
        return self._weights[key]

    def _traffic_us(self, kind: str, group: Group, size: float) -> float:
        rate = float(self._tiers[tier_of(self.prices.cluster, kind, group)])
        return rate * self.prices.collective(kind, group, size).time_us

    def _ends_s(
        self, space: Space, grid: Layout, sharded: Sharded, times: Array, waits: bool = True
    ) -> Array:
        """`schedule.lower_bound` by shape and by row of `times`, which are as `_ops_us` gives."""
        blocks = tuple(each.block and each.count for each in sharded.segments)
        if (key := (blocks, grid.pp, *space.pipelines(grid))) not in self._paths:
            paths = [_paths(sharded, shape) for shape in space.shapes(grid)]
            self._paths[key] = np.concatenate(paths), np.cumsum([0, *map(len, paths[:-1])])
        counts, starts = self._paths[key]
        counts = counts[:, 0] * waits + counts[:, 1] * grid.micro_batches(space.graph)
        spans = np.maximum.reduceat(counts @ times.reshape(len(times), -1).T, starts)
        return spans * (stragglers(self.pricer.constants, grid.dp * grid.tp * grid.cp) / 1e6)

    def _outline_of(self, single: Layout) -> _Outline:
        programs = self.pricer.programs
        sharded = programs.sharded(single, frozenset())
        traffic = _activations_traffic(sharded)
        if self.pricer.impls:
            traffic &= _activations_traffic(programs.sharded(single, None))
        batch = [at for at, axis in enumerate(sharded.mesh.axes) if axis == "dp"]
        products = [
            (index, step, label)
            for index, segment in enumerate(sharded.segments)
            for step in segment.steps
            if isinstance(step, Compute)
            if step.instance.call.op.category in ("linear", "attention")
            for label in (step.strategies[at].label for at in batch)
            if label
        ]
        return _Outline(sharded, products, traffic)

    def _jobs(self, local: Layout) -> Iterator[tuple[int, Compute, Job]]:
        for index, step, label in self._outline(_single(local)).products:
            for job in jobs_of(_grown(step.instance, label, local.micro_batch)):
                yield index, step, job

    def _products_us_of(self, local: Layout) -> Array:
        times = np.zeros((len(self._outline(_single(local)).sharded.segments) + 1, 2))
        for index, step, job in self._jobs(local):
            with suppress(CannotRun):  # lowering will say so
                rate = step.runs * self._rates[kind_of(step)]
                times[index, int(job.backward)] += rate * self.prices.op(job).time_us
        return times

    def _traffic(
        self, grid: Layout, local: Layout
    ) -> Iterator[tuple[Slot, float, tuple[str, Group, float]]]:
        """Each collective, with how much of its time is left at the least."""
        spec = self.pricer.spec
        for (slot, (kind, axis, size)), count in self._outline(_single(local)).traffic.items():
            hides = axis == "cp" or spec.train.overlap == "all"
            hides = hides or (slot[1] and spec.framework.hides_backward_tp)
            group = Group(getattr(grid, axis), grid.stride(axis))
            yield (
                slot,
                count * (self._exposed if hides else 1),
                (kind, group, size * grid.micro_batch),
            )


def _passing(memory: Memory) -> float:
    return memory.inputs + memory.activations + memory.temporaries


@cache
def _single(local: Layout) -> Layout:
    return replace(local, micro_batch=1)


def _grown(instance: Instance, label: str, times: int) -> Instance:
    return instance.resized({label: instance.units[label] * times})


def _activations_traffic(sharded: Sharded) -> Counter[tuple[Slot, Collective]]:
    """On tp and cp, of the tensors that are split by the batch."""
    axes = sharded.mesh.axes
    return Counter(
        ((index, way), each)
        for index, segment in enumerate(sharded.segments)
        for step in segment.steps
        if "dp" in axes and step.inputs and sharded.placements[step.inputs[0]][0] >= 0
        for way, collectives in enumerate((step.forward, step.backward))
        for each in collectives
        if each.axis in ("tp", "cp") and each.kind != "all_to_all"
    )


def _paths(sharded: Sharded, shape: Layout) -> Array:
    """For each rank that may end last, how often each time counts: once, and for a micro-batch."""
    repeats = np.array([(*chunk.repeats, 1) for chunk in cut(sharded, shape)], float)
    first, own = repeats[: shape.pp], by_rank(shape, repeats)
    before = first.cumsum(0) - first
    once = np.stack([before, before * (shape.schedule != "zero_bubble")], -1)
    paths = np.stack([once, np.stack([own, own], -1)], 1).reshape(shape.pp, 2, -1)
    lasts = {row.tobytes(): rank for rank, row in enumerate(own)}  # of equals, it waits longest
    return paths[list(lasts.values())]
