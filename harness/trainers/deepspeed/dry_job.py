"""What `script_dry.py` needs beside DeepSpeed's JSON: a transformers config, and the recipe."""

from collections.abc import Iterator
from typing import Any

from harness.errors import InputError
from harness.trainers.hf_model import UNKNOWN, is_known, transformers_config
from harness.trainers.launch import Launch


def dry_job(launch: Launch) -> dict[str, Any]:
    if reasons := "; ".join(_obstacles(launch)):
        raise InputError(
            f"DeepSpeed's JSON describes no model, and no script is shipped for {reasons}.\n"
            "  Run your own script under `harness dry-run`."
        )
    train, lora = launch.train, launch.train.lora
    return {
        "model": transformers_config(launch) | {"use_cache": False},
        "seq": launch.graph.seq,
        "dtype": {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[train.dtype],
        "attention": "eager" if train.attention == "unfused" else "sdpa",
        "recompute": launch.layout.recompute != "none",
        "lora": lora and {"r": lora.rank, "target_modules": lora.targets or "all-linear"},
        "compiled": train.compiled,
    }


def needs_cpu_adam(launch: Launch) -> bool:
    """Whether no optimizer of torch's can stand in for DeepSpeedCPUAdam, which must be compiled."""
    return launch.train.offload != "none" and launch.train.optimizer_state == "bf16"


def _obstacles(launch: Launch) -> Iterator[str]:
    train = launch.train
    if not is_known(launch):
        yield UNKNOWN
    unscripted = {
        "a pipeline": launch.layout.pp > 1,
        "ep, whose all-to-alls take their sizes from computed values": launch.layout.ep > 1,
        "train.frozen": train.frozen,
        "train.base_dtype": train.base_dtype not in (None, train.dtype),
        "train.loss": train.loss == "fused",
        "train.doc_len": train.doc_len,
        "train.optimizer": train.optimizer == "adamw_8bit",
        "an offloaded bf16 optimizer state": needs_cpu_adam(launch),
    }
    yield from (what for what, used in unscripted.items() if used)
