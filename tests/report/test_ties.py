"""Ties, the plan that is recommended, and what the first screen says of the estimate."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest

import harness
from harness.report.choice import cost_of
from harness.search.ties import WIDEST, margin_s, tie_of
from harness.simulate import track_record
from support import ROOT, command, small_llama, spec_of, write_spec

GIB = 2**30
MESH = {"device": "h100", "devices_per_node": 4}


@pytest.fixture
def plan():
    tables = small_llama(train={"dtype": "bf16"}, mesh=MESH, plan={"dp": 4, "recompute": "none"})
    return harness.plan_layouts(spec_of(**tables), top=1).plans[0]


def like(plan, gib=40, more_s=None, **knobs):
    """The plan with other knobs, and a step of a second and `more_s`."""
    parts_s = {"matmuls": 0.7, "data-parallel traffic": 0.3}
    parts_s |= {part: parts_s.get(part, 0) + time_s for part, time_s in (more_s or {}).items()}
    memory = plan.memory._replace(activations=gib * GIB)
    changes = {"parts_s": parts_s, "step_s": sum(parts_s.values()), "stage_memory": (memory,)}
    return replace(plan, layout=replace(plan.layout, **knobs), **changes)


@pytest.mark.parametrize(
    ("first", "second", "ties", "recommended"),
    [
        ({"tp": 2}, {"more_s": {"matmuls": 0.02}}, True, 1),
        ({"tp": 2}, {"more_s": {"matmuls": 0.03}}, False, 0),
        ({"recompute": "full"}, {"gib": 70, "more_s": {"matmuls": 0.01}}, True, 1),
        ({}, {"gib": 10, "cp": 2, "more_s": {"matmuls": 0.01}}, True, 0),
        ({}, {"gib": 30, "more_s": {"matmuls": 0.01}}, True, 1),
        ({}, {"gib": 39.9, "more_s": {"matmuls": 0.01}}, True, 0),
    ],
)
def test_simpler_and_then_roomier(plan, first, second, ties, recommended):
    plans = like(plan, **first), like(plan, **second)
    tie = tie_of(plans, 8, 80 * GIB, lambda _: True)
    assert (len(tie.plans) == 2, tie.recommended is plans[recommended]) == (ties, True)
    assert tie_of(plans, 8, 80 * GIB, lambda _: False).recommended is plans[0]


def test_a_tie_ends_at_a_plan_that_is_clearly_slower(plan):
    first, slower = like(plan), like(plan, more_s={"matmuls": 0.03})
    unsure = like(plan, more_s={"matmuls": 0.14, "data-parallel traffic": -0.1})
    assert len(tie_of([first, unsure], 2, 80 * GIB, bool).plans) == 2
    assert len(tie_of([first, slower, unsure], 2, 80 * GIB, bool).plans) == 1


def test_the_margin_grows_with_what_differs_on_the_network(plan):
    first = like(plan)
    traded = like(plan, more_s={"matmuls": 0.04, "data-parallel traffic": -0.04})
    unlike = like(plan, more_s={"matmuls": 0.3, "data-parallel traffic": -0.3})
    same, on_nvlink = margin_s(first, first, 2), margin_s(first, traded, 4)
    assert 0.014 < same < on_nvlink < 0.03 < margin_s(first, traded, 2) < WIDEST
    assert margin_s(first, unlike, 2) == pytest.approx(WIDEST)


def tied_spec(**train):
    """Half of a large micro-batch is nearly as fast, in half the memory."""
    device = {"tflops": 0.01, "memory_gib": 32.0, "memory_gb_per_s": 20.0, "link_gb_per_s": 1e3}
    train = {"dtype": "bf16", "framework": "megatron", "kernels": "eager", "seq": 4096} | train
    pins = {"tp": 1, "pp": 1, "cp": 1, "zero": 1, "recompute": "none", "micro_batch": [32, 64]}
    mesh = {"device": "d", "devices_per_node": 2}
    sizes = {"hidden": 256, "ffn": 1024}
    tables = {"mesh": mesh, "devices": {"d": device}, "plan": pins}
    return write_spec(**small_llama(sizes, train | {"global_batch": 128}, **tables))


def test_everything_follows_the_recommended_plan():
    path = tied_spec()
    result = harness.plan_layouts(harness.load_spec(path))
    best, place = result.recommended, result.plans.index(result.recommended)
    assert place > 0
    assert best.peak_gib < result.plans[0].peak_gib
    assert [plan.step_s for plan in result.plans] == sorted(plan.step_s for plan in result.plans)
    data = command("plan", path, "--no-report", "--export", "megatron", "--json").json
    assert (data["recommended"], data["export"]["plan"]) == (place, data["plans"][place])
    assert [result.plans[index] for index in data["tied"]] == list(result.tied)
    out, report = command("plan", path).out, Path("reports/spec.md").read_text()
    assert f"Recommended: {best.layout}\n" in out
    assert f"**{best.layout}**" in report
    assert all(f"{place + 1} is recommended over" in text for text in (out, report))
    assert "rules it out" not in report
    rows = list(csv.DictReader(Path("reports/spec.plans.csv").read_text().splitlines()))
    assert [row["place"] for row in rows if row["recommended"] == "True"] == [str(place + 1)]


def test_a_deadline_is_not_given_up_for_a_tie():
    result = harness.plan_layouts(harness.load_spec(tied_spec()))
    assert result.recommended.step_s > result.plans[0].step_s
    between_s = (result.plans[0].step_s + result.recommended.step_s) / 2
    path = tied_spec(tokens=128 * 4096 * 10**6, deadline=f"{between_s * 1e6 / 3600:.4f}h")
    result = harness.plan_layouts(harness.load_spec(path))
    assert result.training_cost(result.recommended).meets_deadline


@pytest.mark.parametrize("text", ["", "runs = 57\nsources = 3\nmean_error = 0.09\n"])
def test_the_first_screen_gives_the_track_record(text, monkeypatch, request):
    Path("record.toml").write_text(text and f'[dense]\n{text}architectures = ["hopper"]\n')
    monkeypatch.setattr(track_record, "RECORD", Path("record.toml"))
    track_record._records.cache_clear()
    request.addfinalizer(track_record._records.cache_clear)
    path = write_spec(**small_llama(train={"dtype": "bf16"}, mesh=MESH, plan={"dp": 4}))
    out, report = command("plan", path).out, Path("reports/spec.md").read_text()
    words = "57 published runs" if text else "is not known"
    assert words in out
    assert words in report.split("\n## ")[1]
    assert "90 % interval" not in report
    record = command("plan", path, "--no-report", "--json").json["track_record"]
    assert record["runs"] == 57 if text else record is None


def test_modules_and_the_experts_settings_are_listed():
    train = {"dtype": "bf16", "framework": "megatron", "routing": "capacity"}
    moe = {"family": "moe", "experts": 4}
    path = write_spec(**small_llama(moe, train, mesh=MESH, plan={"dp": 4}))
    asked = ("recompute_modules=[moe, layernorm]", "recompute_modules=mla_up_proj")
    words = [word for settings in asked for word in ("--why", settings)]
    out = command("plan", path, "--no-report", *words).out
    assert "recompute selective (layernorm, moe)" in out
    assert "the model has none of these modules" in out
    assert ("train.dispatcher = alltoall" in out, "train.routing" in out) == (True, False)
    pin = 'plan.recompute_modules=["moe", "layernorm"]'
    data = command("plan", path, "--no-report", "--json", "--set", pin).json
    assert data["plans"][0]["recompute_modules"] == ["layernorm", "moe"]
    assert data["settings"]["routing"] == "capacity"


@pytest.mark.parametrize(("framework", "has"), [("megatron", True), ("torchtitan", False)])
def test_the_advice_has_only_what_the_trainer_has(framework, has):
    def spec(gib):
        device = {"tflops": 100.0, "memory_gib": gib, "memory_gb_per_s": 1000.0}
        train = {"dtype": "bf16", "framework": framework, "seq": 1024}
        tables = {"mesh": {"device": "d"}, "devices": {"d": device | {"architecture": "hopper"}}}
        pins = {"recompute": "none", "micro_batch": 1, "headroom": 0.0}
        return write_spec(**small_llama({"hidden": 1024, "ffn": 4096}, train, plan=pins, **tables))

    peak_gib = command("plan", spec(80.0), "--no-report", "--json").json["plans"][0]["peak_gib"]
    status, _, err = command("plan", spec(peak_gib - 0.005), "--no-report")
    assert (status, "bf16_moments" in err, "offload_layers = 3" in err) == (3, has, has), err


@pytest.mark.parametrize(
    ("name", "billions"), [("deepseek_v3_gb200", 683), ("qwen3_235b_h100", 235)]
)
def test_the_shipped_experts_have_their_sizes_and_an_export(name, billions):
    pins = {"tp": 1, "cp": 1, "pp": 8, "vpp": 2, "ep": 32, "micro_batch": 1}
    overrides = [f"plan.{knob}={value}" for knob, value in pins.items()]
    spec = harness.load_spec(ROOT / "specs" / f"{name}.toml", overrides)
    planned = harness.plan_layouts(spec, top=1, export="megatron").planned
    assert round(planned.graph.params / 1e9) == billions
    assert (planned.export.refused, "--fp8-param-gather" in planned.export.text) == ((), True)


def test_a_mesh_is_priced_by_the_plan_that_it_exports():
    result = harness.plan_layouts(harness.load_spec(tied_spec(tokens=10**9)))
    first, recommended = map(result.training_cost, (result.plans[0], result.recommended))
    assert cost_of(result) == recommended != first


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["mesh.device=gb200"], "a gb200 host has 4"),
        (["mesh.nvlink_domain=72"], "usually join 8 devices"),
        (["train.dispatcher=deepep", "plan.ep=1"], "deepep is not used"),
        (["train.ep_overlap=true"], "hides nothing"),
        (["plan.recompute_modules=[moe_act,mla_up_proj]"], "no mla_up_proj to recompute"),
    ],
)
def test_a_doubtful_setting_is_named_beside_the_plan(changes, words):
    train = {"dtype": "bf16", "framework": "megatron", "global_batch": 16}
    mesh, moe = {"device": "h100", "nodes": 2}, {"family": "moe", "experts": 4}
    path = write_spec(**small_llama(moe, train, mesh=mesh, plan={"dp": 16}))
    changed = [word for change in changes for word in ("--set", change)]
    assert words in command("plan", path, "--no-report", *changed).out
    assert words not in command("plan", path, "--no-report").out
