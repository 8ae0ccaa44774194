"""Megatron-LM's export. `benchmarks/megatron_exports.py` holds it to the real trainer."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import harness
from harness import Layout
from harness.errors import InputError
from harness.trainers.launch import Launch
from harness.trainers.megatron import config as megatron
from harness.trainers.megatron.script import read_script
from support import command, small_llama, spec_of, write_spec

MESH = {"device": "h100-sxm-80gb", "nodes": 2, "devices_per_node": 4}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 96,
    "moe_intermediate_size": 16,
    "vocab_size": 250,
}
MIXTRAL, NEOX = {"model_type": "mixtral"}, {"model_type": "gpt_neox"}
DEEPSEEK = {"model_type": "deepseek_v3", "n_routed_experts": 16, "first_k_dense_replace": 1}
MISTRAL = {"model_type": "mistral", "sliding_window": 8}
QWEN = MISTRAL | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
PP_INSIDE = {"dp": 2, "pp": 2, "order": ("tp", "cp", "pp", "dp")}


def launch_of(config=None, train=None, mtp_layers=0, **knobs):
    Path("config.json").write_text(json.dumps(CONFIG | (config or {})))
    train = {"framework": "megatron", "seq": 32, "global_batch": 32} | (train or {})
    model = {"hf_config": "config.json", "mtp_layers": mtp_layers}
    spec, layout = spec_of(model=model, train=train, mesh=MESH), Layout(**knobs)
    return Launch(spec, harness.build_graph(spec), layout, layout.stage_layers or ())


def assert_flags(launch, wanted):
    """`wanted` has each flag's words, or None for a flag that must be absent."""
    flags = read_script(megatron.write(launch, [])).flags
    assert {flag: " ".join(flags[flag]) if flag in flags else None for flag in wanted} == wanted


def run_script(path):
    """What torchrun is given, and the variable that the script sets."""
    Path("bin").mkdir(exist_ok=True)
    Path("bin/torchrun").write_text('#!/bin/sh\nprintf "%s\\n" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"')
    Path("bin/torchrun").chmod(0o755)
    env = {"PATH": f"{Path.cwd() / 'bin'}:{os.defpath}"}
    done = subprocess.run(["sh", path], env=env, capture_output=True, text=True, check=True)
    assert not done.stderr
    connections, *words = done.stdout.splitlines()
    return words, connections


@pytest.mark.parametrize(
    ("config", "base", "scaling", "coefficient"),
    [
        ({}, 1e4, {}, None),
        ({"rope_theta": 5e5, "rope_scaling": None}, 5e5, {}, None),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, 5e5, {}, None),
        ({"rope_theta": 1e4, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}}, 5e5, LLAMA3, None),
        (
            {"rope_scaling": {"type": "yarn", "factor": 2}, "max_position_embeddings": 64},
            1e4,
            {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 64},
            None,
        ),
        (NEOX | {"rotary_emb_base": 500}, 500, {}, None),
        (MIXTRAL, 1e6, {}, 0.001),
        ({"model_type": "qwen3_moe", "router_aux_loss_coef": 0.02}, 1e4, {}, 0.02),
        (DEEPSEEK, 1e4, {}, 0.0),
        (DEEPSEEK | {"aux_loss_alpha": 0.01}, 1e4, {}, 0.01),
    ],
)
def test_a_config_gives_what_changes_only_values(config, base, scaling, coefficient):
    sizes = launch_of(config).sizes
    assert (sizes["rope_base"], sizes["rope_scaling"]) == (base, scaling)
    assert sizes.get("aux_loss_coeff") == coefficient


@pytest.mark.parametrize(
    ("preset", "wanted"),
    [
        ("llama2_7b", {"--rotary-base": "10000"}),
        ("llama3_8b", {"--rotary-base": "500000", "--use-rope-scaling": None}),
        ("llama3_70b_fp8_128k", {"--rotary-base": "500000", "--rope-scaling-factor": "8"}),
        ("mixtral_8x7b", {"--rotary-base": "1000000", "--moe-aux-loss-coeff": "0.02"}),
        ("qwen3_30b_a3b", {"--rotary-base": "1000000", "--moe-aux-loss-coeff": "0.001"}),
    ],
)
def test_a_preset_has_its_published_values(preset, wanted):
    spec = spec_of(model={"preset": preset}, mesh=MESH)
    assert_flags(Launch(spec, harness.build_graph(spec), Layout()), wanted)


def test_a_specs_scaling_needs_its_type():
    with pytest.raises(InputError, match="Add rope_type"):
        harness.build_graph(spec_of(**small_llama({"rope_scaling": {"factor": 2}})))


def test_those_values_change_no_op():
    values = {"rope_theta": 5e5, "rope_scaling": LLAMA3, "router_aux_loss_coef": 0.5}
    plain, changed = (launch_of(config).graph for config in (MIXTRAL, MIXTRAL | values))
    assert [node.instance.call for node in plain.nodes] == [
        node.instance.call for node in changed.nodes
    ]


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"rope_theta": 5e5}, {"--rotary-base": "500000", "--use-rope-scaling": None}),
        ({"rope_scaling": LLAMA3}, {"--use-rope-scaling": "", "--rope-scaling-factor": "32"}),
        (
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"--rotary-seq-len-interpolation-factor": "2"},
        ),
        (
            {"rope_scaling": YARN},
            {
                "--position-embedding-type": "yarn",
                "--rotary-scaling-factor": "4",
                "--yarn-original-max-position-embeddings": "16",
            },
        ),
        (
            DEEPSEEK | {"rope_scaling": YARN | {"mscale_all_dim": 1.0}},
            {
                "--position-embedding-type": "rope",
                "--rotary-scaling-factor": "4",
                "--original-max-position-embeddings": "16",
                "--mscale-all-dim": "1",
            },
        ),
        (DEEPSEEK, {"--moe-router-dtype": "fp32", "--moe-layer-freq": "([0]*1+[1]*3)"}),
        (
            MIXTRAL | {"router_aux_loss_coef": 0.02},
            {
                "--moe-aux-loss-coeff": "0.02",
                "--moe-permute-fusion": "",
                "--moe-router-dtype": None,
            },
        ),
        (MISTRAL, {"--window-size": "7,0", "--window-attn-skip-freq": None}),
        (MISTRAL | {"sliding_window": 32}, {"--window-size": None}),
        (QWEN, {"--window-attn-skip-freq": "([0]*1+[1]*3)", "--add-qkv-bias": ""}),
        (
            NEOX | {"use_parallel_residual": False},
            {"--rotary-percent": "0.25", "--no-bias-gelu-fusion": "", "--hidden-dropout": "0.0"},
        ),
        ({"model_type": "gpt2"}, {"--rotary-base": None, "--no-bias-gelu-fusion": None}),
    ],
)
def test_the_models_flags(config, wanted):
    launch = launch_of(config)
    assert_flags(launch, wanted)
    assert not list(megatron.lacks(launch))
    assert not [note for note in megatron.notes(launch) if "same model" in note]


@pytest.mark.parametrize(
    ("config", "train", "knobs", "wanted"),
    [
        (
            {},
            {},
            {},
            {
                "--cross-entropy-loss-fusion": "",
                "--no-create-attention-mask-in-dataloader": "",
                "--train-iters": "1000",
                "--padded-vocab-size": "250",
                "--use-distributed-optimizer": None,
                "--init-model-with-meta-device": None,
            },
        ),
        ({}, {}, {"tp": 4}, {"--vocab-size": "250", "--padded-vocab-size": "512"}),
        ({}, {"tokens": 10240}, {}, {"--train-iters": "10"}),
        (
            {},
            {"doc_len": 8},
            {},
            {"--dataloader-inter-document-masking": "", "--reset-attention-mask": None},
        ),
        (
            {},
            {"grad_dtype": "bf16"},
            {"dp": 8, "zero": 3},
            {"--megatron-fsdp-main-grads-dtype": "bf16", "--grad-reduce-in-bf16": ""},
        ),
        (
            {},
            {},
            {"dp": 8, "zero": 2, "zero_group": 4},
            {
                "--data-parallel-sharding-strategy": "optim_grads",
                "--megatron-fsdp-main-grads-dtype": "fp32",
                "--init-model-with-meta-device": "",
                "--num-distributed-optimizer-instances": "2",
            },
        ),
        ({}, {}, {"cp": 2}, {"--cp-comm-type": None}),
        (MISTRAL, {}, {"cp": 2}, {"--cp-comm-type": "all_gather"}),
        (QWEN, {}, {"cp": 2}, {"--cp-comm-type": "p2p all_gather all_gather all_gather"}),
        (
            {},
            {},
            {"pp": 2, "vpp": 2, "stage_layers": (2, 1, 1, 0), "mtp_layers": 1},
            {
                "--pipeline-model-parallel-layout": "Et*2|t*1|t*1|mL",
                "--num-virtual-stages-per-pipeline-rank": None,
            },
        ),
        ({}, {}, PP_INSIDE, {"--use-tp-pp-dp-mapping": ""}),
        (
            {},
            {},
            {"recompute": "full", "recompute_layers": 2},
            {"--recompute-method": "block", "--recompute-num-layers": "2"},
        ),
        (
            {},
            {"optimizer_state": "bf16_moments"},
            {},
            {"--use-precision-aware-optimizer": "", "--exp-avg-sq-dtype": "bf16"},
        ),
        ({}, {"optimizer": "adamw_8bit"}, {}, {"--optimizer": "adam", "--exp-avg-dtype": "fp8"}),
        ({}, {"optimizer_state": "fp32"}, {}, {"--use-precision-aware-optimizer": None}),
        ({}, {"optimizer": "sgd"}, {}, {"--optimizer": "sgd", "--sgd-momentum": "0"}),
        ({}, {"offload": "optimizer"}, {}, {"--optimizer-cpu-offload": ""}),
        ({}, {"offload_layers": 3}, {}, {"--cpu-offloading-num-layers": "3"}),
    ],
)
def test_the_jobs_flags(config, train, knobs, wanted):
    launch = launch_of(config, train, **knobs)
    assert_flags(launch, wanted)
    assert [*megatron.lacks(launch), *megatron.refusals(launch)] == []


@pytest.mark.parametrize(
    ("config", "train", "cause"),
    [
        (NEOX, {}, "use_parallel_residual"),
        ({"model_type": "gemma2"}, {}, "capped logits"),
        ({"attention_bias": True}, {}, "biases"),
        ({"mlp_bias": True}, {}, "biases"),
        ({"hidden_act": "gelu"}, {}, "MLP with gelu"),
        ({}, {"lora": {"rank": 4}}, "no LoRA"),
        ({}, {"loss": "fused"}, "train.loss"),
        ({}, {"optimizer": "muon", "dtype": "fp16"}, "Muon in fp16"),
        ({}, {"optimizer_state": "bf16"}, "master weights"),
        ({}, {"optimizer_state": "bf16_moments", "optimizer": "sgd"}, "moments for sgd"),
        ({}, {"optimizer_state": "bf16_moments", "offload": "optimizer"}, "offloaded moments"),
        ({}, {"offload": "weights"}, "offload weights"),
        ({}, {"offload_layers": 4}, "train.offload_layers"),
        ({"model_type": "bert"}, {"doc_len": 8}, "train.doc_len"),
    ],
)
def test_what_it_lacks(config, train, cause):
    assert cause in "; ".join(megatron.lacks(launch_of(config, train)))


@pytest.mark.parametrize(
    ("config", "train", "refused", "allowed", "cause"),
    [
        ({}, {"optimizer_state": "bf16_moments"}, {"dp": 2}, {"zero": 1}, "needs ZeRO"),
        ({}, {"optimizer": "muon"}, {"zero": 2}, {"zero": 1}, "no Muon"),
        ({}, {"dtype": "fp16"}, {"zero": 2}, {"zero": 1}, "no fp16"),
        ({}, {"attention": "unfused"}, {"cp": 2}, {"cp": 1}, "unfused"),
        ({}, {"offload_layers": 1}, {"pp": 2}, {"pp": 1}, "offloads activations"),
        ({}, {"offload_layers": 1}, {"recompute": "full"}, {"recompute": "none"}, "offloads"),
        (
            {},
            {},
            {"recompute": "selective", "recompute_layers": 1},
            {"recompute": "full"},
            "every layer",
        ),
        (MIXTRAL, {}, {"dp": 8, "ep": 4, "zero": 1, "zero_group": 2}, {"ep": 2}, "ZeRO groups"),
        (MIXTRAL, {}, PP_INSIDE | {"ep": 2}, {"ep": 1}, "pp inside dp"),
    ],
)
def test_the_layouts_that_it_refuses(config, train, refused, allowed, cause):
    (reason,) = megatron.refusals(launch_of(config, train, **refused))
    assert cause in reason
    assert not list(megatron.refusals(launch_of(config, train, **refused | allowed)))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "rope_type = longrope"),
        ({"rope_scaling": {"type": "linear", "factor": 1.5}}, "rope_type = linear"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}, "high_freq_factor = 1.0"),
        (DEEPSEEK | {"rope_scaling": YARN | {"beta_fast": 1.0}}, "beta_fast = 1.0"),
        (DEEPSEEK | {"q_lora_rank": None}, "one more norm"),
        (DEEPSEEK | {"norm_topk_prob": False}, "always normalises"),
        (DEEPSEEK | {"num_experts_per_tok": 4}, "by its best 1"),
        (MIXTRAL | {"num_experts_per_tok": 1}, "by its score"),
        ({"model_type": "phi3", "resid_pdrop": 0.1}, "embeddings' dropout"),
        ({"model_type": "bert"}, "normalises before"),
    ],
)
def test_it_says_what_it_computes_differently(config, words):
    (note,) = (note for note in megatron.notes(launch_of(config)) if "same model" in note)
    assert words in note


def test_the_script_gives_its_flags_and_runs_no_name():
    name = "a\ntouch hit; $(touch hit) `touch hit` '\\"
    devices = {name: {"tflops": 100.0, "memory_gib": 80.0, "memory_gb_per_s": 1000.0}}
    pins = {"tp": 2, "sp": True, "pp": 2, "stage_layers": [3, 1], "schedule": "1f1b", "zero": 1}
    train = {"dtype": "bf16", "global_batch": 32, "kernels": "eager"}
    tables = {"mesh": MESH | {"device": name}, "devices": devices, "plan": pins | {"cp": 1}}
    path = write_spec(**small_llama({"name": name}, train, **tables))
    out = command("plan", path, "--export", "megatron", "--no-report", "--top", 1).out
    words, connections = run_script("reports/spec.megatron.sh")
    text = Path("reports/spec.megatron.sh").read_text()
    script = read_script(text)
    assert text in out
    assert (connections, Path("hit").exists()) == ("1", False)
    assert words[words.index("pretrain_gpt.py") + 1 :] == script.arguments
    assert {"--sequence-parallel", "--use-distributed-optimizer", "--swiglu"} < set(script.flags)
    assert script.flags["--pipeline-model-parallel-layout"] == ["Et*3|t*1L"]


def test_a_job_that_it_lacks_ends_the_command():
    path = write_spec(**small_llama(train={"lora": {"rank": 4}}, mesh=MESH))
    status, out, err = command("plan", path, "--export", "megatron")
    assert (status, "no LoRA" in err, out, Path("reports").exists()) == (2, True, "", False), err


@pytest.mark.parametrize("folder", [".", "./examples/bert"])
def test_berts_script_is_found_where_the_checkout_has_it(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "pretrain_bert.py").touch()
    Path("job.sh").write_text(megatron.write(launch_of({"model_type": "bert"}), []))
    assert f"{folder}/pretrain_bert.py" in run_script("job.sh")[0]


def test_the_dry_command_runs_the_export_with_local_layers():
    launch, script = launch_of(MIXTRAL, tp=2, sp=True), Path("job.sh")
    script.write_text(megatron.write(launch, []).replace("--num-layers 4", "--num-layers 3"))
    program, path = megatron.dry_command(launch, script, Path.cwd())
    job = json.loads(Path(path).read_text())
    line = " ".join(job["arguments"])
    assert Path(program).is_file()
    assert job["environment"] == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert all(part in line for part in ("--num-layers 3", "-impl local", "--mock-data"))
    assert "--moe-permute-fusion" not in line


@pytest.mark.parametrize(
    ("train", "knobs", "cause"),
    [
        ({}, {"cp": 2}, "context parallelism"),
        ({"matmul_dtype": "fp8"}, {}, "FP8"),
        ({"doc_len": 8}, {}, "doc_len"),
        ({"offload_layers": 1}, {}, "offload_layers"),
        ({"optimizer": "adamw_8bit"}, {}, "8 or 16 bits"),
        ({}, {"config": DEEPSEEK | {"q_lora_rank": None}}, "no query rank"),
    ],
)
def test_the_dry_command_says_what_local_layers_lack(train, knobs, cause):
    with pytest.raises(InputError, match=f"{cause} needs Transformer Engine"):
        megatron.dry_command(launch_of(train=train, **knobs), Path("job.sh"), Path.cwd())
