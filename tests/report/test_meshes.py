"""Several meshes in one spec, and what a run of so many tokens takes on each."""

import csv
import tomllib
from math import ceil
from pathlib import Path

import pytest

import harness
from support import command, small_llama, write_spec

TINY = {"tiny": {"tflops": 10.0, "memory_gib": 1e-4, "memory_gb_per_s": 100.0}}
A100 = {"name": "old", "device": "a100-sxm-80gb", "devices_per_node": 2, "usd_per_device_hour": 2.0}
H100 = {"name": "new", "device": "h100-sxm-80gb", "devices_per_node": 4}
FULL = {"name": "full", "device": "tiny"}
PINS = {"tp": 1, "pp": 1, "micro_batch": 2, "recompute": "none"}


def spec(mesh, **train):
    return write_spec(**small_llama(train=train, mesh=mesh, devices=TINY, plan=PINS))


def planned(path, *words):
    return command("plan", path, "--json", "--no-report", *words)


def test_each_mesh_is_planned_as_if_it_were_alone():
    together = planned(spec([A100, FULL, H100])).json
    assert [each["mesh"] for each in together] == ["old", "full", "new"]
    assert together[::2] == [planned(spec(mesh)).json for mesh in (A100, [H100])]
    assert together[1]["plans"] == []
    assert together[1]["error"].split("mesh[1]: ")[1] in planned(spec(FULL)).err


def test_days_and_cost_follow_from_the_step():
    best = planned(spec(A100, tokens=1e9)).json["plans"][0]
    steps = ceil(1e9 / (8 * 32))
    hours = [steps * each / 3600 for each in (best["step_s"], *best["step_s_range"])]
    assert best["steps"] == steps
    assert [best["days"], *best["days_range"]] == pytest.approx([each / 24 for each in hours])
    assert [best["usd"], *best["usd_range"]] == pytest.approx([each * 2 * 2.0 for each in hours])
    priced_only = planned(spec(A100)).json["plans"][0]
    assert priced_only["usd_per_billion_tokens"] == pytest.approx(best["usd"])
    assert not {"days", "usd"} & priced_only.keys()


def test_nothing_fits_on_any_mesh():
    status, _, err = planned(spec([FULL, FULL | {"name": "two", "devices_per_node": 2}]))
    assert (status, "mesh 'full'" in err, "mesh 'two'" in err) == (3, True, True)


def test_set_changes_every_mesh():
    loaded = harness.load_spec(spec([A100, H100]), ["mesh.devices_per_node=8"])
    assert [mesh.devices for mesh in loaded.meshes] == [8, 8]


@pytest.mark.parametrize(
    ("second", "line", "cause"),
    [
        ('name = "a"', 15, "another mesh has this name"),
        ("nodes = 2", 14, "needs a name"),
        ('name = "b"\nnodes = 0', 16, "out of range"),
        ('name = "b"\ndevice = "h1000"', 16, "h1000"),
        ('name = "b"\nusd_per_device_hour = nan', 16, "finite"),
    ],
)
@pytest.mark.parametrize("verb", ["plan", "validate"])
def test_an_error_names_the_line_in_its_own_mesh(verb, second, line, cause):
    model = 'family = "llama"\nlayers = 2\nhidden = 64\nheads = 4\n'
    first = 'name = "a"\ndevice = "h100"\nnodes = 1\n'
    Path("s.toml").write_text(f"[model]\n{model}\n\n[[mesh]]\n{first}\n\n[[mesh]]\n{second}")
    status, _, err = command(verb, "s.toml")
    assert (status, f"s.toml:{line}:" in err, cause in err) == (2, True, True), err


def test_a_resolved_spec_keeps_its_meshes():
    resolved = tomllib.loads(command("validate", spec([A100, H100]), "--resolved").out)
    assert [mesh["devices_per_node"] for mesh in resolved["mesh"]] == [2, 4]


def test_one_report_compares_them_and_names_stay_text():
    name = "=cmd|<script>$x^$/../"
    status, out, err = command("plan", spec([A100 | {"name": name}, FULL], tokens=1e9))
    assert status == 0, err
    assert f"Only {name} has a plan." in out
    report = Path("reports/spec.md").read_text()
    assert r"| =cmd\|&lt;script&gt;\$x^\$/../ |" in report
    assert "<script>" not in report
    assert "It has no plan" in report
    assert all(
        each.is_file() and each.name.startswith("spec.") for each in Path("reports").iterdir()
    )
    with open("reports/spec.plans.csv", newline="") as file:
        assert {row["mesh"] for row in csv.DictReader(file)} == {f"'{name}"}
