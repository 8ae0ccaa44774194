"""torchtitan's TOML, DeepSpeed's JSON and Trainer's state, as people write and save them."""

import json
import re
from pathlib import Path

import pytest

import harness
from harness.errors import InputError
from harness.layout.layout import Layout
from harness.layout.stated import completed, stated_layout
from harness.tabular.saved import SavedFile
from harness.trainers import TRAINERS
from harness.trainers.launch import Launch
from harness.trainers.readers import reading_of
from support import small_llama

TOML = """\
# Llama 3 on our cluster
[job]
dump_folder = "./outputs"
description = "Llama 3 8B training"

[metrics]
log_freq = 10

[model]
name = "llama3"
flavor = "8B"
# converters = ["float8"]

[optimizer]
lr = 3e-4

[training]
local_batch_size = 2
seq_len = 8192
dataset = "c4"

[activation_checkpoint]
mode = "selective"  # ["none", "selective", "full"]
selective_ac_option = "op"
early_stop = true

[quantize.linear.float8]
enable_fsdp_float8_all_gather = false
filter_fqns = ["output"]

[parallelism]
"""
JSON = """\
{
  // from the tutorial
  "train_batch_size": 64,
  "train_micro_batch_size_per_gpu": 2,
  "gradient_accumulation_steps": 4,
  "fp16": {"enabled": true, "loss_scale": 0, "hysteresis": 2},
  "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "betas": [0.9, 0.95]}},
  "tensorboard": {"output_path": "s3://logs/#1,}"},
  "zero_optimization": {
    "stage": 2,
    "reduce_bucket_size": 5e8,
  },
}
"""
AUTO = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
MICRO, STEPS = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
CPU = {"device": "cpu", "pin_memory": True}


def read(text, encoding="utf-8"):
    text = text if isinstance(text, str) else json.dumps(text, indent=2)
    return reading_of(SavedFile(Path("file"), text.encode(encoding)))


def stated(reading, devices=None):
    """By dotted key, with what follows from the number of devices."""
    layers = (reading.given_devices(devices) if devices else {}, reading.tables)
    return {f"{n}.{key}": t[n][key] for t in layers for n in t for key in t[n]}


def assert_states(reading, devices, wanted):
    found = stated(reading, devices)
    assert {key: found.get(key) for key in wanted} == wanted


def test_a_toml_gives_a_spec_of_its_flavor_and_its_layout():
    reading = read(TOML + "data_parallel_replicate_degree = 2\ntensor_parallel_degree = 2\n")
    assert (reading.devices, reading.unmodelled, reading.unknown) == (None, (), {})
    assert "mesh" not in reading.tables
    tables = {
        name: reading.given_devices(32).get(name, {}) | t for name, t in reading.tables.items()
    }
    spec = harness.load_spec(tables | {"mesh": {"device": "h100", "nodes": 4}})
    graph = harness.build_graph(spec)
    assert (graph.batch, graph.seq, graph.sizes["ffn"]) == (32, 8192, 14336)
    assert completed(spec, graph, stated_layout(spec)) == Layout(
        16, 2, zero=3, zero_group=8, sp=True, recompute="selective", micro_batch=2
    )


def test_absent_keys_have_torchtitans_defaults():
    wanted = {"model.layers": 6, "train.seq": 2048, "train.global_batch": 32, "plan.zero": 3}
    wanted |= {"plan.recompute": "full", "plan.recompute_layers": 3, "train.tokens": None}
    assert_states(reading := read("[job]\n"), 4, wanted)
    assert reading.unmodelled == ("activation_checkpoint.early_stop = false",)


def test_recompute_of_every_third_layer_is_shown_as_the_keys_that_gave_it():
    reading = read('[activation_checkpoint]\nselective_ac_option = "3"\n')
    spec = harness.load_spec(reading.tables | {"mesh": {"device": "h100"}})
    launch = Launch(spec, harness.build_graph(spec), stated_layout(spec))
    settings = TRAINERS["torchtitan"].settings(launch)
    assert launch.layout.recompute_layers == 2
    assert settings["activation_checkpoint.mode"] == "selective"
    assert settings["activation_checkpoint.selective_ac_option"] == "3"


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ("data_parallel_replicate_degree = 8", {"plan.zero": 0, "plan.zero_group": None}),
        ('fsdp_reshard_after_forward = "never"', {"plan.zero": 2}),
        ("data_parallel_shard_degree = 1\ncontext_parallel_degree = 8", {"plan.zero": 3}),
        (
            "pipeline_parallel_degree = 4",
            {"plan.zero": 2, "plan.micro_batch": 1, "plan.stage_layers": [8, 9, 8, 7]},
        ),
        (
            'pipeline_parallel_degree = 2\npipeline_parallel_schedule = "interleaved1f1b"',
            {"plan.schedule": "interleaved", "plan.vpp": 2, "train.global_batch": 8},
        ),
        (
            'pipeline_parallel_degree = 2\npipeline_parallel_schedule = "Interleaved1F1B"\n'
            "pipeline_parallel_layers_per_stage = 6",
            {"plan.vpp": 3, "plan.stage_layers": [5, 6, 6, 6, 5, 4]},
        ),
    ],
)
def test_a_layout_on_eight_devices(keys, wanted):
    assert_states(read(TOML + keys), 8, wanted)


def test_keys_are_read_under_their_older_names():
    text = (
        '[model]\nflavor = "70B"\nconverters = "float8"\n'
        "[training]\nbatch_size = 4\ntensor_parallel_degree = 8\ncompile = true\n"
        '[experimental]\ncontext_parallel_degree = 2\n[float8]\nrecipe_name = "rowwise"\n'
    )
    wanted = {"plan.micro_batch": 4, "plan.tp": 8, "plan.cp": 2, "train.global_batch": 16}
    assert_states(read(text), 64, wanted | {"train.compiled": True, "train.fp8_recipe": "rowwise"})


@pytest.mark.parametrize(
    ("keys", "listed"),
    [
        ("disable_loss_parallel = false", []),
        ("disable_loss_parallel = true", ["parallelism.disable_loss_parallel = true"]),
        ("tensor_paralel_degree = 2", ["parallelism.tensor_paralel_degree = 2"]),
        (
            'pipeline_parallel_degree = 2\npipeline_parallel_schedule = "DualPipeV"',
            ['parallelism.pipeline_parallel_schedule = "DualPipeV"'],
        ),
    ],
)
def test_what_is_not_modelled_is_listed(keys, listed):
    assert list(read(TOML + keys).unmodelled) == listed


def test_a_pipeline_under_accumulation_is_noted():
    text = (
        TOML.replace("seq_len", "global_batch_size = 64\nseq_len")
        + "pipeline_parallel_degree = 2\n"
    )
    assert "drains" in " ".join(read(text + "data_parallel_shard_degree = 4").notes)
    assert read(text + "data_parallel_shard_degree = 32").notes == ()


@pytest.mark.parametrize(
    ("name", "flavor", "why"), [("llama4", "17bx16e", "17bx16e"), ("llama3", "custom", "-0.2.py")]
)
def test_a_model_is_never_made_up(name, flavor, why):
    reading = read(f'[model]\nname = "{name}"\nflavor = "{flavor}"\n')
    assert "model" not in reading.tables
    assert why in reading.unknown["model"]
    assert "selective_ac_option" in reading.unknown["plan.recompute_layers"]


def test_deepspeeds_json_may_have_comments_and_trailing_commas():
    reading = read(JSON)
    wanted = {"train.global_batch": 64, "plan.micro_batch": 2, "plan.dp": 8, "plan.zero": 2}
    wanted |= {"train.dtype": "fp16", "train.optimizer": "adamw", "train.overlap": "none"}
    assert_states(reading, None, wanted)
    assert (reading.devices, reading.unmodelled, "model" in reading.tables) == (8, (), False)


@pytest.mark.parametrize(
    ("config", "batch", "micro"),
    [
        ({"train_batch_size": 64}, 64, 8),
        ({"train_batch_size": 64, STEPS: 4}, 64, 2),
        ({"train_batch_size": 64, MICRO: 2}, 64, 2),
        ({MICRO: 2}, 16, 2),
        ({MICRO: 2, STEPS: 3, "train_batch_size": "auto"}, 48, 2),
        ({MICRO: 2, STEPS: 3, "tensor_parallel": {"autotp_size": 2}}, 24, 2),
        ({"train_batch_size": 64, "tensor_parallel": {"autotp_size": 2}}, 32, 8),
        ({MICRO: 2, STEPS: "auto", "train_batch_size": "auto"}, None, 2),
        (AUTO, None, None),
    ],
)
def test_deepspeeds_batch_on_eight_devices(config, batch, micro):
    assert_states(
        reading := read(config), 8, {"train.global_batch": batch, "plan.micro_batch": micro}
    )
    assert reading.devices is None
    assert ("train.global_batch" in reading.unknown) == (batch is None)


@pytest.mark.parametrize(
    ("zero", "wanted", "listed"),
    [
        ({}, {"plan.zero": 0, "train.dtype": "fp32", "train.optimizer": None}, []),
        (
            {"stage": 3, "zero_hpz_partition_size": 8},
            {"plan.zero_group": 8, "train.overlap": "dp"},
            [],
        ),
        (
            {"stage": 2, "offload_optimizer": CPU, "offload_param": CPU},
            {"train.offload": "optimizer"},
            [],
        ),
        (
            {"stage": 3, "offload_optimizer": CPU, "offload_param": CPU},
            {"train.offload": "weights"},
            [],
        ),
        ({"stage": 3, "offload_optimizer": {"device": "none"}}, {"train.offload": "none"}, []),
        (
            {"stage": 3, "offload_optimizer": CPU | {"device": "nvme"}},
            {"train.offload": "optimizer"},
            ['offload_optimizer.device = "nvme"'],
        ),
        (
            {"stage": 2, "reduce_bucket_size": "auto", "zenflow": {"topk_ratio": 0.1}},
            {"plan.zero": 2},
            ['reduce_bucket_size = "auto"', "zenflow.topk_ratio = 0.1"],
        ),
    ],
)
def test_deepspeeds_zero(zero, wanted, listed):
    assert_states(reading := read({MICRO: 1, "zero_optimization": zero}), None, wanted)
    assert list(reading.unmodelled) == [f"zero_optimization.{key}" for key in listed]


@pytest.mark.parametrize(("fp16", "dtype"), [("auto", None), (False, None), (True, "fp16")])
def test_auto_is_unknown(fp16, dtype):
    reading = read(AUTO | {"bf16": {"enabled": "auto"}, "fp16": {"enabled": fp16}})
    assert_states(reading, 8, {"train.dtype": dtype})
    assert reading.unknown.get("train.dtype") == (None if dtype else 'bf16.enabled is "auto"')


def state(history, **more):
    return {
        "global_step": 100,
        "log_history": history,
        "max_steps": 100,
        "train_batch_size": 4,
    } | more


def closing(runtime, samples, steps, step=100):
    """With its rates rounded, as Trainer's are."""
    rates = {"train_samples_per_second": samples, "train_steps_per_second": steps}
    rates = {key: round(count / runtime, 3) for key, count in rates.items()}
    return {"step": step, "train_runtime": runtime} | rates


@pytest.mark.parametrize(
    ("saved", "step_s", "batch"),
    [
        (state([{"step": 100, "loss": 1.0}]), None, None),
        (state([closing(250, 3200, 100)]), 2.5, 32),
        (state([closing(41_237, 102_400, 100)]), 412.37, 1024),  # 0.002 steps a second
        (state([closing(100, 1280, 40)]), 2.5, 32),  # resumed at step 60
        (state([closing(125, 3200, 100, step=50)]), 2.5, 32),  # stopped, with rates of all 100
        (state([closing(250, 3180, 100)], epoch=1.0), 2.5, 32),  # with a short last batch
    ],
)
def test_trainers_state_gives_the_mean_step(saved, step_s, batch):
    reading = read(saved)
    assert reading.observed.step_s == pytest.approx(step_s)
    assert_states(reading, None, {"train.global_batch": batch, "plan.micro_batch": 4})
    assert "train_runtime" in reading.notes[0]


def test_short_epochs_leave_the_batch_until_the_devices_are_known():
    reading = read(state([closing(250, 990 * 25, 100)], epoch=25.0))  # 990 samples in 4 batches
    assert [stated(reading, n).get("train.global_batch") for n in (None, 8)] == [None, 256]


def test_running_times_leave_out_warm_up_and_evaluation():
    times = {10: 60.0, 20: 80.0, 30: 130.0, 40: 180.0}
    logs = [{"step": step, "loss": 1.0, "train_runtime": time} for step, time in times.items()]
    evaluations = [{"step": step, "eval_loss": 1.0} for step in (20, 30)]
    history = sorted(logs + evaluations, key=lambda entry: entry["step"])
    assert read(state([*history, closing(200, 1280, 40, step=40)])).observed.step_s == 2.0


def script():
    spec = harness.load_spec(small_llama(train={"framework": "transformers"}))
    return TRAINERS["transformers"].write(Launch(spec, harness.build_graph(spec), Layout()), [])


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (TOML[: TOML.index('c4"')], "file:20: not valid TOML"),
        (TOML.replace("8192", '"8k"'), 'file:19: training.seq_len: "8k" is not valid'),
        (TOML + "tensor_parallel_degree = 0", "file:32: parallelism.tensor_parallel_degree: 0 is"),
        (JSON[: JSON.index('"stage"')], "file:10: not valid JSON"),
        (JSON.replace('"stage": 2', '"stage": 4'), "file:10: zero_optimization.stage: 4 is not"),
        (JSON.replace("64", "60"), "file:3: train_batch_size: 60 is no multiple"),
        (json.dumps(state([{"step": 1}]), indent=2)[:60], "file:5: not valid JSON"),
        (state([{"train_runtime": "long"}]), 'file:5: log_history.train_runtime: "long" is not'),
    ],
)
def test_a_wrong_file_gets_an_error_on_its_line(text, error):
    with pytest.raises(InputError, match=f"^{re.escape(error)}"):
        read(text)


def test_a_script_is_never_run():
    text = script()
    with pytest.raises(InputError, match="more than plain values"):
        read(text.replace("'seq': 32", "'seq': open('ran', 'w')"))
    assert not Path("ran").exists()
    with pytest.raises(InputError, match=r"file:\d+: not valid Python"):
        read(text[: text.index("'seq'")])


@pytest.mark.parametrize("text", [TOML, JSON, json.dumps(state([closing(250, 3200, 100)]))])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_or_a_chat_reads_the_same(text, encoding):
    assert stated(read(f"```text\n{text}\n```\n", encoding), 8) == stated(read(text), 8)
    assert stated(read(text.replace("\n", "\r\n"), encoding), 8) == stated(read(text), 8)


@pytest.mark.parametrize(
    "text",
    [
        "",
        '[model]\nname = "Llama"\nfamily = "llama"\n[train]\nframework = "torchtitan"\n',
        "[tool.ruff]\nline-length = 100\n",
        "Set this:\n\n[parallelism]\ntensor_parallel_degree = 2\n",
        {"model_type": "llama", "num_hidden_layers": 2},
        {"traceEvents": [], "train_batch_size": 8},
        {"export": {"train_batch_size": 8, "text": JSON}},
        "{'loss': 1.2, 'epoch': 0.1}\n" + JSON,
        "import torchtitan\nJOB = 3\n",
        "request tps: 1,200\n",
    ],
)
def test_other_files_are_left_alone(text):
    assert read(text) is None
