"""torchtitan's log. The lines of 0.2.2 and 0.4 are in the form that they print on the dry GPU."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import InputError
from harness.tabular.saved import SavedFile
from harness.trainers.readers import reading_of
from harness.trainers.reading import Observed

ARGUMENTS = {"dim": 512, "n_layers": 4, "n_heads": 8, "n_kv_heads": 4, "vocab_size": 4096}
ARGUMENTS |= {"multiple_of": 1000, "ffn_dim_multiplier": 0.48828125, "norm_eps": 1e-6}
MESH = "Building device mesh with parallelism: pp=2, dp_replicate=1, dp_shard=2, cp=1, tp=2, ep=1"
SHARED = [
    "CUDA capacity: NVIDIA H100 80GB HBM3 with 79.18GiB memory",
    "PP rank 1 is building stage_idx 1 with modules ['layers.3', 'norm', 'output']",
    "Applied FSDP to the model",
    "Using pipeline schedule 1F1B with 4 microbatches and 2 stages.",
]
START_0_2 = [
    "Starting job: spec",
    f"{MESH}, etp=1",
    f"Building llama3 customwith {json.dumps(ARGUMENTS, indent=2)}",
    "\x1b[34mModel llama3 custom \x1b[31msize: 13,488,640 total parameters\x1b[39m",
    "Applied full activation checkpointing to the model",
    *SHARED,
    "Trainer is initialized with local batch size 8, global batch size 16, gradient accumulation "
    "steps 1, sequence length 512, total steps 3 (warmup 200)",
    "Training starts at step 1",
]
START_0_4 = [
    MESH,
    "Applied FullActivationRematConfig to 1 transformer blocks. Save patterns: none",
    *SHARED,
    "Model Qwen3Model.Config size: 13,488,640 total parameters",
    "Trainer is initialized with 4096 tokens per DP rank, 8192 tokens per train step, gradient "
    "accumulation steps 1, maximum context length 512, total steps 3 (warmup 200)",
    "Training starts at step 1",
]
LAYOUT = {"dp": 2, "tp": 2, "pp": 2, "cp": 1, "ep": 1, "vpp": 1, "sp": True, "micro_batch": 2}
LAYOUT |= {"schedule": "1f1b", "recompute": "full"}
OBSERVED = Observed(0.5, 2048, 47.71, "reserved", 13_488_640)


def step(number, rate, memory=47.71, mfu="10.08%"):
    return (
        f"\x1b[31mstep: {number:2}  \x1b[32mloss: -1.00000  \x1b[38;2;180;60;0mgrad_norm:  0.7449  "
        f"\x1b[38;2;54;234;195mmemory: {memory:5.2f}GiB(34.12%)  \x1b[34mtps: {rate:,}  "
        f"\x1b[36mtflops: 99.65  \x1b[35mmfu: {mfu}\x1b[39m"
    )


# The first is the warm-up, and one saves a checkpoint.
STEPS = [
    step(1, 9, 60),
    step(10, 2048, 40),
    step(20, 700),
    step(30, 2048),
    step(40, 2050),
    step(50, 2048),
]


def lines_of(messages):
    text = "".join(f"[titan] 2026-01-16 02:41:28,956 - root - INFO - {m}\n" for m in messages)
    return text.splitlines(True)


def read(lines):
    return reading_of(SavedFile(Path("log"), "".join(lines).encode()))


def test_0_2():
    reading = read(lines_of([*START_0_2, *STEPS, "validate " + step(50, 9000, 70)]))
    assert (reading.observed, reading.devices, reading.unmodelled) == (OBSERVED, 8, ())
    assert reading.tables["plan"] == LAYOUT | {"stage_layers": [3, 1]}
    assert reading.tables["mesh"] == {"device": "h100-sxm-80gb"}
    sizes = {"family": "llama", "layers": 4, "kv_heads": 4, "head_dim": 64, "ffn": 1000}
    assert sizes.items() <= reading.tables["model"].items()


def test_0_4_has_no_sizes():
    reading = read(lines_of([*START_0_4, step(1, 9), step(2, 2048, mfu="N/A")]))
    assert (reading.observed, reading.tables["plan"]) == (OBSERVED, LAYOUT)
    assert "model" in reading.unknown.keys() - reading.tables.keys()


def test_an_older_log():
    messages = [
        "Building 2-D device mesh with ['dp_shard', 'tp'], [12, 2]",
        "GPU capacity: NVIDIA A100-SXM4-80GB (3) with 79.15GiB memory",
        "Building llama3 8B with ModelArgs(dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, "
        "vocab_size=128000, multiple_of=1024, ffn_dim_multiplier=1.3, norm_type='rmsnorm')",
        "Float8 training active",
        "Compiling each TransformerBlock with torch.compile",
        "Training starts at step 501, with local batch size 1, global batch size 12, sequence "
        "length 8192, total steps 1000 (warmup 200)",
        "step: 510  loss:  3.4370  memory: 68.57GiB(86.69%)  tps: 812  mfu: 4.73%",
        "step: 520  loss:  3.4370  memory: 68.57GiB(86.69%)  tps: 4,096  mfu: 39.73%",
    ]
    reading = read(line.removeprefix("[titan] ") for line in lines_of(messages))
    model, train, mesh, plan = map(reading.tables.get, ("model", "train", "mesh", "plan"))
    assert (reading.devices, reading.observed.step_s, mesh["device"]) == (24, 1, "a100-sxm-80gb")
    assert (model["ffn"], model["vocab"], plan["dp"], plan["recompute"]) == (
        14336,
        128000,
        12,
        "none",
    )
    assert (train["compiled"], train["matmul_dtype"]) == (True, "fp8")


def test_steps_alone_state_no_layout():
    reading = read(lines_of([step(1990, 6785)]))
    assert reading.observed == Observed(None, 6785, 47.71, "reserved")
    assert (reading.tables.keys(), reading.devices) == ({"train"}, None)


def test_what_the_log_cannot_tell_is_left_for_a_toml_to_override():
    start = [line.replace("Applied full", "Applied selective") for line in START_0_2]
    reading = read(lines_of(start))
    assumed = {key: value for key, (value, _) in reading.assumed.items()}
    assert assumed == {"plan.zero": 2, "plan.recompute": "selective"}
    assert not {"zero", "recompute"} & reading.tables["plan"].keys()
    assert (reading.observed.step_s, len(reading.notes)) == (None, 1)


def test_a_printed_config_tells_it():
    config = {
        "job": {"print_config": True},
        "training": {"local_batch_size": 8, "seq_len": 512, "global_batch_size": -1},
        "parallelism": {"data_parallel_shard_degree": -1, "fsdp_reshard_after_forward": "always"},
        "validation": {"seq_len": 2048, "dataset_path": None},
    }
    printed = f"Running with configs: {json.dumps(config, indent=2)}"
    reading = read(f"3: {line}" for line in lines_of([printed, *START_0_2, *STEPS]))
    assert (reading.tables["plan"]["zero"], reading.observed) == (3, OBSERVED)


def test_of_several_runs_the_last_that_trained_is_read():
    earlier = [line.replace("dp_shard=2", "dp_shard=4") for line in START_0_2]
    failed = [*earlier, "Applied CPU Offloading to the model"]
    reading = read(lines_of([*earlier, step(70, 5), *failed, *START_0_2, *STEPS, *failed]))
    assert (reading.observed, reading.devices) == (OBSERVED, 8)
    assert reading.tables["train"]["offload"] == "none"


def test_the_tail_of_a_log_says_nothing_that_the_whole_does_not():
    lines = lines_of([*(m.replace("Applied full", "Applied selective") for m in START_0_2), *STEPS])
    whole = read(lines).tables
    for first in range(len(lines)):
        for name, table in read(lines[first:]).tables.items():
            assert table.items() <= whole[name].items()


def test_a_line_that_is_cut_short_is_not_a_step():
    cut = step(20, 2048)[: step(20, 2048).index(",048")]
    assert read(lines_of([*START_0_2, *STEPS[:2], cut])).observed.step_s == 0.5
    with pytest.raises(InputError, match="neither the job's layout nor a step"):
        read(lines_of(START_0_2[:1]))


@settings(max_examples=15)
@given(
    st.sampled_from(["", "{}: ", "node{}: ", "[rank{}]:", "[default{}]:", "{0}: [rank{0}]:"]),
    st.integers(1, 4),
    st.randoms(use_true_random=True),
)
def test_launchers_and_interleaved_ranks_change_nothing(prefix, ranks, random):
    mixed = []
    for part in (lines_of(START_0_2), lines_of(STEPS)):  # the ranks meet at the first step
        queues = [iter(part) for _ in range(ranks)]
        for rank in random.sample(list(range(ranks)) * len(part), ranks * len(part)):
            line = prefix.format(rank) + next(queues[rank])
            mixed.append(line.rstrip() if "step:" in line and random.random() < 0.3 else line)
    plain, reading = read(lines_of([*START_0_2, *STEPS])), read(mixed)
    assert (reading.tables, reading.observed) == (plain.tables, OBSERVED)
