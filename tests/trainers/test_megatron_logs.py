"""Reading Megatron's logs, YAML and golden values, and NeMo's logs."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.errors import InputError
from harness.tabular.saved import SavedFile
from harness.trainers.megatron.read import read

ARGUMENTS = {
    "accumulate_allreduce_grads_in_fp32": True,
    "add_bias_linear": False,
    "apply_rope_fusion": True,
    "attention_backend": "AttnBackend.auto",
    "attention_dropout": 0.0,
    "bf16": True,
    "config_logger_dir": "",
    "data_parallel_sharding_strategy": "optim_grads_params",
    "ddp_param_name_patterns_for_fp32_local_accumulation": [],
    "exp_avg_dtype": "torch.float32",
    "exp_avg_sq_dtype": "torch.float32",
    "ffn_hidden_size": 11008,
    "fp8": None,
    "fp8_recipe": "delayed",
    "global_batch_size": 64,
    "gradient_accumulation_fusion": False,
    "group_query_attention": False,
    "hidden_dropout": 0.0,
    "hidden_size": 4096,
    "layernorm_epsilon": 1e-06,
    "micro_batch_size": 2,
    "normalization": "RMSNorm",
    "num_attention_heads": 32,
    "num_experts": None,
    "num_layers": 32,
    "num_query_groups": 1,
    "pipeline_model_parallel_size": 1,
    "position_embedding_type": "rope",
    "recompute_granularity": "selective",
    "recompute_modules": ["core_attn", "layernorm"],
    "seq_length": 4096,
    "swiglu": True,
    "tensor_model_parallel_size": 1,
    "untie_embeddings_and_output_weights": True,
    "use_distributed_optimizer": True,
    "use_megatron_fsdp": False,
    "vocab_size": None,
    "world_size": 8,
}
LLAMA2_7B = 6_738_415_616  # its published count


def dump(**changed):
    rows = (
        f"  {key} {'.' * (48 - len(key))} {value}" for key, value in (ARGUMENTS | changed).items()
    )
    return [
        f"{'-' * 24} arguments {'-' * 24}",
        *rows,
        f"{'-' * 20} end of arguments {'-' * 21}",
        " > padded vocab (size: 31990) with 10 dummy tokens (new size: 32000)",
        " > number of parameters on (tensor, gtp_remat, pipeline) model parallel rank (0, 0, 0): "
        + str(LLAMA2_7B),
    ]


def iteration(step, ms, batch=64, skipped=0):
    return (
        f" [2026-01-02 03:04:05.678] iteration {step:8}/    1000 | consumed samples: {step * 64} "
        f"| elapsed time per iteration (ms): {ms} | global batch size: {batch:5} | loss scale: 1.0 "
        f"| number of skipped iterations: {skipped:3} | number of nan iterations:   0 |"
    )


def memory(rank, step, peak):
    return (
        f"[Rank {rank}] (after {step} iterations) memory (MB) | allocated: 10.5 | "
        f"max allocated: {peak} | reserved: 70000.00 | max reserved: 70000.00"
    )


STEPS = [
    *(iteration(1, 9000.0), memory(0, 1, 40000.0), memory(1, 1, 41000.0)),
    *(iteration(2, 2100.0), memory(0, 2, 61440.0), memory(1, 2, 51200.0)),
    *(iteration(3, 500.0, skipped=1), iteration(4, "2000.0/3400.0"), iteration(5, 2400.0)),
]
NEMO = {
    "trainer": {"devices": 4, "num_nodes": 2, "precision": "bf16-mixed", "max_steps": -1},
    "model": {
        "mcore_gpt": True,
        "micro_batch_size": 1,
        "global_batch_size": 64,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 4,
        "encoder_seq_length": 4096,
        "num_layers": 32,
        "hidden_size": 4096,
        "ffn_hidden_size": 11008,
        "num_attention_heads": 32,
        "num_query_groups": None,
        "override_vocab_size": 32000,
        "normalization": "rmsnorm",
        "bias": False,
        "activation": "fast-swiglu",
        "position_embedding_type": "rope",
        "share_embeddings_and_output_weights": False,
        "fp8": False,
        "fp8_hybrid": True,
        "optim": {
            "name": "distributed_fused_adam",
            "betas": [0.9, 0.95],
            "grad_sync_dtype": "bf16",
        },
    },
}
NEMO_LOG = [
    "GPU 0: NVIDIA H200 (UUID: GPU-0)",
    "    ************** Experiment configuration ***********",
    "[NeMo I 2026-01-02 03:04:05 nemo_logging:393] ",
    *(f"    {line}" for line in yaml.safe_dump(NEMO, sort_keys=False).splitlines()),
    "[NeMo I 2026-01-02 03:04:06 x:1] Padded vocab_size: 50304, original vocab_size: 1",
    f"[NeMo I 2026-01-02 03:04:07 x:1] Number of precise model parameters on device: {LLAMA2_7B}.",
    *(
        f"\rEpoch 0: | 1/9 [00:41<13:13, global_step={step:.3f}, train_step_timing in s={time:.2f}]"
        f"DLL 2026 - {step} global_step : {step}.0  train_step_timing in s : {time}  epoch : 0"
        for step, time in enumerate([9.0, 6.0, 5.0, 4.0, 4.0, 3.12341, 3.12345, 3.12349])
    ),
]


def reading_of(lines):
    text = lines if isinstance(lines, str) else "\n".join(lines) + "\n"
    return read(SavedFile(Path("run.log"), text.encode()))


def said(reading):
    return reading.tables, reading.devices, reading.observed, reading.unmodelled, reading.unknown


def test_a_log_gives_its_job_and_what_it_measured():
    reading = reading_of(dump() + STEPS)
    observed, spec = reading.observed, harness.load_spec(reading.tables)
    assert (observed.step_s, observed.peak_gib, observed.peak_kind) == (2.1, 60, "allocated")
    assert observed.params == harness.build_graph(spec).params == LLAMA2_7B
    assert (spec.model.eps, spec.train.grad_dtype, spec.train.matmul_dtype) == (1e-6, "fp32", None)
    assert (spec.plan.dp, spec.plan.zero, spec.plan.modules) == (
        [8],
        [1],
        ("layernorm", "core_attn"),
    )
    assert (reading.devices, "mesh" in reading.tables) == (8, False)
    assert reading.unmodelled == ("--no-gradient-accumulation-fusion",)


def test_arguments_and_iterations_each_read_alone():
    whole, first, last = map(reading_of, (dump() + STEPS, dump(), STEPS))
    assert (first.tables, first.observed.step_s) == (whole.tables, None)
    assert last.tables == {"train": {"framework": "megatron", "global_batch": 64}}
    assert last.observed.step_s == 2.1


def test_a_shards_parameters_are_not_the_models():
    assert reading_of(dump(tensor_model_parallel_size=2)).observed.params is None


def test_a_nemo_log_gives_its_job_and_its_step():
    reading = reading_of(NEMO_LOG)
    spec = harness.load_spec(reading.tables)
    assert reading.observed.step_s == 3.12345
    assert reading.observed.params == harness.build_graph(spec).params == LLAMA2_7B
    assert reading.tables["mesh"] == {"nodes": 2, "devices_per_node": 4, "device": "h200-sxm"}
    assert (spec.plan.dp, spec.plan.pp, spec.plan.vpp, spec.plan.zero) == ([4], [2], [4], [1])
    assert (spec.train.dtype, spec.train.grad_dtype, spec.train.matmul_dtype) == (
        "bf16",
        "bf16",
        None,
    )
    assert reading_of(yaml.safe_dump(NEMO)).tables["model"] == reading.tables["model"]


def test_nemo_2_gives_its_step():
    lines = [
        f"Training epoch 0, iteration {step}/9 | global_step: {step} | "
        f"train_step_timing in s: {9 if step < 5 else 1.5}"
        for step in range(7)
    ]
    assert reading_of(lines).observed.step_s == 1.5


@pytest.mark.parametrize("log", [dump() + STEPS, NEMO_LOG], ids=["megatron", "nemo"])
@settings(max_examples=25)
@given(
    prefix=st.sampled_from(["", " 3: ", "node-07: ", "host: ", "[default7]:", "0: [rank0]:"]),
    colour=st.sampled_from(["{}", "\x1b[32m{}\x1b[0m"]),
    copies=st.integers(1, 3),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    noisy=st.sets(st.integers(0, 50), max_size=5),
)
def test_a_launchers_log_reads_as_a_clean_one(log, prefix, colour, copies, ending, encoding, noisy):
    lines = []
    for number, line in enumerate(log):
        lines += [prefix + colour.format(line)] * copies
        lines += [f"{prefix}[NeMo W 03:04 x:1] NCCL INFO Connected"] * (number in noisy)
    data = ending.join([*lines, ""]).encode(encoding)
    assert said(read(SavedFile(Path("run.log"), data))) == said(reading_of(log))


@pytest.mark.parametrize("between", ["", "[rank1]:", "[rank1]: NCCL INFO Connected"])
@pytest.mark.parametrize("start", [0, 1])
def test_two_ranks_may_share_a_line(between, start):
    log = dump() + STEPS
    pairs = [between.join(log[at : at + 2]) for at in range(start, len(log), 2)]
    assert said(reading_of(log[:start] + pairs)) == said(reading_of(log))


def test_of_several_runs_the_last_is_read():
    earlier = [*dump(micro_batch_size=1), *(iteration(step, 7000.0) for step in range(1, 20))]
    reading = reading_of(earlier + dump() + STEPS)
    assert said(reading) == said(reading_of(dump() + STEPS))
    assert "The last is read" in reading.notes[0]


def test_a_growing_batch_is_timed_at_its_last_size():
    steps = [iteration(step, 100.0 * batch, batch) for step, batch in enumerate([8] * 5 + [16] * 2)]
    reading = reading_of(dump() + steps)
    assert (reading.observed.step_s, reading.tables["train"]["global_batch"]) == (1.6, 16)


def test_a_line_that_is_cut_gives_no_time():
    cut = iteration(3, 2345.6).partition("45.6")[0]
    assert reading_of("\n".join([*STEPS[:4], cut])).observed.step_s == 2.1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["starting", *dump()[:30]], "run.log:2: the log ends within Megatron's arguments"),
        (dump()[20:] + STEPS, "the log begins within Megatron's arguments"),
        (dump()[20:36], "within Megatron's arguments"),
        (dump(num_layers="many"), "run.log:26: --num-layers is 'many'"),
        (NEMO_LOG[:22], "run.log:2: the log ends within NeMo's configuration"),
        ("--num-layers: 2\n--hidden-size: [4\n", "run.log:3: this is not valid YAML"),
        ('{"iteration-time": {"values": {"1": 2.', "not valid JSON"),
        ('{"iteration-time": {"values": {"1": "soon"}}}', "do not each have numbers"),
    ],
    ids=range(8),
)
def test_a_cut_or_faulty_file_is_refused(lines, message):
    with pytest.raises(InputError) as refused:
        reading_of(lines)
    assert message in str(refused.value)


def test_flags_as_yaml_read_as_a_script():
    script = """python pretrain_gpt.py --num-layers 4 --hidden-size 64 --num-attention-heads 4
    --seq-length 32 --micro-batch-size 2 --bf16 --norm-epsilon 1e-6 --vocab-size 256 --my-flag
    --recompute-granularity selective --recompute-modules mlp layernorm --save $DIR"""
    text = """
    ENV_VARS: {LAYERS: 4}
    MODEL_ARGS:
      --num-layers: ${LAYERS}
      --hidden-size: 64  # a comment
      --num-attention-heads: ${HEADS:-4}
      --seq-length: "32"
      --micro-batch-size: 2
      --bf16: true
      --swiglu: false
      --norm-epsilon: 1e-6
      --vocab-size: 256
      --my-flag: true
      --recompute-granularity: selective
      --recompute-modules: [mlp, layernorm]
      --save: ${DIR}
    """
    assert said(reading_of(text)) == said(reading_of(script.replace("\n", " ")))
    assert reading_of(text).unmodelled == ("--my-flag",)
    unset = reading_of(text.replace("64", "${WIDTH}"))
    assert unset.unknown["model.hidden"] == "${WIDTH} is not set"


def test_golden_values_give_the_step_and_the_peak():
    times = {"1": "nan", "2": 9.0, "4": 1.5, "10": 1.25, "6": 1.0}
    peaks = {"1": 2**30, "2": 3 * 2**30}
    metrics = {"iteration-time": {"values": times}, "mem-max-allocated-bytes": {"values": peaks}}
    observed = reading_of(json.dumps(metrics, sort_keys=True)).observed
    assert (observed.step_s, observed.peak_gib, observed.peak_kind) == (1.25, 3, "allocated")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[titan] step:  4  loss: 12.0  memory: 47.71GiB(34.12%)  tps: 51,652  mfu: 10.08%",
        '{"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}',
        '{"global_step": 3, "log_history": [{"loss": 1.0}]}',
        "[training]\nseq_len = 8\n[parallelism]\ntensor_parallel_degree = 2\n",
        'import argparse\nadd("--num-layers")\nadd("--hidden-size")\n',
        "num_layers: 2\nhidden_size: 8\ntrain_micro_batch_size_per_gpu: 1\n",
        "----- arguments -----\n  train_batch_size ............. 8\n",
        "grep 'train_step_timing in s' log",
        "torchrun train.py --model_name_or_path x --per_device_train_batch_size 1",
    ],
)
def test_other_trainers_files_are_not_taken(text):
    assert reading_of(text) is None
