from dataclasses import replace

import pytest

from harness.costs.cost_model import CannotRun, CostModel
from harness.costs.device import device_of, named_device, shipped
from harness.costs.roofline import Cluster, Group
from harness.costs.rows import collective_row
from harness.measure.job import Job
from harness.measure.record import Machine, Shape
from support import instance_of, small_llama, spec_of
from support import tensor as T

CLUSTER = Cluster(shipped()["h100-sxm-80gb"], devices=16, node_size=8, inter_node_gbps=3200)


def linear(batch, dtype="bf16"):
    return Job(
        instance_of("F.linear", T(batch, 4096, 4096, dtype=dtype), T(4096, 4096, dtype=dtype))
    )


def knowing(*rows, profile=True):
    return CostModel(CLUSTER, {row.key: row for row in rows}, profile)


def test_each_estimate_says_where_it_came_from():
    row = linear(1).record("measured", time_us=400.0, spread=0.01, samples=10)
    cost_model = knowing(row, profile=False)
    exact, near, far, other = map(
        cost_model.op, (linear(1), linear(2), linear(64), linear(1, "fp32"))
    )
    assert [estimate.provenance for estimate in (exact, near, far, other)] == [
        "measured",
        "fitted",
        "fitted",
        "datasheet",
    ]
    assert (exact.time_us, far.time_us) == (400, pytest.approx(64 * 400, rel=0.2))
    assert exact.uncertainty < near.uncertainty < far.uncertainty
    backward = cost_model.op(replace(linear(1), backward=True))
    assert backward.provenance == "fitted"
    assert backward.uncertainty > exact.uncertainty


def test_the_datasheet_alone_is_the_roofline():
    cost_model = CostModel(CLUSTER, {}, profile=False)
    assert cost_model.op(linear(1)).time_us == pytest.approx(2 * 4096**3 / 989e6)
    relu = Job(instance_of("F.relu", T(2**28)))
    assert cost_model.op(relu).time_us == pytest.approx(2**31 / 3350e3)


def test_what_failed_has_no_estimate():
    with pytest.raises(CannotRun, match="no kernel"):
        knowing(linear(1).record("failed", note="no kernel")).op(linear(1))


@pytest.mark.parametrize(
    ("kind", "group", "bus_factor", "gb_per_s"),
    [
        ("all_reduce", Group(8, 1), 2 * 7 / 8, 450),
        ("all_gather", Group(4, 2), 3 / 4, 450),
        ("all_reduce", Group(2, 8), 1, 50),  # dp 2 around tp 8: eight rings share the network
        ("reduce_scatter", Group(16, 1), 15 / 16, 400),
        ("all_gather", Group(8, 2), 7 / 8, 200),
        ("send_recv", Group(2, 8), 1, 50),
    ],
)
def test_a_large_collective_runs_at_its_slowest_link(kind, group, bus_factor, gb_per_s):
    time_us = CostModel(CLUSTER, {}, profile=False).collective(kind, group, 1e11).time_us
    assert 1e11 * bus_factor / time_us / 1e3 == pytest.approx(gb_per_s, rel=1e-3)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("H100", "h100-sxm-80gb"),
        ("A100 PCIe", "a100-pcie-80gb"),
        ("RTX 4090", "rtx-4090"),
        ("My Chip", "my_chip"),
    ],
)
def test_device_names(written, name):
    chip = {"tflops": 1, "memory_gib": 1, "memory_gb_per_s": 1}
    assert named_device(spec_of(**small_llama(devices={"my_chip": chip})), written).name == name


@pytest.mark.parametrize(
    ("driver", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-sxm-80gb"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA B200", "b200"),
        ("NVIDIA GH200 480GB", "nvidia-gh200-480gb"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA H200", "h200-sxm"),
        ("NVIDIA H20-3e", "nvidia-h20-3e"),
        ("NVIDIA A10", "nvidia-a10"),
        ("AMD Instinct MI325X VF", "mi325x"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "nvidia-h100-80gb-hbm3-mig-1g-10gb"),
    ],
)
def test_a_card_is_matched_by_its_whole_name(driver, name):
    device = device_of(Machine(driver, "cuda:0", 2**33, {}))
    assert (device.name, device.memory_bytes) == (name, 2**33)


def test_sustained_load_slows_a_plans_matmuls_alone():
    burst = linear(1).record("measured", time_us=200.0)
    key, shape = burst.key._replace(signature="sustained"), Shape("sustained", "matmul", ())
    cost_model = knowing(burst, replace(burst, key=key, shape=shape, scale=1.2))
    assert (cost_model.slowdown, cost_model.predict(burst).time_us) == (1.2, 200)
    assert cost_model.op(linear(1)).time_us == pytest.approx(240)
    relu = Job(instance_of("F.relu", T(2**28)))
    assert cost_model.op(relu) == cost_model.predict(relu.record())


def test_a_cpu_pays_for_cold_caches_in_training_but_not_in_a_burst():
    def relu(size):
        return Job(instance_of("F.relu", T(size)))

    cpu = Cluster(device_of(Machine("some", "cpu", 2**34, {})), 2, 2, 100)
    rows = [
        relu(2**10).record("measured", time_us=5.0, launch_us=20.0),
        relu(2**14).record("measured", time_us=50.0, launch_us=40.0),
        relu(2**26).record("measured", time_us=5e4),
        collective_row("all_reduce", 2, 2, 1024, time_us=100.0, launch_us=250.0),
    ]
    cost_model = CostModel(cpu, {row.key: row for row in rows})
    jobs = relu(2**10), relu(2**12), relu(2**26), Job(instance_of("torch.exp", T(8)))
    added = [cost_model.op(job).time_us - cost_model.predict(job.record()).time_us for job in jobs]
    assert added == pytest.approx([20, 30, 0, 30], abs=0.01)
    assert cost_model.op(relu(2**10))[:2] == (25, "measured")
    assert cost_model.collective("all_reduce", Group(2, 1), 1024).time_us == 350
    assert cost_model.collective("all_reduce", Group(1, 1), 1024).time_us == 0
    assert knowing(*rows).op(relu(2**10)).time_us == 5, "a GPU's host launches ahead"
