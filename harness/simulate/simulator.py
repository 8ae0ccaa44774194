"""Price any one layout: its memory, the least that its step can take, and the step itself."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cache

from harness.costs.cost_model import CannotRun, CostModel
from harness.layout.layout import Layout
from harness.layout.stages import cut
from harness.program.program import Program, Programs
from harness.simulate.constants import setting_of
from harness.simulate.estimate import Demands
from harness.simulate.fusion import Fusion, compare
from harness.simulate.memory import GIB, Memory, footprints
from harness.simulate.op_times import OpTimes
from harness.simulate.plan import Plan
from harness.simulate.step import Step, least_us

ACROSS_THE_BATCH = "reads across the batch, so a step cannot have several micro-batches"


class Simulator:
    def __init__(
        self,
        programs: Programs,
        prices: CostModel,
        impls: Collection[str],
        refused: Collection[tuple[str, str]],
    ) -> None:
        """Fused regions may run as any of `impls`, but for the `refused` kernels of each."""
        self.programs, self.prices, self.impls, self.refused = programs, prices, impls, refused
        self.spec, self.graph = programs.spec, programs.graph
        self.setting = setting_of(self.spec, prices)
        self.constants = self.setting.constants()
        whole, pins = prices.cluster.device.memory_bytes, self.spec.plan
        # Unless it is set, the headroom is no less than what lies outside the allocator.
        outside = self.constants["context_gib"] * GIB * ("headroom" not in pins.model_fields_set)
        self.limit_bytes = whole - max(whole * pins.headroom, outside)
        self.demands = Demands(self.spec, OpTimes(prices, self.setting), self.graph.batch)
        self._lowered = cache(self._lower)

    def plan(self, layout: Layout) -> Plan:
        program, step = self.program(layout), self.step(layout)
        parts_s = {part: time_us / 1e6 for part, time_us in step.parts_us().items()}
        step_s = step.total_us / 1e6
        peak_flops = self.prices.peak_tflops(self.spec.train.dtype) * 1e12
        return Plan(
            layout,
            step_s,
            step.range_s,
            mfu=min(
                1.0, self.graph.useful_flops / (step_s * peak_flops * self.prices.cluster.devices)
            ),
            tokens_per_s=self.graph.batch * self.graph.seq / step_s,
            provenance=step.provenance,
            parts_s=parts_s,
            chunks=cut(program.sharded, layout),
            stage_memory=self.memory(layout, range(layout.pp)),
            program=program,
            step=step,
        )

    def step(self, layout: Layout, weights: bool = True) -> Step:
        return Step(self.demands.of(self.program(layout), layout, weights), self.constants)

    def floor_s(self, layout: Layout) -> float:
        """The time that its ops take if no device ever waits."""
        busy_us = least_us(self.demands.least(self.program(layout), layout), self.constants)
        return busy_us * layout.micro_batches(self.graph) / layout.pp / 1e6

    def memory(self, layout: Layout, ranks: Iterable[int] | None = None) -> tuple[Memory, ...]:
        """By default, of only those pipeline ranks that may be the fullest."""
        program = self.program(layout)
        if program.couples_samples and layout.micro_batches(self.graph) > 1:
            raise CannotRun(f"{program.couples_samples!r} {ACROSS_THE_BATCH}")
        return tuple(each.memory(self.constants) for each in footprints(program, layout, ranks))

    def fits(self, layout: Layout) -> bool:
        return max(each.total for each in self.memory(layout)) <= self.limit_bytes

    def program(self, layout: Layout) -> Program:
        return self._lowered(layout.local)

    def fusions(self, layout: Layout) -> tuple[Fusion, ...]:
        eager, fused = (
            self.programs.sharded(layout, kernels) for kernels in (frozenset[str](), None)
        )
        return tuple(compare(eager, fused, self.prices, self.impls, self.refused))

    def _lower(self, layout: Layout) -> Program:
        forced, own = self.spec.kernels is not None, self.spec.trainer_fuses
        chosen: Iterable[tuple[str, str | None]] = ()
        if own is not None:
            # Our kernels stand in for the trainer's, which fuse the same ops.
            names = filter(
                None, (node.kernel_name for node in self.programs.graph_of(layout, None).nodes)
            )
            chosen = (
                (name, "triton")
                for name in (names if "triton" in self.impls else ())
                if any(fnmatchcase(name, each) for each in own)
                and (name, "triton") not in self.refused
            )
        elif self.impls:
            chosen = ((each.kernel, each.choice(forced)) for each in self.fusions(layout))
        return self.programs.get(layout, frozenset((name, impl) for name, impl in chosen if impl))
