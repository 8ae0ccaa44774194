"""Captured models on two gloo ranks, against transformers' own loss and gradients."""

from functools import partial

import pytest

import harness
from harness.api.verifying import Verification
from harness.costs.table import CostTable
from harness.verify import trial
from harness.verify.lowering import task_of
from harness.verify.reference import InputShards, Reference, Unsharded
from harness.verify.trainer import Trainer
from harness.verify.values import Values
from hf_models import CONFIGS, config_of, loss_of, model_of, own_step, spec_for

PLAIN = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "vpp": 1, "zero": 0, "sp": False}
PLAIN |= {"recompute": "none", "micro_batch": 2}
TP, SP, CP = {"tp": 2}, {"tp": 2, "sp": True, "recompute": "selective"}, {"cp": 2}
PP = {"pp": 2, "stage_layers": [1, 3], "schedule": "1f1b", "recompute": "full"}
EP = {"dp": 2, "ep": 2}
WINDOWED, EXPERTS, HYBRIDS = ["gemma3_text"], ["gpt_oss"], ["qwen3_next", "nemotron_h"]
CASES = [
    *((name, TP) for name in CONFIGS),
    *((name, layout) for name in WINDOWED + EXPERTS + HYBRIDS for layout in (SP, PP)),
    *((name, CP) for name in ("gemma3_text", "gpt_oss", "llama4_text", "opt")),
    *((name, EP) for name in ("gpt_oss", "llama4_text", "qwen3_next")),
    ("deepseek_v2", SP | {"ep": 2}),
    ("glm4_moe", PP | {"schedule": "zero_bubble"}),
    ("qwen3_5_text", {"pp": 2, "vpp": 2, "schedule": "interleaved", "stage_layers": [1] * 4}),
]


def planned(spec, ranks):
    run = Verification(spec, ranks, CostTable())
    return run, run.rank({}, 1).plans[0]


def spec_with(config, layout, **tables):
    return spec_for(config, plan=PLAIN | layout, mesh={"devices_per_node": 2}, **tables)


@pytest.mark.parametrize(
    ("name", "layout"),
    CASES,
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_ranks_give_transformers_loss_and_gradients(name, layout, two):
    config = config_of(name)
    run, plan = planned(spec_with(config, layout), two)
    whole = run.running.programs.get(plan.layout).graph
    loss, inputs, gradients = own_step(model_of(config), whole)

    def on_rank(task, process):
        values = Values(whole, "cpu")
        values.draw = lambda tensor, repeat=0: inputs[tensor.name, repeat].clone()
        shards, reference = InputShards(task.sharded, values), Reference(whole, None, values)
        reference.exact = Unsharded(loss, loss, gradients)
        trainer = Trainer(task, process, process.rank, shards.weight)
        return trial._check(trainer, shards, reference), {axis for _, axis, _ in trainer.log}

    checks, axes = zip(*two.run(partial(on_rank, task_of(plan, whole, False)), 120), strict=True)
    assert sum(check.loss for check in checks) == pytest.approx(loss, rel=1e-5)
    worst = max((check.worst for check in checks), key=lambda difference: difference.error)
    assert worst.error < 1e-3, worst
    assert next(iter(layout)).replace("dp", "ep") in axes[0]


def test_the_fused_loss_takes_scaled_logits():
    config = config_of("granite", logits_scaling=4.0)
    graph = harness.build_graph(spec_for(config, train={"loss": "fused"}))
    loss, inputs, _ = own_step(model_of(config), graph)
    assert loss_of(graph, inputs) == pytest.approx(loss)


@pytest.mark.parametrize(
    ("name", "layout", "tables"),
    [
        ("gpt_oss", TP, {"train": {"lora": {"rank": 2}, "base_dtype": "mxfp4"}}),
        (
            "qwen3_5_text",
            SP,
            {"train": {"lora": {"rank": 2}, "base_dtype": "int8", "loss": "fused"}},
        ),
        ("gemma3_text", PP, {"train": {"frozen": ["embed_tokens", "layers.0-2"]}}),
        ("nemotron_h", EP | {"zero": 3}, {"train": {"expert_imbalance": 1.5}}),
        ("qwen3_next", SP, {}),
        ("gemma3_text", CP, {"train": {"doc_len": 6}}),
        ("gemma3_text", TP, {"train": {"attention": "unfused"}}),
        ("glm4_moe", SP, {"model": {"mtp_layers": 2}}),
        ("glm4_moe", PP, {"model": {"mtp_layers": 1}}),
    ],
)
def test_recipes_pass_verify(name, layout, tables, two):
    run, plan = planned(spec_with(config_of(name), layout, **tables), two)
    verdict = run.verdict(plan, {}, 0)
    assert verdict.failures == []
    assert verdict.worst_gradient.error < 1e-3
