"""Time jobs within a budget and within memory."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from harness.errors import first_line
from harness.measure.job import Job
from harness.measure.ladder import growth, ladder, scale
from harness.measure.machine import free_bytes
from harness.measure.record import Machine, Measurement
from harness.measure.timers import CpuTimer, CudaTimer, Sample, Timer, Trial, repeat
from harness.ops.samples import sample_operands
from harness.ops.work import Work, footprint_bytes
from harness_kernels.check import check

OUT_OF_BUDGET = "the budget ran out"
GIB = 2**30
# What takes well under a second on the slowest device of its kind, and so needs no estimate.
_SAFE = {False: Work(flops=2e7, bytes=2**22), True: Work(flops=2e12, bytes=8 * GIB)}
_CPU_BYTES = 2 * GIB  # the host's memory has other users, and a larger op only repeats this one
_LONGEST_CLIMB = 8  # an estimate holds over about this ratio of sizes
_RUNS_AFFORDED = 4  # a warm-up and three samples
_PATIENCE_S = 0.25
_HEAVY_SHARE = 6  # products and attention decide a plan, so they get this many shares of time


class _Probe(NamedTuple):
    job: Job
    first: Sample
    cost_s: float  # to measure it, setting up included


@dataclass(frozen=True)
class Runner:
    machine: Machine
    new_timer: Callable[[], Timer]
    free_bytes: Callable[[], int]

    @classmethod
    def on(cls, machine: Machine) -> "Runner":
        if not machine.gpu:
            return cls(machine, CpuTimer, lambda: free_bytes(machine))
        cache = torch.empty(CudaTimer.FLUSH_BYTES, dtype=torch.uint8, device=machine.torch_device)
        return cls(machine, lambda: CudaTimer(cache.zero_), lambda: free_bytes(machine))

    def measure_all(self, jobs: Sequence[Job], seconds: float) -> Iterator[Measurement]:
        """Small jobs go first, and pass the time that they leave on to the large ones."""
        clock = self.new_timer().clock
        deadline, shares = clock() + seconds, sum(map(budget_shares, jobs))
        for job in sorted(jobs, key=lambda each: each.work):
            left = deadline - clock()
            if left > 0:
                yield self.measure(job, left * budget_shares(job) / shares)
            else:
                yield job.record("skipped", note=OUT_OF_BUDGET)
            shares -= budget_shares(job)

    def measure(self, job: Job, seconds: float) -> Measurement:
        """Time the job whole if `seconds` allow, and otherwise as large as they do."""
        gpu = self.machine.gpu
        needed, free = footprint_bytes(job.instance, gpu), self.free_bytes()
        if needed > free:
            return job.record("skipped", note=_too_large(needed, free))
        if job.instance.call.op.name == "Tensor.cuda" and not gpu:
            return job.record("skipped", note="it needs a GPU")
        room = free // 2 if gpu else min(free // 4, _CPU_BYTES)  # kernels have workspaces too

        def fits(rung: Job) -> bool:
            return footprint_bytes(rung.instance, gpu) <= room

        def safe(rung: Job) -> bool:
            small = footprint_bytes(rung.instance, gpu) <= _SAFE[gpu].bytes
            return small and fits(rung) and rung.work.flops <= _SAFE[gpu].flops

        rungs = list(filter(fits, ladder(job, safe)))
        if not rungs:
            return job.record("skipped", note=_too_large(needed, room))
        try:
            with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                if fault := self._check_kernel(rungs[0]):
                    return job.record("failed", note=f"differs from torch: {fault}")
                return self._climb(job, rungs, seconds)
        except torch.OutOfMemoryError:
            return job.record("skipped", note="the device ran out of memory")
        except Exception as error:  # one op's failure must not cost the others
            return job.record("failed", note=first_line(error))

    def _check_kernel(self, job: Job) -> str | None:
        if not job.kernel:
            return None
        call = job.instance.call
        args, kwargs = call.fill(sample_operands(call, self.machine.torch_device))
        result = check(job.kernel, *args, **kwargs)
        return None if result.passed else result.detail

    def _climb(self, job: Job, rungs: list[Job], seconds: float) -> Measurement:
        timer = self.new_timer()
        if len(rungs) > 1:  # the first use of an op loads code, which says nothing of its cost
            self._probe(rungs[0], timer)
        deadline = timer.clock() + seconds
        trial, probe = self._probe(rungs[0], timer)
        lowest = probe
        while higher := self._next_rung(probe, rungs, deadline - timer.clock()):
            del trial  # free its tensors first
            trial, probe = self._probe(higher, timer)
        timing = repeat(timer, trial, probe.first, _PATIENCE_S, deadline)
        found = job.record(
            "measured",
            time_us=timing.median_us,
            spread=timing.spread,
            samples=len(timing.samples),
            launch_us=timing.launch_us,
            samples_us=tuple(each.device_us for each in timing.samples),
        )
        if probe.job is job:
            return found
        factor = _extrapolation(lowest, probe.job, timing.median_us, job)
        return replace(
            found,
            status="fitted",
            time_us=timing.median_us * factor,
            samples_us=tuple(each * factor for each in found.samples_us),
            scale=scale(probe.job, job),
            note=f"extrapolated from {probe.job.instance.call}",
        )

    def _probe(self, job: Job, timer: Timer) -> tuple[Trial, _Probe]:
        began = timer.clock()
        trial = job.trial(self.machine.torch_device)
        setup_s = timer.clock() - began
        trial.reset()
        trial.run()  # the warm-up: it compiles, tunes and allocates
        first = timer.sample(trial)
        return trial, _Probe(job, first, setup_s + _RUNS_AFFORDED * first.device_us / 1e6)

    def _next_rung(self, probe: _Probe, rungs: list[Job], left_s: float) -> Job | None:
        above = rungs[rungs.index(probe.job) + 1 :]
        ratios = [(growth(probe.job, rung, self.machine.gpu), rung) for rung in above]
        afforded = [(ratio, rung) for ratio, rung in ratios if ratio * probe.cost_s <= left_s]
        if not afforded:
            return None
        near = [rung for ratio, rung in afforded if ratio <= _LONGEST_CLIMB] or [afforded[0][1]]
        # A last step that is short would pay for nearly the same size twice.
        last = afforded[-1][1]
        return last if afforded[-1][0] <= 4 * _LONGEST_CLIMB else near[-1]


def budget_shares(job: Job) -> int:
    return _HEAVY_SHARE if job.work.flops else 1


def _extrapolation(lowest: _Probe, timed: Job, time_us: float, job: Job) -> float:
    """The factor from what was timed to the job, on the line through the lowest rung.

    The line keeps a call's fixed cost from being multiplied. It needs two distinct points.
    """
    at, to = scale(lowest.job, timed), scale(lowest.job, job)
    if at < 2 or time_us < 2 * lowest.first.device_us:
        return to / at
    slope_us = (time_us - lowest.first.device_us) / (at - 1)
    return 1 + slope_us * (to - at) / time_us


def _too_large(needed: int, free: int) -> str:
    return f"it needs {needed / GIB:,.1f} GiB, and {free / GIB:,.1f} GiB are free for it"
