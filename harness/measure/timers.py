"""Time one call on the CPU or on a GPU, and repeat it until the median is stable."""

import statistics
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from harness.measure.record import LONGEST_COLD_US, median_error, spread_of

Clock = Callable[[], float]
MOST_SAMPLES = 1000
_RESOLUTION_US = 0.032  # of a device event: no time is shorter, and no error need be smaller
_COLD_PAIRS, _COLD_S = 3, 0.02  # the least of each


class Sample(NamedTuple):
    device_us: float
    launch_us: float | None = None


class Trial(NamedTuple):
    """A call that is ready to be timed."""

    run: Callable[[], Any]
    reset: Callable[[], Any] | None = None  # before each run, and not timed

    def once(self) -> Any:
        if self.reset:
            self.reset()
        return self.run()


class Timer(Protocol):
    clock: Clock
    least_samples: int
    tolerance: float  # for the standard error of the median, as a share of it
    least_s: float  # to sample for, however stable it looks
    patience_s: float  # to wait for that, beyond the least samples

    def sample(self, trial: Trial) -> Sample: ...


class CpuTimer:
    """The host's clock around the call, with caches as the previous call left them."""

    # A host has slow spells of tens of milliseconds, within which its times are stable and wrong.
    least_samples, least_s, tolerance, patience_s = 5, 0.07, 0.01, 0.02
    BLOCK_US = 500  # a shorter call is repeated, which hides the clock's cost and its coarseness

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self.clock = clock
        # Weakly, so that its tensors can go. Its id would not do: the next one often gets the same.
        self.timed: Callable[[], object] = lambda: None
        self.calls = 1

    def sample(self, trial: Trial) -> Sample:
        calls = range(self.calls if self.timed() is trial.run and not trial.reset else 1)
        if trial.reset:
            trial.reset()
        run, start = trial.run, self.clock()
        for _ in calls:
            run()
        time_us = (self.clock() - start) * 1e6 / len(calls)
        self.timed, self.calls = weakref.ref(run), max(1, int(self.BLOCK_US / max(time_us, 0.5)))
        return Sample(time_us)


class CudaTimer:
    """Device events around the call, from a cold cache, with the host's time kept out.

    The stream gets: a spin, a flush of the cache, the start event, the call, the end event. The
    spin holds the device until the host has queued all the rest, so the device never waits for a
    launch between the two events. What the events take with nothing between them, `events_us`, is
    subtracted. ROCm has the same interface.
    """

    least_samples, least_s, tolerance, patience_s = 10, 0.0, 0.005, 0.25
    FLUSH_BYTES = 2**29  # twice MI300X's cache, the largest; torch reports 4 MiB for it
    FIRST_SPIN, LONGEST_SPIN = 200_000, 50_000_000  # cycles: about 0.1 and 25 ms

    def __init__(
        self,
        flush: Callable[[], Any],
        cuda: Any = torch.cuda,
        clock: Clock = time.perf_counter,
        events_us: float = 0.0,
    ) -> None:
        self.flush, self.cuda, self.clock, self.events_us = flush, cuda, clock, events_us
        self.spin, self.waits = self.FIRST_SPIN, False

    def empty_us(self) -> float:
        """The time of no work at all, which is what `events_us` should be."""
        nothing = Trial(lambda: None)
        return Timing(tuple(self.sample(nothing) for _ in range(3 * self.least_samples))).median_us

    def sample(self, trial: Trial) -> Sample:
        while True:
            if trial.reset:
                trial.reset()
            start, end = (self.cuda.Event(enable_timing=True) for _ in range(2))
            self.cuda.synchronize()
            self.cuda._sleep(self.spin)
            self.flush()
            start.record()
            began = self.clock()
            trial.run()
            launch_s = self.clock() - began
            end.record()
            overtaken = start.query()
            end.synchronize()
            if not overtaken or self.waits:
                time_us = start.elapsed_time(end) * 1e3 - self.events_us
                return Sample(max(time_us, _RESOLUTION_US), launch_s * 1e6)
            # No spin is long enough for a call that itself waits for the device.
            self.waits = self.spin * 4 > self.LONGEST_SPIN
            self.spin = self.FIRST_SPIN if self.waits else self.spin * 4


@dataclass(frozen=True)
class Timing:
    samples: tuple[Sample, ...]

    @property
    def median_us(self) -> float:
        return statistics.median(sample.device_us for sample in self.samples)

    @property
    def launch_us(self) -> float | None:
        launches = [sample.launch_us for sample in self.samples if sample.launch_us is not None]
        return statistics.median(launches) if launches else None

    @property
    def spread(self) -> float:
        return spread_of([sample.device_us for sample in self.samples])

    @property
    def error(self) -> float:
        return median_error(self.spread, len(self.samples))


def repeat(timer: Timer, trial: Trial, first: Sample, deadline: float) -> Timing:
    """Add samples until the median is stable.

    Past the timer's least samples and seconds, a noisy op gets the timer's patience. No sample is
    started that would end after the deadline.
    """
    samples, began = [first], timer.clock()
    sample_s, give_up = first.device_us / 1e6, deadline
    while len(samples) < MOST_SAMPLES and timer.clock() + sample_s <= give_up:
        samples.append(timer.sample(trial))
        sample_s = (timer.clock() - began) / (len(samples) - 1)
        if len(samples) < timer.least_samples or timer.clock() - began < timer.least_s:
            continue
        give_up = min(give_up, timer.clock() + timer.patience_s)
        if len(samples) % timer.least_samples == 0:
            timing = Timing(tuple(samples))
            error_us = timing.error * timing.median_us
            if error_us <= max(timer.tolerance * timing.median_us, _RESOLUTION_US):
                break
    return Timing(tuple(samples))


def cold_start_us(
    trial: Trial, time_us: float, evict: Callable[[], Any], clock: Clock, deadline: float
) -> float | None:
    """How much longer a call takes after other work than straight after itself.

    The two are timed in pairs, so that a slow spell of the host meets both.
    """

    def timed(before: Callable[[], Any]) -> float:
        if trial.reset:
            trial.reset()
        before()
        start = clock()
        trial.run()
        return (clock() - start) * 1e6

    if time_us > LONGEST_COLD_US:
        return None
    # This may be most of a short op's time, so it is worth a moment past the deadline.
    early, late = sorted((clock() + _COLD_S, deadline))
    differences: list[float] = []
    while not differences or clock() < (late if len(differences) < _COLD_PAIRS else early):
        differences.append(timed(evict) - timed(lambda: None))
    return max(statistics.median(differences), 0.0)
