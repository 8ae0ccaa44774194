"""The report and the files beside it."""

import csv
import json
import re
import shlex
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

import harness
from harness.api.reporting import explained
from harness.report.data import result_data
from harness.report.files import safe_name
from harness.report.markdown import write_markdown
from harness.report.plots.ops import sweep_plot
from harness.report.summary import summary
from harness.report.text import escape, fenced
from harness.report.trace import chrome_trace, whole_step
from harness.search.answers import Answers
from harness.search.search import Planner
from support import command, small_llama, write_spec

MESH = {"device": "h100-sxm-80gb", "devices_per_node": 4}
PINS = {"tp": 1, "pp": 2, "cp": 1, "micro_batch": 1}
MARKUP = st.lists(
    st.sampled_from([*"|<>&$`*_[]()#!\\~ \na/.", "<script>", "```", "</pre>", "../", "&lt;"])
).map("".join)


def test_a_report_is_whole_and_can_be_made_again():
    model = {"family": "moe", "experts": 4, "hidden": 1024, "ffn": 4096, "name": "$\\x$ 名"}
    model["layers"] = 8  # so that recompute saves enough for a second point on the frontier
    train = {"tokens": 1e9, "seq": 2048, "expert_imbalance": 1.5, "kernels": "eager"}
    path = write_spec("my (spec).toml", **small_llama(model, train, mesh=MESH, plan=PINS))
    data = command("plan", path, "--json", "--set", "plan.ep=2", "--top", 2).json
    report = Path(data["report"])
    text = report.read_text()
    sections = re.findall("^## (.*)", text, re.MULTILINE)
    assert sections[:2] == ["Recommended layout", "Why it wins"]
    assert sections[-2].startswith("Launch config")
    assert sections[-1] == "How to reproduce it"
    assert "1.5 times the mean load" in text

    linked = {report.with_name(unquote(each)) for each in re.findall(r"\]\((?!http)(.*?)\)", text)}
    assert linked == set(report.parent.iterdir()) - {report}
    files = {each.name.removeprefix(f"{report.stem}."): each for each in linked}
    for name in ("time", "timeline", "memory", "frontier", "roofline"):
        with Image.open(files[f"{name}.png"]) as picture:
            assert len(picture.getcolors(2**24)) > 20
    assert json.loads(files["result.json"].read_text()) == data
    with files["plans.csv"].open(newline="") as file:
        steps = [float(row["step_s"]) for row in csv.DictReader(file)]
    assert steps == [plan["step_s"] for plan in data["plans"]]

    _, *words = shlex.split(re.findall("^harness plan .*", text, re.MULTILINE)[0])
    shutil.rmtree("reports")
    assert command(*words, "--json", "--no-report").json["plans"] == data["plans"]


def forbidden(*args, **kwargs):
    pytest.fail("a search was started")


@pytest.mark.parametrize("explain", [False, True])
def test_rendering_starts_no_search(explain, monkeypatch):
    tables = small_llama(train={"kernels": "eager", "global_batch": 17}, mesh=MESH, plan={"cp": 1})
    result = harness.plan_layouts(harness.load_spec(write_spec(**tables)), top=2, why=["tp=2"])
    if explain:
        result = explained(result, with_launch=True)
    monkeypatch.setattr(Planner, "candidates", forbidden)
    result = replace(result, planned=replace(result.planned, answers=None))

    report = write_markdown(result, "reports")
    assert ("## Launch config" in report.read_text()) == explain
    assert ("Data parallelism alone" in report.read_text()) == explain
    assert ("Data parallelism alone" in summary(result, report, explain=True)) == explain
    assert ("rivals" in result_data(result, report)) == explain


def test_write_report_explains_the_winner_of_each_mesh():
    meshes = [MESH | {"name": "a"}, MESH | {"name": "b"}]
    tables = small_llama(train={"kernels": "eager"}, mesh=meshes, plan=PINS)
    report = harness.write_report(harness.plan_layouts(harness.load_spec(write_spec(**tables))))
    assert report.read_text().count("**The runner-up**") == 2
    for mesh in json.loads(report.with_suffix(".result.json").read_text()):
        assert {"rivals", "frontier", "better_batches"} <= mesh.keys()


@pytest.mark.parametrize(
    ("options", "unasked"),
    [
        ([], ["rivals", "frontier", "batches", "launch"]),
        (["--json"], ["rivals", "frontier", "batches", "launch"]),
        (["--explain"], ["launch"]),
    ],
)
def test_without_a_report_nothing_is_searched_unasked(options, unasked, monkeypatch):
    for answer in unasked:
        monkeypatch.setattr(Answers, answer, property(forbidden))
    path = write_spec(**small_llama(train={"kernels": "eager"}, mesh=MESH, plan=PINS))
    assert command("plan", path, "--no-report", *options).status == 0


@pytest.mark.parametrize(
    ("pins", "batch"),
    [
        ({"pp": 1}, 8),
        ({"schedule": "zero_bubble"}, 8),
        ({"vpp": 2}, 8),
        ({"schedule": "1f1b"}, 1000),
        ({"pp": 1}, 1000),
    ],
)
def test_the_trace_is_the_step(pins, batch):
    train = {"global_batch": batch, "kernels": "eager"}
    tables = small_llama(
        train=train, mesh=MESH, plan=PINS | {"zero": 1, "recompute": "none"} | pins
    )
    [plan] = harness.plan_layouts(harness.load_spec(write_spec(**tables)), top=1).plans
    events = json.loads(chrome_trace("x", whole_step(plan)))["traceEvents"]
    spans = [each for each in events if each["ph"] == "X"]
    assert max(e["ts"] + e["dur"] for e in spans) == pytest.approx(plan.step_s * 1e6, abs=0.01)
    for rank in range(plan.layout.pp):
        own = [each for each in spans if each["tid"] == rank + 1]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(own))
        forwards = sum(each["name"] == "forward" for each in own) // plan.layout.vpp
        assert forwards + sum(e["args"].get("count", 0) for e in own) == batch // plan.layout.dp


def test_a_sweep_with_awkward_names_is_drawn():
    rows = [
        {"op": "$\\bad$", "point": {"$n^$": n, "_k": [k]}, "impl": "_$a_$", "pass": "forward"}
        | {"time_us": n * k, "status": "measured"}
        for n in (1, 1000)
        for k in range(1, 11)
    ]
    assert sweep_plot(rows, "$n^$").startswith(b"\x89PNG")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(MARKUP)
def test_any_name_stays_text(name):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(f"| h |\n|---|\n| a{escape(name)}a |")
    cell = [each for each in tokens if each.type == "inline"][-1].children
    assert [(each.type, each.content) for each in cell] == [
        ("text", f"a{name}a".replace("\n", " "))
    ]
    html = parser.render(fenced(name) + "\n\nafter")
    assert set(re.findall(r"<(/?\w+)", html)) <= {"pre", "/pre", "code", "/code", "p", "/p"}
    assert html.endswith("</pre>\n<p>after</p>\n")
    assert re.fullmatch(r"[\w.=-]{0,30}", safe_name(name, 30))
