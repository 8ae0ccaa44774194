"""How far a card slows when it computes for seconds on end, as it does in training."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from harness.measure.job import Job
from harness.measure.record import THIN, CostKey, Measurement, Shape
from harness.measure.runner import Runner
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.registry import builtin

KEY = CostKey('["sustained"]', "forward", "eager")
LOAD_S = 3.0  # power limits act within a second; heat takes minutes, and is not measured
_BURSTS_S = (0.1, 0.5)  # the second only if the first gives too few samples
_BATCH = 32  # calls between two waits for the device, so that it is never idle for long


def load_job() -> Job:
    operands = (TensorType((8192, 4096), torch.float16),) * 2
    return Job(infer(Call(builtin().op("F.linear"), operands, {})))


def sustained(
    runner: Runner,
    job: Job,
    wait: Callable[[], object] = torch.cuda.synchronize,
    rest: Callable[[float], object] = time.sleep,
) -> Measurement:
    """The job's time under load, over its time as the runner measures any op."""
    timer = runner.new_timer()
    # Its first call loads cuBLAS, which takes longer than the whole burst.
    runner.measure(job, 0)
    for seconds in _BURSTS_S:
        rest(0.5)
        burst = runner.measure(job, seconds)
        if not (thin := burst.samples < timer.least_samples):
            break
    row = replace(burst, key=KEY, op="sustained", shape=Shape("sustained", "matmul", ()))
    row = replace(
        row, call=f"{burst.call} for {LOAD_S:g} s", samples_us=(), flags=THIN if thin else ""
    )
    if not burst.time_us:
        return row
    run, clock = job.trial(runner.machine.torch_device).run, timer.clock
    times_us, ends = [], clock() + LOAD_S
    while (began := clock()) < ends:
        for _ in range(_BATCH):
            run()
        state = runner.clock()
        wait()
        times_us.append((clock() - began) * 1e6 / _BATCH)
    time_us = statistics.median(times_us[len(times_us) // 2 :])
    mhz = state.mhz if state else None
    rest(0.5)
    scale = max(time_us / burst.time_us, 1.0)
    return replace(row, time_us=time_us, scale=scale, clock_mhz=mhz, samples_us=tuple(times_us))
