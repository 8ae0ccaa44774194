"""Choose between each fused kernel and the eager ops that it replaces."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from harness.costs.cost_model import PROVENANCES, CannotRun, CostModel, Estimate
from harness.measure.job import Job, jobs_of
from harness.shard.sharded import Compute, Sharded

Choices = frozenset[tuple[str, str]]  # the kernels that are fused, each with its implementation


@dataclass(frozen=True)
class Fusion:
    """One kernel over one micro-batch, forward and backward, in every place that it fits."""

    kernel: str
    ops: int  # that it replaces, in one place
    eager: Estimate
    rivals: Mapping[str, Estimate | None]  # by implementation; None if it failed
    bytes: tuple[float, float]  # moved, eager and fused
    saved_bytes: tuple[int, int]  # for backward, likewise

    def choice(self, forced: bool) -> str | None:
        """None for eager. An estimate from the datasheet does not displace a time from a device."""
        usable = {
            impl: price.time_us
            for impl, price in self.rivals.items()
            if price
            if forced
            or (
                price.time_us < self.eager.time_us
                and not price.provenance == "datasheet" != self.eager.provenance
            )
        }
        return min(usable, key=usable.__getitem__, default=None)


def compare(
    eager: Sharded,
    fused: Sharded,
    prices: CostModel,
    impls: Collection[str],
    refused: Collection[tuple[str, str]],
) -> Iterator[Fusion]:
    """`refused` are the kernels and implementations that have failed a check, at any size."""
    by_name = {step.node.name: step for step in eager.computes}
    places: dict[str, list[Compute]] = defaultdict(list)
    for step in fused.computes:
        if kernel := step.node.kernel_name:
            places[kernel].append(step)
    names = (name for steps in places.values() for step in steps for name in step.node.replaces)
    asked = [_jobs([by_name[name] for name in names])]
    asked += (_jobs(steps, impl) for steps in places.values() for impl in impls)
    prices.prefetch(job for each in asked for _, job in each)
    for kernel, steps in places.items():
        members = [by_name[name] for step in steps for name in step.node.replaces]
        rivals: dict[str, Estimate | None] = {}
        for impl in impls:
            try:
                rivals[impl] = None if (kernel, impl) in refused else _time(steps, impl, prices)
            except CannotRun:
                rivals[impl] = None
        gpu = prices.cluster.device.gpu
        yield Fusion(
            kernel,
            len(steps[0].node.replaces),
            _time(members, "eager", prices),
            rivals,
            (_bytes(members), _bytes(steps)),
            (_saved_bytes(members, gpu), _saved_bytes(steps, gpu)),
        )


def _jobs(steps: list[Compute], impl: str = "eager") -> list[tuple[int, Job]]:
    return [(step.node.count, job) for step in steps for job in jobs_of(step.instance, impl)]


def _time(steps: list[Compute], impl: str, prices: CostModel) -> Estimate:
    """Their summed time, under the weakest provenance of those that take any."""
    found = [(count, prices.op(job)) for count, job in _jobs(steps, impl)]
    total_us = sum(count * price.time_us for count, price in found)
    weighty = [price for count, price in found if count * price.time_us >= total_us / 1000]
    return Estimate(
        total_us,
        max((price.provenance for price in weighty or [found[0][1]]), key=PROVENANCES.index),
        max(price.uncertainty for price in weighty or [found[0][1]]),
    )


def _bytes(steps: list[Compute]) -> float:
    return sum(count * job.work.bytes for count, job in _jobs(steps))


def _saved_bytes(steps: list[Compute], gpu: bool) -> int:
    tensors = {
        (step.inputs + step.outputs)[index]: step.node.count * step.instance.tensors[index].nbytes
        for step in steps
        for index in step.instance.saved(gpu).tensors
    }
    buffers = sum(step.node.count * step.instance.buffer_bytes(gpu) for step in steps)
    return sum(tensors.values()) + buffers
