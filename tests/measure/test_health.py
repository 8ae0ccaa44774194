"""A card's state, from a stand-in for NVML, and what the runner does about it."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch

from harness.costs.device import device_of
from harness.measure import sustained
from harness.measure.collectives import groups
from harness.measure.health import Card, Clock
from harness.measure.job import Job
from harness.measure.peak import peak_bytes
from harness.measure.record import Machine
from harness.measure.runner import Runner
from harness.measure.timers import CpuTimer, Trial
from harness.measure.worker import _healthy
from support import instance_of
from support import tensor as T

H100 = Machine("NVIDIA H100 80GB HBM3", "cuda:0", 10 * 2**30, {})
HEALTHY = {
    "ClockInfo": 1755,
    "MaxClockInfo": 1980,
    "CurrentClocksThrottleReasons": 0,
    "MigMode": [0, 0],
    "EnforcedPowerLimit": 700_000,
    "PowerManagementDefaultLimit": 700_000,
    "ComputeRunningProcesses": [],
}


def card(**changes):
    def answer(value):
        def ask(*_):
            if value is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        return ask

    assert all(hasattr(pynvml, f"nvmlDeviceGet{name}") for name in HEALTHY)
    answers = {f"nvmlDeviceGet{name}": answer(value) for name, value in (HEALTHY | changes).items()}
    return Card(None, SimpleNamespace(**answers))


@pytest.mark.parametrize(
    ("changes", "own_context", "suffix"),
    [
        ({}, False, ""),
        (dict.fromkeys(HEALTHY), False, ""),
        ({"MigMode": [1, 1]}, False, "-mig-10gib"),
        ({"EnforcedPowerLimit": 400_000}, False, "-capped-400w"),
        ({"ComputeRunningProcesses": [1]}, False, "-shared"),
        ({"ComputeRunningProcesses": [1]}, True, ""),
    ],
)
def test_an_unhealthy_card_has_a_name_of_its_own(changes, own_context, suffix):
    conditions = card(**changes).conditions(H100.memory_bytes, own_context)
    assert device_of(replace(H100, conditions=conditions)).name == f"h100-sxm-80gb{suffix}"


@pytest.mark.parametrize(
    ("changes", "clock"),
    [
        ({}, (1755, False)),
        (
            {"CurrentClocksThrottleReasons": pynvml.nvmlClocksThrottleReasonSwPowerCap},
            (1755, False),
        ),
        (
            {"CurrentClocksThrottleReasons": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown},
            (1755, True),
        ),
        ({"CurrentClocksThrottleReasons": pynvml.nvmlClocksThrottleReasonHwSlowdown}, (1755, True)),
        ({"ClockInfo": 1400}, (1400, True)),
        ({"ClockInfo": None}, None),
    ],
)
def test_throttling(changes, clock):
    assert card(**changes).clock() == clock


@pytest.fixture
def simulated(monkeypatch):
    """A runner on a clock of its own, whose op takes what `draw(now)` says, in microseconds."""

    def simulated(draw, clock=lambda: None):
        now = [0.0]

        def run():
            now[0] += draw(now[0]) / 1e6

        monkeypatch.setattr(Job, "trial", lambda *_: Trial(run))
        machine = Machine("simulated", "cpu", 2**34, {})
        return Runner(machine, lambda: CpuTimer(lambda: now[0]), lambda: 2**34, clock)

    return simulated


def relu():
    return Job(instance_of("F.relu", T(4)))


def test_a_throttled_measurement_is_retaken(simulated):
    states = iter([Clock(900, True), Clock(1755, False)])
    row = simulated(lambda _: 1000, lambda: next(states)).measure(relu(), 10)
    assert (row.flags, row.clock_mhz) == ("", 1755)


def test_one_that_stays_throttled_is_flagged(simulated):
    row = simulated(lambda _: 1000, lambda: Clock(900, True)).measure(relu(), 10)
    assert (row.status, row.flags, row.clock_mhz) == ("measured", "throttled", 900)


@pytest.mark.parametrize(("calm_from_s", "flags"), [(0.09, ""), (99, "noisy")])
def test_a_noisy_measurement_is_retaken_or_flagged(simulated, calm_from_s, flags):
    noise = random.Random(1)
    row = simulated(lambda now: 9000 if now > calm_from_s else noise.uniform(2e3, 2e4)).measure(
        relu(), 10
    )
    assert row.flags == flags


def test_the_slowdown_under_sustained_load(simulated):
    runner = simulated(lambda now: 1000 if now < 1 else 1150)
    row = sustained.sustained(runner, relu(), wait=lambda: None, rest=lambda _: None)
    assert (row.shape.kind, row.scale) == ("sustained", pytest.approx(1.15))


def test_a_poisoned_context_ends_its_worker(monkeypatch):
    def poisoned():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert _healthy(H100)
    monkeypatch.setattr(torch.cuda, "synchronize", poisoned)
    assert not _healthy(H100)


def test_peak_memory_counts_temporaries():
    x = torch.ones(1000, 100)
    assert peak_bytes(lambda: x.neg().relu().sum(), "cpu") == 2 * x.nbytes


def test_group_shapes_on_two_nodes():
    found = groups(8, 4)
    assert found[2, 2] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert found[2, 1] == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert found[4, 2] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert set(found) == {(2, 2), (4, 4), (2, 1), (4, 2), (8, 4)}
