"""Choose between each fused kernel and the eager ops that it replaces."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from harness.costs.cost_model import PROVENANCES, CannotRun, CostModel, Estimate
from harness.measure.job import Job, jobs_of
from harness.ops.instance import Instance
from harness.program.activations import op_of
from harness.program.program import LocalProgram
from harness.shard.sharded import Compute


class LocalOps(NamedTuple):
    """Some of a program's ops, at its sizes."""

    local: LocalProgram
    instructions: list[Compute]

    def instances(self) -> Iterator[tuple[Compute, Instance]]:
        return (
            (instruction, self.local.sizes.op(op_of(instruction))[0])
            for instruction in self.instructions
        )

    def jobs(self, impl: str = "eager") -> list[tuple[int, Job]]:
        """Each with its number of calls in one micro-batch."""
        return [(s.node.count, job) for s, op in self.instances() for job in jobs_of(op, impl)]

    @property
    def moved_bytes(self) -> float:
        return sum(count * job.work.bytes for count, job in self.jobs())

    @property
    def saved_bytes(self) -> int:
        """For backward."""
        gpu = self.local.gpu
        tensors = {
            (instruction.inputs + instruction.outputs)[index]: instruction.node.count
            * op.tensors[index].nbytes
            for instruction, op in self.instances()
            for index in op.saved(gpu).tensors
        }
        buffers = sum(
            instruction.node.count * op.buffer_bytes(gpu) for instruction, op in self.instances()
        )
        return sum(tensors.values()) + buffers


@dataclass(frozen=True)
class Fusion:
    """One kernel over one micro-batch, forward and backward, in every place that it fits."""

    kernel: str
    eager_ops: LocalOps
    fused_ops: LocalOps
    eager: Estimate
    fused: Mapping[str, Estimate | None]  # by implementation; None if it failed

    def choice(self, forced: bool) -> str | None:
        """None for eager. An estimate from the datasheet does not displace a time from a device."""

        def beats_eager(fused: Estimate) -> bool:
            is_weaker = fused.provenance == "datasheet" != self.eager.provenance
            return fused.time_us < self.eager.time_us and not is_weaker

        usable = {
            impl: fused.time_us
            for impl, fused in self.fused.items()
            if fused and (forced or beats_eager(fused))
        }
        return min(usable, key=usable.__getitem__, default=None)


def regions_of(eager: LocalProgram, fused: LocalProgram) -> dict[str, tuple[LocalOps, LocalOps]]:
    """For each kernel of `fused`, the eager ops that it replaces, and its own."""
    by_name = {instruction.node.name: instruction for instruction in eager.program.example.computes}
    places: dict[str, tuple[LocalOps, LocalOps]] = defaultdict(
        lambda: (LocalOps(eager, []), LocalOps(fused, []))
    )
    for instruction in fused.program.example.computes:
        if kernel := instruction.node.kernel_name:
            places[kernel][0].instructions.extend(
                by_name[name] for name in instruction.node.replaces
            )
            places[kernel][1].instructions.append(instruction)
    return places


def compare(
    eager: LocalProgram,
    fused: LocalProgram,
    cost_model: CostModel,
    impls: Collection[str],
    refused: Collection[tuple[str, str]],
) -> Iterator[Fusion]:
    """`refused` are the kernels and implementations that have failed a check, at any size."""
    places = regions_of(eager, fused)
    jobs = {
        kernel: (eager_ops.jobs(), {impl: fused_ops.jobs(impl) for impl in impls})
        for kernel, (eager_ops, fused_ops) in places.items()
    }
    lists = (own for plain, by_impl in jobs.values() for own in (plain, *by_impl.values()))
    cost_model.prefetch(job for own in lists for _, job in own)
    for kernel, (plain, by_impl) in jobs.items():
        times: dict[str, Estimate | None] = {}
        for impl, own in by_impl.items():
            try:
                times[impl] = None if (kernel, impl) in refused else _total(own, cost_model)
            except CannotRun:
                times[impl] = None
        yield Fusion(kernel, *places[kernel], _total(plain, cost_model), times)


def _total(jobs: list[tuple[int, Job]], cost_model: CostModel) -> Estimate:
    """Their summed time, under the weakest provenance of those that take any."""
    found = [(count, cost_model.op(job)) for count, job in jobs]
    total_us = sum(count * estimate.time_us for count, estimate in found)
    large = [estimate for count, estimate in found if count * estimate.time_us >= total_us / 1000]
    large = large or [found[0][1]]
    return Estimate(
        total_us,
        max((estimate.provenance for estimate in large), key=PROVENANCES.index),
        max(estimate.uncertainty for estimate in large),
    )
