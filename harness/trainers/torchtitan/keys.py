"""The keys of torchtitan's TOML, with the defaults in config/job_config.py of 0.2.2."""

from typing import Annotated, Literal

from pydantic import Field

from harness.spec.fields import Devices, Size
from harness.trainers.config_keys import Config, Key, only_at, same_as, steps_key
from harness.trainers.launch import Launch
from harness.trainers.torchtitan import fp8, model, parallelism
from harness.trainers.torchtitan.parallelism import has_pipeline

RECOMPUTE = ("none", "selective", "full")
LOCAL_BATCH, GLOBAL_BATCH = "training.local_batch_size", "training.global_batch_size"
SEQ, REDUCE_DTYPE = "training.seq_len", "training.mixed_precision_reduce"
PP_MICRO_BATCH = "parallelism.pipeline_parallel_microbatch_size"
MODE, OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
ASYNC_TP = "parallelism.enable_async_tensor_parallel"
BACKEND = "parallelism.expert_parallel_comm_backend"
_ETP = "parallelism.expert_tensor_parallel_degree"
_BALANCE, OFFLOAD = "debug.moe_force_load_balance", "training.enable_cpu_offload"
_Dtype = Literal["bfloat16", "float32"]

# Patterns of the keys that bear on neither the time nor the memory of a step.
_HARMLESS = """
job.* metrics.* profiling.* lr_scheduler.* checkpoint.* comm.* validation.* memory_estimation.*
model.*_path model.print_after_conversion optimizer.lr optimizer.beta? optimizer.eps
optimizer.weight_decay training.dataset* training.dataloader.* training.max_norm training.gc_*
training.warmup_steps training.seed debug.seed debug.deterministic_warn_only fault_tolerance.*
activation_checkpoint.memory_budget activation_checkpoint.visualize_* activation_checkpoint.debug
activation_checkpoint.preserve_rng_state activation_checkpoint.determinism_check
"""
HARMLESS = _HARMLESS.split()
_MOVED_TO_PARALLELISM = """
training.data_parallel_replicate_degree training.data_parallel_shard_degree
training.tensor_parallel_degree training.fsdp_reshard_after_forward training.disable_loss_parallel
experimental.context_parallel_degree experimental.pipeline_parallel_degree
experimental.pipeline_parallel_schedule experimental.enable_async_tensor_parallel
"""
_FLOAT8 = """
enable_fsdp_float8_all_gather precompute_float8_dynamic_scale_for_fsdp recipe_name filter_fqns
"""
# The names that keys had before 0.2.
RENAMED = (
    {"training.batch_size": LOCAL_BATCH, "training.compile": "compile.enable"}
    | {name: f"parallelism.{name.partition('.')[2]}" for name in _MOVED_TO_PARALLELISM.split()}
    | {f"float8.{name}": f"quantize.linear.float8.{name}" for name in _FLOAT8.split()}
)


def _written_local_batch(launch: Launch) -> int:
    """A pipeline splits the local batch itself. Otherwise it accumulates up to the global one."""
    layout = launch.layout
    return launch.graph.batch // layout.dp if layout.pp > 1 else layout.micro_batch


def _global_batch(config: Config) -> int:
    return int(
        config[GLOBAL_BATCH] if config[GLOBAL_BATCH] > 0 else config[LOCAL_BATCH] * config.dp
    )


def _compiled(launch: Launch) -> bool:
    train = launch.train
    asked = train.compiled or train.kernels == "compile"
    return asked or bool(train.matmul_dtype) or parallelism.async_tp(launch)


def _period(launch: Launch) -> int:
    """One layer in how many is recomputed. It is above 1 only for a run that was read."""
    layout = launch.layout
    if layout.recompute != "full" or not layout.recompute_layers:
        return 1
    layers = max(launch.stage_layers or [len(launch.graph.layers)])
    return max(layers // layout.recompute_layers, 1)


def _written_option(launch: Launch) -> str | None:
    if _period(launch) > 1:
        return str(_period(launch))
    return "op" if launch.layout.recompute == "selective" else None


def _recompute(config: Config) -> str | None:
    """Its "selective" with a number is full recompute of one layer in so many."""
    if config[MODE] == "selective" and config[OPTION] != "op":
        return "full"
    return config[MODE] if config[MODE] in RECOMPUTE else None


def _recompute_layers(config: Config) -> int | None:
    if config[MODE] != "selective" or config[OPTION] in ("op", 0, 1):
        return None
    stages = config.spec("plan.stage_layers") or [parallelism.layers_of(config, OPTION)]
    return int(max(max(stages) // config[OPTION], 1))


# These have the same names in 0.4.
TRAINING = (
    same_as(
        "training.mixed_precision_param",
        "train.dtype",
        _Dtype,
        "bfloat16",
        spelled={"bf16": "bfloat16", "fp32": "float32"},
    ),
    steps_key("training.steps"),
    same_as(
        "training.dtype",
        "train.optimizer_state",
        _Dtype,
        "float32",
        spelled={"bf16": "bfloat16", "fp32": "float32"},
        when=lambda launch: launch.train.optimizer_state == "bf16",
    ),
    Key(
        OFFLOAD,
        bool,
        False,
        lambda launch: launch.train.offload != "none" or None,
        {"train.offload": lambda config: "weights" if config[OFFLOAD] else "none"},
    ),
)

KEYS = (
    Key(
        "job.description",
        str,
        "",
        lambda launch: launch.spec.name,
        {"model.name": lambda config: config["job.description"][:500] or None},
    ),
    Key("model.name", str, "llama3", model.architecture),
    Key("model.flavor", str, "debugmodel", model.flavor),
    Key(
        "optimizer.name",
        str,
        "AdamW",
        lambda launch: "AdamW",
        {"train.optimizer": lambda config: "adamw"},
        lambda config: config["optimizer.name"] in ("Adam", "AdamW"),
    ),
    Key(
        "optimizer.implementation",
        Literal["for-loop", "foreach", "fused"],
        "fused",
        reads={
            "train.fused_optimizer": lambda config: config["optimizer.implementation"] == "fused"
        },
    ),
    only_at("optimizer.early_step_in_backward", False),
    same_as(SEQ, "train.seq", Size, 2048),
    Key(
        GLOBAL_BATCH,
        Size | Literal[-1],
        -1,
        lambda launch: launch.graph.batch,
        {"train.global_batch": _global_batch},
    ),
    Key(
        LOCAL_BATCH,
        Size,
        8,
        _written_local_batch,
        {
            "plan.micro_batch": lambda config: config[
                PP_MICRO_BATCH if has_pipeline(config) else LOCAL_BATCH
            ]
        },
    ),
    *TRAINING,
    only_at(REDUCE_DTYPE, "float32"),
    *parallelism.DEGREES,
    Key(
        ASYNC_TP,
        bool,
        False,
        lambda launch: parallelism.async_tp(launch) or None,
        {"train.overlap": lambda config: "all" if config[ASYNC_TP] else "dp"},
    ),
    Key(
        _ETP,
        Devices,
        1,
        lambda launch: launch.expert_tp if launch.graph.experts else None,
        # Without ep, tp splits the experts whatever this says.
        {"plan.etp": lambda config: config[_ETP] if config.spec("plan.ep") > 1 else None},
    ),
    Key(
        BACKEND,
        Literal["standard", "deepep"],
        "standard",
        lambda launch: "deepep" if parallelism.uses_deepep(launch) else None,
        {
            "train.dispatcher": lambda config: (
                "deepep" if config[BACKEND] == "deepep" and config.spec("plan.ep") > 1 else None
            )
        },
    ),
    Key(
        PP_MICRO_BATCH,
        Size,
        1,
        lambda launch: launch.layout.micro_batch if launch.layout.pp > 1 else None,
    ),
    *parallelism.stage_keys("parallelism.module_fqns_per_model_part", "output"),
    only_at("parallelism.disable_loss_parallel", False),
    only_at("parallelism.pipeline_parallel_expert_parallel_overlap", True, False),  # of DualPipeV
    only_at("parallelism.context_parallel_load_balancer", "headtail"),
    only_at("parallelism.context_parallel_rotate_method", "allgather"),
    Key(
        MODE,
        Literal["selective", "full", "memory_budget", "none"],
        "selective",
        lambda launch: "selective" if _written_option(launch) else launch.layout.recompute,
        {"plan.recompute": _recompute},
        _recompute,
    ),
    # The estimate assumes that recompute stops early.
    Key(
        "activation_checkpoint.early_stop",
        bool,
        False,
        lambda launch: launch.layout.recompute != "none" or None,
        is_modelled=lambda config: (
            config[MODE] == "none" or config["activation_checkpoint.early_stop"]
        ),
    ),
    Key(
        OPTION,
        Literal["op"] | Annotated[int, Field(ge=0)],
        2,
        _written_option,
        {"plan.recompute_layers": _recompute_layers},
    ),
    only_at(
        "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns", ["moe.router.gate"]
    ),
    Key(
        "compile.enable",
        bool,
        False,
        _compiled,
        {
            "train.compiled": lambda config: (
                config["compile.enable"] and "model" in config["compile.components"]
            )
        },
    ),
    Key(
        "compile.components",
        list[str],
        ["model", "loss"],
        is_modelled=lambda config: (
            not config["compile.enable"] or {"model", "loss"} <= set(config["compile.components"])
        ),
    ),
    only_at("compile.backend", "inductor"),
    *fp8.KEYS,
    Key(
        _BALANCE,
        bool,
        False,
        lambda launch: bool(launch.graph.experts and launch.train.routing == "balanced") or None,
        {"train.routing": lambda config: "balanced" if config[_BALANCE] else None},
    ),
    only_at("debug.deterministic", False),
    only_at("fault_tolerance.enable", False),
    only_at("experimental.custom_import", ""),
    only_at("experimental.custom_args_module", ""),
)
