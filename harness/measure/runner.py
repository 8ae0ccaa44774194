"""Time one job in this process, within an allowance of time and within memory."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from harness.errors import first_line
from harness.graph.fusion import check_call
from harness.measure.agreement import disagreement
from harness.measure.backends import attention_backend
from harness.measure.health import Clock, open_card
from harness.measure.host import Eviction
from harness.measure.job import Function, Job, NoBackward
from harness.measure.ladder import growth, ladder, scale
from harness.measure.machine import free_bytes
from harness.measure.obstacles import missing_kernel, obstacle, refusal
from harness.measure.peak import peak_bytes
from harness.measure.record import DIFFERS, LEAST_SAMPLES, THIN, Machine, Measurement
from harness.measure.timers import (
    CpuTimer,
    CudaTimer,
    Sample,
    Timer,
    Timing,
    Trial,
    cold_start_us,
    repeat,
)
from harness.ops.kinds import Workload, footprint_bytes
from harness.spec.code import describe

GIB = 2**30
# What takes well under a second on the slowest device of its kind, and so needs no estimate.
_SAFE = {False: Workload(flops=2e7, bytes=2**22), True: Workload(flops=2e12, bytes=8 * GIB)}
_CPU_BYTES = 2 * GIB  # the host's memory has other users, and a larger op only repeats this one
_CHECK_COPIES = 4  # a check holds three results, one of them twice as wide
_LONGEST_CLIMB = 8  # an estimate holds over about this ratio of sizes
_RUNS_AFFORDED = 4  # a warm-up and three samples
_TRIES = 3
_NEED_FP8 = ("recipe.fp8_matmul", "recipe.scaled_mm", "recipe.fp8_cast")
_NOISY = 4  # times the timer's tolerance


class _Probe(NamedTuple):
    """A first look at one rung of a job's ladder."""

    job: Job
    first: Sample
    cost_s: float  # to measure it, setting up included
    peak_bytes: int


class _Climb(NamedTuple):
    trial: Trial  # of the highest rung
    lowest: _Probe
    highest: _Probe
    deadline: float


class _Sampled(NamedTuple):
    timing: Timing
    clock: Clock | None
    flags: list[str]


@dataclass(frozen=True)
class Runner:
    machine: Machine
    new_timer: Callable[[], Timer]
    free_bytes: Callable[[], int]
    clock: Callable[[], Clock | None] = lambda: None
    evict: Callable[[], None] | None = None  # where the timer leaves the caches warm

    @classmethod
    def on(cls, machine: Machine) -> "Runner":
        if not machine.gpu:
            return cls(machine, CpuTimer, lambda: free_bytes(machine), evict=Eviction())
        cache = torch.empty(CudaTimer.FLUSH_BYTES, dtype=torch.uint8, device=machine.torch_device)
        timer = partial(CudaTimer, cache.zero_, events_us=CudaTimer(cache.zero_).empty_us())
        runner = cls(machine, timer, lambda: free_bytes(machine))
        card = open_card(machine.torch_device)
        return replace(runner, clock=card.clock) if card else runner

    def measure(self, job: Job, seconds: float) -> Measurement:
        """Time the job whole if `seconds` allow, and otherwise as large as they do."""
        gpu = self.machine.gpu
        needed, free = footprint_bytes(job.instance, gpu), self.free_bytes()
        if needed > free:
            return job.record(note=_too_large(needed, free))
        if job.instance.call.op.name == "Tensor.cuda" and not gpu:
            return job.record(note="it needs a GPU")
        if job.instance.call.op.name in _NEED_FP8 and gpu and not self.machine.fp8:
            return job.record(note="this GPU has no FP8")  # a CPU emulates it
        # Kernels have workspaces too.
        limit_bytes = free // 2 if gpu else min(free // 4, _CPU_BYTES)
        if job.impl != "eager":
            limit_bytes = min(limit_bytes, free // (2 * _CHECK_COPIES))

        def fits(rung: Job) -> bool:
            return not job.touches_data or footprint_bytes(rung.instance, gpu) <= limit_bytes

        def safe(rung: Job) -> bool:
            small = footprint_bytes(rung.instance, gpu) <= _SAFE[gpu].bytes
            quick = small and rung.work.flops <= _SAFE[gpu].flops
            return fits(rung) and (quick or job.known_us is not None or not job.touches_data)

        rungs = list(filter(fits, ladder(job, safe)))
        if not rungs:
            return job.record(note=_too_large(needed, limit_bytes))
        try:
            with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                return self._measure(job, rungs, seconds)
        except torch.OutOfMemoryError:
            return job.record(note="the device ran out of memory")
        except NoBackward:
            return job.record(note="it has no backward")
        except Exception as error:  # one op's failure must not cost the others
            if job.load and (cause := refusal(error, self.machine)):
                return job.record(note=cause)
            if job.instance.call.op.stands_in and not job.load:
                return job.record(note=f"torch cannot run it here: {first_line(error)}")
            return job.record("failed", note=describe(error) if job.load else first_line(error))

    def _measure(self, job: Job, rungs: list[Job], seconds: float) -> Measurement:
        timer, function = self.new_timer(), job.function()
        if cause := missing_kernel(job, self.machine):
            return job.record(note=cause)
        if job.compiles(self.machine.gpu) and (cause := obstacle(job, function, self.machine)):
            return job.record(note=cause)
        if job.impl == "eager":
            trial, lowest, probe, deadline = self._climb(rungs, timer, seconds)
        else:  # each size would compile again, so the eager op chooses the size
            eager = [replace(rung, impl="eager", load=None) for rung in rungs]
            size = self._climb(eager, timer, seconds / 3).highest.job if rungs[1:] else eager[0]
            rung = rungs[eager.index(size)]
            if fault := self._fault(rung, function):
                return job.record("failed", note=f"{DIFFERS}: {fault}")
            trial, probe = self._probe(rung, timer, function)
            lowest, deadline = probe, timer.clock() + seconds / 2

        timing, clock, flags = self._sample(timer, trial, probe.first, deadline)
        if flags and timer.clock() + probe.cost_s < deadline:
            again = self._sample(timer, trial, timer.sample(trial), deadline)
            if (len(again.flags), again.timing.error) < (len(flags), timing.error):
                timing, clock, flags = again
        whole, launch_us = probe.job is job, timing.launch_us
        if self.evict:
            launch_us = cold_start_us(trial, timing.median_us, self.evict, timer.clock, deadline)
        factor = 1.0 if whole else _extrapolation(lowest, probe.job, timing.median_us, job)
        row = job.record(
            "measured" if whole else "fitted",
            time_us=timing.median_us * factor,
            spread=timing.spread,
            samples=len(timing.samples),
            launch_us=launch_us,
            peak_bytes=probe.peak_bytes if whole else None,
            clock_mhz=clock.mhz if clock else None,
            flags=" ".join(flags),
            scale=scale(probe.job, job),
            note="" if whole else f"extrapolated from {probe.job.instance.call}",
            samples_us=tuple(sample.device_us * factor for sample in timing.samples),
        )
        if row.shape.kind != "attention" or job.impl != "eager" or not self.machine.gpu:
            return row
        del trial  # free its tensors first
        forward = replace(probe.job, backward=False).trial(self.machine.torch_device)
        return replace(row, shape=row.shape._replace(name=attention_backend(forward.once)))

    def _fault(self, job: Job, function: Function) -> str | None:
        call, device = job.instance.call, self.machine.torch_device
        if job.impl != "triton":
            return disagreement(call, function, device, job.backward)
        result = check_call(call, device)
        return None if result.passed else result.detail

    def _sample(self, timer: Timer, trial: Trial, first: Sample, deadline: float) -> _Sampled:
        timing, clock = repeat(timer, trial, first, deadline), self.clock()
        # An op of a few microseconds is no noisier than the device's clock is coarse.
        noisy = timing.error > _NOISY * timer.tolerance and timing.error * timing.median_us > 0.2
        thin = self.machine.gpu and len(timing.samples) < LEAST_SAMPLES
        flags = {"noisy": noisy, "throttled": clock and clock.throttled, THIN: thin}
        return _Sampled(timing, clock, [name for name, raised in flags.items() if raised])

    def _climb(self, rungs: list[Job], timer: Timer, seconds: float) -> _Climb:
        """Probe ever larger rungs, up to the highest that time allows."""
        if len(rungs) > 1:  # the first use of an op loads code, which says nothing of its cost
            rungs[0].trial(self.machine.torch_device).once()
        deadline = timer.clock() + seconds
        deadline += self._warm_up(rungs[0], timer)
        trial, probe = self._probe(rungs[0], timer)
        probes = [probe]
        while probe.job is not rungs[-1]:
            left_s = deadline - timer.clock()
            higher = self._next_rung(probe, rungs, left_s)
            # One stall must not end the climb, if looking again costs little.
            tries = [earlier for earlier in probes if earlier.job is probe.job]
            if not higher and (len(tries) == _TRIES or _LONGEST_CLIMB * probe.cost_s > left_s):
                break
            del trial  # free its tensors first
            deadline += self._warm_up(higher, timer) if higher else 0
            trial, probe = self._probe(higher or probe.job, timer)
            probes.append(probe)
        lowest = min(
            (earlier for earlier in probes if earlier.job is rungs[0]),
            key=lambda earlier: earlier.first.device_us,
        )
        return _Climb(trial, lowest, probe, deadline)

    def _warm_up(self, job: Job, timer: Timer) -> float:
        """Run the job once on a GPU, and return the seconds that took.

        A new shape may load a library, make a plan or compile.
        """
        began = timer.clock()
        if self.machine.gpu:
            job.trial(self.machine.torch_device).once()
        return timer.clock() - began

    def _probe(
        self, job: Job, timer: Timer, function: Function | None = None
    ) -> tuple[Trial, _Probe]:
        began, device = timer.clock(), self.machine.torch_device
        trial = job.trial(device, function)
        setup_s = timer.clock() - began
        if job.impl != "eager":  # compiling and tuning take memory of their own
            trial.once()
        if trial.reset:
            trial.reset()
        peak = peak_bytes(trial.run, device)  # which is the warm-up too
        first = timer.sample(trial)
        return trial, _Probe(job, first, setup_s + _RUNS_AFFORDED * first.device_us / 1e6, peak)

    def _next_rung(self, probe: _Probe, rungs: list[Job], left_s: float) -> Job | None:
        """The rung to probe next, or None if no higher one fits in `left_s`."""
        above = rungs[rungs.index(probe.job) + 1 :]
        ratios = [(growth(probe.job, rung, self.machine.gpu), rung) for rung in above]
        afforded = [(ratio, rung) for ratio, rung in ratios if ratio * probe.cost_s <= left_s]
        if not afforded:
            return None
        ratio, last = afforded[-1]
        # Go straight there if the estimate could be far out and do no harm, or if a stop on the
        # way would pay for nearly the same size twice.
        if ratio * probe.cost_s * _LONGEST_CLIMB <= left_s or ratio <= 4 * _LONGEST_CLIMB:
            return last
        within_reach = [rung for ratio, rung in afforded if ratio <= _LONGEST_CLIMB]
        _, nearest = afforded[0]
        return within_reach[-1] if within_reach else nearest


def _extrapolation(lowest: _Probe, timed: Job, time_us: float, job: Job) -> float:
    """The factor from what was timed to the job, on the line through the lowest rung.

    The line keeps a call's fixed cost from being multiplied. It needs two distinct points.
    """
    timed_scale, job_scale = scale(lowest.job, timed), scale(lowest.job, job)
    if timed_scale < 2 or time_us < 2 * lowest.first.device_us:
        return job_scale / timed_scale
    slope_us = (time_us - lowest.first.device_us) / (timed_scale - 1)
    return 1 + slope_us * (job_scale - timed_scale) / time_us


def _too_large(needed: int, free: int) -> str:
    return f"it needs {needed / GIB:,.1f} GiB, and {free / GIB:,.1f} GiB are free for it"
