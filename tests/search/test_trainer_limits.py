"""With train.framework set, the search offers exactly the layouts that the export accepts."""

from dataclasses import replace
from pathlib import Path

import pytest

from harness.api.planning import planning_of
from harness.layout.pins import layout_space
from harness.search.answers.export import refusals
from harness.trainers import TRAINERS
from support import command, small_llama, spec_of, write_spec

MESH = {"device": "h100", "nodes": 2, "devices_per_node": 2}
JOBS = [
    ({}, {"offload": "optimizer", "global_batch": 18}, {}),
    ({"family": "moe", "experts": 4}, {"seq": 1028, "grad_dtype": "fp32"}, {}),
    ({}, {}, {"recompute": ["selective", "full"], "recompute_layers": 1}),
]


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(("model", "train", "pins"), JOBS, ids=str)
def test_the_space_is_what_the_export_accepts(trainer, model, train, pins):
    train = {"dtype": "bf16", "framework": trainer} | train
    spec = spec_of(**small_llama(model, train, mesh=MESH, plan=pins))
    if pins and not spec.framework.partial_recompute:
        pytest.skip("it cannot recompute only some layers")
    if not spec.framework.axes and spec.train.global_batch == 18:
        pytest.skip("dp alone cannot divide that batch")
    planning = planning_of(spec)
    unlimited = layout_space(spec, planning.graph, planning.cluster)
    accepted = {layout for layout in unlimited if not refusals(planning, layout, trainer)}
    assert accepted == set(planning.space)
    assert len(accepted) == len(planning.space)


@pytest.mark.parametrize(
    "train",
    [
        {"ep_overlap": True},
        {"ep_overlap": True, "cuda_graphs": "partial"},
        {"cuda_graphs": "full", "dispatcher": "hybridep"},
        {"matmul_dtype": "fp8", "fp8_recipe": "delayed", "ep_overlap": True},
    ],
    ids=str,
)
def test_so_it_is_with_megatrons_tuning(train):
    train = {"dtype": "bf16", "framework": "megatron"} | train
    spec = spec_of(**small_llama({"family": "moe", "experts": 4}, train, mesh=MESH))
    planning = planning_of(spec)
    unlimited = layout_space(spec, planning.graph, planning.cluster)
    accepted = {layout for layout in unlimited if not refusals(planning, layout, "megatron")}
    assert accepted == set(planning.space)
    assert {layout.pp for layout in accepted} == {1, 2}
    leanest = replace(
        next(iter(accepted)), recompute="selective", recompute_modules=planning.space.modules
    )
    assert leanest.recompute_modules
    assert not refusals(planning, replace(leanest, recompute_layers=None), "megatron")


def test_ep_overlap_says_why_it_has_no_plain_pipeline():
    train = {"dtype": "bf16", "framework": "megatron", "ep_overlap": True}
    path = write_spec(**small_llama({"family": "moe", "experts": 4}, train, mesh=MESH))
    out = command("plan", path, "--no-report", "--why", "pp=2,vpp=1", "--why", "ep=1").out
    assert "megatron needs the interleaved schedule for train.ep_overlap" in out
    assert "needs ep above 1" in out


def test_why_gives_the_exports_reason():
    path = write_spec(**small_llama({}, {"framework": "torchtitan"}, mesh=MESH))
    out = command("plan", path, "--no-report", "--top", 1, "--why", "tp=2,dp=2,zero=0").out
    assert "cannot combine ZeRO-0 with tp or pp" in out


@pytest.mark.parametrize(("framework", "warns"), [("megatron", True), ("fork", False)])
def test_a_job_that_the_trainer_lacks_is_planned_with_a_warning(framework, warns):
    train, declared = {"framework": framework, "lora": {"rank": 4}}, {"fork": {"like": "megatron"}}
    path = write_spec(**small_llama({}, train, mesh=MESH, frameworks=declared))
    status, _, err = command("plan", path, "--top", 1)
    report = Path("reports/spec.md").read_text()
    assert (status, "no LoRA" in err, "no LoRA" in report) == (0, warns, warns)
