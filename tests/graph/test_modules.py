"""A user's own modules: the layouts that they get, and their custom ops."""

import pytest
import torch

import harness
import modules
from harness import InputError
from harness.api.verifying import Verification
from harness.costs.table import CostTable
from harness.measure.machine import this_machine
from harness.verify.ranks import LocalRanks
from support import ROOT, spec_of

NODE = {"device": "h100", "nodes": 1}
PLAIN = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "zero": 0, "sp": False, "recompute": "none"}
INPUTS = dict.fromkeys(("llama", "gpt2", "t5"), modules.tokens()) | {"vit": modules.images()}


def spec_for(name, inputs=None, **tables):
    if "dit" not in name.lower():
        pytest.importorskip("transformers")
    inputs = inputs or INPUTS.get(name) or modules.dit_inputs()
    return spec_of(model={"module": f"modules:{name}", "inputs": inputs}, **tables)


def verified(spec, ranks):
    run = Verification(spec, ranks, CostTable())
    verdict = run.verdict(run.rank({}, 1).plans[0], {}, 0)
    assert verdict.failures == []
    assert verdict.worst_gradient.error < 1e-3
    return {f"{kind} {axis}" for outcome in verdict.outcomes for kind, axis, _ in outcome.issued}


@pytest.mark.parametrize(
    ("name", "layout", "collective"),
    [
        *((name, {"tp": 2}, "all_reduce tp") for name in ("DiT", "torch_dit", "t5", "vit", "gpt2")),
        ("DiT", {"tp": 2, "sp": True, "recompute": "full"}, "reduce_scatter tp"),
        ("DiT", {"cp": 2}, "all_gather cp"),
        ("llama", {"cp": 2}, "all_gather cp"),
        ("llama", {"tp": 2, "sp": True}, "reduce_scatter tp"),
        ("llama", {"pp": 2}, "send_recv pp"),
        ("vit", {"pp": 2}, "send_recv pp"),
        ("t5", {"dp": 2, "zero": 3}, "all_gather weights"),
    ],
)
def test_layouts_match_the_whole_module(name, layout, collective, two):
    tables = {"train": {"dtype": "fp32"}, "mesh": {"devices_per_node": 2}, "plan": PLAIN | layout}
    assert collective in verified(spec_for(name, **tables), two)


@pytest.mark.parametrize("name", ["DiT", "torch_dit"])
def test_a_packed_projection_is_split_by_heads(name):
    weights = harness.build_graph(spec_for(name)).parameters
    split = {w.name.split(".", 2)[2]: w.shard["tensor"] for w in weights if w.block and w.shard}
    assert sorted(split.values()) == [0, 0, 0, 0, 1, 1]  # qkv and fc1 with their biases; the others
    assert "modulation.weight" not in split


@pytest.mark.parametrize(
    ("name", "pins", "words"),
    [
        (
            "DiT",
            {"pp": 2},
            "pp = 2 is not possible .* reads silu, which an earlier stage would make",
        ),
        ("t5", {"pp": 2}, "decoder.block.1-2 does not go on from encoder.block.1-2"),
        ("DiT", {"tp": 8}, r"does not divide model\.heads \(4\)"),
        ("DiT", {"ep": 2}, "it has no experts"),
    ],
)
def test_a_layout_that_the_graph_lacks_is_refused_with_the_reason(name, pins, words):
    with pytest.raises(InputError, match=words):
        harness.plan_layouts(spec_for(name, mesh=NODE, plan=pins))


def test_an_elementwise_custom_op_changes_nothing():
    tables = {"mesh": NODE, "train": {"kernels": "eager"}}
    plain, custom = (
        harness.plan_layouts(spec_for(name, modules.dit_inputs(256, 32), **tables), top=1)
        for name in ("dit_xl", "custom_dit_xl")
    )
    assert custom.plans[0].layout == plain.plans[0].layout
    assert custom.plans[0].step_s == pytest.approx(plain.plans[0].step_s, rel=0.02)
    assert not custom.notes


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("custom_dit", ("d0", "d1", "d2")),
        ("by_token_dit", ("d0", "d1", None)),
        ("gpu_dit", ("d0", None, None)),
    ],
)
def test_a_custom_op_is_tried(name, labels):
    graph = harness.build_graph(spec_for(name))
    [node] = (node for node in graph.nodes if node.op.startswith("tested."))
    assert node.instance.labels.outputs == (labels,)
    assert ["could not be tried" in warning for warning in graph.warnings].count(True) == (
        name == "gpu_dit"
    )


def test_an_op_that_mixes_samples_alone_runs_on_the_whole_batch():
    result = harness.plan_layouts(
        spec_for("mixing_dit", modules.dit_inputs(8), mesh=NODE, plan={"dp": 8})
    )
    assert "No sharding rule for tested.centre" in result.notes[0]
    ops = result.plans[0].program.sharded.computes
    assert {op.node.op for op in ops if op.instance.outputs[0].shape[:1] == (8,)} == {
        "tested.centre"
    }


def test_a_model_whose_samples_stay_mixed_is_refused():
    model = {"module": "modules:Sorting", "inputs": {"x": {"shape": [8, 5, 8]}}}
    assert harness.build_graph(spec_of(model=model)).params == 320  # one device is no matter
    with pytest.raises(InputError, match=r"argsort\) mixes the samples .* run 100% of the model"):
        harness.build_graph(spec_of(model=model, mesh=NODE))


@pytest.mark.parametrize(
    "written", ["tested::on_gpu", "tested.on_gpu", "torch.ops.tested.on_gpu.default"]
)
def test_a_custom_op_can_be_named_in_categories(written):
    graph = harness.build_graph(
        spec_for("gpu_dit", categories={"mine": {"like": "elementwise", "ops": written}})
    )
    assert (graph.warnings, graph.tp_divides["ffn"]) == ((), 32)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("tested::centre", "is not like elementwise"),
        ("tested::center", "Did you mean 'tested.centre'"),
    ],
)
def test_a_false_claim_about_a_custom_op_is_refused(written, words):
    with pytest.raises(InputError, match=words):
        harness.build_graph(
            spec_for("by_token_dit", categories={"mine": {"like": "elementwise", "ops": written}})
        )


def test_a_custom_op_reaches_the_ranks():
    """Fresh ranks, which have not imported the module that defines the op."""
    model = {
        "module": f"{ROOT / 'tests' / 'modules.py'}:custom_dit",
        "inputs": modules.dit_inputs(),
    }
    tables = {
        "train": {"dtype": "fp32"},
        "mesh": {"devices_per_node": 2},
        "plan": PLAIN | {"tp": 2},
    }
    with LocalRanks(this_machine(0, 1), 2, 2, 120) as ranks:
        assert "all_reduce tp" in verified(spec_of(model=model, **tables), ranks)


def test_a_module_and_its_config_give_the_same_plan():
    tables = {"mesh": NODE, "plan": {"tp": 2, "cp": 1, "pp": 1, "sp": False, "zero": 3}}
    module = harness.plan_layouts(spec_for("llama_1b", modules.tokens(16, 2048), **tables), top=1)
    with torch.device("meta"):
        modules.llama_1b().config.to_json_file("config.json", use_diff=False)
    spec = spec_of(model={"hf_config": "config.json"}, train={"global_batch": 16}, **tables)
    [template], [plan] = harness.plan_layouts(spec, top=1).plans, module.plans
    assert (plan.step_s, plan.peak_gib) == pytest.approx(
        (template.step_s, template.peak_gib), rel=0.005
    )
