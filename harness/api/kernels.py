"""Check and time the shipped kernels, or the fused regions of a spec."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness.api.planning import log
from harness.errors import InputError
from harness.graph.fusion import check_call, check_calls_interpreted, example_calls, fuse
from harness.graph.fusion.examples import pattern_examples
from harness.graph.graph import Graph, Node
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
from harness.search.planning import Planning
from harness_kernels.check import Check, available, check_all, pending_checks, unusable


def check_kernels(planning: Planning | None) -> tuple[list[Check], str]:
    """Check the kernels against torch. Returns the checks, and where they ran."""
    _need_triton()
    machine = this_machine()
    calls = [region.call for region in _regions(planning)]
    cause: str | None = "it computes no values" if machine.dry else machine.fault
    if cause := cause or unusable(machine.torch_device):
        log.info("The kernels are not checked on this %s: %s.", machine.name, cause)
    if cause or not machine.gpu:
        checks = check_calls_interpreted(calls, before=[] if planning else pending_checks("cpu"))
        return checks, "Triton's interpreter, at small shapes"
    shipped = [] if planning else check_all(machine.torch_device)
    return shipped + [check_call(call, machine.torch_device) for call in calls], machine.name


def bench_kernels(
    planning: Planning | None, budget_s: float, progress: Callable[[str], None]
) -> Bench:
    _need_triton()
    if not (machine := this_machine()).gpu:
        raise InputError(
            "there is no GPU here, and times from Triton's interpreter mean nothing.\n"
            "  Run this on a GPU. `harness kernels check` works without one."
        )
    require_usable(machine)
    cases = [*([] if planning else kernel_cases()), *map(region_case, _regions(planning))]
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


def list_regions(planning: Planning | None) -> tuple[list[Node], Graph]:
    """The distinct regions, and the unfused graph whose nodes they replace.

    Without a spec, those of the hand-written kernels.
    """
    if planning is None:
        graph = pattern_examples(torch.bfloat16)
        return [node for node in fuse(graph, generates=False).nodes if node.replaces], graph
    layout = _likeliest(planning)
    computes = planning.programs.all_fused(layout).sharded.computes
    nodes = (replace(c.node, instance=c.instance) for c in computes if c.node.replaces)
    distinct = {node.instance.call: node for node in nodes}
    return list(distinct.values()), planning.programs.get(layout).graph


def _likeliest(planning: Planning) -> Layout:
    """The layout that leads on an empty table or, if none fits, any."""
    plans = planning.planner({}).search(planning.space, 1).plans
    unsharded = Layout(micro_batch=planning.graph.batch)
    return plans[0].layout if plans else next(iter(planning.space), unsharded)


def _regions(planning: Planning | None) -> list[Instance]:
    """A spec's fused regions at the shapes of its likeliest layout, or else the examples."""
    if planning is None:
        return [infer(call) for call in example_calls()]
    return [node.instance for node in list_regions(planning)[0]]


def _need_triton() -> None:
    if not available():
        raise InputError("Triton is not installed.\n  It exists for Linux: pip install triton")
