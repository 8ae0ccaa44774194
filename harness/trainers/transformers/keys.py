"""The `JOB` of the exported script: its TrainingArguments, and how it loads the model."""

from collections.abc import Callable
from typing import Any, Literal

from harness.spec.fields import Size, dtype_name
from harness.trainers.config_keys import Config, Key, same_as, steps_key, written
from harness.trainers.deepspeed import keys as deepspeed
from harness.trainers.deepspeed.zero import zero_stage
from harness.trainers.launch import Launch

OPTIMIZERS = {"adamw": "adamw_torch", "adamw_8bit": "adamw_bnb_8bit", "sgd": "sgd"}
DEEPSPEED = "arguments.deepspeed"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_ATTENTION = {"eager": "unfused", "sdpa": None, "flash_attention_2": "flash2"}
_MICRO, _ACCUMULATION = (
    "arguments.per_device_train_batch_size",
    "arguments.gradient_accumulation_steps",
)
_FSDP, _LIGER = "arguments.fsdp_config", "arguments.liger_kernel_config"
_LIGER_LAYERS = ("rope", "rms_norm", "swiglu")


def optimizer(launch: Launch) -> str:
    name = OPTIMIZERS[launch.train.optimizer]
    is_fused = name == "adamw_torch" and launch.train.fused_optimizer is not False
    return "adamw_torch_fused" if is_fused else name


def base_dtype(launch: Launch) -> str:
    from_checkpoint = launch.graph.assumed.get("train.base_dtype", launch.train.dtype)
    return launch.train.base_dtype or str(from_checkpoint)


def on_deepspeed(launch: Launch) -> bool:
    """`lacks` is also asked of another trainer's spec, whose `on_deepspeed` is always false."""
    train = launch.train
    return launch.spec.on_deepspeed or (train.offload == "optimizer" and not train.zero_engine)


def on_fsdp(launch: Launch) -> bool:
    return launch.layout.zero > 0 and launch.layout.dp > 1


def uses_liger(launch: Launch) -> bool:
    return launch.spec.kernels == "triton" or launch.train.loss == "fused"


def _has_master(launch: Launch) -> bool:
    """DeepSpeed makes its own fp32 master of 16-bit weights."""
    return launch.train.optimizer_state != "bf16" and not on_deepspeed(launch)


def _is_on_fsdp(launch: Launch) -> bool:
    return on_fsdp(launch) and not on_deepspeed(launch)


def _deepspeed_config(launch: Launch) -> dict[str, Any] | None:
    """With Trainer's optimizer, since DeepSpeed's own must be compiled when the job starts."""
    if not on_deepspeed(launch):
        return None
    config = written(deepspeed.KEYS, launch)
    config |= deepspeed.FOR_A_CLIENTS_OPTIMIZER
    config.pop("optimizer", None)
    config["gradient_clipping"] = "auto"  # Trainer's max_grad_norm
    if zero_stage(launch.train, launch.layout) == 3:
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config


def _set_when(name: str, value: Any, when: Callable[[Launch], object]) -> Key:
    """A key that an export sets to one value or leaves out. No other value is modelled."""
    return Key(
        name,
        write=lambda launch: value if when(launch) else None,
        is_modelled=lambda config: config[name] in (None, value),
    )


def _autocast_key(dtype: str) -> Key:
    """Autocast, with which FSDP also makes an fp32 master. On DeepSpeed, the weights' dtype."""
    name = f"arguments.{dtype}"

    def write(launch: Launch) -> bool | None:
        is_used = _has_master(launch) or on_deepspeed(launch)
        return (is_used and launch.train.dtype == dtype) or None

    return Key(
        name, bool, False, write, {"train.dtype": lambda config: dtype if config[name] else None}
    )


def _liger_key(kernel: str, write: Callable[[Launch], bool], default: bool = True) -> Key:
    return Key(
        f"{_LIGER}.{kernel}",
        bool,
        default,
        lambda launch: write(launch) if uses_liger(launch) else None,
    )


def _has_liger(config: Config, kernel: str) -> bool:
    return bool(config["arguments.use_liger_kernel"] and config[f"{_LIGER}.{kernel}"])


def _read_optimizer(config: Config) -> str | None:
    name = config["arguments.optim"].removesuffix("_fused")
    return next((ours for ours, theirs in OPTIMIZERS.items() if theirs == name), None)


def _global_batch(config: Config) -> int | None:
    """Trainer's follows from its ranks. The script's own is what it was planned for."""
    batch = config.devices and config.devices * config[_MICRO] * config[_ACCUMULATION]
    return batch or config["global_batch"]


def _zero(config: Config) -> int | None:
    if config[DEEPSPEED]:
        return None
    return (3 if config[f"{_FSDP}.reshard_after_forward"] else 2) if config["arguments.fsdp"] else 0


def _lora(config: Config) -> dict[str, Any] | None:
    if not config["lora.r"]:
        return None
    targets = config["lora.target_modules"]
    return {"rank": config["lora.r"]} | ({} if targets == "all-linear" else {"targets": targets})


def _optimizer_state(config: Config) -> str | None:
    """DeepSpeed's own config says what state it keeps."""
    if config[DEEPSPEED]:
        return None
    if config["lora.r"] or config.spec("train.dtype") == "fp32":
        return "fp32" if config["fp32_adapters"] else "bf16"
    return "fp32" if config["dtype"] == "float32" else "bf16"


def _is_nf4(launch: Launch) -> bool:
    return base_dtype(launch) == "nf4"


def _nf4_key(name: str, write: Callable[[Launch], Any], **reads: Callable[[Config], Any]) -> Key:
    return Key(
        f"quantization.{name}",
        write=lambda launch: write(launch) if _is_nf4(launch) else None,
        reads={f"train.{key}": read for key, read in reads.items()},
    )


KEYS = (
    same_as(_MICRO, "plan.micro_batch", Size, 8),
    Key(_ACCUMULATION, Size, 1, lambda launch: launch.layout.micro_batches(launch.graph)),
    Key(
        "arguments.optim",
        str,
        "adamw_torch_fused",
        optimizer,
        {
            "train.optimizer": _read_optimizer,
            "train.fused_optimizer": lambda config: {
                "adamw_torch": False,
                "adamw_torch_fused": True,
            }.get(config["arguments.optim"]),
        },
        _read_optimizer,
    ),
    _autocast_key("bf16"),
    _autocast_key("fp16"),
    same_as(
        "arguments.gradient_checkpointing",
        "plan.recompute",
        bool,
        False,
        spelled={"none": False, "full": True},
        when=lambda launch: launch.layout.recompute == "full",
    ),
    _set_when(
        "arguments.gradient_checkpointing_kwargs.use_reentrant",
        False,
        lambda launch: launch.layout.recompute == "full",
    ),
    Key(
        DEEPSPEED,
        dict[str, Any] | str,
        None,
        _deepspeed_config,
        {"train.zero_engine": lambda config: "deepspeed" if config[DEEPSPEED] else None},
        lambda config: not isinstance(config[DEEPSPEED], str),  # a path, whose file is not read
    ),
    Key(
        "arguments.fsdp",
        Any,
        False,
        lambda launch: _is_on_fsdp(launch) or None,
        {"plan.zero": _zero},
    ),
    _set_when(f"{_FSDP}.version", 2, _is_on_fsdp),
    Key(
        f"{_FSDP}.reshard_after_forward",
        bool,
        True,
        lambda launch: launch.layout.zero == 3 if _is_on_fsdp(launch) else None,
    ),
    Key(
        f"{_FSDP}.cpu_offload",
        bool,
        False,
        lambda launch: launch.train.offload == "weights" if _is_on_fsdp(launch) else None,
        {"train.offload": lambda config: "weights" if config[f"{_FSDP}.cpu_offload"] else None},
    ),
    # Under offload, the gradients' norm is summed on the host.
    _set_when(
        "arguments.ddp_backend",
        "cuda:nccl,cpu:gloo",
        lambda launch: _is_on_fsdp(launch) and launch.train.offload == "weights",
    ),
    # Under no_sync, FSDP would keep every gradient whole until the last micro-batch.
    _set_when(
        "arguments.accelerator_config.gradient_accumulation_kwargs.sync_each_batch",
        True,
        _is_on_fsdp,
    ),
    _set_when(
        "arguments.ddp_find_unused_parameters",
        False,
        lambda launch: launch.layout.dp > 1 and not (on_fsdp(launch) or on_deepspeed(launch)),
    ),
    Key(
        "arguments.use_liger_kernel",
        bool,
        False,
        lambda launch: uses_liger(launch) or None,
        {
            "train.kernels": lambda config: "triton" if _has_liger(config, "rms_norm") else None,
            "train.loss": lambda config: (
                "fused" if _has_liger(config, "fused_linear_cross_entropy") else "plain"
            ),
        },
    ),
    *(_liger_key(layer, lambda launch: launch.spec.kernels == "triton") for layer in _LIGER_LAYERS),
    _liger_key("fused_linear_cross_entropy", lambda launch: launch.train.loss == "fused"),
    _liger_key(
        "cross_entropy",
        lambda launch: launch.spec.kernels == "triton" and launch.train.loss != "fused",
        default=False,
    ),
    Key(
        "arguments.torch_compile",
        bool,
        False,
        lambda launch: launch.spec.kernels == "compile" or None,
        {"train.compiled": lambda config: config["arguments.torch_compile"]},
    ),
    Key(
        "lora.r",
        Size,
        None,
        lambda launch: (lora := launch.train.lora) and lora.rank,
        {"train.lora": _lora},
    ),
    Key("lora.lora_alpha", write=lambda launch: (lora := launch.train.lora) and 2 * lora.rank),
    Key(
        "lora.target_modules",
        list[str] | str,
        ["q_proj", "v_proj"],  # PEFT's, for these decoders
        lambda launch: (lora := launch.train.lora) and (lora.targets or "all-linear"),
    ),
    _nf4_key(
        "load_in_4bit",
        lambda launch: True,
        base_dtype=lambda config: "nf4" if config["quantization.load_in_4bit"] else None,
    ),
    _set_when("quantization.bnb_4bit_quant_type", "nf4", _is_nf4),
    _nf4_key(
        "bnb_4bit_use_double_quant",
        lambda launch: bool(launch.train.double_quant),
        double_quant=lambda config: (
            config["quantization.load_in_4bit"]
            and bool(config["quantization.bnb_4bit_use_double_quant"])
        ),
    ),
    _nf4_key("bnb_4bit_compute_dtype", lambda launch: _DTYPES[launch.train.dtype]),
    # FSDP shards only floating-point weights.
    _nf4_key("bnb_4bit_quant_storage", lambda launch: _DTYPES[launch.train.dtype]),
    Key("fp32_adapters", bool, True, _has_master, {"train.optimizer_state": _optimizer_state}),
    Key(
        "dtype",
        Literal["bfloat16", "float16", "float32"],
        "float32",
        lambda launch: _DTYPES[
            "fp32" if _has_master(launch) and not launch.train.lora else launch.train.dtype
        ],
        {"train.dtype": lambda config: dtype_name(config["dtype"])},
    ),
    Key(
        "attention",
        str,
        "sdpa",
        lambda launch: "eager" if launch.train.attention == "unfused" else "sdpa",
        {"train.attention": lambda config: _ATTENTION.get(config["attention"])},
        lambda config: config["attention"] in _ATTENTION,
    ),
    same_as("seq", "train.seq", Size),
    Key(
        "global_batch",
        Size,
        None,
        lambda launch: launch.graph.batch,
        {"train.global_batch": _global_batch},
    ),
    steps_key("steps"),
)
