"""A script for transformers' Trainer. Read from transformers 5.27, accelerate 1.16, PEFT 0.22."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.trainers.config_keys import as_settings, written
from harness.trainers.deepspeed import config as deepspeed
from harness.trainers.deepspeed.zero import zero_stage
from harness.trainers.hf_model import UNKNOWN, is_known, transformers_config
from harness.trainers.launch import Launch, filled_script, lacked_settings
from harness.trainers.transformers import keys

NAME, SUFFIX, LANGUAGE = "transformers' Trainer", ".py", "python"
REQUIRES = ("transformers", "accelerate")

_PARTS_OF_JOB = ("arguments", "sft", "lora", "quantization", "steps")  # None if a job has none


def lacks(launch: Launch) -> Iterator[str]:
    train = launch.train
    if not is_known(launch):
        yield f"it cannot build {UNKNOWN}"
    if train.optimizer not in keys.OPTIMIZERS:
        yield f"it has no {train.optimizer} (train.optimizer)"
    if keys.base_dtype(launch) not in (train.dtype, "nf4"):
        yield f"its script quantises to nf4, not {keys.base_dtype(launch)} (train.base_dtype)"
    elif keys.base_dtype(launch) == "nf4" and launch.graph.experts:
        yield "bitsandbytes quantises nn.Linear, which its experts are not (train.base_dtype)"
    if train.lora and launch.graph.experts and not train.lora.targets:
        yield "PEFT's all-linear leaves out its experts, so name train.lora.targets"
    unscripted = {
        "matmul_dtype": train.matmul_dtype,
        "frozen": train.frozen,
        "doc_len": train.doc_len,
        "offload_layers": train.offload_layers,
    }
    yield from (f"its script has no train.{key}" for key, used in unscripted.items() if used)
    yield from lacked_settings(launch, "transformers")
    if keys.on_deepspeed(launch):
        yield from (f"on DeepSpeed, {reason}" for reason in deepspeed.lacks(launch))
        if deepspeed.needs_cpu_adam(launch):
            yield "its script has no DeepSpeedCPUAdam, to offload a bf16 train.optimizer_state"
        return
    if train.optimizer_state == "bf16_moments":
        yield "it keeps bf16 moments only without an fp32 master (train.optimizer_state)"
    if train.dtype == "fp16" and train.optimizer_state == "bf16":
        yield 'it scales an fp16 loss only for fp32 weights (train.optimizer_state = "fp32")'
    if train.offload == "optimizer":
        yield 'FSDP offloads the optimizer only with the weights (train.offload = "weights")'


def refusals(launch: Launch) -> Iterator[str]:
    if keys.on_deepspeed(launch):
        yield from (f"on DeepSpeed {reason}" for reason in deepspeed.refusals(launch))
        if keys.base_dtype(launch) == "nf4" and zero_stage(launch.train, launch.layout) == 3:
            yield "loads a quantised model whole on each device under DeepSpeed's ZeRO-3"
        return
    on_fsdp = keys.on_fsdp(launch)
    if launch.train.offload != "none" and not (on_fsdp and launch.layout.zero == 3):
        yield (
            "offloads through FSDP only with zero = 3 on several devices, and otherwise needs "
            'train.zero_engine = "deepspeed"'
        )
    if launch.train.optimizer == "adamw_8bit" and on_fsdp:
        yield "has bitsandbytes' 8-bit AdamW only without FSDP"


def notes(launch: Launch) -> Iterator[str]:
    train = launch.train
    packages = ["transformers", "accelerate", "datasets"]
    packages += ["peft"] * bool(train.lora) + ["liger-kernel"] * keys.uses_liger(launch)
    packages += ["bitsandbytes"] * (
        keys.base_dtype(launch) == "nf4" or train.optimizer == "adamw_8bit"
    )
    packages += ["deepspeed"] * keys.on_deepspeed(launch)
    yield f"It needs: pip install {' '.join(packages)}"
    yield f"Start it with {launch.torchrun}, and give it --model and --data."
    if keys.optimizer(launch) == "adamw_torch" and not train.lora:
        yield "train.fused_optimizer = true saves the copy of a moment that adamw_torch makes."


def write(launch: Launch, header: Sequence[str]) -> str:
    job: dict[str, Any] = dict.fromkeys(_PARTS_OF_JOB) | written(keys.KEYS, launch)
    job["sft"] = _sft_changes(launch, job["arguments"])
    job["config"] = transformers_config(launch)
    return filled_script(Path(__file__).with_name("script.py"), job, header)


def settings(launch: Launch) -> dict[str, str]:
    """Each of the script's TrainingArguments and its other settings, with its value as text."""
    job = written(keys.KEYS, launch)
    return as_settings(job.pop("arguments") | job)


def dry_command(launch: Launch, config: Path, folder: Path) -> list[str]:
    if keys.on_deepspeed(launch) and not find_spec("deepspeed"):
        raise InputError(
            "--dry runs this job on DeepSpeed, and deepspeed cannot be imported here.\n"
            "  Install it beside harness."
        )
    return [str(config), "--out", str(folder / "trained"), "--steps", "10"]


def _sft_changes(launch: Launch, arguments: dict[str, Any]) -> dict[str, Any]:
    """What TRL's SFTConfig needs on top of the arguments. Read from TRL 1.21."""
    # Its default packing masks attention by document, and leaves the rows short.
    changes = {"max_length": launch.graph.seq, "packing": True, "packing_strategy": "wrapped"}
    # It turns these on unless they are given.
    changes |= {key: False for key in ("bf16", "gradient_checkpointing") if key not in arguments}
    if liger := arguments.get("liger_kernel_config"):  # it has a chunked loss of its own
        changes["liger_kernel_config"] = liger | {"fused_linear_cross_entropy": False}
    return changes
