"""Find the fastest layouts that fit. Schedules are simulated only where a bound allows a win."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from math import exp, hypot, inf
from typing import NamedTuple

from harness.costs.prices import CannotRun, Prices
from harness.plan import ledger
from harness.plan.kernels import Fusion, compare
from harness.plan.layout import Layout
from harness.plan.memory import Memory, stage_memory
from harness.plan.plan import Plan, Ranking
from harness.plan.program import Program, Programs
from harness.plan.schedule import lower_bound, one_f_one_b
from harness.plan.stages import cut
from harness.plan.timing import StageTime, Timing

STEP_UNCERTAINTY = 0.1  # assumed: what ops timed apart miss, such as data loading and stragglers
ACROSS_THE_BATCH = "reads across the batch, so a step cannot have several micro-batches"
Z_90 = 1.645


class _Times(NamedTuple):
    stages: list[StageTime]
    forward_us: list[float]
    backward_us: list[float]
    finish: ledger.Ledger  # of the stage that needs longest


class Planner:
    def __init__(
        self,
        programs: Programs,
        prices: Prices,
        impls: Collection[str],
        refused: Collection[tuple[str, str]],
    ) -> None:
        """Fused regions may run as any of `impls`, but for the `refused` kernels of each."""
        self.programs, self.prices, self.impls, self.refused = programs, prices, impls, refused
        self.spec, self.graph = programs.spec, programs.graph
        self.limit_bytes = prices.cluster.device.memory_bytes * (1 - self.spec.plan.headroom)
        self.excluded: dict[str, None] = {}  # why layouts that were looked at cannot run
        self._too_large: dict[Layout, int] = {}
        self._timing = Timing(prices, overlap=self.spec.train.overlap == "dp")
        self._times = cache(self._stage_times)
        self._cut = cache(cut)
        self._lowered = cache(self._lower)

    def search(self, space: list[Layout], top: int) -> Ranking:
        plans = self.best(space, top)
        fusions = self.fusions(plans[0].layout) if plans and self.spec.kernels != "eager" else ()
        return Ranking(tuple(plans), len(space), self.limit_bytes, tuple(self.excluded), fusions)

    def best(self, space: list[Layout], top: int) -> list[Plan]:
        plans: list[Plan] = []

        def beaten(bound_s: float) -> bool:
            return len(plans) == top and bound_s * (1 - 1e-9) > plans[-1].step_s

        for floor_s, alike in self.floors(space):
            if beaten(floor_s):
                break
            for bound_s, layout in self.bounds(alike):
                if beaten(bound_s):
                    break
                plans = sorted([*plans, self.plan(layout)], key=rank)[:top]
        return plans

    def floors(self, space: list[Layout]) -> list[tuple[float, list[Layout]]]:
        """Layouts that run the same ops, with the time that those take if no device ever waits."""
        groups: dict[Layout, list[Layout]] = defaultdict(list)
        for layout in space:
            groups[layout.local].append(layout)
        found = []
        for alike in groups.values():
            with self._unless_it_cannot_run():
                layout = alike[0]
                busy_us = self._timing.least_us(self.program(layout), layout)
                found.append((busy_us * layout.micro_batches(self.graph) / layout.pp / 1e6, alike))
        return sorted(found, key=lambda each: each[0])

    def bounds(self, layouts: list[Layout]) -> list[tuple[float, Layout]]:
        """Each layout that fits and can run, with the least that its step can take, in order."""
        found = []
        for layout in self.fitting(layouts):
            with self._unless_it_cannot_run():
                found.append((self._bound_s(layout), layout))
        return sorted(found, key=lambda each: each[0])

    def fitting(self, layouts: Iterable[Layout]) -> Iterator[Layout]:
        """A layout that did not fit rules out its larger micro-batches, which never take less."""
        for layout in layouts:
            family = replace(layout, micro_batch=0)
            if layout.micro_batch < self._too_large.get(family, inf) and (
                stages := self.try_memory(layout)
            ):
                if max(each.total for each in stages) <= self.limit_bytes:
                    yield layout
                else:
                    self._too_large[family] = layout.micro_batch

    def try_memory(self, layout: Layout) -> tuple[Memory, ...] | None:
        with self._unless_it_cannot_run():
            return self.memory(layout)
        return None

    @contextmanager
    def _unless_it_cannot_run(self) -> Iterator[None]:
        try:
            yield
        except CannotRun as reason:
            self.excluded[str(reason)] = None

    def memory(self, layout: Layout) -> tuple[Memory, ...]:
        program = self.program(layout)
        if program.couples_samples and layout.micro_batches(self.graph) > 1:
            raise CannotRun(f"{program.couples_samples!r} {ACROSS_THE_BATCH}")
        stages = self._cut(program, layout.pp)
        return tuple(stage_memory(program, layout, each, i) for i, each in enumerate(stages))

    def plan(self, layout: Layout) -> Plan:
        program, times = self.program(layout), self._times(layout)
        count = layout.micro_batches(self.graph)
        pipeline_us = one_f_one_b(times.forward_us, times.backward_us, count)
        busy = max((count * (t.forward + t.backward) for t in times.stages), key=ledger.total_us)
        bubble_us = max(pipeline_us - ledger.total_us(busy), 0.0) if layout.pp > 1 else 0.0
        spent = busy + times.finish
        parts_us = ledger.parts_us(spent) | {"pipeline bubble": bubble_us}
        step_s = sum(parts_us.values()) / 1e6
        spread = exp(Z_90 * hypot(STEP_UNCERTAINTY, ledger.uncertainty(spent)))
        peak_flops = self.prices.peak_tflops(self.spec.train.dtype) * 1e12
        return Plan(
            layout,
            step_s,
            (step_s / spread, step_s * spread),
            mfu=min(
                1.0, self.graph.useful_flops / (step_s * peak_flops * self.prices.cluster.devices)
            ),
            tokens_per_s=self.graph.batch * self.graph.seq / step_s,
            provenance=ledger.shares(spent),
            parts_s={part: time_us / 1e6 for part, time_us in parts_us.items()},
            stage_layers=tuple(each.layers for each in self._cut(program, layout.pp)),
            stage_memory=self.memory(layout),
            program=program,
        )

    def _bound_s(self, layout: Layout) -> float:
        times, count = self._times(layout), layout.micro_batches(self.graph)
        pipeline_us = lower_bound(times.forward_us, times.backward_us, count)
        return (pipeline_us + ledger.total_us(times.finish)) / 1e6

    def _stage_times(self, layout: Layout) -> _Times:
        program = self.program(layout)
        stages = self._cut(program, layout.pp)
        timed = {each: self._timing.stage(program, layout, each) for each in dict.fromkeys(stages)}
        totals = {each: tuple(map(ledger.total_us, time)) for each, time in timed.items()}
        return _Times(
            [timed[each] for each in stages],
            [totals[each][0] for each in stages],
            [totals[each][1] for each in stages],
            timed[max(totals, key=lambda each: totals[each][2])].finish,
        )

    def program(self, layout: Layout) -> Program:
        return self._lowered(layout.local)

    def fusions(self, layout: Layout) -> tuple[Fusion, ...]:
        eager, fused = (
            self.programs.sharded(layout, kernels) for kernels in (frozenset[str](), None)
        )
        return tuple(compare(eager, fused, self.prices, self.impls, self.refused))

    def _lower(self, layout: Layout) -> Program:
        forced = self.spec.kernels is not None
        chosen = (
            (f.kernel, f.choice(forced)) for f in (self.fusions(layout) if self.impls else ())
        )
        return self.programs.get(layout, frozenset((name, impl) for name, impl in chosen if impl))


def rank(plan: Plan) -> tuple[float, float]:
    return plan.step_s, plan.peak_gib
