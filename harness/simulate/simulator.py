"""Any one layout's rank program, its memory and its step."""

from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from functools import cache

import numpy as np

from harness.costs.cost_model import CannotRun, CostModel
from harness.layout.layout import Layout
from harness.layout.mesh import groups_of
from harness.layout.stages import Array
from harness.measure.own_kernels import OwnKernel
from harness.program.program import LocalProgram
from harness.program.programs import EAGER, Kernels, Programs
from harness.program.work import Lane, Phase, WorkList
from harness.program.zero import active_share, parameter_work
from harness.simulate.constants import conditions_of
from harness.simulate.estimate import Estimates, Estimator
from harness.simulate.fusion import Fusion, compare
from harness.simulate.memory import GIB, Footprint, Memory, MemoryParts, footprint
from harness.simulate.op_times import OpTimes
from harness.simulate.own_kernels import OwnChoices
from harness.simulate.passes import DispatchHides, sums_by_owner
from harness.simulate.plan import Plan
from harness.simulate.step import Step, StepWork
from harness.simulate.throughput import days_and_usd, throughput
from harness.spec.knobs import Affects, cache_key

ACROSS_THE_BATCH = "reads across the batch, so a step cannot have several micro-batches"
_groups_key = cache_key(Affects.GROUPS, "order")
zero_key = cache_key(Affects.GROUPS | Affects.ZERO, "order")


class Simulator:
    """Estimates the layouts of one spec under one cost model, and caches what they share."""

    def __init__(
        self,
        programs: Programs,
        cost_model: CostModel,
        impls: Collection[str],
        refused: Collection[tuple[str, str]],
        own_kernels: Sequence[OwnKernel] = (),
    ) -> None:
        """Fused regions may run as any of `impls`, but for the `refused` kernels of each."""
        self.programs, self.cost_model = programs, cost_model
        self.impls, self.refused = impls, refused
        self.spec, self.graph, self.cluster = programs.spec, programs.graph, cost_model.cluster
        self.conditions = conditions_of(self.spec, self.graph, cost_model)
        self.constants = self.conditions.constants()
        whole, pins = self.cluster.device.memory_bytes, self.spec.plan
        # Unless it is set, the headroom is no less than what lies outside the allocator.
        outside = 0 if "headroom" in pins.model_fields_set else self.constants["context_gib"] * GIB
        self.limit_bytes = max(whole - max(whole * pins.headroom, outside), 1)
        op_times = OpTimes(cost_model, self.conditions)
        self.estimator = Estimator(op_times, self.spec.trainer_fuses is None)
        self.own_kernels, self.own = own_kernels, OwnChoices(own_kernels, programs, self.estimator)
        self._trainers_kernels = cache(self._stand_ins)
        self._programs: dict[object, LocalProgram] = {}
        self._estimates: dict[object, Estimates] = {}

    def plan(self, layout: Layout) -> Plan:
        local, step = self.program(layout), self.step(layout)
        step_s = step.total_us / 1e6
        peak_tflops = self.cost_model.peak_tflops(self.spec.train.dtype)
        tensors = self._checked_footprint(layout)
        by_rank = np.array(tensors.memory(self.constants)).T.tolist()
        days, usd = days_and_usd(self.spec, self.graph, step_s)
        return Plan(
            layout,
            step_s,
            step.range_s,
            **throughput(self.graph, self.cluster, step_s, peak_tflops)._asdict(),
            provenance=step.provenance,
            parts_s={part: time_us / 1e6 for part, time_us in step.parts_us().items()},
            chunks=local.program.owners.order.chunks(layout),
            stage_memory=tuple(Memory(*parts) for parts in by_rank),
            program=local,
            step=step,
            host_gib=float(tensors.state.host.max()) / GIB,
            days=days,
            usd=usd,
        )

    def step(self, layout: Layout) -> Step:
        return Step(self.step_work(layout), self.constants)

    def step_work(self, layout: Layout) -> StepWork:
        local = self.program(layout)
        parts = self.pass_estimates(local, layout), self.parameter_estimates(local, layout)
        return StepWork(
            layout,
            Estimates.joined(parts),
            local.program.owners.counts(layout),
            layout.micro_batches(self.graph),
            self.overlaps_data(layout),
            self.dispatch_hides,
        )

    @property
    def dispatch_hides(self) -> DispatchHides:
        train = self.spec.train
        if train.ep_overlap:
            return "behind_micro_batch"
        can = self.spec.framework.overlaps_shared_experts and train.dispatcher == "alltoall"
        return "behind_shared_experts" if can else ""

    def overlaps_data(self, layout: Layout) -> bool:
        """Whether the trainer gathers weights and sums gradients while it computes."""
        framework = self.spec.framework
        return (
            self.spec.train.overlap != "none"
            and (layout.pp == 1 or framework.overlaps_with_pp)
            and (layout.zero == 0 or framework.overlaps_zero)
        )

    def pass_estimates(self, local: LocalProgram, layout: Layout) -> Estimates:
        """The estimates of a layout's ops, their collectives and its pipeline's sends."""

        def estimate() -> Estimates:
            groups = groups_of(local.graph, local.sizes.mesh, layout)
            ops = self._known(
                local, lambda: self.estimator.estimate(local.program.ops, local.sizes, {})
            )
            copies = WorkList.of([*local.send_work(layout), *local.offload_work()])
            others = local.program.communication, copies
            parts = (self.estimator.estimate(work, local.sizes, groups) for work in others)
            return Estimates.joined([ops, *parts])

        return self._known((local, _groups_key(layout)), estimate)

    def parameter_estimates(self, local: LocalProgram, layout: Layout) -> Estimates:
        """The estimates of a layout's data-parallel communication and its optimizer."""

        def estimate() -> Estimates:
            work = WorkList.of(parameter_work(local.framework, layout, local.parameters))
            return self.estimator.estimate(work, local.sizes, {})

        key = local.parameters, zero_key(layout), active_share(local.framework, layout)
        return self._known(key, estimate)

    def sums(self, estimates: Estimates, local: LocalProgram) -> Array:
        """`sums_by_owner`, for that program's owners and this simulator's constants."""
        return sums_by_owner(estimates, len(local.program.owners), self.constants)

    def ops_s(self, layout: Layout) -> float:
        """The time that a step's ops take, without recompute, if no device ever waits."""
        work = self.step_work(layout)
        estimates = work.estimates
        is_op = (estimates.lane <= Lane.OTHER) & (estimates.phase <= Phase.BACKWARD)
        busy_us = work.counts.sum(0)[estimates.owner] @ (
            estimates.training_us(self.constants) * is_op
        )
        return float(busy_us) * work.micro_batches / layout.pp / 1e6

    def footprint(self, layout: Layout) -> Footprint:
        return footprint(self.program(layout), layout, layout.micro_batches(self.graph))

    def memory(self, layout: Layout) -> MemoryParts[Array]:
        """A layout's peak memory, with an entry for each pipeline rank."""
        return self._checked_footprint(layout).memory(self.constants)

    def _checked_footprint(self, layout: Layout) -> Footprint:
        coupling = self.program(layout).program.couples_samples
        if coupling and layout.micro_batches(self.graph) > 1:
            raise CannotRun(f"{coupling!r} {ACROSS_THE_BATCH}")
        return self.footprint(layout)

    def peak_bytes(self, layout: Layout) -> float:
        return float(self.memory(layout).total.max())

    def program(self, layout: Layout) -> LocalProgram:
        """A layout's rank program, with the kernels that it fuses."""
        if (key := layout.local_key) not in self._programs:
            kernels = self.own.kernels(layout, self.usual_kernels(layout))
            self._programs[key] = self.programs.get(layout, kernels)
        return self._programs[key]

    def program_range(self, layout: Layout) -> tuple[LocalProgram, LocalProgram]:
        """A layout's program with the fewest fused kernels that it may have, and the most."""
        if (self.impls and self.spec.trainer_fuses is None) or self.own.of_regions:
            for_ops = self.own.for_ops(layout)
            fused = for_ops.union((name, "triton") for name in self.programs.kernel_names(layout))
            return self.programs.get(layout, for_ops), self.programs.get(layout, fused)
        return self.program(layout), self.program(layout)

    def fusions(self, layout: Layout) -> tuple[Fusion, ...]:
        eager, fused = self.programs.get(layout), self.programs.all_fused(layout)
        return tuple(compare(eager, fused, self.cost_model, self.impls, self.refused))

    def usual_kernels(self, layout: Layout) -> Kernels:
        """The kernels that a layout fuses if the user has none of their own."""
        if not self.impls:
            return EAGER
        if (patterns := self.spec.trainer_fuses) is None:
            forced = self.spec.kernels is not None
            choices = ((fusion.kernel, fusion.choice(forced)) for fusion in self.fusions(layout))
            return frozenset((kernel, impl) for kernel, impl in choices if impl)
        return self._trainers_kernels(self.programs.kernel_names(layout), tuple(patterns))

    def _stand_ins(self, kernels: frozenset[str], patterns: tuple[str, ...]) -> Kernels:
        """Our kernels stand in for the trainer's, which fuse the same ops."""
        return frozenset(
            (kernel, "triton")
            for kernel in kernels
            if "triton" in self.impls and (kernel, "triton") not in self.refused
            if any(fnmatchcase(kernel, pattern) for pattern in patterns)
        )

    def _known(self, key: object, estimate: Callable[[], Estimates]) -> Estimates:
        if key not in self._estimates:
            self._estimates[key] = estimate()
        return self._estimates[key]
