"""A script for transformers' Trainer. Read from transformers 5.27, accelerate 1.16, PEFT 0.22."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.trainers.deepspeed import config as deepspeed
from harness.trainers.hf_model import UNKNOWN, is_known, transformers_config
from harness.trainers.launch import Launch, filled_script, lacked_settings

NAME, SUFFIX, LANGUAGE = "transformers' Trainer", ".py", "python"
REQUIRES = ("transformers", "accelerate")

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_OPTIMIZERS = {"adamw": "adamw_torch", "adamw_8bit": "adamw_bnb_8bit", "sgd": "sgd"}


def lacks(launch: Launch) -> Iterator[str]:
    train = launch.train
    if not is_known(launch):
        yield f"it cannot build {UNKNOWN}"
    if train.optimizer not in _OPTIMIZERS:
        yield f"it has no {train.optimizer} (train.optimizer)"
    if _base_dtype(launch) not in (train.dtype, "nf4"):
        yield f"its script quantises to nf4, not {_base_dtype(launch)} (train.base_dtype)"
    elif _base_dtype(launch) == "nf4" and launch.graph.experts:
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
    if _on_deepspeed(launch):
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
    if _on_deepspeed(launch):
        yield from (f"on DeepSpeed {reason}" for reason in deepspeed.refusals(launch))
        if _base_dtype(launch) == "nf4" and deepspeed.zero_stage(launch.train, launch.layout) == 3:
            yield "loads a quantised model whole on each device under DeepSpeed's ZeRO-3"
        return
    on_fsdp = _on_fsdp(launch)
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
    packages += ["peft"] * bool(train.lora) + ["liger-kernel"] * _uses_liger(launch)
    packages += ["bitsandbytes"] * (_base_dtype(launch) == "nf4" or train.optimizer == "adamw_8bit")
    packages += ["deepspeed"] * _on_deepspeed(launch)
    yield f"It needs: pip install {' '.join(packages)}"
    yield f"Start it with {launch.torchrun}, and give it --model and --data."
    if _optimizer(launch) == "adamw_torch" and not train.lora:
        yield "train.fused_optimizer = true saves the copy of a moment that adamw_torch makes."


def write(launch: Launch, header: Sequence[str]) -> str:
    train, lora, dtype = launch.train, launch.train.lora, _DTYPES[launch.train.dtype]
    # DeepSpeed makes its own fp32 master of 16-bit weights.
    has_master = train.optimizer_state != "bf16" and not _on_deepspeed(launch)
    quantization = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": bool(train.double_quant),
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": dtype,  # FSDP shards only floating-point weights
    }
    arguments = _arguments(launch)
    job = {
        "arguments": arguments,
        "sft": _sft_changes(launch, arguments),
        "lora": lora
        and {
            "r": lora.rank,
            "lora_alpha": 2 * lora.rank,
            "target_modules": lora.targets or "all-linear",
        },
        "quantization": quantization if _base_dtype(launch) == "nf4" else None,
        "fp32_adapters": has_master,
        "dtype": "float32" if has_master and not lora else dtype,
        "attention": "eager" if train.attention == "unfused" else "sdpa",
        "seq": launch.graph.seq,
        "global_batch": launch.graph.batch,
        "steps": launch.steps,
        "config": transformers_config(launch),
    }
    return filled_script(Path(__file__).with_name("script.py"), job, header)


def dry_command(launch: Launch, config: Path, folder: Path) -> list[str]:
    if _on_deepspeed(launch) and not find_spec("deepspeed"):
        raise InputError(
            "--dry runs this job on DeepSpeed, and deepspeed cannot be imported here.\n"
            "  Install it beside harness."
        )
    return [str(config), "--out", str(folder / "trained"), "--steps", "10"]


def _arguments(launch: Launch) -> dict[str, Any]:
    train, layout = launch.train, launch.layout
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": layout.micro_batch,
        "gradient_accumulation_steps": layout.micro_batches(launch.graph),
        "optim": _optimizer(launch),
    }
    if train.dtype != "fp32" and (train.optimizer_state != "bf16" or _on_deepspeed(launch)):
        # Autocast, with which FSDP also makes an fp32 master. On DeepSpeed, the weights' dtype.
        arguments[train.dtype] = True
    if layout.recompute == "full":
        arguments["gradient_checkpointing"] = True
        arguments["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
    if _on_deepspeed(launch):
        arguments["deepspeed"] = _deepspeed_config(launch)
    elif _on_fsdp(launch):
        arguments["fsdp"] = True
        arguments["fsdp_config"] = {
            "version": 2,
            "reshard_after_forward": layout.zero == 3,
            "cpu_offload": train.offload == "weights",
        }
        if train.offload == "weights":  # the gradients' norm is then summed on the host
            arguments["ddp_backend"] = "cuda:nccl,cpu:gloo"
        # Under no_sync, FSDP would keep every gradient whole until the last micro-batch.
        accumulation = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        arguments["accelerator_config"] = accumulation
    elif layout.dp > 1:
        arguments["ddp_find_unused_parameters"] = False
    if _uses_liger(launch):
        layers = launch.spec.kernels == "triton"
        arguments["use_liger_kernel"] = True
        arguments["liger_kernel_config"] = dict.fromkeys(("rope", "rms_norm", "swiglu"), layers) | {
            "fused_linear_cross_entropy": train.loss == "fused",
            "cross_entropy": layers and train.loss != "fused",
        }
    if launch.spec.kernels == "compile":
        arguments["torch_compile"] = True
    return arguments


def _sft_changes(launch: Launch, arguments: dict[str, Any]) -> dict[str, Any]:
    """What TRL's SFTConfig needs on top of the arguments. Read from TRL 1.21."""
    # Its default packing masks attention by document, and leaves the rows short.
    changes = {"max_length": launch.graph.seq, "packing": True, "packing_strategy": "wrapped"}
    # It turns these on unless they are given.
    changes |= {key: False for key in ("bf16", "gradient_checkpointing") if key not in arguments}
    if liger := arguments.get("liger_kernel_config"):  # it has a chunked loss of its own
        changes["liger_kernel_config"] = liger | {"fused_linear_cross_entropy": False}
    return changes


def _deepspeed_config(launch: Launch) -> dict[str, Any]:
    """With Trainer's optimizer, since DeepSpeed's own must be compiled when the job starts."""
    config = deepspeed.settings(launch, own_optimizer=False)
    config["gradient_clipping"] = "auto"  # Trainer's max_grad_norm
    if deepspeed.zero_stage(launch.train, launch.layout) == 3:
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config


def _optimizer(launch: Launch) -> str:
    name = _OPTIMIZERS[launch.train.optimizer]
    is_fused = name == "adamw_torch" and launch.train.fused_optimizer is not False
    return "adamw_torch_fused" if is_fused else name


def _base_dtype(launch: Launch) -> str:
    from_checkpoint = launch.graph.assumed.get("train.base_dtype", launch.train.dtype)
    return launch.train.base_dtype or str(from_checkpoint)


def _on_deepspeed(launch: Launch) -> bool:
    """`lacks` is also asked of another trainer's spec, whose `on_deepspeed` is always false."""
    train = launch.train
    return launch.spec.on_deepspeed or (train.offload == "optimizer" and not train.zero_engine)


def _on_fsdp(launch: Launch) -> bool:
    return launch.layout.zero > 0 and launch.layout.dp > 1


def _uses_liger(launch: Launch) -> bool:
    return launch.spec.kernels == "triton" or launch.train.loss == "fused"
