"""Where the user's own kernels stand in for a layout's ops, and why they do not elsewhere.

A kernel stands in only for a call at which it has been checked and timed, in every pass that the
call has. Nothing is interpolated: a kernel that is right at one shape may be wrong at another.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import exp, hypot, inf
from typing import NamedTuple

from harness.costs.cost_model import CannotRun
from harness.layout.layout import Layout
from harness.measure.job import Job
from harness.measure.own_kernels import OwnKernel
from harness.program.op_work import impl_key
from harness.program.programs import Kernels, Programs
from harness.program.work import Lane, OpPass, Phase, lane_of
from harness.simulate.estimate import Estimator
from harness.simulate.fusion import LocalOps, regions_of

_DEVIATIONS = 2.0  # by which a kernel has to be faster, so that no plan counts on a lucky sample


class Place(NamedTuple):
    """What takes one implementation as a whole: a node, or all the regions of one kernel."""

    key: str  # in `Kernels`
    ops: LocalOps
    eager_ops: LocalOps


class Offer(NamedTuple):
    """One kernel for one place. Times are of a micro-batch, forward and backward."""

    kernel: OwnKernel
    place: Place
    refusal: str = ""  # why it has no time there
    time_us: float = inf
    replaces: str = ""  # what would run without it, for people
    replaced_us: float = inf
    noise: float = 0.0  # the standard deviation of the logarithm of the two times' ratio

    @property
    def wins(self) -> bool:
        return self.time_us * exp(_DEVIATIONS * self.noise) < self.replaced_us


def places_of(programs: Programs, layout: Layout, op: str, is_region: bool) -> list[Place]:
    """Where a layout runs the op of this name, or could run the fused region."""
    eager = programs.get(layout)
    if is_region:
        regions = regions_of(eager, programs.all_fused(layout)).items()
        return [
            Place(kernel, fused, plain)
            for kernel, (plain, fused) in regions
            if fused.instructions[0].instance.call.op.name == op
        ]
    # A trainer runs some nodes as kernels of its own, such as an FP8 matmul's.
    forward = (work.task for work in eager.program.ops.items if work.phase == Phase.FORWARD)
    plain = {task.op.node for task in forward if isinstance(task, OpPass)}
    return [
        Place(impl_key(compute.node), ops := LocalOps(eager, [compute]), ops)
        for compute in eager.program.example.computes
        if compute.instance.call.op.name == op and compute.node.name in plain
    ]


class OwnChoices:
    def __init__(
        self, kernels: Sequence[OwnKernel], programs: Programs, estimator: Estimator
    ) -> None:
        self.programs, self.estimator, self.rows = programs, estimator, estimator.cost_model.rows
        self.refusals = {(k.swept.sweep, k.name): self._refusal(k) for k in kernels}
        usable = [kernel for kernel in kernels if not self.refusal(kernel)]
        self.of_regions = [kernel for kernel in usable if kernel.swept.region]
        self.of_ops = [kernel for kernel in usable if not kernel.swept.region]

    def refusal(self, kernel: OwnKernel) -> str:
        """Why the kernel stands in nowhere, whatever the layout. Empty if it may."""
        return self.refusals[kernel.swept.sweep, kernel.name]

    def kernels(self, layout: Layout, usual: Kernels) -> Kernels:
        """The `usual` kernels of a layout, with the user's wherever those are faster."""
        if not (self.of_regions or self.of_ops):
            return usual
        chosen = dict(usual) | _fastest(self.offers(self.of_regions, layout, usual))
        if for_ops := dict(self.for_ops(layout)):
            nodes = self.programs.get(layout, frozenset(chosen.items())).graph.nodes
            unfused = map(impl_key, nodes)
            chosen |= {key: for_ops[key] for key in unfused if key in for_ops}
        return frozenset(chosen.items())

    def for_ops(self, layout: Layout) -> Kernels:
        """The user's kernels for single ops, which hold unless a fused region takes the op."""
        return frozenset(_fastest(self.offers(self.of_ops, layout, frozenset())).items())

    def offers(
        self, kernels: Iterable[OwnKernel], layout: Layout, usual: Kernels
    ) -> Iterator[Offer]:
        impls = dict(usual)
        for kernel in kernels:
            op, is_region = kernel.swept.op.name, kernel.swept.region is not None
            for place in places_of(self.programs, layout, op, is_region):
                jobs = place.ops.jobs(kernel.impl)
                if refusal := next(filter(None, (self._lack(job) for _, job in jobs)), ""):
                    yield Offer(kernel, place, refusal)
                    continue
                impl, lane = impls.get(place.key), lane_of(place.ops.instructions[0].node)
                replaced = place.ops.jobs(impl) if impl else place.eager_ops.jobs()
                eager = "its eager ops, timed one by one" if is_region else "eager"
                replaces = "the fused kernel that the plan has" if impl else eager
                time_us, error = self._total(jobs, lane)
                replaced_us, its_error = self._total(replaced, lane)
                noise = hypot(error, its_error)
                yield Offer(kernel, place, "", time_us, replaces, replaced_us, noise)

    def _total(self, jobs: list[tuple[int, Job]], lane: Lane) -> tuple[float, float]:
        """Their summed time, and its relative error."""
        try:
            estimates = [(count, self.estimator.op(job, lane)) for count, job in jobs]
        except CannotRun:
            return inf, 0.0
        total_us = sum(count * estimate.time_us for count, estimate in estimates)
        errors_us = (n * estimate.time_us * estimate.uncertainty for n, estimate in estimates)
        return total_us, hypot(*errors_us) / total_us

    def _lack(self, job: Job) -> str:
        """Why the job has no time. A kernel is checked before it is timed."""
        if (row := self.rows.get(job.key)) is None:
            return f"its {job.key.direction} has not been checked and timed at these shapes"
        return f"its {job.key.direction} was not timed: {row.note}" if row.time_us is None else ""

    def _refusal(self, kernel: OwnKernel) -> str:
        if kernel.fault:
            return f"it cannot be loaded here: {kernel.fault}"
        if self.programs.spec.sweeps[kernel.swept.sweep].reference:
            return "its sweep has a reference function, and names no op of the model"
        op, device = kernel.swept.op.name, self.estimator.cost_model.cluster.device.name
        named = [r for r in self.rows.values() if r.op == op and r.key.impl_name == kernel.name]
        if not (own := [row for row in named if row.key.impl == kernel.impl]):
            changed = "its source has changed since it was checked and timed"
            return changed if named else f"it has not been checked and timed on {device}"
        failed = (row for row in own if row.status == "failed")
        return next(
            (f"it failed at {r.shown_call}, {r.key.direction}: {r.note}" for r in failed), ""
        )


def _fastest(offers: Iterable[Offer]) -> dict[str, str]:
    """For each place, the fastest of the kernels that beat what they would replace."""
    faster = (offer for offer in offers if offer.wins)
    slowest_first = sorted(faster, key=lambda offer: -offer.time_us)
    return {offer.place.key: offer.kernel.impl for offer in slowest_first}
