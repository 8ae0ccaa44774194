"""A card's state, from a stand-in for NVML, and what the runner does about it."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch
import torch.distributed as dist

from harness.costs.cost_model import CostModel
from harness.costs.device import device_of
from harness.costs.model.profile import profile_of
from harness.costs.roofline import Cluster
from harness.errors import InputError
from harness.graph.build import build_graph
from harness.measure import sustained
from harness.measure.collectives import World, _node_size, groups
from harness.measure.health import Card, Clock
from harness.measure.job import Job
from harness.measure.peak import peak_bytes
from harness.measure.record import Chip, Machine
from harness.measure.runner import Runner
from harness.measure.timers import CpuTimer, Trial
from harness.measure.worker import _healthy
from harness.simulate.constants import conditions_of
from harness.spec.schema import MeshSpec
from support import instance_of, small_llama, spec_of
from support import tensor as T

H100 = Machine("NVIDIA H100 80GB HBM3", "cuda:0", 10 * 2**30, {})
POWER_CAP, IDLE = pynvml.nvmlClocksThrottleReasonSwPowerCap, pynvml.nvmlClocksThrottleReasonGpuIdle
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
        ({"ClockInfo": 1400, "CurrentClocksThrottleReasons": POWER_CAP}, (1400, False)),
        ({"ClockInfo": 345, "CurrentClocksThrottleReasons": IDLE}, (345, False)),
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


def test_loading_a_library_does_not_use_up_the_burst(simulated):
    """The first call takes 0.4 s, and the second is still slow."""
    first_calls = iter([4e5, 3000])
    runner = simulated(lambda _: next(first_calls, 1000))
    row = sustained.sustained(runner, relu(), wait=lambda: None, rest=lambda _: None)
    assert (row.scale, row.flags) == (pytest.approx(1), "")
    assert row.samples >= CpuTimer.least_samples


def test_a_burst_of_too_few_samples_is_flagged_and_slows_no_plan(simulated):
    runner = simulated(lambda now: 2e5 if now < 3 else 3e5)
    row = sustained.sustained(runner, relu(), wait=lambda: None, rest=lambda _: None)
    assert (row.flags, row.scale) == ("thin", pytest.approx(1.4, abs=0.1))
    cluster = Cluster.of(MeshSpec(), device_of(H100))
    assert CostModel(cluster, {row.key: row}).slowdown == 1
    assert CostModel(cluster, {row.key: replace(row, flags="", samples=1)}).slowdown == 1
    assert CostModel(cluster, {row.key: replace(row, flags="", samples=10)}).slowdown == row.scale


def test_a_driver_that_is_older_than_its_bindings_gives_no_answer():
    def mismatched(*_):
        raise pynvml.NVMLLibraryMismatchError("the unversioned function is missing")

    old = card()
    old.nvml.nvmlDeviceGetComputeRunningProcesses = mismatched
    assert old.conditions(H100.memory_bytes, False) == ()


@pytest.mark.parametrize("condition", ["shared", "capped-400w"])
def test_a_shared_or_capped_card_keeps_its_profile(condition):
    profile = profile_of(device_of(replace(H100, conditions=(condition,))))
    assert profile.fits
    assert profile is profile_of(device_of(H100))


# The chips' figures are the drivers'. The rates are the datasheets': dense 16-bit, then fp32.
@pytest.mark.parametrize(
    ("name", "chip", "tflops", "fp32_tflops"),
    [
        ("Tesla T4", Chip("7.5", 40, 1590, 320), 65, 8.1),
        ("NVIDIA A30", Chip("8.0", 56, 1440, 933), 165, 10.3),
        ("NVIDIA RTX A6000", Chip("8.6", 84, 1800, 768), 155, 38.7),
        ("NVIDIA GeForce RTX 3090", Chip("8.6", 82, 1695, 936), 71, 35.6),
        ("NVIDIA L4", Chip("8.9", 58, 2040, 300), 121, 30.3),
        ("NVIDIA H100 NVL", Chip("9.0", 132, 1785, 3900), 835, 60),
        ("AMD Instinct MI325X", Chip("gfx942", 304, 2100, 6000), 1307, 163.4),
    ],
)
def test_an_unlisted_card_gets_the_rates_of_its_chip(name, chip, tflops, fp32_tflops):
    device = device_of(Machine(f"{name} OEM", "cuda:0", 2**35, {}, chip=chip))
    assert device.nominal
    assert device.tflops == pytest.approx(tflops, rel=0.16)
    assert device.fp32_tflops == pytest.approx(fp32_tflops, rel=0.02)
    spec = spec_of(**small_llama())
    constants = conditions_of(
        spec, build_graph(spec), CostModel(Cluster.of(spec.mesh, device), {})
    ).constants()
    assert constants["context_gib"] > 0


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


def test_a_short_budget_still_reaches_a_large_collective():
    points = World(0, 8, 8, H100).points
    sizes = list(dict.fromkeys(size for size, _, kind in points if kind == "all_reduce"))
    assert sizes[:2] == [2**26, 2**10]
    assert sorted(sizes) == [2**power for power in range(10, 31, 2)]


def test_all_to_alls_are_timed_at_dispatchs_sizes_on_the_groups_of_experts():
    points, shapes = World(0, 32, 8, H100).points, groups(32, 8)
    for ep in (2, 4, 8, 16, 32):
        shape = ep, min(ep, 8)
        assert shapes[shape][0] == list(range(ep))
        assert all((2**power, shape, "all_to_all") in points for power in range(24, 31))


@pytest.mark.parametrize(
    ("hosts", "size"), [("aaaa", 4), ("aabb", 2), ("abab", None), ("aaab", None)]
)
def test_nodes_are_told_by_their_host_names(hosts, size, monkeypatch):
    store = dist.HashStore()
    for rank, host in enumerate(hosts):
        store.set(f"host of {rank}", host)
    monkeypatch.setattr("socket.gethostname", lambda: hosts[0])
    if size:
        assert _node_size(store, 0, len(hosts)) == size
    else:
        with pytest.raises(InputError, match="equally many on each node"):
            _node_size(store, 0, len(hosts))
