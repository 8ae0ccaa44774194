"""The time of a step that was recorded on the dry GPU, from the cost model and its streams' order.

The constants that describe the hardware are a plan's. Those that stand for a trainer's habits are
left out, since here its ops are seen.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from math import log2
from typing import NamedTuple

from harness.costs.cost_model import PROVENANCES, CostModel, Estimate
from harness.costs.traced import estimates_of, group_of, is_outermost, launchers, op_row
from harness.costs.traced_ops import one_pass_row
from harness.dry.record import DryRun, DryStep, UntimedOp
from harness.dry.streams import Command, RecordedStep, Span, play, recorded_step
from harness.measure.record import Measurement
from harness.simulate.constants import Constants, conditions_of
from harness.simulate.cost import communication_cost, communication_us
from harness.spec.schema import Attention, MeshSpec, Spec, TrainSpec
from harness.traces.kineto import read_trace
from harness.traces.trace import Kernel, Op

COMPUTE = MATMULS, ATTENTION, OTHER, OPTIMIZER = "matmuls", "attention", "other ops", "optimizer"
COMMUNICATION, BUBBLE, WAITING = "exposed communication", "pipeline bubble", "host and waiting"
_PART_OF = {"gemm": MATMULS, "grouped_gemm": MATMULS, "attention": ATTENTION}
_OPTIMIZER_STEP, _IN_BACKWARD = "Optimizer.step#", "autograd::engine::evaluate_function"
_CUDA_GRAPH = "the script replays a CUDA graph, whose kernels are not seen. Turn its graphs off"


class _Timed(NamedTuple):
    part: str
    estimate: Estimate


def estimate_step(run: DryRun, cost_model: CostModel, fabric: str | None = None) -> DryStep:
    if not run.trace:
        return DryStep(obstacle=run.usage.untraced)
    step = recorded_step(read_trace(run.trace))
    kernels = [command.kernel for command in step.commands if command.kernel]
    if not kernels:
        return DryStep(obstacle="the step launched nothing on the GPU")
    if any(kernel.name == "graph" for kernel in kernels):
        return DryStep(obstacle=_CUDA_GRAPH)
    timer = _Timer(step, cost_model, fabric)
    constants, timed = timer.constants(None), timer.kernels
    commands, host_us = zip(*timer.with_host_times(), strict=True)
    device_us = {kernel: timed[kernel].estimate.time_us for kernel in kernels}
    parts_us = _parts_us(*play(commands, host_us, device_us), timed, constants)
    # Ranks that work in step go at the pace of the slowest, which falls with their number.
    stages = _pipeline_stages(step)
    slowest = constants["stragglers"] * log2(max(run.usage.ranks / stages, 1))
    parts_us[WAITING] += slowest * sum(parts_us.values())
    # The pipeline fills and drains once: each other stage adds a pass of one chunk, as long as
    # this rank's.
    passes_us = sum(parts_us.values()) - parts_us[OPTIMIZER]
    parts_us[BUBBLE] = (stages - 1) * passes_us / max(step.backward_passes, 1)
    shares = dict.fromkeys(PROVENANCES, 0.0)
    for _, estimate in timed.values():
        shares[estimate.provenance] += estimate.time_us
    return DryStep(
        step_s=sum(parts_us.values()) / 1e6,
        parts_s={part: time_us / 1e6 for part, time_us in parts_us.items()},
        provenance={name: us / (sum(shares.values()) or 1) for name, us in shares.items()},
        untimed=timer.untimed(),
    )


class _Timer:
    """The time in training of each kernel of a step, and the host's."""

    def __init__(self, step: RecordedStep, cost_model: CostModel, fabric: str | None) -> None:
        self.step, self.cost_model, self.fabric = step, cost_model, fabric
        self.constants = cache(self._constants)
        self.kernels: dict[Kernel, _Timed] = {}
        self._untimed: dict[str, list[float]] = defaultdict(list)
        self._has_attention_rows = any(
            row.shape.kind == "attention" for row in cost_model.rows.values()
        )
        self._time_ops()
        self._time_collectives()

    def _constants(self, attention: Attention | None) -> Constants:
        spec = Spec(train=TrainSpec(attention=attention), mesh=MeshSpec(fabric=self.fabric))
        conditions = conditions_of(spec, None, self.cost_model)
        constants = conditions.constants()
        constants["attention"] /= conditions.base["attention"]  # which the estimate already has
        return constants

    def _time_ops(self) -> None:
        launched = {
            op: [kernel for part in parts for kernel in part.kernels if not kernel.collective]
            for op, parts in launchers(self.step.ops).items()
        }
        known = {op: op_row(op, kernels) for op, kernels in launched.items()}
        on_cudnn = cache(_on_cudnn) if "cudnn" in self.step.uses else lambda row: row
        rows = {
            op: on_cudnn(row)
            if row and row.key.impl == "flash2"
            else row or one_pass_row(op.inputs)
            for op, row in known.items()
        }
        for op, estimate in estimates_of(rows, self.cost_model).items():
            part = _PART_OF.get(rows[op].shape.kind, OTHER)
            time_us = estimate.time_us * self._factor(part, rows[op])
            if not (known[op] or all(kernel.is_copy for kernel in launched[op])):
                self._untimed[op.name].append(time_us)
            if rows[op].category == "transfer":
                part = COMMUNICATION
            elif _is_within(op, _OPTIMIZER_STEP):
                part = OPTIMIZER
            share = estimate._replace(time_us=time_us / len(launched[op]))
            self.kernels |= dict.fromkeys(launched[op], _Timed(part, share))

    def _factor(self, part: str, row: Measurement) -> float:
        constants = self.constants("flash2" if row.key.impl == "flash2" else None)
        factor = constants["pace"] * (constants["matmul"] if part != OTHER else 1)
        if part == ATTENTION and not self._has_attention_rows:
            factor *= constants["attention"]  # what published runs show the profile to miss
        return factor

    def _time_collectives(self) -> None:
        @cache
        def timed(kind: str, ranks: int, members: tuple[int, ...], size: int) -> _Timed:
            group = group_of(ranks, members)
            estimate = self.cost_model.collective(kind, group, size)
            cost = communication_cost(self.cost_model, kind, group, estimate)
            time_us = float(communication_us(cost, self.constants(None)))
            return _Timed(COMMUNICATION, estimate._replace(time_us=time_us))

        for command in self.step.commands:
            if command.kernel and command.kernel.collective:
                kind, size, ranks, members = command.kernel.collective
                self.kernels[command.kernel] = timed(kind, ranks, members, size)

    def with_host_times(self) -> Iterator[tuple[Command, float]]:
        """Each command with the host's time before it: a launch's for each op that launches."""
        constants, previous = self.constants(None), None
        launch_us = constants["launch_us"] * constants["pace"]
        on_host = sorted(self._on_host().items(), key=lambda pair: -pair[0].start_us)
        for command in self.step.commands:
            while on_host and on_host[-1][0].start_us < command.op.start_us:
                op, estimate = on_host.pop()
                yield Command("host", "", op), estimate.time_us
            yield command, launch_us * (bool(command.kernel) and command.op is not previous)
            previous = command.op if command.kernel else previous
        yield from ((Command("host", "", op), estimate.time_us) for op, estimate in on_host)

    def _on_host(self) -> dict[Op, Estimate]:
        """The ops of an optimizer that is offloaded, which is one that launches nothing."""
        steps = {op for op in self.step.ops if op.name.startswith(_OPTIMIZER_STEP)}
        steps -= {outer for op in self.step.ops if op.kernels for outer in op.and_parents()}
        rows, unseen = {}, set(steps)
        for op in self.step.ops if steps else ():
            around = list(op.and_parents())
            if steps.isdisjoint(around) or not is_outermost(op):
                continue
            if row := op_row(op, ()):
                rows[op] = replace(row, key=row.key._replace(impl="host"), category="host")
                unseen.difference_update(around)
            else:
                self._untimed[op.name].append(0)
        for op in unseen:
            self._untimed[op.name].append(0)
        return estimates_of(rows, self.cost_model)

    def untimed(self) -> tuple[UntimedOp, ...]:
        ops = (UntimedOp(name, len(us), sum(us) / 1e6) for name, us in self._untimed.items())
        return tuple(sorted(ops, key=lambda op: (-op.counted_s, op.name)))


def _on_cudnn(row: Measurement) -> Measurement:
    """Attention on the kernel that a real GPU would run, for which flash stood in."""
    return replace(row, key=row.key._replace(impl="cudnn"), shape=row.shape._replace(name="cudnn"))


def _is_within(op: Op, prefix: str) -> bool:
    return any(outer.name.startswith(prefix) for outer in op.and_parents())


def _parts_us(
    step_us: float, spans: list[Span], timed: Mapping[Kernel, _Timed], constants: Constants
) -> dict[str, float]:
    """A played step's parts. Kernels on two streams share the device, so each counts whole."""
    parts = dict.fromkeys((*COMPUTE, COMMUNICATION), 0.0)
    computing: list[Span] = []
    sending: list[Span] = []
    for span in spans:
        assert span.command.kernel
        part, _ = timed[span.command.kernel]
        parts[part] += span.end_us - span.start_us
        (sending if part == COMMUNICATION else computing).append(span)
    compute_us = _covered_us(computing)
    exposed_us = max(min(_covered_us(spans), step_us) - compute_us, 0)
    # A collective slows the compute beside it. A copy to or from the host takes no processor.
    collectives_us = _covered_us(span for span in sending if span.command.shared)
    hidden_us = max(collectives_us - exposed_us, 0)
    return parts | {
        COMMUNICATION: exposed_us + constants["overlap_cost"] * hidden_us,
        BUBBLE: 0.0,
        WAITING: max(step_us - compute_us - exposed_us, 0),
    }


def _covered_us(spans: Iterable[Span]) -> float:
    """The time in which at least one of them runs."""
    total_us = reached_us = 0.0
    for start_us, end_us in sorted(span[1:] for span in spans):
        total_us += max(end_us - max(start_us, reached_us), 0)
        reached_us = max(reached_us, end_us)
    return total_us


def _pipeline_stages(step: RecordedStep) -> int:
    """The size of the smallest group that sends only outside autograd. A ring's sends within."""
    in_backward: dict[tuple[str, int], bool] = defaultdict(bool)
    for command in step.commands:
        sent = command.kernel and command.kernel.collective
        if sent and sent.kind == "send_recv":
            in_backward[command.shared, sent.ranks or 1] |= _is_within(command.op, _IN_BACKWARD)
    return min((ranks for (_, ranks), is_ring in in_backward.items() if not is_ring), default=1)
