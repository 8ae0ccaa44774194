"""Hold seeded Megatron exports to the real megatron-core: its checks, then the dry GPU.

    python3.12 -m venv meg && meg/bin/pip install torch megatron-core==0.21.0 pyyaml omegaconf
    python benchmarks/megatron_exports.py --python meg/bin/python

Each job is a model, a recipe and some pins, drawn from its seed; the planner picks the rest. Its
export must pass Megatron's parser and checks through `finalize()`, and the resulting config must
give back the model and the layout. Where local layers allow, rank 0 then takes two steps on the dry
GPU. Every model is cut to `--layers` layers, and planned for 16 H100s. Seeds from 100 on also
draw FP8 recipes, dispatchers, routing, CUDA graphs and recompute's modules; MXFP8 is for GB200s.
"""

import argparse
import json
import logging
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tomli_w

import harness
from harness.errors import HarnessError, InputError
from harness.layout.modules import modules_in
from harness.trainers import TRAINERS
from harness.trainers.megatron.script import read_script

READER = Path(__file__).parents[1] / "tests" / "trainers" / "megatron_check.py"


def config(model_type, hidden, heads, kv_heads, ffn, vocab, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": model_type, "intermediate_size": ffn, "vocab_size": vocab} | sizes | more


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
MODELS = {  # at their published widths, but for a narrower DeepSeek-V3
    "llama-3.1": config("llama", 4096, 32, 8, 14336, 128256, rope_theta=5e5, rope_scaling=LLAMA3),
    "mixtral": config("mixtral", 4096, 32, 8, 14336, 32000, router_aux_loss_coef=0.02),
    "mistral": config("mistral", 4096, 32, 8, 14336, 32000, sliding_window=1024),
    "deepseek": config(
        *("deepseek_v3", 2048, 16, 16, 11264, 163840),
        **{"moe_intermediate_size": 1408, "n_routed_experts": 64, "num_experts_per_tok": 6},
        **{"n_shared_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"q_lora_rank": 768, "aux_loss_alpha": 0.001, "rope_scaling": YARN | {"mscale": 1.0}},
    ),
    "qwen2.5": config(
        *("qwen2", 3584, 28, 4, 18944, 152064),
        **{"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 3},
        **{"rope_theta": 1e6, "rope_scaling": YARN},
    ),
    "qwen3-moe": config(
        *("qwen3_moe", 2048, 32, 4, 6144, 151936),
        **{"head_dim": 128, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
    "gpt2": {"model_type": "gpt2", "n_embd": 1280, "n_head": 20, "vocab_size": 50257},
}
RECIPES = [
    *[{}] * 8,
    {"matmul_dtype": "fp8"},
    {"matmul_dtype": "fp8", "overlap": "all", "attention": "cudnn"},
    {"grad_dtype": "bf16", "tokens": 1e9},
    {"overlap": "none", "optimizer": "sgd"},
    {"dtype": "fp16"},
    {"attention": "unfused"},
    {"doc_len": 512},
    {"optimizer_state": "bf16_moments"},
    {"optimizer": "adamw_8bit"},
    {"offload_layers": 2},
]
FIRST_TUNED = 100
TUNED_MODELS = ["deepseek", "qwen3-moe", "deepseek", "llama-3.1", "mixtral"]


def tuned(rng, has_experts):
    """More keys of [train], and pins."""
    train = {"cuda_graphs": rng.choice(["none", "partial", "full"])}
    if recipe := rng.choice([None, "delayed", "tensorwise", "blockwise", "mxfp8"]):
        train |= {"matmul_dtype": "fp8", "fp8_recipe": recipe}
    modules = ["core_attn", "layernorm", "mlp"]
    if has_experts:
        train["dispatcher"] = rng.choice(["alltoall", "deepep", "hybridep"])
        train["routing"] = rng.choice(["real", "balanced", "capacity"])
        train["ep_overlap"] = rng.random() < 0.5
        modules += ["moe_act", "moe", "mla_up_proj"]
    pins = {"recompute": "selective", "recompute_modules": rng.sample(modules, 2)}
    return train, pins if rng.random() < 0.6 else {}


def draw(seed, layers, folder):
    """A job that Megatron can run, with its export. Draws that the planner refuses are redrawn."""
    names = TUNED_MODELS if seed >= FIRST_TUNED else list(MODELS)
    rng, name = random.Random(seed), names[seed % len(names)]
    values = MODELS[name] | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(values))
    has_experts = name in ("mixtral", "deepseek", "qwen3-moe")
    for _ in range(200):
        pins = {"tp": rng.choice([1, 2, 4]), "cp": rng.choice([1, 1, 1, 1, 2])}
        pins |= {"zero": rng.randrange(4), "micro_batch": rng.choice([1, 2])}
        pins["pp"] = rng.choice([1, 2, 4]) if pins["zero"] < 2 else 1
        pins["vpp"] = rng.choice([1, 2]) if pins["pp"] > 1 else 1
        pins["recompute"] = rng.choice(["none", "selective", "full"])
        pins["ep"] = rng.choice([2, 4, 8]) if has_experts else 1
        if pins["zero"] and rng.random() < 0.25:
            pins["zero_group"] = 2
        train = {"framework": "megatron", "global_batch": 32} | rng.choice(RECIPES)
        train["seq"] = 1024 if name == "gpt2" else rng.choice([2048, 4096])
        model = {"hf_config": "config.json"}
        if name == "deepseek":
            model["mtp_layers"] = rng.choice([0, 1])
        mesh = {"device": "h100", "nodes": 2}
        if seed >= FIRST_TUNED:
            more_train, more_pins = tuned(rng, has_experts)
            train, pins = train | more_train, pins | more_pins
            if train.get("fp8_recipe") == "mxfp8":
                mesh = {"device": "gb200", "nodes": 4, "devices_per_node": 4}
        tables = {"model": model, "train": train, "mesh": mesh}
        (folder / "job.toml").write_text(tomli_w.dumps(tables | {"plan": pins}))
        try:
            spec = harness.load_spec(folder / "job.toml")
            result = harness.plan_layouts(spec, costs=folder / "none.db", top=1, export="megatron")
        except HarnessError:
            continue
        export = result.planned.export
        (folder / "job.sh").write_text(export.text)
        return name, export.launch, export.plan
    raise RuntimeError(f"seed {seed} drew no job that Megatron can run")


def expected(launch):
    """What `megatron_check.py` must read back."""
    sizes, layout, train = launch.sizes, launch.layout, launch.train
    same = "layers hidden heads kv_heads head_dim ffn seq eps norm tied_embeddings qkv_bias"
    same += " mlp_bias dropout attention_dropout rotary_dim"
    if launch.graph.experts:
        same += " experts top_k shared_experts dense_layers dense_ffn aux_loss_coeff router"
        same += " normalized_top_k routed_scale"
    same += " kv_rank q_rank value_dim" if sizes.get("kv_rank") else " qk_norm"
    wanted = {size: sizes[size] for size in same.split()}
    if sizes["rotary_dim"]:
        scaling = sizes["rope_scaling"]
        wanted["rope"] = [sizes["rope_base"], scaling.get("rope_type"), scaling.get("factor")]
    is_full = sizes["full_pattern"] or [False] * sizes["layers"]
    wanted["windows"] = [0 if full else sizes["window"] for full in is_full]
    unit = 128 * layout.tp if sizes["vocab"] % layout.tp else 1
    wanted["vocab"] = -(-sizes["vocab"] // unit) * unit
    knobs = "dp tp cp pp vpp ep zero recompute recompute_layers micro_batch"
    wanted |= {knob: getattr(layout, knob) for knob in knobs.split()}
    if launch.graph.experts:
        wanted |= {key: getattr(train, key) for key in ("dispatcher", "ep_overlap", "routing")}
        hides = train.dispatcher == "alltoall" and not train.ep_overlap
        wanted["overlaps_shared_experts"] = hides and sizes["shared_experts"] > 0
        wanted["etp"] = launch.expert_tp
    if launch.data_ranks == 1 and layout.zero < 2:  # on one rank, ZeRO-1 is ZeRO-0
        del wanted["zero"]
    modules = layout.recompute_modules or ["core_attn"] if layout.recompute == "selective" else []
    return wanted | {
        "recompute_modules": sorted(set(modules) & set(modules_in(launch.graph))),
        "fp8_recipe": train.matmul_dtype and train.fp8_recipe,
        "cuda_graphs": train.cuda_graphs,
        "bf16_moments": train.optimizer_state == "bf16_moments",
        "mtp_layers": sizes.get("mtp_layers", 0),
        "sp": layout.sp and layout.tp > 1,
        "stage_layers": list(launch.stage_layers),
        "zero_group": launch.shard_ranks,
        "batch": launch.graph.batch,
        "dtype": train.dtype,
        "grad_dtype": train.grad_dtype,
        "matmul_dtype": train.matmul_dtype,
        "offload_layers": train.offload_layers,
        "masks_documents": bool(train.doc_len),
    }


def read_back(python, scripts):
    cases = [{"devices": 16, "env": s.environment, "argv": s.arguments} for s in scripts]
    done = subprocess.run([python, READER], input=json.dumps(cases), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def train_dry(python, launch, plan, folder):
    """The outcome, and its details."""
    try:
        words = TRAINERS["megatron"].dry_command(launch, folder / "job.sh", folder)
    except InputError as error:
        return "not tried", str(error).splitlines()[0].partition(": ")[2]
    options = ["--ranks", "16", "--steps", "2", "--json"]
    command = [sys.executable, "-m", "harness", "dry-run", *options, "--", python, *words]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if done.returncode or (run := json.loads(done.stdout))["steps"] < 2:
        return "FAILED", "\n" + done.stderr[-1500:]
    return "trains", f"{run['peak_gib']:.1f} GiB on rank 0; the plan's fullest {plan.peak_gib:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", required=True, help="a Python that has megatron-core")
    parser.add_argument("--seeds", type=int, nargs="+", default=[*range(30), *range(100, 120)])
    parser.add_argument("--layers", type=int, default=8, help="of every model")
    parser.add_argument("--checks-only", action="store_true", help="leave out the dry GPU")
    args = parser.parse_args()
    python, counts = str(Path(args.python).absolute()), Counter()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {seed: Path(tempfile.mkdtemp(dir=scratch)) for seed in args.seeds}
        jobs = {seed: draw(seed, args.layers, folder) for seed, folder in folders.items()}
        scripts = [read_script((folder / "job.sh").read_text()) for folder in folders.values()]
        for seed, read in zip(jobs, read_back(python, scripts), strict=True):
            name, launch, plan = jobs[seed]
            wrong = read.get("error") or {
                key: (value, read.get(key))
                for key, value in expected(launch).items()
                if read.get(key) != value
            }
            counts["FAILED checks" if wrong else "read back"] += 1
            recipe = launch.train.model_dump(exclude_unset=True, exclude={"framework"})
            print(
                f"{seed} {name}: {launch.layout}; {recipe}\n   {wrong or 'read back'}", flush=True
            )
            if not (wrong or args.checks_only):
                outcome, details = train_dry(python, launch, plan, folders[seed])
                counts[outcome] += 1
                print(f"   {outcome}: {details}", flush=True)
    print(f"Of {len(jobs)} jobs: " + ", ".join(f"{n} {what}" for what, n in counts.items()))
    return any("FAILED" in what for what in counts)


if __name__ == "__main__":
    sys.exit(main())
