"""A figure in a neighbouring unit gets a warning, and no real hardware's does."""

import pytest

from harness.costs.device import shipped
from harness.spec.load import load_spec, presets
from support import write_spec

H100 = {"tflops": 989, "memory_gib": 80, "memory_gb_per_s": 3350}


@pytest.fixture
def told(monkeypatch):
    messages = []
    monkeypatch.setattr(
        "harness.spec.units.log.warning", lambda _, error: messages.append(str(error))
    )
    return messages


def load(**tables):
    return load_spec(write_spec(model={"preset": "llama2_7b"}, **tables))


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("memory_gib", 81920, "81,920 is unusually high"),
        ("memory_gb_per_s", 3.35, "3.35 is unusually low"),
        ("memory_gb_per_s", 3.35e6, "3.35e+06 is unusually high"),
        ("tflops", 2.25, "2.25 is unusually low"),
        ("link_gb_per_s", 0.9, "0.9 is unusually low"),
        ("link_latency_us", 2e-6, "2e-06 is unusually low"),
    ],
)
def test_a_devices_figure_in_another_unit(key, value, said, told):
    spec = load(devices={"x": H100 | {key: value}}, mesh={"device": "x", "nodes": [1, 2]})
    [warning] = told
    assert warning.startswith("spec.toml:")
    assert f"devices.x.{key}: {said}" in warning
    assert getattr(spec.devices["x"], key) == value


def test_one_of_several_meshes(told):
    load(mesh=[{"name": "a", "inter_node_gbps": 1600}, {"name": "b", "inter_node_gbps": 3.2}])
    [warning] = told
    assert "mesh[1].inter_node_gbps: 3.2 is unusually low" in warning


def test_nothing_that_is_shipped_is_questioned(told):
    keys = "tflops", "memory_gb_per_s", "link_gb_per_s", "link_latency_us", "host_gb_per_s"
    for device in shipped().values():
        figures = {key: getattr(device, key) for key in keys}
        figures["memory_gib"] = device.memory_mib / 1024
        load(devices={"x": figures}, mesh={"inter_node_gbps": 8 * device.nic_gbps})
    for path in presets().values():
        load_spec(path, trust_code=True)
    assert told == []
