"""The script for transformers' Trainer, run by the real one."""

import ast
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import harness
from harness.trainers.launch import Launch
from harness.trainers.transformers import config as trainer
from support import command, needs_dry_gpu, spec_of, write_spec

MODEL = {"family": "llama", "layers": 4, "hidden": 2048, "heads": 16, "kv_heads": 8, "vocab": 32000}
TINY = {"family": "llama", "layers": 2, "hidden": 64, "heads": 4, "vocab": 128}
ON_DEEPSPEED, LORA = {"zero_engine": "deepspeed"}, {"lora": {"rank": 8}}


def needs(*packages):
    return pytest.mark.skipif(not all(map(find_spec, packages)), reason=f"needs {packages}")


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
    train = {"seq": 32, "dtype": "fp32", "fused_optimizer": True}
    (script := tmp_path / "train.py").write_text(script_of(model=TINY, train=train))
    words = [sys.executable, script, "--learning-rate", "0.01"]
    shown = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    loss = float(ast.literal_eval(shown.splitlines()[-1])["train_loss"])
    assert 0 < loss < 4.5  # a guess would lose log(128), which is 4.85


def launch_of(train, zero, devices=2, model=TINY):
    spec = spec_of(**tables({"seq": 32} | train, {"zero": zero}, devices, model))
    layout = harness.Layout(dp=devices, zero=zero, recompute="full")
    return Launch(spec, harness.build_graph(spec), layout)


def on_deepspeed(train, zero, collective):
    return pytest.param(ON_DEEPSPEED | train, zero, TINY, collective, marks=needs("deepspeed"))


@needs_dry_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "zero", "model", "collective"),
    [
        ({"offload": "weights"}, 3, TINY, "reduce_scatter"),
        ({"dtype": "fp16", "optimizer_state": "fp32"}, 0, TINY, "all_reduce"),
        ({}, 3, TINY | {"family": "moe", "experts": 4}, "reduce_scatter"),
        pytest.param(
            {"optimizer": "adamw_8bit"}, 0, TINY, "all_reduce", marks=needs("bitsandbytes")
        ),
        on_deepspeed({}, 1, "all_gather"),
        on_deepspeed({"offload": "optimizer"}, 2, "all_gather"),
        on_deepspeed(LORA, 3, "reduce_scatter"),
    ],
)
def test_the_script_launches(train, zero, model, collective):
    launch = launch_of(train, zero, model=model)
    assert [*trainer.lacks(launch), *trainer.refusals(launch)] == []
    Path("job.py").write_text(trainer.write(launch, ()))
    words = trainer.dry_command(launch, Path("job.py"), Path.cwd())
    result = command("dry-run", "--json", "--ranks", 2, "--", sys.executable, *words).json
    assert result["steps"] == 3
    assert collective in {total["kind"] for total in result["collectives"]}


def test_deepspeed_gets_16_bit_weights_and_trainers_optimizer():
    job = job_of(train={"offload": "optimizer"}, plan={"zero": 3}, devices=2)
    arguments, config = job["arguments"], job["arguments"]["deepspeed"]
    assert (job["dtype"], arguments["bf16"], "fsdp" in arguments) == ("bfloat16", True, False)
    assert (arguments["optim"], "optimizer" in config) == ("adamw_torch_fused", False)
    assert config["zero_optimization"]["offload_optimizer"]["device"] == "cpu"


def test_deepspeed_has_qlora_only_below_zero_3():
    train = ON_DEEPSPEED | LORA | {"base_dtype": "nf4"}
    assert [any(trainer.refusals(launch_of(train, zero))) for zero in (2, 3)] == [False, True]


@pytest.fixture
def checkpoint():
    """A tiny model with its tokenizer in `base`, and texts that count in `texts.jsonl`."""
    import tokenizers
    import transformers

    words = {str(number): number for number in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="127")
    fast.save_pretrained("base")
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    config = transformers.LlamaConfig(vocab_size=128, hidden_size=64, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    line = json.dumps({"text": " ".join(map(str, range(1, 20)))})
    Path("texts.jsonl").write_text(f"{line}\n" * 128)  # 80 sequences of 32
    return {"hf_config": "base"}


@needs("datasets")
@pytest.mark.parametrize(("train", "saved"), [({}, "model"), (LORA, "adapter_model")])
def test_the_script_fine_tunes_a_checkpoint_on_texts(checkpoint, monkeypatch, train, saved):
    monkeypatch.setenv("HF_DATASETS_CACHE", "cache")
    Path("train.py").write_text(script_of(model=checkpoint, train={"seq": 32} | train))
    options = "--model", "base", "--data", "texts.jsonl", "--learning-rate", "0.01"
    done = subprocess.run([sys.executable, "train.py", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert 0 < float(ast.literal_eval(done.stdout.splitlines()[-1])["train_loss"]) < 4.5
    assert Path("trained", f"{saved}.safetensors").exists()


@needs("trl")
@pytest.mark.parametrize("train", [{}, LORA])
def test_sft_trainer_trains_as_planned(checkpoint, train):
    import datasets
    import peft
    import trl

    plan = {"micro_batch": 2, "recompute": "none"}
    job = job_of(model=checkpoint, train={"seq": 32} | train, plan=plan)
    own = {"use_cpu": True, "learning_rate": 0.01, "num_train_epochs": 1}
    own["model_init_kwargs"] = {"dtype": job["dtype"]}
    sft = trl.SFTTrainer(
        "base",
        trl.SFTConfig("trained", **own, **job["arguments"] | job["sft"]),
        train_dataset=datasets.Dataset.from_json("texts.jsonl", cache_dir="cache"),
        peft_config=job["lora"] and peft.LoraConfig(**job["lora"]),
    )
    result = sft.train()
    assert next(iter(sft.get_train_dataloader()))["input_ids"].shape == (2, 32)
    assert (result.global_step, result.training_loss < 4.5) == (20, True)
    assert (sft.args.bf16, sft.model.is_gradient_checkpointing) == (bool(train), False)


def test_a_config_is_exported_without_the_keys_that_name_code(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "rope_theta": 5e5}
    config |= {"num_attention_heads": 4, "intermediate_size": 512, "vocab_size": 1024}
    config["comment"] = '"""\nraise SystemExit'
    code = {"auto_map": {"AutoConfig": "own.Config"}, "experts_implementation": "some/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config | code))
    assert job_of(model={"hf_config": str(tmp_path)})["config"] == config


def test_adapters_have_fp32_state_unless_the_spec_says_otherwise():
    mixed, pure = job_of(train=LORA), job_of(train=LORA | {"optimizer_state": "bf16"})
    assert (mixed["fp32_adapters"], mixed["arguments"].get("bf16")) == (True, True)
    assert (pure["fp32_adapters"], pure["arguments"].get("bf16")) == (False, None)


@pytest.mark.parametrize(
    "train",
    [
        {"optimizer": "muon"},
        {"matmul_dtype": "fp8"},
        {"offload": "optimizer", "zero_engine": "fsdp"},
        {"optimizer_state": "bf16", "offload": "optimizer"},
        {"optimizer_state": "bf16_moments"} | ON_DEEPSPEED,
    ],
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
