"""The Python recipe of torchtitan 0.4: `script_0_4.py`, filled in with a job."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.trainers.launch import Launch, filled_script
from harness.trainers.torchtitan import model, parallelism


def lacks(launch: Launch) -> Iterator[str]:
    """What 0.2.2 runs, and 0.4 or its recipe does not."""
    if launch.train.matmul_dtype:
        is_mx = launch.train.fp8_recipe == "mxfp8"
        yield "the recipe has no MXFP8 converter" if is_mx else "its only FP8 is MXFP8"
    if parallelism.uses_deepep(launch):
        yield "the recipe has no DeepEP"
    if launch.graph.experts and launch.expert_tp > 1:
        yield "it cannot split an expert by tp"


def write(launch: Launch, header: Sequence[str]) -> str:
    train, layout, graph = launch.train, launch.layout, launch.graph
    training: dict[str, Any] = {
        "max_context_length": graph.seq,
        "num_tokens_per_microbatch_per_dp_rank": layout.micro_batch * graph.seq,
        "num_tokens_per_train_step": graph.batch * graph.seq,
        "dtype": "bfloat16" if train.optimizer_state == "bf16" else "float32",
        "mixed_precision_param": "float32" if train.dtype == "fp32" else "bfloat16",
        "enable_cpu_offload": train.offload != "none",
        "disable_cuda_graphs": True,  # the plan has no memory for their pool
    }
    if launch.steps:
        training["steps"] = launch.steps
    degrees = dict(parallelism.shared_keys(launch))
    if layout.pp > 1:
        degrees["num_pp_microbatches"] = layout.micro_batches(graph)
        modules = parallelism.stage_modules(launch, head="lm_head")
        degrees["pipeline_parallel_module_fqns_per_model_part"] = modules
    job = {
        "model": model.described(launch),
        "training": training,
        "parallelism": degrees,
        "recompute": layout.recompute,
        "forces_balance": train.routing == "balanced",
        "async_tp": parallelism.async_tp(launch),
        "compile_regions": train.kernels != "eager" or train.compiled,
    }
    return filled_script(Path(__file__).with_name("script_0_4.py"), job, header)
