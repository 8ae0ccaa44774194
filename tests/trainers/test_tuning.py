"""FP8 recipes, dispatchers, CUDA graphs and NVLink domains in each export.

MEGATRON_PYTHON names a Python with megatron-core, whose own checks are then the oracle.
"""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest

import harness
from harness import Layout
from harness.trainers import TRAINERS
from harness.trainers.launch import Launch
from harness.trainers.megatron.script import read_script
from support import command, small_llama, spec_of, write_spec

DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 96,
    "moe_intermediate_size": 16,
    "vocab_size": 256,
    "n_routed_experts": 16,
    "first_k_dense_replace": 1,
}
MOE = {"family": "moe", "experts": 8}
FP8, OVERLAP = {"matmul_dtype": "fp8"}, {"ep_overlap": True}
DELAYED = FP8 | {"fp8_recipe": "delayed"}
PARTIAL, FULL = {"cuda_graphs": "partial"}, {"cuda_graphs": "full", "dispatcher": "hybridep"}
CHECKPOINTED, PIPED = {"recompute": "full"}, {"dp": 4, "pp": 2}


def rerunning(*modules):
    return {"recompute": "selective", "recompute_modules": modules}


def launch_of(train, knobs=None, config=None):
    Path("config.json").write_text(json.dumps(DEEPSEEK | (config or {})))
    spec = spec_of(
        model={"hf_config": "config.json"},
        train={"seq": 32, "global_batch": 32, "grad_dtype": "fp32"} | train,
        mesh={"device": "h100", "devices_per_node": 8},
    )
    layout = Layout(**{"dp": 8, "ep": 4, "zero": 1} | (knobs or {}))
    return Launch(spec, harness.build_graph(spec), layout, nvlink_domain=8)


def objections(trainer, launch):
    return "; ".join([*TRAINERS[trainer].lacks(launch), *TRAINERS[trainer].refusals(launch)])


# The job, and the words of its refusal. Megatron's checks refuse just the same jobs.
CHECKED = [
    ((DELAYED, rerunning("core_attn", "mla_up_proj", "mlp", "moe")), ""),
    ((DELAYED, rerunning("moe_act")), "cannot rerun moe_act under delayed"),
    ((DELAYED, rerunning("layernorm")), "cannot rerun layernorm under delayed"),
    ((FP8 | {"fp8_recipe": "blockwise"}, rerunning("moe_act", "layernorm")), ""),
    ((FP8 | {"offload": "optimizer"},), "offloads the optimizer of FP8 weights only"),
    ((DELAYED | {"offload": "optimizer"},), ""),
    (({"dispatcher": "deepep", "routing": "capacity"},), "DeepEP cannot pad"),
    (({"dispatcher": "hybridep", "routing": "capacity"},), ""),
    ((OVERLAP, {"ep": 1}), "needs ep above 1"),
    ((OVERLAP, PIPED), "needs the interleaved schedule"),
    ((OVERLAP, PIPED | {"schedule": "interleaved", "vpp": 2}), ""),
    ((OVERLAP | {"dtype": "fp32"},), "in fp32"),
    ((OVERLAP, rerunning("moe")), "cannot rerun moe with"),
    ((OVERLAP, CHECKPOINTED), ""),
    ((OVERLAP | DELAYED, CHECKPOINTED), "and delayed scaling"),
    ((OVERLAP | FULL, CHECKPOINTED), "and CUDA graphs"),
    ((OVERLAP, CHECKPOINTED, {"attention_dropout": 0.1}), "and dropout"),
    ((OVERLAP | PARTIAL, rerunning("mlp")), ""),
    ((PARTIAL, CHECKPOINTED), "no full recompute in partial"),
    ((PARTIAL, rerunning("moe")), "around the router's"),
    ((PARTIAL, rerunning("core_attn"), {"attention_dropout": 0.1}), "with dropout"),
    ((PARTIAL | {"routing": "capacity"},), ""),
    ((PARTIAL | {"offload_layers": 1},), "offloaded activations"),
    ((FULL, CHECKPOINTED), ""),
    ((FULL | {"offload_layers": 1},), "paged stash"),
    ((FULL | {"dispatcher": "alltoall"},), "static shapes"),
    ((FULL | {"dispatcher": "deepep"},), "static shapes"),
    ((FULL | {"dispatcher": "alltoall", "routing": "capacity"},), ""),
]
# Its checks pass these, which fail later or would not be the job that was planned.
UNCHECKED = [
    ((FP8, {"zero": 0}), "needs ZeRO to keep its weights in FP8"),
    ((OVERLAP | PARTIAL, {"zero": 3}), "under ZeRO-2 or 3"),
    ((PARTIAL | {"doc_len": 8},), "train.doc_len"),
    ((FULL, {"ep": 1}), "needs ep above 1 for HybridEP"),
]


@pytest.mark.parametrize(("job", "cause"), CHECKED + UNCHECKED, ids=str)
def test_megatrons_rules(job, cause):
    found = objections("megatron", launch_of(*job))
    assert cause in found if cause else not found


@pytest.mark.skipif("MEGATRON_PYTHON" not in os.environ, reason="MEGATRON_PYTHON is not set")
def test_megatron_itself_refuses_the_same_jobs():
    scripts = [read_script(TRAINERS["megatron"].write(launch_of(*job), [])) for job, _ in CHECKED]
    cases = [{"devices": 8, "env": s.environment, "argv": s.arguments} for s in scripts]
    check = [os.environ["MEGATRON_PYTHON"], Path(__file__).with_name("megatron_check.py")]
    done = subprocess.run(check, input=json.dumps(cases), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = zip(CHECKED, json.loads(done.stdout.splitlines()[-1]), strict=True)
    differing = [
        (job, read.get("error"))
        for (job, cause), read in outcomes
        if ("error" in read) != bool(cause)
    ]
    assert differing == []


@pytest.mark.parametrize(
    ("job", "flag", "words"),
    [
        (({},), "--moe-shared-expert-overlap", []),
        ((OVERLAP,), "--moe-shared-expert-overlap", None),
        (({"dispatcher": "deepep"},), "--moe-flex-dispatcher-backend", ["deepep"]),
        (({"dispatcher": "deepep"}, {"ep": 1}), "--moe-token-dispatcher-type", ["alltoall"]),
        (({"routing": "capacity"},), "--moe-expert-capacity-factor", ["1"]),
        ((DELAYED,), "--fp8-param-gather", []),
        ((PARTIAL,), "--cuda-graph-modules", ["attn", "mlp", "moe_router", "moe_preprocess"]),
        ((FULL,), "--cuda-graph-impl", ["full_iteration"]),
        (({}, rerunning("moe_act", "mlp")), "--recompute-modules", ["moe_act", "mlp"]),
        (
            ({}, rerunning("moe_act", "mlp"), {"first_k_dense_replace": 0}),
            "--recompute-modules",
            ["moe_act"],
        ),
    ],
    ids=str,
)
def test_megatrons_flags(job, flag, words):
    assert read_script(TRAINERS["megatron"].write(launch_of(*job), [])).flags.get(flag) == words


@pytest.mark.parametrize(
    ("mesh", "segment", "ranks"),
    [
        ({"device": "gb200"}, 4, "8"),
        ({"device": "gb200", "nvlink_domain": 8}, 2, "8"),
        ({"device": "h100"}, None, "4"),
    ],
)
def test_an_nvlink_domain_is_a_segment_of_hosts(mesh, segment, ranks):
    train = {"dtype": "bf16", "global_batch": 16, "dispatcher": "hybridep", "routing": "balanced"}
    mesh = mesh | {"nodes": 4, "devices_per_node": 4}
    spec = spec_of(**small_llama(MOE, train, mesh=mesh, plan={"dp": 16, "ep": 8, "zero": 1}))
    export = harness.plan_layouts(spec, top=1, export="megatron").planned.export
    environment, slurm = read_script(export.text).environment, export.files("job")["job.slurm"]
    assert environment["NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"] == ranks
    assert environment["USE_MNNVL"] == ("1" if segment else "0")
    assert f"#SBATCH --segment={segment}\n" in slurm if segment else "segment" not in slurm
    assert "for benchmarks only" in export.text


@pytest.mark.parametrize(
    ("recipe", "name", "key"),
    [
        ("tensorwise", "float8", "enable_fsdp_float8_all_gather"),
        ("rowwise", "float8", "recipe_name"),
        ("mxfp8", "mx", "recipe_name"),
    ],
)
def test_torchtitan_converts_linears_and_experts(recipe, name, key):
    train = FP8 | {"fp8_recipe": recipe, "dispatcher": "deepep", "routing": "balanced"}
    launch = launch_of(train, {"zero": 3})
    config = tomllib.loads(TRAINERS["torchtitan"].write(launch, []))
    assert not objections("torchtitan", launch)
    assert config["model"]["converters"] == [f"quantize.{to}.{name}" for to in config["quantize"]]
    assert list(config["quantize"]) == ["linear", "grouped_mm"]
    assert config["quantize"]["linear"][name][key]
    assert config["parallelism"]["expert_parallel_comm_backend"] == "deepep"
    assert config["debug"] == {"moe_force_load_balance": True}


def test_deepspeed_sizes_deepeps_buffer():
    launch = launch_of({"dispatcher": "deepep"}, {"micro_batch": 2})
    config = json.loads(TRAINERS["deepspeed"].write(launch, []))["expert_parallel"]
    assert (config["comm_backend"], config["comm_max_tokens_per_rank"]) == ("deepep", 2 * 32)


@pytest.mark.parametrize(
    ("trainer", "job", "cause"),
    [
        ("torchtitan", (FP8, PIPED), "no float8 experts under pp"),
        ("torchtitan", (FP8 | {"fp8_recipe": "mxfp8"}, {"dp": 4, "tp": 2}), "MXFP8 under tp"),
        ("torchtitan", ({"dispatcher": "deepep"}, {"dp": 4, "tp": 2, "etp": 2}), "tp splits"),
        ("torchtitan", ({"dispatcher": "deepep"}, {}, {"model_type": "mixtral"}), "only to Deep"),
        ("torchtitan", ({}, rerunning("mlp")), "not by module"),
        ("deepspeed", ({"dispatcher": "deepep", "dtype": "fp16"},), "only bf16"),
    ],
    ids=str,
)
def test_the_other_trainers_rules(trainer, job, cause):
    assert cause in objections(trainer, launch_of(*job))


@pytest.mark.parametrize(
    ("trainer", "train", "cause"),
    [
        ("megatron", FP8 | {"fp8_recipe": "rowwise"}, 'train.fp8_recipe = "rowwise"'),
        ("torchtitan", {"routing": "capacity"}, 'train.routing = "capacity"'),
        ("torchtitan", PARTIAL, 'train.cuda_graphs = "partial"'),
        ("deepspeed", OVERLAP, "train.ep_overlap = true"),
        ("deepspeed", {"routing": "balanced"}, 'train.routing = "balanced"'),
        ("transformers", {"dispatcher": "deepep"}, 'train.dispatcher = "deepep"'),
    ],
)
def test_an_export_says_what_its_trainer_lacks(trainer, train, cause):
    mesh = {"device": "h100", "devices_per_node": 4}
    path = write_spec(**small_llama(MOE, {"dtype": "bf16"} | train, mesh=mesh))
    status, _, err = command("plan", path, "--export", trainer)
    assert (status, f"it has no {cause}" in err) == (2, True), err
