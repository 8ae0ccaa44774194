"""The values of a spec that several of Megatron's flags give together."""

from math import prod
from typing import get_args

from harness.spec.framework import Module
from harness.trainers.megatron.arguments import Arguments, NeedsDevices, Undecided

DEFAULT_STEPS = 1000  # Megatron does not start without a number of steps
FSDP_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")  # by ZeRO stage


def stated_dp(args: Arguments) -> int:
    if not args.devices:
        raise NeedsDevices
    degrees = ("tensor-model", "pipeline-model", "context")
    return max(args.devices // prod(args[f"--{name}-parallel-size"] for name in degrees), 1)


def stated_recompute(args: Arguments) -> str:
    if args["--recompute-activations"] or args["--moe-layer-recompute"]:
        return "selective"
    if granularity := args["--recompute-granularity"]:
        return granularity
    is_older = args["--checkpoint-activations"] or "--activations-checkpoint-method" in args.given
    return "full" if is_older else "none"


def has_fp8(args: Arguments) -> bool:
    return args["--fp8-format"] is not None


def is_at_capacity(args: Arguments) -> bool:
    return args["--moe-pad-expert-input-to-capacity"] and args["--moe-expert-capacity-factor"] == 1


def stated_batch(args: Arguments) -> int:
    return args["--global-batch-size"] or args["--micro-batch-size"] * stated_dp(args)


def stated_data_ranks(args: Arguments) -> int:
    return stated_dp(args) * args["--context-parallel-size"]


def stated_sp(args: Arguments) -> bool:
    return args["--sequence-parallel"] and args["--tensor-model-parallel-size"] > 1


def stated_zero(args: Arguments) -> int:
    if args["--deepspeed"]:
        if args["--zero-stage"] is None:
            raise Undecided("its DeepSpeed config gives the ZeRO stage")
        return args["--zero-stage"]
    if args["--use-megatron-fsdp"]:
        if (strategy := args[flag := "--data-parallel-sharding-strategy"]) not in FSDP_STRATEGIES:
            raise args.error(flag, f"is {strategy!r}, not one of {', '.join(FSDP_STRATEGIES)}")
        return FSDP_STRATEGIES.index(strategy)
    if args["--use-torch-fsdp2"]:
        return 2 if args["--torch-fsdp2-no-reshard-after-forward"] else 3
    return int(args["--use-distributed-optimizer"] or args["--optimizer"] == "dist_muon")


def stated_modules(args: Arguments) -> list[str] | None:
    named = (args["--recompute-modules"] or []) + ["moe"] * args["--moe-layer-recompute"]
    known = [module for module in get_args(Module) if module in named]
    return known if known and stated_recompute(args) == "selective" else None


def stated_overlap(args: Arguments) -> str:
    if args["--tp-comm-overlap"] and stated_sp(args):
        return "all"
    has_nothing_to_hide = args.devices and stated_data_ranks(args) == 1
    overlaps = args["--overlap-grad-reduce"] or args["--use-torch-fsdp2"]
    return "dp" if overlaps or has_nothing_to_hide else "none"


def stated_weights(args: Arguments) -> str:
    return "bf16" if args["--bf16"] else "fp16" if args["--fp16"] else "fp32"


def stated_gradients(args: Arguments) -> str:
    of_fsdp = args["--use-megatron-fsdp"] and args["--megatron-fsdp-main-grads-dtype"]
    if of_fsdp and of_fsdp != "auto":
        return of_fsdp
    if args["--bf16"]:
        return "bf16" if args["--grad-reduce-in-bf16"] else args["--main-grads-dtype"]
    return "fp32" if args["--accumulate-allreduce-grads-in-fp32"] else stated_weights(args)


def stated_cuda_graphs(args: Arguments) -> str:
    if (impl := args["--cuda-graph-impl"]) == "none" and not args["--enable-cuda-graph"]:
        return "none"
    return "full" if "full_iteration" in (impl, *args["--cuda-graph-modules"]) else "partial"


def stated_attention(args: Arguments) -> str | None:
    """None where Transformer Engine chooses. Megatron-DeepSpeed's layers are local by default."""
    is_local = args["--deepspeed"] and not args.found("--transformer-impl")
    if is_local or args["--transformer-impl"] == "local":
        is_older = args["--use-flash-attn-v1"]
        return "flash1" if is_older else "flash2" if args["--use-flash-attn"] else "unfused"
    if (backend := args["--attention-backend"]) == "flash":
        return "flash3" if (args["--flash-attention-version"] or 2) > 2 else "flash2"
    return {"fused": "cudnn", "unfused": "unfused", "local": "unfused"}.get(backend)


def stated_optimizer(args: Arguments) -> str:
    if (name := args["--optimizer"].removeprefix("dist_")) in ("adam", "adamw"):
        return "adamw_8bit" if args["--exp-avg-sq-dtype"] == "fp8" else "adamw"
    if name not in ("muon", "sgd"):
        raise Undecided(f"harness has no optimizer {name!r}")
    return name


def stated_tokens(args: Arguments) -> int | None:
    """An export has DEFAULT_STEPS where its spec gave no tokens."""
    if (steps := args["--train-iters"]) and steps != DEFAULT_STEPS:
        return steps * stated_batch(args) * args["--seq-length"]
    return (args["--train-samples"] or 0) * args["--seq-length"] or None
