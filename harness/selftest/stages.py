"""The selftest's stages. Each yields its results one by one, so one that is cut short keeps them.

A result says `what` it is of, and has `passed`: true, false, or None if it only informs or
cannot be judged.
"""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from math import isfinite
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.api.kernels import bench_kernels
from harness.api.measuring import run
from harness.api.verifying import verify_plans
from harness.costs.rows import to_data
from harness.graph.fusion import check_call, example_calls
from harness.measure.job import Job, jobs_of
from harness.measure.record import Machine, Measurement
from harness.measure.runner import Runner
from harness.measure.sustained import load_job, sustained
from harness.measure.timers import CudaTimer
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.registry import builtin
from harness.report.data import plan_data
from harness.report.verify_view import verified_data
from harness.spec.load import load_spec, presets
from harness.spec.schema import Spec
from harness_kernels.check import pending_checks, unusable

Results = Iterator[dict[str, Any]]
_TESTS = Path(__file__).parents[2] / "tests"
_PROFILED_CALLS = 7
_TIMER_SHARE, _TIMER_US = 0.1, 2.0  # the timer agrees with the profiler to within either
_STEP_SHARE, _MEMORY_SHARE = 0.15, 0.05  # and `verify` with its predictions to within these


class Skipped(Exception):
    """The stage cannot run here, for this reason."""


@dataclass(frozen=True)
class Setup:
    machine: Machine
    costs: Path  # a table that is empty when the selftest begins
    seconds: float  # the stage's time limit

    def spec(self, budget_share: float, *overrides: str) -> Spec:
        spec = load_spec(presets()["llama2_7b"], overrides)
        return spec.with_budget(min(spec.calibrate.budget_s, budget_share * self.seconds))

    def result(self, row: Measurement) -> dict[str, Any]:
        row = row.without_times() if self.machine.dry else row
        name = f"{row.call}, {row.key.direction}, {row.key.impl}"
        passed = row.status != "failed"
        return {"what": name, "passed": passed, **to_data(row), "samples_us": row.samples_us}


def timer(setup: Setup) -> Results:
    """Check our timer's device events against the kernels' durations in torch's profiler."""
    runner, small, large = Runner.on(setup.machine), _bf16(64, 1024), _bf16(4096, 4096)
    heads = _bf16(1, 32, 4096, 128)
    for job in (
        *_jobs("F.linear", large, large),
        *_jobs("F.linear", small, small),
        *_jobs("torch.mul", large, large),
        *_jobs("torch.mul", small, small),
        *_jobs("F.scaled_dot_product_attention", heads, heads, heads, is_causal=True),
    ):
        result = setup.result(row := runner.measure(job, 1))
        if row.time_us and (profiled := _profiled_us(job, setup.machine)):
            allowed_us = max(_TIMER_SHARE * median(profiled), _TIMER_US)
            result["passed"] = abs(row.time_us - median(profiled)) <= allowed_us
            result |= {"profiler_us": median(profiled), "profiler_samples_us": profiled}
        elif row.time_us:
            result["passed"] = None
        yield result


def _profiled_us(job: Job, machine: Machine) -> list[float]:
    """The job's kernel times by the profiler, from a cold cache.

    Empty where the profiler sees no kernel, as without access to CUPTI.
    """
    trial, times = job.trial(machine.torch_device), []
    cache = torch.empty(CudaTimer.FLUSH_BYTES, dtype=torch.uint8, device=machine.torch_device)
    trial.once()
    for _ in range(_PROFILED_CALLS):
        cache.zero_()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            trial.once()
            torch.cuda.synchronize()
        kernels = (event for event in profile.events() if event.device_type.name == "CUDA")
        times.append(sum(kernel.time_range.elapsed_us() for kernel in kernels))
    return times if all(times) else []


def sustained_load(setup: Setup) -> Results:
    row = sustained(Runner.on(setup.machine), load_job())
    yield setup.result(row) | {"passed": bool(row.time_us) and not row.is_thin}


def cold_run(setup: Setup) -> Results:
    began = time.monotonic()
    result = run(setup.spec(0.6), costs=setup.costs, device="local")
    yield {"what": "the plan", "passed": None, "wall_s": time.monotonic() - began} | plan_data(
        result.plans[0]
    )
    yield from map(setup.result, result.measured.rows if result.measured else ())


def attention(setup: Setup) -> Results:
    """Time attention on torch's own pick, then on each back end. A card need not have them all."""
    runner = Runner.on(setup.machine)
    named = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    for kv_heads, seq in ((32, 4096), (8, 8192)):
        queries, keys = _bf16(1, 32, seq, 128), _bf16(1, kv_heads, seq, 128)
        options = {"is_causal": True, "enable_gqa": kv_heads < 32}
        for job in _jobs("F.scaled_dot_product_attention", queries, keys, keys, **options):
            yield setup.result(runner.measure(job, 1)) | {"asked_for": None}
            for backend in named:
                with sdpa_kernel(backend):
                    row = runner.measure(job, 1)
                yield setup.result(row) | {"asked_for": backend.name, "passed": None}


def verify(setup: Setup) -> Results:
    """Verify three plans, with a quarter of the batch so that they take a minute."""
    spec = setup.spec(0.25, "train.global_batch=256")
    verified = verify_plans(spec, ranks=1, top=3, steps=3, costs=setup.costs)
    assert verified
    for verdict, data in zip(
        verified.verdicts, verified_data(verified, None, None)["plans"], strict=True
    ):
        memory_error = verdict.predicted.total / 2**30 / verdict.measured_peak_gib - 1
        step_error = (step_s := verdict.measured_step_s) and verdict.predicted_step_s / step_s - 1
        close = abs(memory_error) <= _MEMORY_SHARE and abs(step_error or 0) <= _STEP_SHARE
        yield data | {
            "what": str(verdict.plan.layout),
            "passed": close and not verdict.failures,
            "memory_error": memory_error,
            "step_error": step_error,
        }
    if verified.stopped:
        raise verified.stopped


def kernel_values(setup: Setup) -> Results:
    device = _triton_device(setup)
    hand_written = (pending() for _, pending in pending_checks(device))
    for check in chain(hand_written, (check_call(call, device) for call in example_calls())):
        if not isfinite(check.error):  # as after an exception
            yield {"what": check.kernel, "passed": False, "error": None, "detail": check.detail}
        elif setup.machine.dry:
            yield {"what": check.kernel, "passed": None}
        else:
            figures = {"error": check.error, "detail": check.detail}
            yield {"what": check.kernel, "passed": check.passed, **figures}


def kernel_bench(setup: Setup) -> Results:
    _triton_device(setup)
    bench = bench_kernels(None, 0.7 * setup.seconds, lambda text: None)
    for row in bench.rows:
        name = f"{row.case}, {row.direction}, {row.implementation}"
        judged = row.implementation == "triton" and (row.failed or row.time_us)
        yield {"what": name, "passed": not row.failed if judged else None, **asdict(row)}


def gpu_tests(setup: Setup) -> Results:
    if not (_TESTS / "conftest.py").exists():
        raise Skipped("the tests are not installed; run this from a clone")
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-v",
        "--color=no",
        "-p",
        "no:cacheprovider",
    ]
    process = subprocess.Popen(
        words,
        cwd=_TESTS.parent,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert process.stdout
    output = []
    for line in process.stdout:
        output.append(line)
        if match := re.match(r"(tests/\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED)\b", line):
            yield {
                "what": match[1],
                "passed": None if match[2] == "SKIPPED" else match[2] == "PASSED",
            }
    if process.wait():
        yield {"what": "pytest", "passed": False, "output": "".join(output[-400:])}


def _triton_device(setup: Setup) -> str:
    if cause := unusable(setup.machine.torch_device):
        raise Skipped(cause)
    return setup.machine.torch_device


def _bf16(*shape: int) -> TensorType:
    return TensorType(shape, torch.bfloat16, requires_grad=True)


def _jobs(op: str, *operands: TensorType, **options: Any) -> tuple[Job, ...]:
    return jobs_of(infer(Call(builtin().op(op), operands, options)))


class Stage(NamedTuple):
    results: Callable[[Setup], Results]
    shares: int  # of the budget; they add up to 600


# The most telling come first, and each passes on the time that it leaves.
STAGES = {
    "timer": Stage(timer, 35),
    "sustained": Stage(sustained_load, 20),
    "attention": Stage(attention, 35),
    "run": Stage(cold_run, 110),
    "verify": Stage(verify, 110),
    "kernel-values": Stage(kernel_values, 70),
    "kernel-bench": Stage(kernel_bench, 130),
    "tests": Stage(gpu_tests, 90),
}
