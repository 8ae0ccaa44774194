"""The Python API as a notebook uses it: a dict for a spec, rows, and short reprs."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness import Layout
from support import SMALL, command, small_llama, spec_of, write_spec

MESH = {"device": "h100", "devices_per_node": 4}
PINS = {"tp": [1, 2], "pp": 1, "cp": 1, "micro_batch": 1, "recompute": "none"}


def tables(mesh=MESH, **train):
    return small_llama(train={"kernels": "eager"} | train, mesh=mesh, plan=PINS)


def test_a_dict_is_the_spec_that_its_file_is():
    as_typed = tables(seq=np.int64(32), tokens=None) | {"plan": PINS | {"tp": range(1, 3)}}
    assert harness.load_spec(as_typed).model_dump() == spec_of(**tables()).model_dump()
    assert harness.load_spec(as_typed, ["mesh.nodes=2"]).mesh.devices == 8
    assert "nodes" not in as_typed["mesh"]


@pytest.mark.parametrize(
    ("train", "message"),
    [({"seq": -5}, "^the spec: train.seq: "), ({"seq": object()}, "^the spec: .*object")],
)
def test_a_dicts_error_names_no_file(train, message):
    with pytest.raises(harness.InputError, match=message):
        harness.load_spec(tables(**train))


def test_a_dict_or_a_path_stands_in_for_a_spec():
    loaded = harness.plan_layouts(harness.load_spec(tables()), top=1).recommended
    for spec in (tables(), write_spec(**tables())):
        assert harness.plan_layouts(spec, top=1).recommended.step_s == loaded.step_s
        assert harness.build_graph(spec).params == loaded.program.graph.params


@pytest.mark.parametrize("function", ["build_graph", "calibrate", "run", "verify_plans"])
def test_a_dict_runs_no_code(function):
    with pytest.raises(harness.InputError, match="trust"):
        getattr(harness, function)({"model": {"module": "models:build"}})


@pytest.mark.parametrize("function", ["plan_layouts", "run"])
def test_asking_for_no_plan_is_bad_input(function):
    with pytest.raises(harness.InputError, match="top is 0"):
        getattr(harness, function)(tables(), top=0)


def test_the_report_of_a_dict_says_how_to_make_it_again():
    spec = harness.load_spec(tables(), ["train.seq=64"])
    result = harness.plan_layouts(spec, top=2, device="a100", profile=False, why=["tp=4"])
    report = harness.write_report(result)
    text = report.read_text()
    [name] = re.findall("Save it as `(.*?)`", text)
    Path(name).write_text(re.findall("```toml\n(.*?)```", text, re.DOTALL)[-1])
    _, *words = shlex.split(re.findall("^harness plan .*", text, re.MULTILINE)[0])
    again = command(*words, "--json", "--no-report").json
    first = json.loads(report.with_suffix(".result.json").read_text())
    assert (again["plans"], again["why"]) == (first["plans"], first["why"])


def test_a_plan_has_days_and_dollars_if_the_spec_gives_them():
    meshes = [MESH | {"name": "priced", "usd_per_device_hour": 2.5}, MESH | {"name": "not"}]
    result = harness.plan_layouts(harness.load_spec(tables(meshes, tokens=256_000)), top=1)
    priced, unpriced = (mesh.recommended for mesh in result.meshes)
    hours = 1000 * priced.step_s / 3600  # a step is 8 × 32 tokens
    assert (priced.days, priced.usd) == pytest.approx((hours / 24, hours * 4 * 2.5))
    assert (unpriced.days, unpriced.usd) == (priced.days, None)
    endless = harness.plan_layouts(harness.load_spec(tables(meshes[0])), top=1).recommended
    assert (endless.days, endless.usd) == (None, None)


def test_rows_are_flat_and_alike_for_every_mesh():
    meshes = [MESH | {"name": "=a", "usd_per_device_hour": 2}, MESH | {"name": "b", "nodes": 2}]
    result = harness.plan_layouts(harness.load_spec(tables(meshes, tokens=1e6)), top=2)
    rows = result.plan_rows()
    assert [(row["mesh"], row["devices"], row["place"]) for row in rows] == [
        *(("=a", 4, 1), ("=a", 4, 2), ("b", 8, 1), ("b", 8, 2))
    ]
    assert len({tuple(row) for row in rows}) == 1
    assert all(isinstance(cell, str | int | float | None) for row in rows for cell in row.values())
    plans = [plan for mesh in result.meshes for plan in mesh.plans]
    for row, plan in zip(rows, plans, strict=True):
        assert (row["tp"], row["days"], row["usd"]) == (plan.layout.tp, plan.days, plan.usd)
        assert (row["step_s_low"], row["step_s_high"]) == plan.step_s_range
    assert result.meshes[1].plan_rows()[0]["step_s"] == rows[2]["step_s"]


def test_what_the_functions_return_has_a_one_line_repr():
    spec = harness.load_spec(tables())
    result = harness.plan_layouts(spec, top=1, export="megatron")
    several = harness.plan_layouts(harness.load_spec(tables(MESH | {"nodes": [1, 2]})), top=1)
    facts = {
        "4 × h100": [spec, result],
        "197,184 parameters": [harness.build_graph(spec)],
        "2 meshes": [several, several.spec],
        str(result.recommended.layout): [result, result.recommended],
        "Megatron-LM": [result.planned.export],
    }
    for fact, values in facts.items():
        for text in map(repr, values):
            assert fact in text
            assert re.fullmatch("<.{20,250}>", text)


def test_predicted_runs_have_rows_and_a_repr():
    run = SMALL | MESH | {"id": "a", "seq": 32, "global_batch": 8, "dp": 4, "step_s": 0.01}
    with open("runs.csv", "w", newline="") as file:
        csv.writer(file).writerows([run, run.values(), (run | {"id": "b", "dp": 3}).values()])
    predicted = harness.predict_runs("runs.csv")
    good, bad = predicted.run_rows()
    assert (good["step_s"], good["error"]) == (predicted.rows[0].step_s, None)
    assert (bad["id"], bad["step_s"], "dp" in bad["error"]) == ("b", None, True)
    off = f"{100 * abs(good['step_s'] / 0.01 - 1):.1f} %"
    assert repr(predicted) == f"<Predicted: 1 of 2 runs; steps are {off} off on average>"


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.builds(Layout, dp=st.integers(1, 3), sp=st.booleans(), etp=st.sampled_from([None, 2])))
def test_a_layouts_repr_makes_it_again(layout):
    assert eval(repr(layout)) == layout
    assert "pp" not in repr(layout)
