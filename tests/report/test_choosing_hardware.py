"""The cheapest mesh that meets a deadline, what a mesh needs, and who can run its layout."""

from pathlib import Path
from unittest.mock import Mock

import pytest

import harness
from harness.layout import rules
from harness.report.text import days
from harness.spec.framework import shipped_frameworks
from support import command, small_llama, write_spec

PINS = {"tp": 1, "pp": 1, "cp": 1, "micro_batch": 1, "recompute": "none"}
CHIP = {"tflops": 0.001, "memory_gib": 1, "memory_gb_per_s": 1}
# The faster a device is, the more a run on it costs.
DEVICES = {"slow": CHIP, "fast": CHIP | {"tflops": 0.01, "memory_gb_per_s": 10}}
PRICED = {"device": ["slow", "fast"], "usd_per_device_hour": {"slow": 1, "fast": 100}}


def spec(mesh, devices=DEVICES, plan=PINS, **train):
    train = {"tokens": 1e6} | train
    return write_spec(**small_llama(train=train, mesh=mesh, devices=devices, plan=plan))


def planned(path, *words):
    return command("plan", path, "--json", "--no-report", *words).json


def printed(path):
    status, out, err = command("plan", path, "--no-report")
    assert status == 0, err
    return out


@pytest.mark.parametrize("batch", [[], ["--set", "train.global_batch=None"]])
def test_meshes_that_share_programs_are_planned_as_if_alone(batch):
    pins = {"pp": 1, "cp": 1}
    together = planned(
        spec({"device": ["h100", "l4"], "devices_per_node": [2, 4]}, plan=pins), *batch
    )
    for entry in together[::3]:
        mesh = {"device": entry["device"], "devices_per_node": int(entry["mesh"][-1])}
        assert planned(spec(mesh | {"name": entry["mesh"]}, plan=pins), *batch) == entry


@pytest.mark.parametrize(
    ("end", "factor", "in_time", "chosen", "second_line"),
    [
        (1, 1.01, "yes", "slow", ""),
        (1, 0.99, "probably", "slow", "The cheapest that is in time even there is fast-1x1"),
        (0, 1.01, "unlikely", "fast", ""),
        (0, 0.99, "no", "fast", ""),
    ],
)
def test_the_cheapest_in_time_comes_first(end, factor, in_time, chosen, second_line):
    days = planned(spec(PRICED))[0]["plans"][0]["days_range"][end] * factor
    entries = planned(path := spec(PRICED, deadline=f"{days:.6f}d"))
    assert (entries[0]["in_time"], entries[0]["meets_deadline"]) == (in_time, chosen == "slow")
    assert [entry["device"] for entry in entries if entry["chosen"]] == [chosen]
    lines = printed(path).splitlines()
    assert lines[0].startswith(f"The cheapest that finishes in {days:.6f}d is {chosen}-1x1: ")
    assert second_line in lines[1]
    assert sum(line.startswith("Recommended") for line in lines) == 1


def test_a_deadline_that_no_mesh_meets():
    path = spec(PRICED, deadline="1s")
    assert printed(path).startswith("No mesh is expected to finish in 1s. The fastest is fast-1x1")
    assert not any(entry["chosen"] for entry in planned(path))
    assert "which misses the deadline of 1s" in printed(spec({"device": "fast"}, deadline="1s"))


@pytest.mark.parametrize(
    ("prices", "start"),
    [({}, "The one with the fewest device-hours"), ({"fast": 9}, "The cheapest of those with a")],
)
def test_missing_prices_are_not_taken_for_low_ones(prices, start):
    first = printed(spec(PRICED | {"usd_per_device_hour": prices}, deadline="99w")).splitlines()[0]
    assert (first.startswith(start), "is fast-1x1" in first) == (True, True)


@pytest.mark.parametrize("needs", [{"optimizer": "adamw_8bit"}, {"offload": "optimizer"}])
def test_a_mesh_that_fits_only_with_a_saving_is_shown_so(needs):
    train = {"dtype": "bf16", "deadline": "99w"}
    [alone, *_] = planned(spec({"device": "slow", "usd_per_device_hour": 1}, **train, **needs))[
        "plans"
    ]
    tight = DEVICES | {"slow": CHIP | {"memory_gib": alone["peak_gib"] / 0.92 * 1.001}}
    entries = planned(path := spec(PRICED, tight, **train))
    assert (entries[0]["needs"], entries[0]["plans"][0], "needs" in entries[1]) == (
        needs,
        alone,
        False,
    )
    answer, as_written = printed(path).splitlines()[:2]
    assert 'slow-1x1 (only with {} = "{}")'.format(*next(iter(needs.items()))) in answer
    assert as_written.startswith("With [train] as it is written, it is fast-1x1")
    status, _, err = command("plan", path, "--set", "mesh.device=slow")
    assert (status, f"and ${alone['usd']:,.0f} in all" in err) == (3, True)


def test_remedies_are_sought_only_when_every_mesh_is_full(monkeypatch):
    monkeypatch.setattr("harness.search.shortfall._remedies", remedies := Mock(return_value=["R."]))
    tiny = DEVICES | {"slow": CHIP | {"memory_gib": 1e-6}}
    path = spec(PRICED | {"devices_per_node": [1, 2]}, tiny)
    assert "does not fit" in printed(path)
    assert remedies.call_count == 0
    status, _, err = command("plan", path, "--set", "mesh.device=slow")
    assert (status, remedies.call_count, "error: mesh '1x2'" in err) == (3, 1, True)


def test_the_report_has_the_answer_the_table_and_one_mesh():
    mesh = PRICED | {"name": "<b>|", "devices_per_node": [1, 3]}
    status, _, err = command("plan", spec(mesh, deadline="99w"))
    assert status == 0, err
    report = Path("reports/spec.md").read_text()
    assert r"**The cheapest that finishes in 99w is &lt;b&gt;\|-slow-1x1: " in report
    assert r"No plan for &lt;b&gt;\|-slow-1x3 and 1 more: " in report
    assert (report.count("### Recommended layout"), "<b>" in report) == (1, False)


def test_run_compares_listed_meshes(quick, monkeypatch):
    monkeypatch.setattr("harness.api.measuring.available", lambda: False)
    words = "--json", "--no-report", "--budget", "0.5"
    entries = command("run", spec(PRICED, deadline="99w"), *words).json
    assert [(entry["chosen"], "measured" in entry) for entry in entries] == [
        (True, True),
        (False, True),
    ]


# The trainers that have selective recompute have no LoRA.
ODD = PINS | {"recompute": ["selective", "full"], "zero": 3}
NODE = {"device": "slow", "devices_per_node": 4}


def test_a_layout_that_no_trainer_runs_comes_with_the_fastest_that_one_does():
    path = spec(NODE, plan=ODD, lora={"rank": 4})
    planned_mesh = harness.plan_layouts(harness.load_spec(path)).planned
    plan, trainers = planned_mesh.support
    assert (planned_mesh.best.layout.recompute, "fsdp" in trainers) == ("selective", True)
    for name in trainers:
        assert rules.refusals(shipped_frameworks()[name], planned_mesh.graph, plan.layout) == []
    data = planned(path)
    fastest = min(one["step_s"] for one in data["plans"] if one["recompute"] == "full")
    assert (data["trainers"], data["fastest_with_trainer"]["step_s"]) == ([], fastest)
    sentence = f"No common trainer runs this layout. The fastest that one does is {plan.layout}"
    assert sentence in command("plan", path).out
    assert sentence in Path("reports/spec.md").read_text()


def test_pins_that_leave_no_trainer():
    path = spec(NODE, plan=ODD | {"recompute": "selective"}, lora={"rank": 4})
    assert "No common trainer runs this layout, or any other" in printed(path)


@pytest.mark.parametrize(
    ("mesh", "train", "is_checked"),
    [({}, {}, True), ({"nodes": 2}, {}, False), ({}, {"framework": "other"}, False)],
)
def test_trainers_are_named_for_one_node_with_no_framework(mesh, train, is_checked):
    assert (
        "fsdp" in planned(spec(NODE | mesh, plan=PINS | {"zero": 3}, **train)).get("trainers", [])
    ) == is_checked


@pytest.mark.parametrize(
    ("count", "text"), [(1.001, "1 day"), (1 / 24, "1 hour"), (1.5, "1.5 days"), (0.5, "12 hours")]
)
def test_one_day_is_singular(count, text):
    assert days(count) == text


def test_predict_says_whether_a_run_meets_its_deadline():
    rows = ("short,1M,1d", "long,1T,1d", "open,1M,")
    lines = (f"{row},{spec({'device': 'h100'}, plan={})}" for row in rows)
    Path("runs.csv").write_text("\n".join(["id,tokens,deadline,spec", *lines]))
    found = command("predict", "runs.csv", "--json").json["rows"]
    assert [row["in_time"] for row in found] == ["yes", "no", None]
    assert found[0]["days"] * 86400 == pytest.approx(1e6 / (8 * 32) * found[0]["step_s"], rel=1e-3)
    assert "in time" in command("predict", "runs.csv").out


def test_a_borrowed_profile_is_credited_to_the_device_that_was_measured():
    assert command("plan", spec({"device": "h800"})).status == 0
    report = Path("reports/spec.md").read_text()
    assert "the profile of h100-sxm-80gb" in report
    assert "scaled to the datasheet of h800" in report
