"""Trainers as data. Each folder of `harness/trainers/` has one, and a spec may declare others."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import tomli
from pydantic import Field

from harness.spec.fields import Name, Table, TrainDtype

Recompute = Literal["none", "selective", "full"]
Schedule = Literal["1f1b", "interleaved", "gpipe", "zero_bubble"]
Attention = Literal["flash1", "flash2", "flash3", "cudnn", "unfused"]
Overlap = Literal["none", "dp", "all"]
Dimension = Literal["tp", "cp", "dp", "pp"]
OptimizerState = Literal["fp32", "bf16_moments", "bf16"]
Fp8Recipe = Literal["delayed", "tensorwise", "rowwise", "blockwise", "mxfp8"]
Dispatcher = Literal["alltoall", "deepep", "hybridep"]
CudaGraphs = Literal["none", "partial", "full"]
# From the cheapest to run again.
Module = Literal["moe_act", "layernorm", "mla_up_proj", "core_attn", "mlp", "moe"]
Zero = Literal[0, 1, 2, 3]


class TrainDefaults(Table):
    """A trainer's defaults for keys that a spec's [train] leaves out."""

    overlap: Overlap | None = None
    grad_dtype: TrainDtype | None = None
    attention: Attention | None = None
    optimizer_state: OptimizerState | None = None
    double_quant: bool | None = None
    fused_optimizer: bool | None = None


class Framework(Table):
    """What a trainer can run, and how it runs that.

    The defaults describe `other`: plain PyTorch, which `verify` runs, with every layout.
    """

    name: Name = "other"
    like: Name | None = None  # a shipped trainer, which gives all that is left out

    # What it can run.
    axes: list[Literal["tp", "pp", "cp", "ep"]] = ["tp", "pp", "cp", "ep"]
    orders: Annotated[list[list[Dimension]], Field(min_length=1)] | None = (
        None  # of ranks, innermost first
    )
    zero: list[Zero] = [0, 1, 2, 3]
    zero_with_pp: list[Zero] = [0, 1, 2, 3]
    hybrid_zero: list[Zero] = [1, 2, 3]
    sp: list[bool] = [False, True]  # with tp
    schedules: list[Schedule] = ["1f1b", "interleaved", "gpipe", "zero_bubble"]
    recompute: list[Recompute] = ["none", "selective", "full"]
    partial_recompute: bool = True
    uneven_stages: bool = True
    tied_with_pp: bool = True
    tp_above_kv_heads: bool = True
    experts_need_sp: bool = False  # with tp
    ep_covers_tp: bool = False
    folds_experts: bool = True  # experts may take any part of tp and cp, not only all or none
    fills_pipeline: bool = False  # it needs a micro-batch for each stage
    runs_in_rounds: bool = False  # its schedules are those of torch.distributed.pipelining
    fp8_recipes: list[Fp8Recipe] = list(get_args(Fp8Recipe))
    dispatchers: list[Dispatcher] = list(get_args(Dispatcher))
    cuda_graphs: list[CudaGraphs] = list(get_args(CudaGraphs))
    ep_overlap: bool = True
    takes_deepspeed: bool = False  # as `train.zero_engine`, in place of its own

    # How it runs that.
    zero_engine: Literal["plain", "fsdp", "deepspeed"] = "plain"  # whose buffers it has
    train: TrainDefaults = TrainDefaults()
    model_options: dict[str, Any] = Field(default_factory=dict)  # of the families
    fuses: list[str] | None = None  # patterns of kernel names; by default, whatever is fastest
    generates_kernels: bool = True  # or else, unless compiled, it has only hand-written ones
    stages: Literal["layers", "weights"] = "layers"  # what it balances between stages by default
    # What selective recompute reruns: all but the matmuls, attention's core, or every other matmul
    selective: Literal["cheap", "core", "alternate"] = "cheap"
    stops_early: bool = False  # recompute ends at the last tensor that backward reads
    regathers: bool = False  # under sp it saves a linear's input as a shard, and gathers it again
    hides_backward_tp: bool = False  # behind the weight-gradient matmuls, whatever `overlap` is
    tp_overlap_needs_sp: bool = False  # without it, `overlap = "all"` is "dp"
    scatters_sends: bool = False  # each tp rank sends a share of what passes between stages
    overlaps_zero: bool = True  # ZeRO's communication overlaps compute, as plain dp's does
    overlaps_with_pp: bool = True  # data-parallel communication overlaps in a pipeline too
    pp_keeps_gradients: bool = False  # a pipeline reduces once a step, whatever the ZeRO stage
    fuses_accumulation: bool = False  # a weight's gradient is added to the step's by its matmul
    reduces_in_16_bits: bool = False  # though gradients are kept in fp32
    gathers_from_master: bool = False  # ZeRO-3 keeps no 16-bit shard beside the fp32 one
    pp_accumulates_in_fp32: bool = False  # a bf16 pipeline keeps fp32 gradients beside its own
    buckets_gradients: bool = False  # torch's DDP holds a second, 16-bit copy of the gradients
    all_reduces_gradients: bool = False  # under ZeRO 1 and 2, where a reduce-scatter would do
    defers_all_reduce: bool = True  # plain dp sums gradients once a step, not every micro-batch
    zero2_gathers: bool = False  # ZeRO-2 is ZeRO-3 that keeps the weights from forward to backward
    keeps_head_gathered: bool = False  # under ZeRO-3, the head's weights are gathered only once
    frees_gradients: bool = False  # after each update, so one micro-batch makes them as it goes
    uses_sdpa: bool = False  # so torch picks the attention kernel: from Hopper on, cuDNN's
    spells_out_norms: bool = False  # RMSNorm is several eager ops, unless the spec fuses kernels
    fp32_adapters: bool = False  # LoRA's weights, whatever the default `optimizer_state` is
    offloads_gradients: bool = False  # with the optimizer, from ZeRO-2 on
    autocasts: bool = False  # without ZeRO or model parallelism, the weights are their fp32 master
    copies_split_logits: bool = False  # DTensor's loss under tp holds them once more in backward
    fuses_permutation: bool = False  # tokens are sorted by expert in kernels that save only indices
    calls_modules: bool = False  # its linears and attention run a library's own Python
    launches_each_expert: bool = False  # its grouped GEMM is a GEMM for each, on several streams
    overlaps_shared_experts: bool = False  # with the all-to-alls of the routed ones
    keeps_fp8: bool = False  # weights are cast once a step, and inputs are saved as they were cast
    gathers_fp8: list[Fp8Recipe] = []  # under these, tp and ZeRO gather what is already cast
    rotates_fp32_gradients: bool = False  # of keys and values, by all-to-alls, as torch's cp does
    ulysses: bool = False  # under cp, all-to-alls give attention whole sequences of some heads
    gathers_logits: bool = False  # under tp, the loss is taken on the whole vocabulary
    expandable_segments: bool = False  # so the allocator leaves next to no holes
    checkpoints_around_fsdp1: bool = False  # reentrantly, as transformers 4 does
    holds_gathers: bool = False  # what sp gathers stays reserved until the device has caught up
    stages_weight_gathers: bool = False  # ZeRO-1 gathers the updated weights into a second copy

    # Nine peaks in ten lie within this share of the predicted one.
    memory_margin: Annotated[float, Field(ge=0, le=10)] = 0.3

    @property
    def offered(self) -> dict[str, Sequence[object]]:
        """The values that it has, for the keys of `[train]` that trainers differ in."""
        return {
            "fp8_recipe": self.fp8_recipes,
            "dispatcher": self.dispatchers,
            "cuda_graphs": self.cuda_graphs,
            "ep_overlap": [False, self.ep_overlap],
        }


@cache
def shipped_frameworks() -> dict[str, Framework]:
    frameworks = {"other": Framework()}
    for path in sorted(Path(__file__).parents[1].glob("trainers/*/trainer.toml")):
        name, fields = path.parent.name, tomli.loads(path.read_text(encoding="utf-8"))
        frameworks[name] = Framework.model_validate(fields | {"name": name})
    return frameworks


# What a trainer keeps when DeepSpeed holds its weights, gradients and optimizer.
_OF_THE_LAYERS = (
    *("name", "like", "takes_deepspeed", "axes", "recompute", "partial_recompute"),
    *("model_options", "fuses", "generates_kernels", "stops_early", "spells_out_norms"),
    "expandable_segments",
)


def on_deepspeed(trainer: Framework) -> Framework:
    engine = shipped_frameworks()["deepspeed"]
    train = engine.train.model_copy(
        update={"attention": trainer.train.attention, "double_quant": trainer.train.double_quant}
    )
    kept = {key: getattr(trainer, key) for key in _OF_THE_LAYERS}
    return engine.model_copy(update=kept | {"train": train})


def declared_framework(name: str, declared: Framework) -> Framework:
    """A spec's own trainer: the keys that it sets, over those of the shipped one it is `like`."""
    base = shipped_frameworks()[declared.like or "other"]
    changes = {key: getattr(declared, key) for key in declared.model_fields_set}
    changes.setdefault("memory_margin", declared.memory_margin)  # it has never been seen
    return base.model_copy(update=changes | {"name": name, "like": base.name})
