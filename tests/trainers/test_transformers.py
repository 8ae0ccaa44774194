"""The script for transformers' Trainer, run by the real one."""

import ast
import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

import harness
from support import command, needs_dry_gpu, spec_of, write_spec

MODEL = {"family": "llama", "layers": 4, "hidden": 2048, "heads": 16, "kv_heads": 8, "vocab": 32000}


def tables(train=None, plan=None, devices=1, model=MODEL):
    return {
        "model": model,
        "train": {"framework": "transformers", "seq": 2048, "global_batch": 4} | (train or {}),
        "mesh": {"device": "h100", "devices_per_node": devices},
        "plan": plan or {},
    }


def script_of(**changes):
    spec = spec_of(**tables(**changes))
    return harness.plan_layouts(spec, export="transformers").planned.export.text


def job_of(**changes):
    nodes = ast.parse(script_of(**changes)).body
    return next(ast.literal_eval(node.value) for node in nodes if isinstance(node, ast.AnnAssign))


@needs_dry_gpu
@pytest.mark.parametrize(
    ("train", "plan", "devices"),
    [
        ({}, {"zero": 3, "micro_batch": 2, "recompute": "none"}, 2),
        ({"lora": {"rank": 64}}, {"zero": 0, "micro_batch": 1, "recompute": "full"}, 2),
    ],
)
def test_the_trainer_uses_and_sends_what_was_planned(train, plan, devices):
    spec = write_spec(**tables(train, plan, devices))
    outcome = command("verify", spec, "--dry", "--top", 1, "--json")
    [launched] = json.loads(outcome.out)["plans"]
    real, planned = launched["dry_run"], launched["plan"]
    assert (outcome.status, real["steps"]) == (0, 3)
    assert planned["allocated_gib"] == pytest.approx(real["allocated_gib"], rel=0.07)
    assert launched["collectives"]
    for sizes in launched["collectives"].values():
        assert sizes["planned_bytes"] == pytest.approx(sizes["observed_bytes"], rel=0.1)


def test_the_script_trains_as_it_is(tmp_path):
    model = {"family": "llama", "layers": 2, "hidden": 64, "heads": 4, "vocab": 128}
    train = {"seq": 32, "dtype": "fp32", "fused_optimizer": True}
    (script := tmp_path / "train.py").write_text(script_of(model=model, train=train))
    words = [sys.executable, script, "--learning-rate", "0.01"]
    shown = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    loss = float(ast.literal_eval(shown.splitlines()[-1])["train_loss"])
    assert 0 < loss < 4.5  # a guess would lose log(128), which is 4.85


def test_a_config_is_exported_without_the_keys_that_name_code(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "rope_theta": 5e5}
    config |= {"num_attention_heads": 4, "intermediate_size": 512, "vocab_size": 1024}
    config["comment"] = '"""\nraise SystemExit'
    code = {"auto_map": {"AutoConfig": "own.Config"}, "experts_implementation": "some/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config | code))
    assert job_of(model={"hf_config": str(tmp_path)})["config"] == config


def test_adapters_have_fp32_state_unless_the_spec_says_otherwise():
    lora = {"lora": {"rank": 8}}
    mixed, pure = job_of(train=lora), job_of(train=lora | {"optimizer_state": "bf16"})
    assert (mixed["fp32_adapters"], mixed["arguments"].get("bf16")) == (True, True)
    assert (pure["fp32_adapters"], pure["arguments"].get("bf16")) == (False, None)


@pytest.mark.parametrize(
    "train", [{"optimizer": "muon"}, {"matmul_dtype": "fp8"}, {"offload": "optimizer"}]
)
def test_what_the_script_cannot_do_is_refused(train):
    with pytest.raises(harness.InputError, match=f"train.{next(iter(train))}"):
        script_of(train=train)


def test_a_dry_verify_needs_a_trainer_with_an_export():
    outcome = command("verify", write_spec(**tables({"framework": "fsdp"})), "--dry")
    assert (outcome.status, "has none" in outcome.err) == (2, True)


@pytest.mark.skipif(find_spec("megatron") is not None, reason="it is installed")
def test_a_dry_verify_names_a_trainer_that_is_not_installed():
    outcome = command("verify", write_spec(**tables({"framework": "megatron"})), "--dry")
    assert (outcome.status, "megatron.core cannot be imported" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    "train", [{"offload": "weights"}, {"offload_layers": 1}, {"fused_optimizer": False}]
)
def test_real_ranks_refuse_what_only_a_trainer_runs(train):
    outcome = command("verify", write_spec(**tables(train)), "--ranks", 1)
    assert (outcome.status, "verify --dry" in outcome.err) == (2, True)
