"""An export of torchtitan, DeepSpeed or transformers, read back, gives its job."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import harness
from harness.errors import InputError
from harness.layout import rules
from harness.layout.layout import Layout
from harness.layout.mesh import knob_values
from harness.layout.stated import stated_layout
from harness.tabular.saved import SavedFile
from harness.trainers import TRAINERS
from harness.trainers.deepspeed.zero import zero_stage
from harness.trainers.hf_model import model_of_config, transformers_config
from harness.trainers.launch import Launch
from harness.trainers.readers import reading_of

LLAMA = {"family": "llama", "layers": 8, "hidden": 128, "heads": 8, "ffn": 320, "vocab": 512}
SCALING = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIG = {
    "num_hidden_layers": 8,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "intermediate_size": 320,
    "vocab_size": 512,
}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
LATENT = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
CONFIGS = [
    {"model_type": "qwen2"},
    {"model_type": "qwen3_moe", "num_experts": 8} | EXPERTS,
    {"model_type": "deepseek_v3"} | EXPERTS | LATENT,
    {"model_type": "deepseek_v3", "q_lora_rank": None, "n_shared_experts": 2} | EXPERTS | LATENT,
]
MODELS = [
    LLAMA,
    LLAMA | {"kv_heads": 4, "rope_scaling": SCALING | {"original_max_position_embeddings": 64}},
    LLAMA | {"head_dim": 32, "qk_norm": True, "tied_embeddings": True, "eps": 1e-6},
    LLAMA | {"family": "moe", "experts": 8, "top_k": 2, "rope_base": 1e6},
    LLAMA | {"family": "moe", "experts": 4, "top_k": 1, "qk_norm": True},
    *({"hf_config": json.dumps(CONFIG | config)} for config in CONFIGS),
]
RECIPES = {
    "torchtitan": [
        {"dtype": "fp32"},
        {"optimizer_state": "bf16"},
        {"offload": "weights"},
        {"compiled": True},
        {"overlap": "all"},
        {"routing": "balanced"},
        {"dispatcher": "deepep"},
        *({"matmul_dtype": "fp8", "fp8_recipe": r} for r in ("tensorwise", "rowwise", "mxfp8")),
    ],
    "deepspeed": [
        *({"dtype": dtype} for dtype in ("fp16", "fp32")),
        *({"offload": part} for part in ("optimizer", "weights")),
        {"optimizer": "muon"},
        {"optimizer_state": "bf16"},
        {"grad_dtype": "fp32"},
        {"overlap": "none"},
        {"dispatcher": "deepep"},
    ],
    "transformers": [
        *({"dtype": dtype} for dtype in ("fp16", "fp32")),
        *({"offload": part} for part in ("optimizer", "weights")),
        *({"optimizer": name} for name in ("sgd", "adamw_8bit")),
        *({"optimizer_state": state} for state in ("fp32", "bf16")),
        *({"kernels": name} for name in ("triton", "compile")),
        {"zero_engine": "deepspeed"},
        {"fused_optimizer": True},
        {"attention": "unfused"},
        {"loss": "fused"},
        {"lora": {"rank": 8}},
        {"lora": {"rank": 4, "targets": ["q_proj", "o_proj"]}, "base_dtype": "nf4"},
        {"lora": {"rank": 8}, "base_dtype": "nf4", "double_quant": False},
    ],
}
# How the spec is written, what its weights are called, and a limit that only warns.
NOT_OF_THE_MODEL = ("given", "full_pattern", "renamed", "max_positions")


def layout_from(random, spec, graph):
    """Any layout of the mesh's devices, whether or not the trainer can run it."""
    axes = spec.framework.axes
    tp, pp, cp, ep = (
        random.choice([1, 1, 2, 4]) if a in axes else 1 for a in ("tp", "pp", "cp", "ep")
    )
    dp = max(spec.mesh.devices // (tp * pp * cp), 1)
    schedule = random.choice(spec.framework.schedules) if pp > 1 else "1f1b"
    vpp = 2 if schedule in ("interleaved", "zero_bubble") else 1
    cuts = [0, *sorted(random.sample(range(1, 8), pp * vpp - 1)), 8]
    zero = random.randrange(4)
    return Layout(
        dp,
        tp,
        pp,
        zero,
        sp=tp > 1 and spec.framework.sp[0],
        recompute=random.choice(spec.framework.recompute),
        micro_batch=random.choice([1, 2, 4]),
        schedule=schedule,
        vpp=vpp,
        cp=cp,
        ep=ep if graph.experts else 1,
        zero_group=random.choice([None, *(n for n in (2, 4) if zero and n < dp * cp)]),
        stage_layers=tuple(end - start for start, end in pairwise(cuts)) if pp > 1 else None,
        etp=random.choice([None, 1, tp]) if graph.experts and ep > 1 else None,
    )


def can_run(trainer, launch):
    spec, graph, layout = launch.spec, launch.graph, launch.layout
    return layout.dp * layout.tp * layout.pp * layout.cp == spec.mesh.devices and not (
        any(rules.impossible(spec.framework, graph, layout))
        or any(rules.unsupported(spec.framework, graph, layout))
        or any(trainer.refusals(launch))
    )


def seeded(test):
    """A seed is drawn, and not a launch, whose graph is too large for hypothesis to print."""
    return settings(max_examples=30, phases=[Phase.generate])(
        given(seed=st.integers(0, 2**32))(test)
    )


def launch_of(name, seed):
    random = Random(seed)
    train = {"framework": name, "seq": random.choice([64, 256]), "global_batch": 64}
    train["tokens"] = random.choice([None, 2**24])
    for recipe in random.sample(RECIPES[name], random.randrange(4)):
        train |= recipe
    nodes, size = random.choice([(1, 1), (1, 4), (1, 8), (2, 4), (2, 8), (4, 4)])
    mesh = {
        "device": random.choice(["h100-sxm-80gb", "b200"]),
        "nodes": nodes,
        "devices_per_node": size,
    }
    try:
        spec = harness.load_spec({"model": random.choice(MODELS), "train": train, "mesh": mesh})
        graph = harness.build_graph(spec)
    except InputError:
        assume(False)
    assume(not any(TRAINERS[name].lacks(Launch(spec, graph, Layout()))))
    layouts = (layout_from(random, spec, graph) for _ in range(500))
    drawn = (Launch(spec, graph, layout, layout.stage_layers or ()) for layout in layouts)
    launch = next((launch for launch in drawn if can_run(TRAINERS[name], launch)), None)
    assume(launch)
    return launch


def header_of(trainer, launch):
    """Its first line as in `export`, which `test_a_real_export_gives_its_mesh` holds to it."""
    mesh = launch.spec.mesh
    return [f"{trainer.NAME} on {mesh.devices} × {mesh.device}: a plan.", *trainer.notes(launch)]


def read(name, text):
    return reading_of(SavedFile(Path(name), text.encode()))


def spec_from(reading, launch, **missing):
    """The spec of a reading, with the tables that its file cannot hold."""
    assert (reading.unmodelled, dict(reading.unknown)) == ((), {})
    devices = launch.spec.mesh.devices
    assert reading.devices in (None, devices)
    tables = {}
    for layer in (missing, reading.given_devices(devices), reading.tables):
        tables |= {name: tables.get(name, {}) | table for name, table in layer.items()}
    return harness.load_spec(tables)


def assert_same_job(spec, launch, keys):
    graph = harness.build_graph(spec)
    assert knob_values(graph, stated_layout(spec)) == knob_values(graph, launch.layout)
    assert spec.framework == launch.spec.framework
    assert spec.mesh == launch.spec.mesh
    assert recipe_of(spec, keys) == recipe_of(launch.spec, keys)
    ignored = dict.fromkeys(NOT_OF_THE_MODEL)
    return dict(graph.sizes) | ignored, dict(launch.sizes) | ignored


def recipe_of(spec, keys):
    train = spec.train
    filled = {
        "optimizer_state": train.optimizer_state or "fp32",
        "fp8_recipe": train.matmul_dtype and train.fp8_recipe,
        "kernels": spec.kernels,
    }
    return {key: filled.get(key, getattr(train, key)) for key in keys.split()}


def as_it_runs(launch):
    """Without ep there is no dispatcher, without tp no async tp, and without experts no router."""
    train, layout = launch.train, launch.layout
    spec = launch.spec.with_train(
        dispatcher=train.dispatcher if layout.ep > 1 else "alltoall",
        overlap="dp" if train.overlap == "all" and layout.tp == 1 else train.overlap,
        routing=train.routing if launch.graph.experts else "real",
    )
    return replace(launch, spec=spec)


@seeded
def test_torchtitan(tmp_path_factory, seed):
    launch = launch_of("torchtitan", seed)
    trainer, launch = TRAINERS["torchtitan"], as_it_runs(launch)
    header = header_of(trainer, launch)
    files = {".toml": trainer.write(launch, header)} | trainer.files(launch, header)
    folder = tmp_path_factory.mktemp("export")
    for suffix, text in files.items():
        (folder / f"job{suffix}").write_text(text, encoding="utf-8")
    readings = {suffix: read(folder / f"job{suffix}", text) for suffix, text in files.items()}
    shared = "seq global_batch tokens dtype optimizer optimizer_state grad_dtype offload overlap "
    shared += "routing dispatcher matmul_dtype fp8_recipe"

    # FP8 and async tp are exported compiled, whatever the spec says.
    is_compiled = (
        launch.train.compiled or launch.train.matmul_dtype or launch.train.overlap == "all"
    )
    compiled = replace(launch, spec=launch.spec.with_train(compiled=bool(is_compiled)))
    ours, theirs = assert_same_job(
        spec_from(readings[".toml"], launch), compiled, f"{shared} compiled"
    )
    assert ours == theirs
    model = readings["-0.2.py"].tables["model"]
    assert readings[".toml"].tables["model"] == model | {"name": launch.spec.name}
    if recipe := readings.get("-0.4.py"):
        assert recipe.tables["model"] == model
        nodes = launch.spec.mesh.model_dump(include={"nodes", "devices_per_node"})
        assert_same_job(spec_from(recipe, launch, mesh=nodes), launch, shared)


@seeded
def test_deepspeed(seed):
    """Its JSON holds no model, sequence length, mesh, recompute or cut into stages."""
    launch = launch_of("deepspeed", seed)
    trainer, launch = TRAINERS["deepspeed"], as_it_runs(launch)
    layout, spec = launch.layout, launch.spec
    reading = read("job.json", trainer.write(launch, []))
    assert reading.tables.keys() == {"train", "plan"}
    in_code = {
        "model": spec.model.model_dump(exclude_unset=True),
        "train": {"seq": spec.train.seq},
        "mesh": spec.mesh.model_dump(exclude_unset=True),
        "plan": {"recompute": layout.recompute, "stage_layers": layout.stage_layers},
    }
    if launch.data_ranks == 1:  # where no stage shards anything, it gets one that has the recipe
        launch = replace(launch, layout=replace(layout, zero=zero_stage(spec.train, layout)))
    keys = "global_batch dtype optimizer optimizer_state grad_dtype offload dispatcher"
    keys += " overlap" if launch.layout.zero else ""
    assert_same_job(spec_from(reading, launch, **in_code), launch, keys)


@seeded
def test_transformers(seed):
    launch = launch_of("transformers", seed)
    trainer, train = TRAINERS["transformers"], launch.train
    reading = read("job.py", trainer.write(launch, header_of(trainer, launch)))
    if launch.data_ranks == 1:
        zero = zero_stage(train, launch.layout) if launch.spec.on_deepspeed else 0
        launch = replace(launch, layout=replace(launch.layout, zero=zero))
    keys = "seq global_batch tokens dtype optimizer optimizer_state grad_dtype offload kernels "
    keys += "attention loss lora base_dtype" + " double_quant" * (train.base_dtype == "nf4")
    spec = spec_from(reading, launch)
    ours, theirs = assert_same_job(spec, launch, keys)
    # Its config leaves the router's auxiliary loss to transformers.
    assert ours | {"aux_loss_coeff": 0} == theirs | {"aux_loss_coeff": 0}
    assert spec.model.family == launch.spec.model.family
    if train.optimizer == "adamw":
        assert spec.train.fused_optimizer == (train.fused_optimizer is not False)


@pytest.mark.parametrize("sizes", [{}, {"qk_norm": True}, {"qkv_bias": True}])
def test_transformers_config_keeps_a_window(sizes):
    spec = harness.load_spec({"model": LLAMA | sizes | {"window": 16}})
    config = transformers_config(Launch(spec, harness.build_graph(spec), Layout()))
    built = harness.build_graph(harness.load_spec({"model": {"hf_config": json.dumps(config)}}))
    assert (built.sizes["window"], built.sizes["full_layers"]) == (16, 0)
    assert model_of_config(config).items() >= spec.model.sizes.items()


@pytest.mark.parametrize("name", RECIPES)
def test_a_real_export_gives_its_mesh(name):
    mesh = {"device": "h100-sxm-80gb", "nodes": 2, "devices_per_node": 4}
    pins = {"tp": 1, "pp": 1, "cp": 1, "zero": 3, "recompute": "none", "micro_batch": 1}
    train = {"framework": name, "seq": 64, "global_batch": 8}
    spec = harness.load_spec({"model": LLAMA, "train": train, "mesh": mesh, "plan": pins})
    export = harness.plan_layouts(spec, export=name, top=1).planned.export
    texts = {"config": export.text, **export.files("job")}
    readings = {file: read(file, text) for file, text in texts.items()}
    assert {reading.tables["train"]["framework"] for reading in readings.values()} == {name}
    assert {reading.devices for reading in readings.values()} == {8}
    assert readings["job.slurm"].tables["mesh"] == mesh


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("torchtitan", {"parallelism.fsdp_reshard_after_forward": "never"}),
        ("deepspeed", {"zero_optimization.stage": "2"}),
        ("transformers", {"fsdp_config.reshard_after_forward": "false"}),
    ],
)
def test_settings_differ_in_the_keys_that_a_user_would_change(name, changed):
    train = {"framework": name, "seq": 64, "global_batch": 8}
    spec = harness.load_spec({"model": LLAMA, "train": train, "mesh": {"devices_per_node": 4}})
    graph = harness.build_graph(spec)
    before, after = (
        TRAINERS[name].settings(Launch(spec, graph, Layout(4, zero=zero))) for zero in (3, 2)
    )
    assert dict(after.items() - before.items()) == changed
