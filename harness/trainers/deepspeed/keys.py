"""The keys of DeepSpeed's JSON. Read from runtime/config.py and runtime/zero/config.py of 0.20."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field

from harness.spec.fields import Devices, Size, TrainDtype
from harness.trainers.config_keys import Config, Key, Unknown, key_error, only_at, same_as
from harness.trainers.deepspeed.zero import zero_stage
from harness.trainers.launch import Launch

FOR_A_CLIENTS_OPTIMIZER = {
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}
_ZERO = "zero_optimization"
# Patterns of the keys that bear on neither the time nor the memory of a step.
_HARMLESS = """
steps_per_print gradient_clipping prescale_gradients gradient_predivide_factor dump_state
wall_clock_breakdown memory_breakdown optimizer.params.* scheduler.* checkpoint.* tensorboard.*
wandb.* comet.* csv_monitor.* fp16.*scale* fp16.*hysteresis flops_profiler.*
zero_optimization.*gather_*_weights_on_model_save
"""
HARMLESS = _HARMLESS.split()
RENAMED = {"bfloat16.enabled": "bf16.enabled"}

_BATCH, _MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_OWN_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "muon": "muon", "sgd": "sgd"}
_Count = Annotated[int, Field(ge=0)]


def _stage(launch: Launch) -> int:
    return zero_stage(launch.train, launch.layout)


def _written_batch(launch: Launch) -> int | None:
    return None if launch.layout.tp > 1 and launch.layout.pp == 1 else launch.graph.batch


def _given(config: Config, name: str) -> int | None:
    with suppress(Unknown):
        return config[name] and int(config[name])
    return None


def _batch_ranks(config: Config) -> int:
    """Its check of the batch runs before AutoTP's groups exist, and takes their ranks for dp."""
    return int(config.spec("plan.tp")) if config.spec("plan.pp") == 1 else 1


def _quotient(config: Config, divisor: int, of: str) -> int:
    if config[_BATCH] % divisor:
        raise key_error(config.file, _BATCH, f"{config[_BATCH]} is no multiple of {of}, {divisor}")
    return int(config[_BATCH] // divisor)


def _dp(config: Config) -> int | None:
    batch, micro, steps = (_given(config, name) for name in (_BATCH, _MICRO, _ACCUMULATION))
    if not (batch and micro and steps):
        return None
    return _quotient(config, micro * steps * _batch_ranks(config), "a rank's share of it")


def _global_batch(config: Config) -> int:
    if _given(config, _BATCH):
        return _quotient(config, _batch_ranks(config), "autotp_size")
    micro, steps = config[_MICRO], config[_ACCUMULATION]
    if not micro or (_BATCH in config.values and not steps):
        raise Unknown(f'{_BATCH} is "auto"' if _BATCH in config.values else "it has no batch size")
    return int(micro * (steps or 1) * config.dp)


def _micro_batch(config: Config) -> int | None:
    if config[_MICRO] or not config[_BATCH]:
        return config[_MICRO] and int(config[_MICRO])
    ranks = config.dp * _batch_ranks(config)
    return _quotient(config, ranks * (config[_ACCUMULATION] or 1), "its ranks' accumulation steps")


def _dtype(config: Config) -> str:
    """One that is enabled holds even if the other is "auto"."""
    for dtype in ("bf16", "fp16"):
        if _given(config, f"{dtype}.enabled"):
            return dtype
    return "bf16" if config["bf16.enabled"] else "fp16" if config["fp16.enabled"] else "fp32"


def _overlap(config: Config) -> str | None:
    if not (stage := config.spec("plan.zero")):
        return None
    asked = config[f"{_ZERO}.overlap_comm"]
    return "dp" if asked or (asked is None and stage == 3) else "none"


def _zero_group(config: Config) -> int | None:
    size = config[f"{_ZERO}.zero_hpz_partition_size"]
    return int(size) if size > 1 and config.spec("plan.zero") == 3 else None


def _offload(config: Config) -> str:
    stage = config.spec("plan.zero")
    if stage == 3 and config[f"{_ZERO}.offload_param.device"] != "none":
        return "weights"
    on_host = (
        config[f"{_ZERO}.offload_optimizer.device"] != "none" or config[f"{_ZERO}.cpu_offload"]
    )
    return "optimizer" if stage and on_host else "none"


def _offload_keys(part: str, *offloads: str) -> tuple[Key, Key]:
    """`offloads` are the values of train.offload under which this part is on the host."""
    device, pinned = f"{_ZERO}.offload_{part}.device", f"{_ZERO}.offload_{part}.pin_memory"

    def on_host(value: object) -> Callable[[Launch], object]:
        return lambda launch: value if launch.train.offload in offloads else None

    def is_modelled(name: str, value: object) -> Callable[[Config], bool]:
        return lambda config: _offload(config) not in offloads or config[name] == value

    devices = Literal["none", "cpu", "nvme"]
    reads = {"train.offload": _offload}
    return (
        Key(device, devices, "none", on_host("cpu"), reads, is_modelled(device, "cpu")),
        Key(pinned, bool, True, on_host(True), is_modelled=is_modelled(pinned, True)),
    )


def _optimizer(config: Config) -> str | None:
    return _OPTIMIZERS.get((config["optimizer.type"] or "").lower())


def _has_bf16_state(config: Config) -> bool:
    return bool(
        config["bf16.bf16_master_weights_and_grads"] and config["bf16.bf16_optimizer_states"]
    )


def _bf16_state_key(name: str) -> Key:
    return Key(
        name,
        bool,
        False,
        lambda launch: launch.train.optimizer_state == "bf16" or None,
        {"train.optimizer_state": lambda config: "bf16" if _has_bf16_state(config) else "fp32"},
        lambda config: _has_bf16_state(config) or not config[name],
    )


def _if(when: Callable[[Launch], object], value: Any) -> Callable[[Launch], Any]:
    return lambda launch: value if when(launch) else None


def _has_own_optimizer(launch: Launch) -> bool:
    return launch.train.optimizer in _OWN_OPTIMIZERS


def _uses_deepep(launch: Launch) -> bool:
    return launch.layout.ep > 1 and launch.train.dispatcher == "deepep"


def _ep(config: Config) -> int:
    return int(config["expert_parallel.autoep_size"]) if config["expert_parallel.enabled"] else 1


def _dispatcher(config: Config) -> str | None:
    is_deepep = _ep(config) > 1 and config["expert_parallel.comm_backend"] == "deepep"
    return "deepep" if is_deepep else None


KEYS = (
    Key(_BATCH, Size, None, _written_batch, {"train.global_batch": _global_batch, "plan.dp": _dp}),
    Key(
        _MICRO,
        Size,
        None,
        lambda launch: launch.layout.micro_batch,
        {"plan.micro_batch": _micro_batch},
    ),
    Key(_ACCUMULATION, Size, None, lambda launch: launch.layout.micro_batches(launch.graph)),
    Key(
        f"{_ZERO}.stage",
        Annotated[int, Field(ge=0, le=3)],
        0,
        _stage,
        {"plan.zero": lambda config: config[f"{_ZERO}.stage"]},
    ),
    Key(
        f"{_ZERO}.overlap_comm",
        bool,
        None,
        lambda launch: launch.train.overlap != "none" if _stage(launch) else None,
        {"train.overlap": _overlap},
    ),
    Key(
        f"{_ZERO}.zero_hpz_partition_size",
        _Count,
        1,
        lambda launch: (
            launch.shard_ranks
            if _stage(launch) == 3 and launch.shard_ranks < launch.data_ranks
            else None
        ),
        {"plan.zero_group": _zero_group},
    ),
    *_offload_keys("optimizer", "optimizer", "weights"),
    *_offload_keys("param", "weights"),
    Key(f"{_ZERO}.cpu_offload", bool, False),
    Key(
        "bf16.enabled",
        bool,
        False,
        _if(lambda launch: launch.train.dtype == "bf16", True),
        {"train.dtype": _dtype},
    ),
    _bf16_state_key("bf16.bf16_master_weights_and_grads"),
    _bf16_state_key("bf16.bf16_optimizer_states"),
    Key("fp16.enabled", bool, False, _if(lambda launch: launch.train.dtype == "fp16", True)),
    same_as("data_types.grad_accum_dtype", "train.grad_dtype", TrainDtype),
    Key(
        "optimizer.type",
        str,
        None,
        lambda launch: _OWN_OPTIMIZERS.get(launch.train.optimizer),
        {"train.optimizer": _optimizer},
        lambda config: _optimizer(config) or not config["optimizer.type"],
    ),
    Key("optimizer.params", write=lambda launch: {} if _has_own_optimizer(launch) else None),
    *(
        Key(name, write=_if(lambda launch: not _has_own_optimizer(launch), value))
        for name, value in FOR_A_CLIENTS_OPTIMIZER.items()
    ),
    Key(
        "tensor_parallel.autotp_size",
        _Count,
        0,
        lambda launch: launch.layout.tp if launch.layout.tp > 1 else None,
        {"plan.tp": lambda config: config["tensor_parallel.autotp_size"] or 1},
    ),
    same_as("pipeline.stages", "plan.pp", Devices, 1, when=lambda launch: launch.layout.pp > 1),
    same_as(
        "sequence_parallel_size", "plan.cp", Devices, 1, when=lambda launch: launch.layout.cp > 1
    ),
    Key("expert_parallel.enabled", bool, False, _if(lambda launch: launch.layout.ep > 1, True)),
    Key(
        "expert_parallel.autoep_size",
        Devices,
        1,
        lambda launch: launch.layout.ep if launch.layout.ep > 1 else None,
        {"plan.ep": _ep},
    ),
    Key(
        "expert_parallel.comm_backend",
        str,
        None,
        _if(_uses_deepep, "deepep"),
        {"train.dispatcher": _dispatcher},
    ),
    Key(
        "expert_parallel.comm_max_tokens_per_rank",
        write=lambda launch: (
            launch.layout.micro_batch * launch.graph.seq if _uses_deepep(launch) else None
        ),
    ),
    # The estimate has DeepSpeed's default buckets.
    only_at(f"{_ZERO}.reduce_bucket_size", 5e8),
    only_at(f"{_ZERO}.allgather_bucket_size", 5e8),
    only_at(f"{_ZERO}.stage3_prefetch_bucket_size", 5e7),
    only_at(f"{_ZERO}.stage3_param_persistence_threshold", 1e5),
    only_at(f"{_ZERO}.stage3_max_live_parameters", 1e9),
    only_at(f"{_ZERO}.stage3_max_reuse_distance", 1e9),
    only_at(f"{_ZERO}.sub_group_size", 1e9),
    only_at(f"{_ZERO}.contiguous_gradients", True),
    only_at(f"{_ZERO}.reduce_scatter", True),
    only_at(f"{_ZERO}.allgather_partitions", True),
    only_at(f"{_ZERO}.round_robin_gradients", False),
    only_at(f"{_ZERO}.zero_quantized_weights", False),
    only_at(f"{_ZERO}.zero_quantized_gradients", False),
    only_at("fp16.auto_cast", False, True),
    only_at("flops_profiler.enabled", False),
)
