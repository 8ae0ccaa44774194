"""The GPU timer's logic, against a simulated device with a clock and a queue of its own."""

import random

import pytest

from harness.measure.timers import CpuTimer, CudaTimer, Sample, Trial, repeat


class FakeCuda:
    """Times are microseconds. Work starts when it has been launched and the queue is empty."""

    def __init__(self):
        self.host = self.idle_at = 0.0
        self.cold, self.event_us = False, 0

    def launch(self, device_us, host_us=3):
        self.host += host_us
        self.idle_at = max(self.idle_at, self.host) + device_us

    def flush(self):
        self.launch(80)
        self.cold = True

    def synchronize(self):
        self.host = max(self.host, self.idle_at)

    def _sleep(self, cycles):
        self.launch(cycles / 2000)

    def Event(self, enable_timing):
        return FakeEvent(self)

    def timer(self):
        return CudaTimer(self.flush, self, lambda: self.host / 1e6)


class FakeEvent:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self):
        self.cuda.launch(self.cuda.event_us, host_us=1)
        self.at = self.cuda.idle_at

    def query(self):
        return self.cuda.host >= self.at

    def synchronize(self):
        self.cuda.host = max(self.cuda.host, self.at)

    def elapsed_time(self, end):
        assert end.query(), "the event has not happened yet"
        return (end.at - self.at) / 1e3


@pytest.fixture
def cuda():
    return FakeCuda()


@pytest.mark.parametrize("launch_us", [3, 150, 4000])
def test_neither_the_flush_nor_the_launch_is_timed(cuda, launch_us):
    sample = cuda.timer().sample(Trial(lambda: cuda.launch(5, launch_us)))
    assert sample == pytest.approx((5, launch_us))


def test_what_the_events_take_is_subtracted(cuda):
    cuda.event_us = 2.5
    timer = cuda.timer()
    timer.events_us = timer.empty_us()
    assert timer.sample(Trial(lambda: cuda.launch(5))).device_us == pytest.approx(5)
    assert timer.sample(Trial(lambda: None)).device_us < 0.05


def test_gaps_between_an_ops_kernels_are_not_timed(cuda):
    sample = cuda.timer().sample(Trial(lambda: [cuda.launch(2, 60) for _ in range(10)]))
    assert sample == pytest.approx((20, 600))


def test_every_sample_starts_from_a_cold_cache_and_after_its_reset(cuda):
    def run():
        cuda.launch(9 if cuda.cold else 4)
        cuda.cold = False

    def reset():
        cuda.launch(1000)
        cuda.cold = False

    timer = cuda.timer()
    assert [timer.sample(Trial(run, reset)).device_us for _ in range(3)] == pytest.approx([9] * 3)


def test_an_op_that_waits_for_the_device_is_still_timed(cuda):
    def run():
        cuda.launch(5)
        cuda.synchronize()

    timer = cuda.timer()
    assert timer.sample(Trial(run)).device_us == pytest.approx(6)  # and the end event's launch
    before = cuda.host
    timer.sample(Trial(run))
    assert cuda.host - before < 300, "it has learnt that a longer spin does not help"


def timed(cuda, draw, patience_s=10.0, seconds=100.0):
    timer, trial = cuda.timer(), Trial(lambda: cuda.launch(draw()))
    timer.patience_s = patience_s
    return repeat(timer, trial, timer.sample(trial), timer.clock() + seconds)


def test_a_steady_op_takes_ten_samples(cuda):
    assert len(timed(cuda, lambda: 50).samples) == 10


def test_a_noisy_op_is_repeated_until_its_median_is_stable(cuda):
    noise = random.Random(0)
    timing = timed(cuda, lambda: noise.gauss(100, 5))
    assert 80 < len(timing.samples) < 400  # (1.2533 × 5 % / 0.5 %)² is 157
    assert timing.median_us == pytest.approx(100, rel=0.015)
    assert timing.spread == pytest.approx(0.05, rel=0.3)


def test_outliers_do_not_move_the_median(cuda):
    times = iter([50, 50, 9000] * 10)
    assert timed(cuda, lambda: next(times)).median_us == pytest.approx(50)


def test_the_deadline_and_the_patience_are_kept(cuda):
    assert len(timed(cuda, lambda: 1e6, seconds=3.5).samples) == 4
    noise = random.Random(0)
    assert 10 < len(timed(cuda, lambda: noise.uniform(1e3, 9e3), patience_s=0.1).samples) < 40


def test_one_sample_is_all_that_no_time_buys(cuda):
    timing = repeat(cuda.timer(), Trial(pytest.fail), Sample(7.0, 1.0), deadline=0)
    assert (timing.median_us, timing.launch_us) == (7, 1)


def test_the_cpu_repeats_a_short_call_but_not_the_next_trials():
    clock, counts = [0.0], []
    timer = CpuTimer(lambda: clock[0])

    def trial_of(seconds):
        def run():
            clock[0] += seconds
            counts[-1] += 1

        return Trial(run)

    for seconds in [2**-16, 1] * 5:
        trial = trial_of(seconds)
        for _ in range(2):
            counts.append(0)
            assert timer.sample(trial).device_us == seconds * 1e6
        del trial  # as the runner does, which frees its address for the next
    assert counts == [1, 32, 1, 1] * 5
