"""The part of a transformer's time that can be priced without lowering each micro-batch size.

Products and attention are never fused, and they and their traffic all grow with the batch alike.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from harness.costs.prices import CannotRun
from harness.costs.roofline import Group
from harness.measure.job import Job, jobs_of
from harness.plan.demand import kind_of, tier_of
from harness.plan.layout import Layout
from harness.plan.pricer import Pricer
from harness.plan.program import Program
from harness.plan.schedule import Array
from harness.plan.timing import rates_of, tiers_of
from harness.shard.placement import Collective
from harness.shard.sharded import Compute, Sharded

Slot = tuple[int, int]  # a piece, and 0 for its forward or 1 for its backward
Traffic = tuple[str, Group, float]


class _Sample(NamedTuple):
    """What a micro-batch of one sample does."""

    program: Program
    products: list[tuple[int, Compute, str]]  # each with its piece, and its label of the batch
    traffic: Counter[tuple[Slot, Collective]]


class Outlines:
    def __init__(self, pricer: Pricer) -> None:
        self.pricer, self.prices, constants = pricer, pricer.prices, pricer.constants
        self.rates, self.tiers = rates_of(constants), tiers_of(constants)
        self.exposed = min(constants["tensor_overlap_cost"], 1)  # of traffic that is hidden
        self._sample, self._jobs = cache(self._sample_of), cache(self._jobs_of)
        self._times: dict[tuple[Layout, int, int], Array] = {}

    def program(self, grid: Layout) -> Program:
        """It has the grid's pieces and weights, but not its activations."""
        return self._sample(_single(grid.local)).program

    def times_us(self, grids: Sequence[Layout]) -> list[Array]:
        """For each, every piece's forward and backward, and a last row of zeros for the sends."""
        keys = [(grid.local, grid.stride("tp"), grid.stride("cp")) for grid in grids]
        new = {key: grid for key, grid in zip(keys, grids, strict=True) if key not in self._times}
        traffic = {key: list(self._traffic(grid)) for key, grid in new.items()}
        self.prices.foresee(
            dict.fromkeys(job for local, *_ in new for *_, job in self._jobs(local)),
            (collective for each in traffic.values() for *_, collective in each),
        )
        for key, grid in new.items():
            self._times[key] = times = np.zeros((len(self.program(grid).pieces) + 1, 2))
            for piece, step, job in self._jobs(key[0]):
                with suppress(CannotRun):  # lowering will say so
                    rate = step.runs * self.rates[kind_of(step)]
                    times[piece, int(job.backward)] += rate * self.prices.op(job).time_us
            for slot, share, collective in traffic[key]:
                times[slot] += share * self.traffic_us(*collective)
        return [self._times[key] for key in keys]

    def traffic_us(self, kind: str, group: Group, size: float) -> float:
        rate = float(self.tiers[tier_of(self.prices.cluster, kind, group)])
        return rate * self.prices.collective(kind, group, size).time_us

    def _sample_of(self, single: Layout) -> _Sample:
        programs = self.pricer.programs
        sharded = (program := programs.get(single)).sharded
        traffic = _activations_traffic(sharded)
        if self.pricer.impls:
            traffic &= _activations_traffic(programs.sharded(single, None))
        products = [
            (piece, step, label)
            for piece, segment in enumerate(sharded.segments)
            for step in segment.steps
            if isinstance(step, Compute) and sharded.mesh.axes[:1] == ("dp",)
            if step.instance.call.op.category in ("linear", "attention")
            if (label := step.strategies[0].label)
        ]
        return _Sample(program, products, traffic)

    def _jobs_of(self, local: Layout) -> list[tuple[int, Compute, Job]]:
        return [
            (piece, step, job)
            for piece, step, label in self._sample(_single(local)).products
            for samples in [step.instance.units[label] * local.micro_batch]
            for job in jobs_of(step.instance.resized({label: samples}))
        ]

    def _traffic(self, grid: Layout) -> Iterator[tuple[Slot, float, Traffic]]:
        """Each collective, with how much of its time is left at the least."""
        spec = self.pricer.spec
        for (slot, (kind, axis, size)), count in self._sample(_single(grid.local)).traffic.items():
            hides = axis == "cp" or spec.train.overlap == "all"
            hides = hides or bool(slot[1] and spec.framework.hides_backward_tp)
            group = Group(getattr(grid, axis), grid.stride(axis))
            yield (
                slot,
                count * (self.exposed if hides else 1),
                (kind, group, size * grid.micro_batch),
            )


@cache
def _single(local: Layout) -> Layout:
    return replace(local, micro_batch=1)


def _activations_traffic(sharded: Sharded) -> Counter[tuple[Slot, Collective]]:
    """On tp and cp, of the tensors that are split by the batch."""
    return Counter(
        ((piece, way), each)
        for piece, segment in enumerate(sharded.segments)
        for step in segment.steps
        if sharded.mesh.axes[:1] == ("dp",)
        if step.inputs and sharded.placements[step.inputs[0]][0] >= 0
        for way, collectives in enumerate((step.forward, step.backward))
        for each in collectives
        if each.axis in ("tp", "cp") and each.kind != "all_to_all"
    )
