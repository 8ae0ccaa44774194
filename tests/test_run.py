"""The whole job, on the real CPU."""

import json
import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import harness
from harness.costs.table import CostTable
from harness.measure.machine import this_machine
from harness.measure.pool import Pool
from harness.measure.runner import Runner
from support import LLAMA_7B, command, op, small_llama, spec_of, write_spec
from support import tensor as T

EAGER = {"impls": ["eager"]}
FIXED = {"dp": 1, "tp": 1, "pp": 1, "micro_batch": 2, "recompute": "none"}


def sql(statement, *values):
    with closing(sqlite3.connect(os.environ["HARNESS_COSTS"])) as database, database:
        return database.execute(statement, values).fetchall()


def test_the_main_job():
    status, out, err = command("run", LLAMA_7B, "--budget", 6)
    assert status == 0, err
    assert "Recommended: dp" in out
    assert "Report: reports/llama2_7b.md" in out
    assert "s left" in err
    report = Path("reports/llama2_7b.md").read_text()
    assert [line for line in report.splitlines() if line.startswith("## ")] == [
        "## Recommended layout",
        "## Why it wins",
        "## Runners-up",
        "## Where the time goes",
        "## Where the memory goes",
        "## Time against memory",
        "## Ops",
        "## Fused kernels",
        "## Measured on this machine",
        "## Where the figures came from",
        "## Launch config for Megatron-LM",
        "## How to reproduce it",
    ]
    if CostTable().sets()[0].device.startswith("cpu"):
        assert "No GPU was found" in err
        assert "The plan is for h100-sxm-80gb and uses no time from cpu" in err
        assert "No time was stored for them" in report
        assert sql("SELECT DISTINCT impl FROM measurements") == [("eager",)]
        assert "% fitted" in out


@pytest.mark.usefixtures("quick")
def test_a_second_run_reuses_what_the_first_measured():
    path = write_spec(**small_llama(calibrate=EAGER))
    first, second = (command("run", path, "--json").json for _ in range(2))
    assert first["measured"]["new"] == len(sql("SELECT * FROM measurements")) > 40
    assert (first["measured"]["reused"], first["measured"]["failed"]) == (0, 0)
    assert (second["measured"]["new"], second["measured"]["reused"] > 40) == (0, True)
    assert second["plans"] == first["plans"]
    assert first["plans"][0]["provenance"]["measured"] == pytest.approx(1)


@pytest.mark.usefixtures("quick")
def test_a_changed_time_changes_the_step_by_what_it_should():
    path = write_spec(
        **small_llama(
            calibrate=EAGER, mesh={"device": "h100"}, plan=FIXED, train={"kernels": "eager"}
        )
    )
    before = command("run", path, "--json", "--device", "local").json["plans"][0]["step_s"]
    sql(
        "UPDATE measurements SET time_us = time_us + 1000 "
        "WHERE op = 'F.silu' AND direction = 'forward'"
    )
    after = command("plan", path, "--json", "--device", "local").json["plans"][0]["step_s"]
    assert after - before == pytest.approx(4 * 4 * 1e-3)  # layers × micro-batches


@pytest.mark.usefixtures("quick")
def test_a_changed_time_can_change_the_winner():
    path = write_spec(**small_llama(calibrate=EAGER, plan=FIXED | {"micro_batch": [1, 2]}))
    command("calibrate", path, "--all")
    winner = command("plan", path, "--json").json["plans"][0]["micro_batch"]
    sql("UPDATE measurements SET time_us = 1e6 WHERE call LIKE ?", f"F.silu(fp32[{winner},%")
    assert command("plan", path, "--json").json["plans"][0]["micro_batch"] == 3 - winner


@pytest.mark.usefixtures("quick")
def test_times_from_one_device_never_count_for_another():
    path = write_spec(**small_llama(calibrate=EAGER, mesh={"device": "l40s"}, plan=FIXED))
    before = command("plan", path, "--json").json["plans"]
    assert command("run", path, "--json").json["plans"] == before
    sql("UPDATE sets SET device = 'l40s'")  # as if that machine's table had been copied here
    assert command("plan", path, "--json").json["plans"][0]["provenance"]["measured"] > 0.5


@pytest.mark.usefixtures("quick")
def test_a_local_plan_is_for_the_device_that_was_measured(monkeypatch):
    """A card that is shared at one look may be free at the next, and then has another name."""
    shared = replace(this_machine(), conditions=("shared",))
    monkeypatch.setattr("harness.api.measuring.machines", lambda _: [shared])
    result = harness.run(spec_of(**small_llama(calibrate=EAGER, plan=FIXED)))
    assert result.measured.device.endswith("-shared")
    assert [each.device for each in result.planned.sets] == [result.measured.device]


@pytest.mark.usefixtures("quick")
def test_an_interrupted_run_keeps_what_it_measured(monkeypatch):
    measure, calls = Runner.measure, iter(range(3))

    def interrupted(*args, **kwargs):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return measure(*args, **kwargs)

    monkeypatch.setattr(Runner, "measure", interrupted)
    assert command("run", write_spec(**small_llama(calibrate=EAGER))).status != 0
    assert len(sql("SELECT * FROM measurements")) == 3


@pytest.mark.usefixtures("quick")
def test_an_extrapolation_is_retaken_only_under_a_larger_budget():
    path = write_spec(sweeps=[{"op": "F.relu", "inputs": [[8]]}])
    command("calibrate", path, "--budget", 20)
    sql("UPDATE measurements SET status = 'fitted'")
    counts = [
        command("calibrate", path, "--budget", budget, "--json").json["measured"]
        for budget in (20, 40)
    ]
    assert [(each["new"], each["reused"]) for each in counts] == [(0, 2), (2, 0)]


@pytest.mark.usefixtures("quick")
def test_only_the_chosen_categories_are_measured():
    path = write_spec(**small_llama(calibrate=EAGER | {"categories": ["linear"]}, plan=FIXED))
    assert 0 < command("run", path, "--json").json["plans"][0]["provenance"]["measured"] < 1
    assert sql("SELECT DISTINCT category FROM measurements") == [("linear",)]


@pytest.mark.usefixtures("quick")
def test_an_op_that_cannot_run_excludes_its_layouts():
    path = write_spec(**small_llama(calibrate=EAGER, plan=FIXED | {"micro_batch": [1, 2]}))
    command("calibrate", path, "--all")
    failing = "UPDATE measurements SET status = 'failed', time_us = NULL, note = 'no kernel'"
    failing += " WHERE call LIKE ?"
    sql(failing, "F.silu(fp32[2,%")
    assert [each["micro_batch"] for each in command("plan", path, "--json").json["plans"]] == [1]
    assert "no kernel" in Path("reports/spec.md").read_text()
    sql(failing, "F.silu%")
    status, _, err = command("plan", path)
    assert (status, "no layout can run" in err) == (1, True)


@pytest.mark.parametrize("budget", ["0", "-1", "nan", "inf"])
def test_a_bad_budget(budget):
    assert command("run", LLAMA_7B, "--budget", budget).status == 2


def test_names_stay_text():
    name = "a|b <script> *$x$* [c](d)\n# e"
    model = {"name": name, "inputs": {"x": T(4)}, "ops": [op(name, "F.relu", "x")]}
    override = "model.name='../../" + name.replace("\n", "") + "'"
    report = command(
        "plan", write_spec(model=model), "--json", "--set", override, "--out", "o"
    ).json["report"]
    assert Path(report).parent == Path("o")
    text = Path(report).read_text()
    assert r"a\|b &lt;script&gt; \*\$x\$\* [c\](d) \# e" in text
    assert "<script>" not in text


def test_a_report_that_cannot_be_written():
    Path("taken").write_text("mine")
    status, _, err = command("plan", LLAMA_7B, "--out", "taken")
    assert (status, "--out" in err, Path("taken").read_text()) == (2, True, "mine")


def test_the_public_names():
    assert all(hasattr(harness, name) for name in harness.__all__)
    result = harness.plan_layouts(harness.load_spec(LLAMA_7B), top=2)
    assert (len(result.plans), harness.write_report(result).name) == (2, "llama2_7b.md")


def test_ops_as_pytest_benchmark_cases():
    Path("test_own.py").write_text("def test_own():\n    raise AssertionError\n")
    path = write_spec(**small_llama(calibrate=EAGER, plan=FIXED))

    def pytest_run(*words):
        words = [sys.executable, "-m", "pytest", "--harness", path, "--harness-budget=5", *words]
        done = subprocess.run(words, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    status, text = pytest_run("--benchmark-json=first.json", "--benchmark-save=base")
    assert status == 0, text
    cases = json.loads(Path("first.json").read_text())["benchmarks"]
    stored = sorted(time_us for (time_us,) in sql("SELECT time_us FROM measurements"))
    assert sorted(each["stats"]["median"] * 1e6 for each in cases) == pytest.approx(stored)
    assert len({each["name"] for each in cases}) == len(cases) > 40
    assert command("run", path, "--json", "--budget", 5).json["measured"]["new"] == 0

    [saved] = Path(".benchmarks").glob("*/*.json")
    data = json.loads(saved.read_text())
    for each in data["benchmarks"]:
        each["stats"]["median"] /= 1000
    saved.write_text(json.dumps(data))
    status, text = pytest_run(
        "-k", "silu", "--benchmark-compare", "--benchmark-compare-fail=median:90%"
    )
    assert (status != 0, "Performance has regressed" in text, "(0001_base)" in text) == (True,) * 3


def test_benchmark_cases_are_not_timed_side_by_side(pytestconfig, capsys):
    if not pytestconfig.pluginmanager.hasplugin("xdist"):
        pytest.skip("needs pytest-xdist")
    assert pytest.main(["--harness", str(LLAMA_7B), "-n2"]) == pytest.ExitCode.USAGE_ERROR
    assert "add -n0" in capsys.readouterr().err


@pytest.mark.usefixtures("quick")
def test_what_a_round_has_no_time_for_is_measured_in_the_next(monkeypatch):
    measure_all, starved = Pool.measure_all, iter([0, 0])
    monkeypatch.setattr(
        Pool, "measure_all", lambda pool, jobs, s: measure_all(pool, jobs, next(starved, s))
    )
    result = command("run", write_spec(**small_llama(calibrate=EAGER, plan=FIXED)), "--json").json
    assert (result["measured"]["skipped"], result["plans"][0]["provenance"]["measured"]) == (
        0,
        pytest.approx(1),
    )


@pytest.mark.usefixtures("quick")
def test_only_what_decides_is_measured(monkeypatch):
    """On a simulated device, where each op is up to 10 % off a smooth law."""

    def measure(runner, job, seconds):
        quirk = random.Random(job.key.signature).uniform(0.9, 1.1)
        time_us = quirk * (8 + job.work.flops / 5e4 + job.work.bytes / 1e4)
        return job.record("measured", time_us=time_us, spread=0.01, samples=9)

    monkeypatch.setattr(Runner, "measure", measure)
    sizes, train = (
        {"layers": 8, "hidden": 256, "heads": 8, "ffn": 768},
        {"seq": 128, "global_batch": 32},
    )
    spec = spec_of(
        **small_llama(
            sizes, train, mesh={"devices_per_node": 8}, calibrate=EAGER | {"budget_s": 900}
        )
    )
    result = harness.run(spec, costs="some.db")
    everything = harness.calibrate(spec, every_layout=True).measured.new
    steps = {each.layout: each.step_s for each in harness.plan_layouts(spec, top=999).plans}
    assert result.measured.new <= 200 < everything / 4
    assert steps[result.plans[0].layout] <= 1.02 * min(steps.values())
