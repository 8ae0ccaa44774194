"""Megatron-LM's flags as tables. One entry says how a flag is written, and how it is read.

Read from megatron/training/arguments.py of core 0.21. `model_flags.py` has those of the model.
"""

from typing import Any

from harness.layout.modules import modules_in
from harness.spec.fields import dtype_name
from harness.trainers.launch import Launch
from harness.trainers.megatron import combined, rope, stages
from harness.trainers.megatron import model_flags as model
from harness.trainers.megatron.arguments import (
    NEEDED,
    Flag,
    Flags,
    count,
    number,
    positive,
    switch,
    word,
    words,
)
from harness.trainers.megatron.model_flags import windowed

RANK_CAPACITY = 1.5  # times the mean load: the rows that a full CUDA graph gives an expert rank

_BACKENDS = {"cudnn": "fused", "unfused": "unfused"}  # and "flash"
_FLASH_VERSIONS = {"flash2": 2, "flash3": 3}
_GRAPH_IMPLS = {"partial": "transformer_engine", "full": "full_iteration"}
# Under one scale for a whole tensor, gradients need E5M2's range. Under one for a block they don't.
_FP8_FORMATS = {"delayed": "hybrid", "tensorwise": "hybrid", "blockwise": "e4m3", "mxfp8": "e4m3"}


def _knob(knob: str, **options: Any) -> Flag:
    """A flag whose value is one of the layout's numbers."""
    return Flag(positive, lambda job: getattr(job.layout, knob), f"plan.{knob}", **options)


def _dtype(text: str) -> str:
    """A log shows FP8 moments as the bytes that hold them."""
    return "fp8" if word(text) == "uint8" else dtype_name(text)


LAYOUT: Flags = {
    # Without this one, the tokenizer's size replaces --vocab-size.
    "--padded-vocab-size": Flag(
        positive, lambda job: model.padded_vocab(job.sizes["vocab"], job.layout.tp)
    ),
    "--seq-length": Flag(
        positive,
        lambda job: job.graph.seq,
        "train.seq",
        default=NEEDED,
        also="--encoder-seq-length",
    ),
    "--global-batch-size": Flag(
        positive,
        lambda job: job.graph.batch,
        "train.global_batch",
        lambda _, args: combined.stated_batch(args),
    ),
    "--micro-batch-size": _knob("micro_batch", default=NEEDED),
    "--tensor-model-parallel-size": _knob("tp", default=1),
    "--sequence-parallel": Flag(
        switch, lambda job: has_sp(job), "plan.sp", lambda _, args: combined.stated_sp(args)
    ),
    "--tp-comm-overlap": Flag(switch, lambda job: has_sp(job) and job.train.overlap == "all"),
    "--context-parallel-size": _knob("cp", default=1),
    "--cp-comm-type": Flag(words, lambda job: _cp_comm_type(job), default=["p2p"]),
    "--pipeline-model-parallel-size": _knob("pp", default=1),
    "--pipeline-model-parallel-layout": Flag(
        stages.layout,
        lambda job: stages.is_uneven(job) and stages.written_layout(job),
        "plan.stage_layers",
        lambda _, args: stages.stated_stages(args),
    ),
    "--num-virtual-stages-per-pipeline-rank": Flag(
        positive,
        lambda job: job.layout.vpp > 1 and not stages.is_uneven(job) and job.layout.vpp,
        "plan.vpp",
        lambda _, args: stages.stated_vpp(args),
        also="--virtual-pipeline-model-parallel-size",
    ),
    "--num-layers-per-virtual-pipeline-stage": Flag(positive),
    "--decoder-first-pipeline-num-layers": Flag(count, also="--num-layers-in-first-pipeline-stage"),
    "--decoder-last-pipeline-num-layers": Flag(count, also="--num-layers-in-last-pipeline-stage"),
    "--account-for-embedding-in-pipeline-split": Flag(switch),
    "--account-for-loss-in-pipeline-split": Flag(switch),
    "--use-tp-pp-dp-mapping": Flag(switch, lambda job: has_pp_inside_dp(job)),
    "--use-distributed-optimizer": Flag(
        switch,
        lambda job: job.layout.zero > 0 or is_precision_aware(job) or bool(job.train.matmul_dtype),
        "plan.zero",
        lambda _, args: combined.stated_zero(args),
        also="--use-layer-wise-distributed-optimizer",
    ),
    "--use-torch-fsdp2": Flag(switch),
    "--torch-fsdp2-no-reshard-after-forward": Flag(
        switch, also="--no-torch-fsdp2-reshard-after-forward"
    ),
    "--deepspeed": Flag(switch),
    "--zero-stage": Flag(count),  # Megatron-DeepSpeed's
    "--num-distributed-optimizer-instances": Flag(
        positive,
        lambda job: optimizer_instances(job) > 1 and optimizer_instances(job),
        "plan.zero_group",
        lambda instances, args: (
            combined.stated_data_ranks(args) // instances if instances > 1 else None
        ),
        default=1,
    ),
    "--overlap-grad-reduce": Flag(
        switch,
        lambda job: _overlaps_dp(job),
        "train.overlap",
        lambda _, args: combined.stated_overlap(args),
    ),
    "--overlap-param-gather": Flag(switch, lambda job: _overlaps_dp(job) and job.layout.zero > 0),
    "--recompute-granularity": Flag(
        word,
        lambda job: job.layout.recompute != "none" and job.layout.recompute,
        "plan.recompute",
        lambda _, args: combined.stated_recompute(args),
    ),
    "--recompute-activations": Flag(switch),
    "--moe-layer-recompute": Flag(switch),
    "--checkpoint-activations": Flag(switch),
    "--recompute-modules": Flag(
        words,
        lambda job: recompute_modules(job) or None,
        "plan.recompute_modules",
        lambda _, args: combined.stated_modules(args),
    ),
}
DISPATCH: Flags = {
    "--expert-model-parallel-size": _knob("ep", default=1),
    "--expert-tensor-parallel-size": Flag(
        positive,
        lambda job: job.expert_tp,
        "plan.etp",
        lambda etp, args: etp or args["--tensor-model-parallel-size"],
    ),
    "--moe-token-dispatcher-type": Flag(
        word,
        lambda job: "flex" if flex_backend(job) else "alltoall",
        "train.dispatcher",
        lambda kind, args: args["--moe-flex-dispatcher-backend"] if kind == "flex" else "alltoall",
        default="alltoall",
    ),
    "--moe-flex-dispatcher-backend": Flag(word, lambda job: flex_backend(job), default="deepep"),
    # DeepSeek's router scores in fp32, and DeepEP and HybridEP send nothing else.
    "--moe-router-dtype": Flag(
        word,
        lambda job: bool(flex_backend(job) or job.sizes["router"] == "grouped_router") and "fp32",
    ),
    "--overlap-moe-expert-parallel-comm": Flag(
        switch, lambda job: job.train.ep_overlap, "train.ep_overlap"
    ),
    "--moe-shared-expert-overlap": Flag(
        switch,
        lambda job: (
            job.sizes["shared_experts"] > 0
            and job.train.dispatcher == "alltoall"
            and not job.train.ep_overlap
        ),
    ),
    "--moe-router-force-load-balancing": Flag(
        switch,
        lambda job: job.train.routing == "balanced",
        "train.routing",
        lambda is_forced, args: (
            "capacity" if combined.is_at_capacity(args) else "balanced" if is_forced else "real"
        ),
    ),
    "--moe-expert-capacity-factor": Flag(number, lambda job: job.train.routing == "capacity" and 1),
    "--moe-pad-expert-input-to-capacity": Flag(switch, lambda job: job.train.routing == "capacity"),
    "--moe-expert-rank-capacity-factor": Flag(
        number, lambda job: pads_expert_ranks(job) and RANK_CAPACITY
    ),
    "--moe-use-grouped-tensor": Flag(switch, lambda job: pads_expert_ranks(job)),
    # It saves only the rows that are used.
    "--moe-paged-stash": Flag(switch, lambda job: pads_expert_ranks(job)),
}
FULL_RECOMPUTE: Flags = {
    "--recompute-method": Flag(
        word,
        lambda job: "block" if job.layout.recompute_layers else "uniform",
        also="--activations-checkpoint-method",
    ),
    "--recompute-num-layers": Flag(
        count,
        lambda job: job.layout.recompute_layers or 1,
        "plan.recompute_layers",
        lambda layers, args: (
            layers
            if args["--recompute-method"] == "block" and combined.stated_recompute(args) == "full"
            else None
        ),
        also="--activations-checkpoint-num-layers",
    ),
}
FSDP: Flags = {
    "--use-megatron-fsdp": Flag(switch, lambda job: True, also="--use-custom-fsdp"),
    "--data-parallel-sharding-strategy": Flag(
        word, lambda job: combined.FSDP_STRATEGIES[job.layout.zero], default="optim_grads_params"
    ),
    "--megatron-fsdp-main-grads-dtype": Flag(
        _dtype, lambda job: job.train.grad_dtype or "fp32", default="auto"
    ),
    # Or each rank first builds the whole model.
    "--init-model-with-meta-device": Flag(switch, lambda job: True),
    "--ckpt-format": Flag(word, lambda job: "fsdp_dtensor", default="torch_dist"),
}
RECIPE: Flags = {
    "--bf16": Flag(
        switch,
        lambda job: job.train.dtype == "bf16",
        "train.dtype",
        lambda _, args: combined.stated_weights(args),
    ),
    "--fp16": Flag(switch, lambda job: job.train.dtype == "fp16"),
    "--grad-reduce-in-bf16": Flag(
        switch,
        lambda job: job.train.dtype == job.train.grad_dtype == "bf16",
        "train.grad_dtype",
        lambda _, args: combined.stated_gradients(args),
    ),
    "--accumulate-allreduce-grads-in-fp32": Flag(
        switch, lambda job: job.train.dtype == "fp16" and job.train.grad_dtype == "fp32"
    ),
    "--main-grads-dtype": Flag(_dtype, default="fp32"),
    "--fp8-format": Flag(
        str,
        lambda job: job.train.matmul_dtype and _FP8_FORMATS[job.train.fp8_recipe],
        "train.matmul_dtype",
        lambda _, args: "fp8" if combined.has_fp8(args) else None,
        also="--fp8 --fp8-hybrid --fp8-e4m3",
    ),
    "--fp8-recipe": Flag(
        word,
        lambda job: job.train.matmul_dtype and job.train.fp8_recipe,
        "train.fp8_recipe",
        lambda recipe, args: recipe if combined.has_fp8(args) else None,
        default="delayed",
    ),
    "--fp8-param-gather": Flag(switch, lambda job: bool(job.train.matmul_dtype)),
    "--cuda-graph-impl": Flag(
        word,
        lambda job: _GRAPH_IMPLS.get(job.train.cuda_graphs),
        "train.cuda_graphs",
        lambda _, args: combined.stated_cuda_graphs(args),
        default="none",
    ),
    "--enable-cuda-graph": Flag(switch, also="--external-cuda-graph"),
    "--cuda-graph-modules": Flag(
        words, lambda job: graphed_modules(job) or None, default=[], also="--cuda-graph-scope"
    ),
    # The check reads a value on the host, which a graph cannot hold.
    "--no-check-for-nan-in-loss-and-grad": Flag(
        switch, lambda job: job.train.cuda_graphs == "full"
    ),
    "--attention-backend": Flag(
        word,
        lambda job: job.train.attention and _BACKENDS.get(job.train.attention, "flash"),
        "train.attention",
        lambda _, args: combined.stated_attention(args),
        default="auto",
    ),
    "--flash-attention-version": Flag(count, lambda job: _FLASH_VERSIONS.get(job.train.attention)),
    "--transformer-impl": Flag(word, default="transformer_engine"),
    "--use-flash-attn": Flag(switch, also="--use-flash-attn-v2"),
    "--use-flash-attn-v1": Flag(switch, also="--use-flash-attn-triton"),  # Megatron-DeepSpeed's
    "--cross-entropy-loss-fusion": Flag(switch, lambda job: True, is_timed=True),
    "--optimizer": Flag(
        word,
        lambda job: "adam" if "adam" in job.train.optimizer else job.train.optimizer,
        "train.optimizer",
        lambda _, args: combined.stated_optimizer(args),
        default="adam",
    ),
    "--sgd-momentum": Flag(
        number, lambda job: 0 if job.train.optimizer == "sgd" else None, default=0.9
    ),
    "--use-precision-aware-optimizer": Flag(switch, lambda job: is_precision_aware(job)),
    "--exp-avg-dtype": Flag(_dtype, lambda job: moments_dtype(job), default="fp32"),
    "--exp-avg-sq-dtype": Flag(
        _dtype,
        lambda job: moments_dtype(job),
        "train.optimizer_state",
        lambda dtype, _: "bf16_moments" if dtype in ("bf16", "fp16") else None,
        default="fp32",
    ),
    "--optimizer-cpu-offload": Flag(
        switch,
        lambda job: job.train.offload != "none",
        "train.offload",
        # Under DeepSpeed, its JSON says so.
        lambda is_given, args: "optimizer" if is_given else None if args["--deepspeed"] else "none",
        also="--cpu-optimizer",
    ),
    "--cpu-offloading-num-layers": Flag(
        count, lambda job: job.train.offload_layers or None, "train.offload_layers", default=0
    ),
    "--dataloader-inter-document-masking": Flag(switch, lambda job: job.has_documents),
    # The loader would build seq × seq values for each sample, which causal attention never reads.
    "--no-create-attention-mask-in-dataloader": Flag(switch, lambda job: True),
    "--train-iters": Flag(
        count,
        lambda job: job.steps or combined.DEFAULT_STEPS,
        "train.tokens",
        lambda _, args: combined.stated_tokens(args),
    ),
    "--train-samples": Flag(count),
}
FLAGS: Flags = {
    **(model.MODEL | model.ROPE | rope.FLAGS | model.LATENT_ATTENTION | model.ATTENTION),
    **(model.MOE | model.SOFTMAX_ROUTER | model.GROUPED_ROUTER),
    **(LAYOUT | DISPATCH | FULL_RECOMPUTE | FSDP | RECIPE),
}


def model_tables(is_latent: bool, has_experts: bool, is_grouped: bool) -> Flags:
    """The flags of a model's own kind of attention and of router, besides its positions."""
    router = model.GROUPED_ROUTER if is_grouped else model.SOFTMAX_ROUTER
    attention = model.LATENT_ATTENTION if is_latent else model.ATTENTION
    return model.MODEL | attention | (model.MOE | router if has_experts else {})


def flags_of(launch: Launch) -> dict[str, list[str]]:
    """Each flag that the job needs, with the words that follow it."""
    sizes, layout, has_experts = launch.sizes, launch.layout, bool(launch.graph.experts)
    is_grouped = sizes.get("router") == "grouped_router"
    of_model = model_tables(bool(sizes.get("kv_rank")), has_experts, is_grouped)
    values = {name: flag.write(sizes) for name, flag in of_model.items()}
    if sizes["rotary_dim"]:
        values |= {name: flag.write(sizes) for name, flag in model.ROPE.items()}
        values |= rope.scaling_flags(sizes)
    of_job = LAYOUT | (FULL_RECOMPUTE if layout.recompute == "full" else {})
    of_job |= (DISPATCH if has_experts else {}) | (FSDP if layout.zero > 1 else {}) | RECIPE
    values |= {name: flag.write(launch) for name, flag in of_job.items()}
    return {
        flag: [] if value is True else value if isinstance(value, list) else [str(value)]
        for flag, value in values.items()
        if value is not None and value is not False
    }


# What several flags are written from.


def has_sp(launch: Launch) -> bool:
    return launch.layout.sp and launch.layout.tp > 1


def has_pp_inside_dp(launch: Launch) -> bool:
    layout = launch.layout
    return min(layout.pp, layout.dp) > 1 and layout.order.index("pp") < layout.order.index("dp")


def optimizer_instances(launch: Launch) -> int:
    """The number of ZeRO groups that each hold the optimizer's whole state."""
    return launch.data_ranks // launch.shard_ranks if launch.layout.zero else 1


def moments_dtype(launch: Launch) -> str | None:
    """The dtype of Adam's moments, or None for fp32."""
    if launch.train.optimizer == "adamw_8bit":
        return "fp8"
    return "bf16" if launch.train.optimizer_state == "bf16_moments" else None


def is_precision_aware(launch: Launch) -> bool:
    """Whether the job needs Megatron's precision-aware optimizer, which is always distributed."""
    return launch.train.offload != "none" or moments_dtype(launch) is not None


def recompute_modules(launch: Launch) -> list[str]:
    """Those that the layout reruns and the model has. Megatron refuses some that a model lacks."""
    layout = launch.layout
    if not (layout.recompute_modules or layout.recompute == "selective"):
        return []
    named = layout.recompute_modules or launch.spec.plan.modules or ("core_attn",)
    return [module for module in modules_in(launch.graph) if module in named]


def flex_backend(launch: Launch) -> str | None:
    """DeepEP or HybridEP. Without ep they have nobody to send to, and DeepEP does not start."""
    dispatcher = launch.train.dispatcher
    return dispatcher if dispatcher != "alltoall" and launch.layout.ep > 1 else None


def pads_expert_ranks(launch: Launch) -> bool:
    """Whether a full CUDA graph must fix each rank's rows, since no capacity fixes an expert's."""
    train = launch.train
    return (
        bool(launch.graph.experts) and train.cuda_graphs == "full" and train.routing != "capacity"
    )


def graphed_modules(launch: Launch) -> list[str]:
    """The static parts of a layer, as far as Megatron lets partial CUDA graphs hold them."""
    train, has_experts = launch.train, bool(launch.graph.experts)
    if train.cuda_graphs != "partial":
        return []
    reads_back = train.routing == "capacity" and not flex_backend(launch)
    graphed = {
        "attn": True,
        "mlp": not has_experts or (launch.sizes["dense_layers"] and not train.ep_overlap),
        "moe_router": has_experts,
        "moe_preprocess": has_experts and not reads_back,
    }
    return [module for module, is_graphed in graphed.items() if is_graphed]


def _overlaps_dp(launch: Launch) -> bool:
    return launch.train.overlap != "none" and launch.data_ranks > 1


def _cp_comm_type(launch: Launch) -> list[str] | None:
    """The default ring takes no window. An all-gather does, and moves the same keys and values."""
    layers = windowed(launch.sizes)
    if launch.layout.cp == 1 or not any(layers):
        return None
    return ["all_gather"] if all(layers) else ["all_gather" if local else "p2p" for local in layers]
