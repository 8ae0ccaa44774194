"""Exports, against a shell and the trainers' own config classes where those are installed."""

import json
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.dry import dry_environment
from support import command, needs_dry_gpu, small_llama, write_spec

MESH = {"device": "h100-sxm-80gb", "nodes": 2, "devices_per_node": 4}
PLAIN = {"tp": 1, "pp": 1, "cp": 1, "zero": 0, "recompute": "none", "micro_batch": 1}
MOE = {"family": "moe", "experts": 4, "kv_heads": 2}
FP8 = {"matmul_dtype": "fp8"}
# For each trainer: the pins, and what differs in the model and in its training.
CASES = {
    "torchtitan": [
        ({"tp": 2, "sp": True, "pp": 2, "vpp": 2, "zero": 3, "micro_batch": 2}, {}, {}),
        ({"cp": 2, "zero": 2, "zero_group": 4, "recompute": "selective"}, {}, FP8),
        ({"tp": 2, "sp": True, "ep": 4, "zero": 3, "recompute": "full"}, MOE, {"tokens": 1e6}),
        ({"micro_batch": 2}, {}, {"compiled": True}),
    ],
    "deepspeed": [
        ({"zero": 3, "zero_group": 4, "micro_batch": 2}, {}, {"offload": "optimizer"}),
        ({"tp": 2, "sp": False, "pp": 2, "zero": 1, "schedule": "1f1b"}, {}, {"dtype": "fp16"}),
        ({"ep": 4, "zero": 2, "zero_group": 8}, MOE, {"optimizer": "muon", "grad_dtype": "fp32"}),
    ],
}


def exported(trainer, pins=None, model=None, train=None, *words, **tables):
    train = {"dtype": "bf16", "global_batch": 32, "kernels": "eager"} | (train or {})
    tables = {"mesh": MESH, "plan": PLAIN | (pins or {})} | tables
    tables["plan"] = {key: value for key, value in tables["plan"].items() if value is not None}
    path = write_spec(**small_llama(model, train, **tables))
    return command("plan", path, "--export", trainer, "--no-report", "--top", 1, *words)


def installed(trainer, file):
    """Without importing it."""
    found = find_spec(trainer)
    return found and any(Path(each, file).exists() for each in found.submodule_search_locations)


@pytest.mark.parametrize(
    ("trainer", "file"),
    [
        ("torchtitan", "config/job_config.py"),
        pytest.param("deepspeed", "runtime/config.py", marks=needs_dry_gpu),
    ],
)
def test_the_trainer_reads_back_the_winner(trainer, file):
    if not installed(trainer, file):
        pytest.skip(f"{trainer}/{file} is not installed")
    cases, winners = [], []
    for case in CASES[trainer]:
        data = exported(trainer, *case, "--json").json
        assert data["export"]["refused"] == []
        winners.append(data["plans"][0])
        cases.append({"devices": 8, "text": data["export"]["text"]})
    script = [sys.executable, Path(__file__).with_name("trainer_check.py"), trainer]
    env = dry_environment() if trainer == "deepspeed" else None
    done = subprocess.run(script, input=json.dumps(cases), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for read, winner in zip(json.loads(done.stdout.splitlines()[-1]), winners, strict=True):
        assert read == {key: winner[key] for key in read}


def test_torchtitan_gets_every_layer_once_and_the_whole_batch():
    name = 'x"\n[training]'
    pins, _, _ = CASES["torchtitan"][0]
    config = tomllib.loads(
        exported("torchtitan", pins, {"name": name}, FP8, "--json").json["export"]["text"]
    )
    assert config["job"]["description"] == name
    assert config["model"]["converters"] == ["quantize.linear.float8"]
    parts = config["parallelism"]["module_fqns_per_model_part"]
    layers = [f"layers.{index}" for index in range(4)]
    assert (len(parts), sum(parts, [])) == (4, ["tok_embeddings", *layers, "norm", "output"])  # noqa: RUF017
    dp = config["parallelism"]["data_parallel_shard_degree"]
    assert config["training"]["local_batch_size"] * dp == 32


def test_a_refused_winner_gives_way_to_the_fastest_that_runs():
    pins = {"zero": [1, 3], "micro_batch": 1, "recompute": ["none", "full"]}
    data = exported("torchtitan", pins, None, {"overlap": "none"}, "--json").json
    own = exported(
        "torchtitan", pins, None, {"overlap": "none", "framework": "torchtitan"}, "--json"
    )
    assert data["plans"][0]["zero"] == 1
    assert data["export"]["refused"] == ["torchtitan has no ZeRO-1"]
    assert "Not the winner" in data["export"]["text"]
    assert data["export"]["plan"] == own.json["plans"][0]


def test_a_winner_that_overflows_under_the_trainer_is_not_exported():
    def device(gib):
        return {"d": {"tflops": 100.0, "memory_gib": gib, "memory_gb_per_s": 1000.0}}

    tables = {"mesh": MESH | {"device": "d"}}
    data = exported("megatron", None, None, None, "--json", devices=device(80.0), **tables).json
    own, megatrons = data["plans"][0]["peak_gib"], data["export"]["plan"]["peak_gib"]
    assert own < megatrons  # its gradients are fp32
    between = device((own + megatrons) / 2)
    status, _, err = exported("megatron", {"headroom": 0.0}, devices=between, **tables)
    assert (status, "over the limit" in err) == (2, True)


@pytest.mark.parametrize(
    ("trainer", "pins", "train", "cause"),
    [
        ("torchtitan", {"zero": 1}, {}, "no ZeRO-1"),
        ("torchtitan", {"tp": 2, "sp": True}, {}, "ZeRO-0 with tp"),
        ("deepspeed", {"pp": 2, "zero": 3, "schedule": "1f1b"}, {}, "ZeRO-3 in a pipeline"),
        ("torchtitan", {}, {"optimizer": "muon"}, "train.optimizer"),
        ("deepspeed", {}, FP8, "no FP8"),
        ("megatorn", {}, {}, "Did you mean 'megatron'"),
    ],
)
def test_what_a_trainer_cannot_run(trainer, pins, train, cause):
    status, out, err = exported(trainer, pins, None, train)
    assert (status, cause in err, out, Path("reports").exists()) == (2, True, "", False), err


def test_deepspeed_says_what_its_json_cannot():
    train = {"lora": {"rank": 4, "targets": ["q_proj"]}, "base_dtype": "nf4", "loss": "fused"}
    export = exported("deepspeed", {"micro_batch": 2}, None, train, "--json").json["export"]
    assert all(each in " ".join(export["notes"]) for each in ("rank 4 on q_proj", "nf4", "loss"))
    config = json.loads(Path(export["path"]).read_text())
    assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] == 4
