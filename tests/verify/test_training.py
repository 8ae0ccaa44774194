"""Plans trained on real gloo ranks, against the unsharded model and the collectives they list."""

import json
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from harness.api.verifying import Verification
from harness.costs.table import CostTable
from harness.errors import HarnessError
from harness.graph.execute import execute
from harness.measure.machine import this_machine
from harness.ops.optimizers import adamw
from harness.verify.buckets import Bucket
from harness.verify.channels import RankProcess
from harness.verify.ranks import LocalRanks, Ranks
from harness.verify.reference import InputShards
from harness.verify.trainer import Trainer
from harness.verify.values import Values
from support import op, small_llama, spec_of, tensor

PLAIN = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "vpp": 1, "zero": 0, "sp": False}
PLAIN |= {"recompute": "none", "micro_batch": 2, "per_op": False}
TINY = {"layers": 2, "hidden": 16, "ffn": 24, "vocab": 32}
GPT, MOE, TIED = {"family": "gpt"}, {"family": "moe", "experts": 4}, {"tied_embeddings": True}
HALVES = {"pp": 2, "stage_layers": [1, 1], "schedule": "1f1b"}


class OneRank(Ranks):
    """This process."""

    def run(self, function, timeout_s):
        return [function(RankProcess(0, 1, 1, self.machine))]


@pytest.fixture
def one():
    return OneRank(this_machine(), 1, 1, 60)


def transformer(model, layout, **train):
    plan = PLAIN | layout
    mesh = {"devices_per_node": plan["dp"] * plan["tp"] * plan["pp"] * plan["cp"]}
    return spec_of(**small_llama(TINY | model, {"seq": 8} | train, plan=plan, mesh=mesh))


def planned(spec, ranks):
    run = Verification(spec, ranks, CostTable())
    return run, run.rank({}, 1).plans[0]


def checked(spec, ranks, steps=0):

    run, plan = planned(spec, ranks)
    verdict = run.verdict(plan, {}, steps)
    assert verdict.failures == []
    assert verdict.loss_error < 1e-5
    assert verdict.worst_gradient.error < 1e-4
    return verdict


def issued(verdict):
    return {f"{kind} {axis}" for each in verdict.outcomes for kind, axis, _ in each.issued}


SHARDS = {"all_gather weights", "reduce_scatter weights"}
SP = {"all_gather tp", "reduce_scatter tp", "all_reduce tp"}


@pytest.mark.parametrize(
    ("model", "layout", "collectives"),
    [
        ({}, {"dp": 2}, {"all_reduce weights"}),
        (GPT, {"dp": 2, "zero": 2}, SHARDS),
        (TIED, {"dp": 2, "zero": 3, "recompute": "full"}, SHARDS),
        ({"kv_heads": 1, "vocab": 31}, {"tp": 2}, {"all_reduce tp"}),
        (GPT, {"tp": 2, "sp": True, "recompute": "selective"}, SP),
        ({}, {"cp": 2}, {"all_gather cp", "reduce_scatter cp", "all_reduce weights"}),
        (GPT, {"cp": 2, "recompute": "full"}, {"all_gather cp", "reduce_scatter cp"}),
        (MOE, {"dp": 2, "ep": 2}, {"all_to_all ep", "all_reduce weights"}),
        (GPT, HALVES | {"stage_layers": [2, 0]}, {"send_recv pp", "all_reduce pp"}),
        (MOE, HALVES | {"schedule": "zero_bubble", "recompute": "selective"}, {"send_recv pp"}),
        (
            {"layers": 4},
            {"pp": 2, "vpp": 2, "schedule": "interleaved", "stage_layers": [1] * 4},
            {"send_recv pp"},
        ),
    ],
    ids=[
        "dp",
        "ZeRO-2",
        "ZeRO-3",
        "tp",
        "sp",
        "cp",
        "cp rerun",
        "ep",
        "pp",
        "zero bubble",
        "interleaved",
    ],
)
def test_two_ranks_match_the_unsharded_model(two, model, layout, collectives):
    assert issued(checked(transformer(model, layout), two)) >= collectives


def test_layers_of_two_kinds_run_in_their_own_order(two):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 32, "num_hidden_layers": 5}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "sliding_window": 3}
    Path("config.json").write_text(json.dumps({"model_type": "gemma2"} | sizes | heads))
    pins = PLAIN | HALVES | {"stage_layers": [3, 2], "recompute": "full", "recompute_layers": 2}
    train = {"seq": 8, "global_batch": 8, "dtype": "fp32"}
    tables = {"model": {"hf_config": "config.json"}, "mesh": {"devices_per_node": 2}}
    plan = checked(spec_of(**tables, train=train, plan=pins), two).plan
    assert [chunk.repeats[1:3] for chunk in plan.chunks] == [(1, 2), (1, 1)]  # full, windowed


LORA, FROZEN = {"lora": {"rank": 4}}, {"frozen": ["embed_tokens", "layers.0"]}


@pytest.mark.parametrize(
    ("model", "layout", "recipe"),
    [
        ({}, {"tp": 2, "sp": True}, LORA | {"loss": "fused", "optimizer": "muon"}),
        ({}, HALVES | {"recompute": "full"}, FROZEN | {"optimizer": "sgd"}),
        ({}, {"dp": 2, "zero": 3}, FROZEN | {"optimizer": "muon", "loss": "fused"}),
        (MOE, {"dp": 2, "zero": 3}, LORA | {"base_dtype": "nf4", "optimizer": "adamw_8bit"}),
    ],
    ids=["LoRA", "frozen stage", "frozen shards", "NF4"],
)
def test_recipes_match_the_unsharded_model_and_learn(two, model, layout, recipe):
    checked(spec := transformer(model, layout, **recipe), two)
    losses = sum(torch.tensor(each) for each, _ in trained(spec, two))
    assert losses[2] < losses[1] < losses[0]


def deferred_weights(task, process):
    """The weights that get a gradient in one of this rank's weight-gradient passes."""
    shards = InputShards(task.sharded, Values(task.whole, "cpu"))
    trainer, arrived, deferred = Trainer(task, process, process.rank, shards.weight), set(), set()
    for bucket, weights in trainer.weights.buckets.items():
        for leaf, (weight, _) in zip(bucket.leaves, weights, strict=True):
            if bucket.trained:
                leaf.register_hook(lambda _, name=weight.name: arrived.add(name))
    weights_backward = trainer._weights_backward

    def watched(*args):
        arrived.clear()
        weights_backward(*args)
        deferred.update(arrived)

    trainer._weights_backward = watched
    trainer.use(lambda instruction: instruction)
    trainer.compute_gradients(shards)
    return deferred


@pytest.mark.parametrize(
    ("model", "recipe", "deferred", "not_deferred"),
    [
        (MOE, {}, "experts", "norm"),
        (MOE | {"ffn": 32}, {"matmul_dtype": "fp8"}, "experts", "norm"),
        (MOE, LORA | {"base_dtype": "nf4"}, "lora_A", "absmax"),
        ({}, {"loss": "fused"}, "o_proj", "lm_head"),
        (GPT, {"frozen": ["c_fc.weight"]}, "c_attn.weight", "c_fc"),
    ],
    ids=["experts", "FP8", "LoRA on NF4", "fused loss", "only the bias is trained"],
)
def test_zero_bubble_defers_the_planned_gradients(
    two, monkeypatch, model, recipe, deferred, not_deferred
):
    for module in ("api", "search"):  # no FP8 is planned for a CPU, though one can emulate it
        monkeypatch.setattr(f"harness.{module}.planning.check_recipes", lambda *_: None)
    layout = HALVES | {"schedule": "zero_bubble", "recompute": "full"}
    if "matmul_dtype" in recipe:
        layout["micro_batch"] = 8  # the whole batch, so that FP8's scales are the unsharded model's
    run, plan = planned(transformer(model, layout, **recipe), two)
    graph = plan.program.graph
    ops = {work.name for work in plan.step.work.estimates.work if work.weight_gradient_share}
    inputs = {name for node in graph.nodes if node.name in ops for name in node.inputs}
    expected = {name for name in inputs & graph.trained_weights if not name.endswith("bias")}
    assert set().union(*two.run(partial(deferred_weights, run.task(plan)), 120)) == expected
    assert any(deferred in name for name in expected)
    assert not any(not_deferred in name for name in ops | expected)
    verdict = run.verdict(plan, {}, 0)
    assert verdict.failures == []
    assert verdict.worst_gradient.error < (0.15 if "matmul_dtype" in recipe else 1e-4)


def conv_net(channels):
    layers = [
        op("a", "nn.Conv2d", "x", in_channels=channels, out_channels=channels, kernel_size=3),
        op("normed", "nn.BatchNorm2d", "a", num_features=channels),
        op("active", "F.relu", "normed", inplace=True),
        op("b", "nn.Conv2d", "active", in_channels=channels, out_channels=channels, kernel_size=3),
        op("flat", "torch.flatten", "b", 1),
        op("loss", "F.cross_entropy", "flat", "labels"),
    ]
    inputs = {"x": tensor(4, channels, 5, 5), "labels": tensor(4, dtype="int64")}
    return {"inputs": inputs, "ops": layers}


def test_a_conv_net_sharded_op_by_op(two):
    tables = {"train": {"dtype": "fp32"}, "mesh": {"devices_per_node": 2}, "plan": {"per_op": True}}
    verdict = checked(spec_of(model=conv_net(256), **tables), two)
    sharded = verdict.plan.layout.sharded
    assert any(max(sharded.placements[each.name]) >= 0 for each in sharded.graph.parameters)
    assert issued(verdict)


def test_batch_norm_sees_one_micro_batch_of_all_ranks(two):
    plan = {"dp": 2, "zero": 3, "micro_batch": 1, "per_op": False}
    spec = spec_of(model=conv_net(4), train={"dtype": "fp32"}, plan=plan)
    assert issued(checked(spec, two)) == SHARDS | {"all_reduce dp"}


def test_four_ranks_combine_the_axes_until_one_dies():
    def third_dies(process):
        os.kill(os.getpid(), signal.SIGKILL) if process.rank == 2 else torch.distributed.barrier()

    with LocalRanks(this_machine(0, 1), 4, 4, 120) as four:
        hybrid = transformer(GPT, {"dp": 2, "cp": 2, "zero": 3, "zero_group": 2})
        assert issued(checked(hybrid, four)) >= SHARDS | {"all_reduce weights"}
        piped = transformer(GPT, HALVES | {"dp": 2, "zero": 2, "schedule": "zero_bubble"})
        assert issued(checked(piped, four)) >= SHARDS | {"all_reduce pp"}
        experts = transformer(MOE, {"dp": 2, "tp": 2, "sp": True, "ep": 4, "etp": 1, "zero": 1})
        assert issued(checked(experts, four)) >= {"all_to_all ep", "all_to_all tp"}
        folded = transformer(MOE, {"cp": 4, "ep": 2, "zero": 1})
        assert issued(checked(folded, four)) >= {"all_to_all cp.ep", "all_gather cp.dp"}
        sliced = transformer(MOE, {"tp": 4, "sp": True, "ep": 2, "etp": 2})
        assert issued(checked(sliced, four)) >= {"all_to_all tp.ep", "all_gather tp.etp"}
        copied = transformer(MOE, {"tp": 4, "sp": True, "ep": 2, "etp": 1})
        assert issued(checked(copied, four)) >= {"all_to_all tp.ep", "all_reduce tp.dp"}
        with pytest.raises(HarnessError, match="rank 2 was killed by SIGKILL"):
            four.run(third_dies, 120)
    assert not any(psutil.pid_exists(each.process.pid) for each in four._children)


def train(task, process, steps=3):
    """Each step's term of the loss, and the weights that it ends with."""
    shards = InputShards(task.sharded, Values(task.whole, "cpu"))
    trainer, losses = Trainer(task, process, process.rank, shards.weight), []
    trainer.use(lambda instruction: instruction)
    for _ in range(steps):
        losses.append(float(trainer.compute_gradients(shards)))
        trainer.weights.update()
    return losses, [bucket.shard.tolist() for bucket in trainer.weights.buckets]


def trained(spec, ranks, **changes):
    run, plan = planned(spec, ranks)
    return ranks.run(partial(train, replace(run.task(plan), **changes)), 120)


@pytest.mark.parametrize("zero", [1, 3])
def test_steps_with_overlapped_communication_follow_plain_training(two, zero):
    spec = transformer(TIED, {"dp": 2, "zero": zero})
    graph = planned(spec, two)[1].program.graph
    values, wanted = Values(graph, "cpu"), []
    drawn = {each: [values.draw(each, at) for at in range(each.count)] for each in graph.inputs}
    weights = [w.requires_grad_() for each in graph.parameters for w in drawn[each]]
    states = [(torch.zeros_like(each), torch.zeros_like(each)) for each in weights]
    for _ in range(3):
        inputs = {each.name: own if each.block else own[0] for each, own in drawn.items()}
        loss = execute(graph, inputs)[graph.nodes[-1].outputs[0]]
        wanted.append(loss.item())
        for each in zip(weights, torch.autograd.grad(loss, weights), states, strict=True):
            adamw(each[0].detach(), each[1], *each[2])
    first, second = (torch.tensor(losses) for losses, _ in trained(spec, two, overlaps=True))
    assert (first + second).tolist() == pytest.approx(wanted, rel=1e-5)
    assert wanted[2] < wanted[0] - 0.01


def test_recompute_draws_the_same_dropout(one):
    none, selective, full = (
        trained(transformer(GPT, {"recompute": mode}), one)[0]
        for mode in ("none", "selective", "full")
    )
    assert none == selective == full
    assert none[0][0] != pytest.approx(checked(transformer(GPT, {}), one).loss, rel=1e-4)


def test_replicas_draw_the_same_dropout(two):
    (first, _), (second, _) = trained(transformer(GPT, {"tp": 2}), two)
    assert first == second


def test_weights_that_meet_the_batch_late_or_never(one):
    """A token that is expanded over the batch, and a penalty on the weights alone."""
    inputs = {"x": tensor(4, 3, 8), "token": tensor(1, 1, 8, parameter=True)}
    ops = [
        op("tokens", "Tensor.expand", "token", [4, 1, 8]),
        op("joined", "torch.cat", ["tokens", "x"], 1),
        op("y", "nn.Linear", "joined", in_features=8, out_features=8),
        op("squares", "torch.square", "token"),
        op("penalty", "torch.sum", "squares"),
    ]
    plan = {"micro_batch": 1, "per_op": False}
    checked(spec_of(model={"inputs": inputs, "ops": ops}, train={"dtype": "fp32"}, plan=plan), one)


def test_a_lost_micro_batch_fails_the_check(one, monkeypatch):
    add = Bucket._add
    monkeypatch.setattr(
        Bucket, "_add", lambda self, *args: (self.written.clear(), add(self, *args))
    )
    run, plan = planned(transformer({}, {}), one)
    [failure] = run.verdict(plan, {}, 0).failures
    assert failure.startswith("the gradient of ")


def test_a_wrong_loss_and_a_missing_collective_fail_it_too(two):
    verdict = checked(transformer({}, {"tp": 2}), two)
    first, second = verdict.outcomes
    faulty = replace(second, issued=second.issued[1:], checked=replace(second.checked, loss=1.0))
    loss, collective = replace(verdict, outcomes=[first, faulty]).failures
    assert loss.startswith("the loss is ")
    assert collective.startswith("rank 1 issued ")


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (GPT, {"micro_batch": 4}),
        ({}, {"micro_batch": 4, "recompute": "full", "recompute_layers": 1}),
        ({}, HALVES | {"tp": 2, "sp": True, "dp": 2, "zero": 1, "micro_batch": 1}),
        ({}, HALVES | {"schedule": "zero_bubble", "recompute": "full"}),
        ({}, {"cp": 4, "micro_batch": 4}),
    ],
    ids=["dropout", "partial recompute", "one rank of eight", "deferred gradients", "ring"],
)
def test_the_counted_peak_is_the_predicted_one(one, model, layout):
    sizes = {"hidden": 64, "ffn": 128, "vocab": 512}
    run, plan = planned(transformer(model | sizes, layout, seq=64), one)
    verdict = run.verdict(plan, {}, 1)
    assert verdict.failures == []
    assert (verdict.alone, verdict.loss_error is None) == (bool(layout.keys() & {"pp", "cp"}),) * 2
    counted = verdict.measured_allocated_gib * 2**30
    assert counted == pytest.approx(verdict.predicted.allocated, rel=0.03)
