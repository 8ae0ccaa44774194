"""Check and time the shipped kernels, or the fused regions of a spec."""

from collections.abc import Callable
from functools import partial
from typing import Any

from harness.api.planning import log, planning_of
from harness.errors import InputError
from harness.graph.fusion import check_call, check_calls_interpreted, example_calls
from harness.layout.layout import Layout
from harness.measure.job import jobs_of
from harness.measure.kernel_bench import Bench, Case, bench, compiled_later
from harness.measure.kernel_cases import kernel_cases
from harness.measure.machine import require_usable, this_machine
from harness.measure.runner import Runner
from harness.ops.call import Call
from harness.ops.infer import infer
from harness.ops.instance import Instance
from harness.ops.samples import sample_operands
from harness.spec.schema import Spec
from harness_kernels.check import Check, available, check_all, pending_checks, unusable


def check_kernels(spec: Spec | None) -> tuple[list[Check], str]:
    """Check the kernels against torch. Returns the checks, and where they ran."""
    _need_triton()
    machine = this_machine()
    calls = [region.call for region in _regions(spec)]
    cause: str | None = "it computes no values" if machine.dry else machine.fault
    if cause := cause or unusable(machine.torch_device):
        log.info("The kernels are not checked on this %s: %s.", machine.name, cause)
    if cause or not machine.gpu:
        checks = check_calls_interpreted(calls, before=[] if spec else pending_checks("cpu"))
        return checks, "Triton's interpreter, at small shapes"
    shipped = [] if spec else check_all(machine.torch_device)
    return shipped + [check_call(call, machine.torch_device) for call in calls], machine.name


def bench_kernels(spec: Spec | None, budget_s: float, progress: Callable[[str], None]) -> Bench:
    _need_triton()
    if not (machine := this_machine()).gpu:
        raise InputError(
            "there is no GPU here, and times from Triton's interpreter mean nothing.\n"
            "  Run this on a GPU. `harness kernels check` works without one."
        )
    require_usable(machine)
    cases = [*([] if spec else kernel_cases()), *map(region_case, _regions(spec))]
    return bench(cases, machine, Runner.on(machine).new_timer, budget_s, progress)


def region_case(instance: Instance) -> Case:
    """A benchmark of one fused region: eager, our Triton kernel and torch.compile."""
    call, op = instance.call, instance.call.op
    assert op.kernel

    def check(*args: Any, **_: Any) -> Check:
        return check_call(call, args[0].device)

    return Case(
        f"{op.kernel_name} {call.operands[0]}",
        {"eager": op.function, "triton": op.kernel(), "compile": compiled_later(op.function)},
        partial(_inputs, call),
        {job.key.direction: int(job.work.bytes) for job in jobs_of(instance)},
        check,
        random=op.random,
    )


def _inputs(call: Call, device: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return call.fill(sample_operands(call, device))


def _regions(spec: Spec | None) -> list[Instance]:
    """A spec's fused regions at the shapes of its likeliest layout, whether or not that fits.

    Without a spec, the example regions.
    """
    if spec is None:
        return [infer(call) for call in example_calls()]
    planning = planning_of(spec)
    plans = planning.planner({}).search(planning.space, 1).plans
    unsharded = Layout(micro_batch=planning.graph.batch)
    layout = plans[0].layout if plans else next(iter(planning.space), unsharded)
    computes = planning.programs.all_fused(layout).sharded.computes
    return list(
        {
            compute.instance.call: compute.instance for compute in computes if compute.node.replaces
        }.values()
    )


def _need_triton() -> None:
    if not available():
        raise InputError("Triton is not installed.\n  It exists for Linux: pip install triton")
