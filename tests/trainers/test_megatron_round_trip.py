"""Every Megatron export, read back, gives the job that it came from.

MEGATRON_PYTHON names a Python with megatron-core. What its parser logs for a script must then read
as the script does, which holds our defaults to its own. ROUND_TRIPS is the number of jobs.
"""

import json
import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import harness
from harness import Layout
from harness.layout.mesh import knob_values
from harness.layout.rules import refusals
from harness.layout.stated import stated_layout
from harness.tabular.saved import SavedFile
from harness.trainers.launch import Launch
from harness.trainers.megatron import config as megatron
from harness.trainers.megatron.flags import flags_of, recompute_modules
from harness.trainers.megatron.read import read

EXAMPLES = int(os.environ.get("ROUND_TRIPS", "30"))
LLAMA3 = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16, "truncate": True}
LATENT = {"kv_rank": 16, "head_dim": 24, "rotary_dim": 8, "value_dim": 16}
GROUPED = {"router": "grouped_router", "expert_groups": 4, "top_groups": 2, "routed_scale": 2.5}
DECODER = [
    [{}, {"kv_heads": 4}, {"head_dim": 16, "qk_norm": True}, {"qkv_bias": True}, {"bias": True}],
    [{}, {"window": 8}, {"rotary_share": 0.5, "rope_base": 5e5}, {"mtp_layers": 1}],
    [{}, {"rope_scaling": LLAMA3}, {"rope_scaling": {"rope_type": "linear", "factor": 2}}],
]
# For each family, lists of variations. A model takes one from each list.
FAMILIES = {
    "gpt": [
        [{}, {"activation": "gelu"}, {"norm": "rms_norm", "bias": False}, {"kv_heads": 4}],
        [{}, {"positions": 64}, {"positions": 0, "rotary_share": 0.5}, {"dropout": 0.0}],
    ],
    "bert": [[{}, {"dropout": 0.2}]],
    "llama": [*DECODER, [{}, {"window": 8, "full_pattern": [False, True] * 4}, {"dropout": 0.1}]],
    "moe": [
        [{}, {"kv_heads": 4}, LATENT, LATENT | {"q_rank": 32}, {"rope_scaling": YARN}],
        [{}, GROUPED, {"normalized_top_k": False, "top_k": 1}, {"routed_scale": 2.0}],
        [{}, {"dense_layers": 2, "dense_ffn": 128}, {"shared_experts": 2}, {"aux_loss_coeff": 0.5}],
    ],
}
FP8 = [{"matmul_dtype": "fp8", "fp8_recipe": r} for r in ("delayed", "tensorwise", "blockwise")]
RECIPES = [
    [{}, {}, {"dtype": "fp16"}, {"dtype": "fp32"}, {"grad_dtype": "bf16"}, *FP8],
    [{}, {}, *({"optimizer": name} for name in ("adamw_8bit", "muon", "sgd"))],
    [{}, {}, {}, {"optimizer_state": "bf16_moments"}, {"offload": "optimizer"}],
    [{}, *({"attention": name} for name in ("flash2", "flash3", "cudnn", "unfused"))],
    [
        {},
        {"doc_len": 8},
        {"offload_layers": 2},
        {"cuda_graphs": "partial"},
        {"cuda_graphs": "full"},
    ],
    [{}, {"overlap": "none"}, {"overlap": "all"}, {"tokens": 64 * 32 * 7}, {"compiled": True}],
]
EXPERT_RECIPES = [
    [{}, {"dispatcher": "deepep"}, {"dispatcher": "hybridep"}, {"ep_overlap": True}],
    [{}, {"routing": "balanced"}, {"routing": "capacity"}, {"expert_imbalance": 1.5}],
]
MESHES = [{"nodes": 1, "devices_per_node": 8}, {"nodes": 4, "devices_per_node": 4}]
MESHES += [{"nodes": 4, "devices_per_node": 4, "nvlink_domain": 8, "inter_node_gbps": 400.0}]
PIPELINES = [{}, {}, {"pp": 2}, {"pp": 2, "vpp": 2, "schedule": "interleaved"}]
PIPELINES += [{"pp": 2, "stage_layers": (5, 3)}, PIPELINES[-1] | {"stage_layers": (2, 3, 3, 0)}]
RECOMPUTE = [{}, {"recompute": "full"}, {"recompute": "full", "recompute_layers": 1}]
RECOMPUTE += [
    {"recompute": "selective", "recompute_modules": modules}
    for modules in (None, ("layernorm", "core_attn"))
]


def joined(random, variations):
    return {key: value for options in variations for key, value in random.choice(options).items()}


def some_layout(random, spec):
    has_experts, one_of = spec.model.family == "moe", random.choice
    knobs = joined(random, [PIPELINES, RECOMPUTE]) | {"micro_batch": one_of([1, 2])}
    # Without sp and ep, some settings change nothing, and so have no flag.
    needs_sp, needs_ep = spec.train.overlap == "all", spec.train.dispatcher != "alltoall"
    tp, cp, pp = 2 if needs_sp else one_of([1, 2]), one_of([1, 1, 2]), knobs.get("pp", 1)
    dp, zero = spec.mesh.devices // (tp * cp * pp), one_of([0, 1, 2, 3])
    knobs |= {"tp": tp, "cp": cp, "dp": dp, "zero": zero}
    knobs["sp"] = tp > 1 and one_of([True, needs_sp])
    knobs["zero_group"] = one_of([None, 2]) if zero and dp * cp > 2 else None
    if has_experts:
        knobs |= {"ep": one_of([1 + needs_ep, 2]), "etp": one_of([None, 1, tp])}
    return Layout(**knobs)


@st.composite
def launches(draw):
    random = draw(st.randoms(use_true_random=True))  # which hypothesis seeds
    family = random.choice([*FAMILIES, "moe", "moe", "llama"])
    model = {"family": family, "layers": 8, "hidden": 64, "heads": 8, "ffn": 96}
    model |= {"vocab": random.choice([251, 256]), "tied_embeddings": random.choice([False, True])}
    model |= joined(random, FAMILIES[family])
    recipes = random.sample(RECIPES, 3) + (EXPERT_RECIPES if family == "moe" else [])
    train = {"framework": "megatron", "seq": 32, "global_batch": 64} | joined(random, recipes)
    assume(not (train.get("doc_len") and train.get("attention") == "unfused"))
    assume(not (train.get("offload") and train.get("optimizer")))
    mesh = {"device": "h100-sxm-80gb"} | random.choice(MESHES)
    spec = harness.load_spec({"model": model, "train": train, "mesh": mesh})
    graph = harness.build_graph(spec)
    assume(not any(megatron.lacks(Launch(spec, graph, Layout()))))
    for layout in (some_layout(random, spec) for _ in range(50)):
        launch = Launch(spec, graph, layout, layout.stage_layers or ())
        if not (any(megatron.refusals(launch)) or refusals(spec.framework, graph, layout)):
            return launch
    return assume(False)


def reading_of(text):
    return read(SavedFile(Path("run"), text.encode()))


def read_back(launch):
    title = f"Megatron-LM on {launch.spec.mesh.devices} × {launch.spec.mesh.device}: a layout."
    reading = reading_of(megatron.write(launch, [title]))
    assert not reading.unknown
    assert not reading.unmodelled
    spec = harness.load_spec(reading.tables)
    layout = stated_layout(spec)
    return Launch(spec, harness.build_graph(spec), layout, layout.stage_layers or ())


def job_of(launch):
    """All that a step's estimate is made from, and the flags."""
    graph = launch.graph
    layout = replace(launch.layout, recompute_modules=tuple(recompute_modules(launch)))
    return {
        "family": graph.family,
        "params": graph.params,
        "sizes": {size: value for size, value in graph.sizes.items() if size != "given"},
        "ops": [(node.name, node.count, node.instance.call.signature) for node in graph.nodes],
        "train": launch.train.model_dump(),
        "mesh": launch.spec.mesh.model_dump(),
        "layout": knob_values(graph, layout),
        "flags": flags_of(launch),
    }


@settings(max_examples=EXAMPLES)
@given(launches())
def test_an_export_gives_back_its_job(launch):
    wanted, found = job_of(launch), job_of(read_back(launch))
    for part in wanted:
        assert found[part] == wanted[part], part


def test_settings_are_the_flags_as_text():
    model = {"family": "llama", "layers": 2, "hidden": 64, "heads": 4}
    spec = harness.load_spec({"model": model, "train": {"framework": "megatron"}})
    layout = Layout(tp=2, recompute="selective", recompute_modules=("layernorm", "core_attn"))
    found = megatron.settings(Launch(spec, harness.build_graph(spec), layout))
    assert found["--tensor-model-parallel-size"] == "2"
    assert found["--recompute-modules"] == "layernorm core_attn"
    assert found["--swiglu"] == ""
    assert "--fp16" not in found


LEAST = """--num-layers 8 --hidden-size 256 --num-attention-heads 8 --seq-length 32
--vocab-size 1000 --max-position-embeddings 64 --micro-batch-size 2 --train-iters 9"""
EXPERTS, PIPED = "--num-experts 8 --swiglu --disable-bias-linear", "--pipeline-model-parallel-size"
TYPED = [
    "",
    "--swiglu --fp16 --group-query-attention --use-rotary-position-embeddings",
    "--bf16 --recompute-activations --use-megatron-fsdp --ckpt-format fsdp_dtensor "
    "--grad-reduce-in-bf16",
    "--bf16 --num-query-groups 2 --grad-reduce-in-bf16 --transformer-impl local",
    "--bf16 --fp8-format hybrid --position-embedding-type rope --use-rope-scaling",
    f"--bf16 {EXPERTS} --moe-token-dispatcher-type flex --expert-model-parallel-size 2",
    f"--bf16 {EXPERTS} --multi-latent-attention --position-embedding-type rope",
    f"--bf16 {PIPED} 2 --num-layers-per-virtual-pipeline-stage 2",
    f"--bf16 {PIPED} 4 --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 1",
    "--window-size 7,0 --window-attn-skip-freq 4 --position-embedding-type none",
]


@pytest.mark.skipif("MEGATRON_PYTHON" not in os.environ, reason="MEGATRON_PYTHON is not set")
def test_megatrons_own_log_of_a_script_reads_as_the_script():
    jobs = [(8, f"{LEAST} {flags}".split(), {}) for flags in TYPED]

    @settings(max_examples=EXAMPLES)
    @given(launches())
    def draw(launch):
        words = [word for flag, rest in flags_of(launch).items() for word in (flag, *rest)]
        ordered = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if launch.layout.zero < 2 else {}
        jobs.append((launch.spec.mesh.devices, words, ordered))

    draw()
    cases = [{"devices": devices, "argv": argv, "env": env} for devices, argv, env in jobs]
    check = [os.environ["MEGATRON_PYTHON"], Path(__file__).with_name("megatron_check.py"), "--logs"]
    done = subprocess.run(check, input=json.dumps(cases), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    logs, differing = json.loads(done.stdout.splitlines()[-1]), []
    for (devices, argv, _), log in zip(jobs, logs, strict=True):
        script = reading_of(f"mpirun -np {devices} python pretrain_gpt.py {shlex.join(argv)}")
        if not (logged := reading_of(log)):
            differing.append(log)
            continue
        wanted, found = (flat(reading.tables) for reading in (logged, script))
        if not wanted["model.bias"] and found["model.activation"] == "gelu_tanh":
            found["model.activation"] = "gelu"  # Megatron fuses, as tanh's, only a GELU with a bias
        if scaling := found.get("model.rope_scaling"):
            found["model.rope_scaling"] = wanted["model.rope_scaling"] | scaling  # its defaults
        differing += [
            (key, wanted.get(key), found.get(key), " ".join(argv))
            for key in wanted.keys() | found.keys()
            if wanted.get(key) != found.get(key) and not (key in FILLED and key not in found)
        ]
    assert differing == []


FILLED = ("model.head_dim", "model.qkv_bias", "plan.dp")  # a script leaves them to the spec


def flat(tables):
    return {f"{name}.{key}": value for name in tables for key, value in tables[name].items()}
