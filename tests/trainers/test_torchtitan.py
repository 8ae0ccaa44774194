"""torchtitan's rules and files. TORCHTITAN_PYTHONS names the Pythons that launch them, if any."""

import ast
import json
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from math import prod
from pathlib import Path

import pytest

import harness
from harness.layout.layout import Layout
from harness.layout.rules import has_equal_rounds
from harness.tabular.saved import SavedFile
from harness.trainers.config_keys import flattened
from harness.trainers.launch import Launch
from harness.trainers.readers import reading_of
from harness.trainers.torchtitan import config, keys, model, parallelism
from support import command, needs_dry_gpu, small_llama, spec_of, write_spec

MOE = {"family": "moe", "experts": 4}
PLAIN = {"tp": 1, "pp": 1, "cp": 1, "zero": 3, "recompute": "none", "micro_batch": 1}
QWEN2 = {
    "model_type": "qwen2",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "intermediate_size": 1000,
    "vocab_size": 4096,
}
DEEPSEEK = QWEN2 | {
    "model_type": "deepseek_v3",
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
MESH_LINE = "Building device mesh with parallelism: pp=1, dp_shard=4, ep=1"
PYTHONS = list(filter(None, os.environ.get("TORCHTITAN_PYTHONS", "").split(os.pathsep)))


def tables(pins=None, sizes=None, train=None):
    train = {"dtype": "bf16", "framework": "torchtitan", "kernels": "eager"} | (train or {})
    found = small_llama(sizes, train, mesh={"device": "h100", "devices_per_node": 4})
    if "model_type" in (sizes or {}):
        Path("config.json").write_text(json.dumps(sizes))
        found["model"] = {"hf_config": "config.json"}
    return found | {"plan": PLAIN | (pins or {})}


def exported(*case):
    path = write_spec(**tables(*case))
    return command("plan", path, "--export", "torchtitan", "--no-report", "--top", 1, "--json")


def weights_of(graph):
    return sum(
        prod(weight.type.shape) * (weight.block.count if weight.block else 1)
        for weight in graph.parameters
    )


def jobs_of(export):
    """The value of JOB in each script, by the version of torchtitan that it is for."""
    return {
        file["name"][-6:-3]: ast.literal_eval(node.value)
        for file in export["files"]
        for node in ast.parse(Path(file["path"]).read_bytes()).body
        if isinstance(node, ast.AnnAssign) and node.target.id == "JOB"
    }


@pytest.mark.parametrize(
    ("pins", "sizes", "train", "cause"),
    [
        ({"tp": 2, "cp": 2}, {}, {"seq": 36}, "tp × 2 × cp = 8 to divide"),
        ({}, {}, {"seq": 33}, "even train.seq"),
        ({"cp": 2}, DEEPSEEK, {}, "no context parallelism for DeepSeek-V3"),
        ({"cp": 2}, MOE, {"doc_len": 8}, "under train.doc_len"),
        ({"zero": 0}, {}, {"offload": "weights"}, "only under FSDP"),
        ({"pp": 4, "vpp": 2}, {"layers": 8}, {"global_batch": 9}, "rounds"),
        ({"pp": 4, "schedule": "zero_bubble"}, {}, {"global_batch": 9}, "rounds"),
        ({}, {"family": "gpt"}, {}, "cannot have LayerNorm"),
        ({}, QWEN2 | {"model_type": "mistral", "sliding_window": 8}, {}, "a sliding window"),
        ({}, {}, {"optimizer_state": "bf16_moments"}, "train.optimizer_state"),
        ({}, {}, {"offload_layers": 1}, "train.offload_layers"),
    ],
)
def test_what_it_cannot_run(pins, sizes, train, cause):
    status, _, err = exported(pins, sizes, train)
    assert (status, cause in err) == (2, True), err


def test_four_ranks_interleave_ten_micro_batches():
    export = exported({"pp": 4, "vpp": 2}, {"layers": 8}, {"global_batch": 10}).json["export"]
    assert tomllib.loads(export["text"])["training"]["local_batch_size"] == 10
    assert jobs_of(export)["0.4"]["parallelism"]["num_pp_microbatches"] == 10
    assert [count for count in range(4, 14) if not has_equal_rounds(4, count)] == [9, 11, 13]


@pytest.mark.parametrize(("pins", "needed"), [({"tp": 2, "pp": 2}, True), ({"tp": 2}, False)])
def test_dp_1_keeps_mixed_precision(pins, needed):
    assert jobs_of(exported(pins).json["export"])["0.2"]["fsdp_on_one_rank"] is needed


def test_both_versions_get_qwen2s_bias_and_the_whole_batch():
    jobs = jobs_of(exported({"micro_batch": 2}, QWEN2, {"optimizer_state": "bf16"}).json["export"])
    assert jobs["0.2"]["model"] == jobs["0.4"]["model"]
    assert (jobs["0.2"]["model"]["qkv_bias"], jobs["0.2"]["model"]["ffn"]) == (True, 1000)
    training = jobs["0.4"]["training"]
    assert training["num_tokens_per_microbatch_per_dp_rank"] == 2 * 32
    assert (training["num_tokens_per_train_step"], training["dtype"]) == (8 * 32, "bfloat16")
    assert training["enable_cpu_offload"] is False  # which the script looks up


def test_fp8_is_compiled_and_has_no_recipe():
    export = exported({}, {}, {"matmul_dtype": "fp8"}).json["export"]
    assert tomllib.loads(export["text"])["compile"]["enable"]
    assert "torchao" in " ".join(export["notes"])
    assert list(jobs_of(export)) == ["0.2"]


@pytest.mark.parametrize(("kind", "runs"), [("llama3", True), ("longrope", False)])
def test_rotary_scaling_is_carried_or_refused(kind, runs):
    spec = spec_of(**tables())
    graph = harness.build_graph(spec)
    rotary = {"rope_base": 5e5, "rope_scaling": {"rope_type": kind, "factor": 32.0}}
    launch = Launch(spec, replace(graph, sizes={**graph.sizes, **rotary}), Layout())
    assert rotary.items() <= model.described(launch).items()
    assert any(config.lacks(launch)) is not runs


@needs_dry_gpu
@pytest.mark.slow
@pytest.mark.skipif(not PYTHONS, reason="TORCHTITAN_PYTHONS is not set")
@pytest.mark.parametrize(("pins", "sizes"), [({"tp": 2}, QWEN2), ({"tp": 4}, QWEN2)])
def test_the_trainer_launches_the_model_that_was_described(pins, sizes):
    spec = spec_of(**tables(pins, sizes, {"seq": 512}))
    export = harness.plan_layouts(spec, export="torchtitan").planned.export
    for name, text in {"job.toml": export.text, **export.files("job")}.items():
        Path(name).write_text(text)
    words = config.dry_command(export.launch, Path("job.toml"), Path.cwd())
    weights = weights_of(export.launch.graph)
    for python in PYTHONS:
        dry_run = [sys.executable, "-m", "harness", "dry-run", "--ranks", "4", "--", python]
        done = subprocess.run([*dry_run, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        logged = reading_of(SavedFile(Path("log"), done.stderr.encode()))
        assert (logged.observed.params, logged.devices) == (weights, 4)
        assert logged.tables["plan"]["tp"] == pins["tp"]


@pytest.mark.slow
@pytest.mark.skipif(not PYTHONS, reason="TORCHTITAN_PYTHONS is not set")
def test_its_defaults_flavors_and_stages_are_those_of_0_2():
    is_0_2 = "from torchtitan.config import JobConfig"
    pythons = (p for p in PYTHONS if not subprocess.run([p, "-c", is_0_2]).returncode)
    python = next(pythons, None) or pytest.skip("no Python has torchtitan 0.2")
    printed = subprocess.check_output([python, Path(__file__).with_name("torchtitan_facts.py")])
    facts = json.loads(printed.splitlines()[-1])

    def read(text):
        return reading_of(SavedFile(Path("file"), text.encode()))

    def as_logged(message, tables):
        return read(f"[titan] {message}{json.dumps(tables, indent=2)}\n{MESH_LINE}\n")

    defaults = flattened(facts["defaults"]) | {keys.OPTION: 2}
    unstated = ("job.description", "training.steps")  # whose defaults say nothing of a job
    ours = {key.name: key.default for key in keys.KEYS if key.name not in unstated}
    assert ours == {name: defaults.get(name) for name in ours}
    unmodelled = as_logged("Running with configs: ", facts["defaults"]).unmodelled
    assert unmodelled == ("activation_checkpoint.early_stop = false",)
    for arguments, layers in facts["stages"]:
        assert parallelism.default_stages(*arguments) == layers
    for name, flavor, arguments, weights in facts["flavors"]:
        table = read(f'[model]\nname = "{name}"\nflavor = "{flavor}"').tables["model"]
        assert as_logged(f"Building {name} otherwith ", arguments).tables["model"] == table
        graph = harness.build_graph(harness.load_spec({"model": table}))
        assert weights_of(graph) == weights, (name, flavor)
