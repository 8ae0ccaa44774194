"""Megatron-LM's flags as tables: each flag, and how its value follows from the job.

Read from megatron/training/arguments.py of core 0.21. A value of None or False leaves the flag out,
True writes it alone, and a list writes several words.
"""

from collections.abc import Callable, Mapping
from itertools import cycle, groupby, islice
from typing import Any

from harness.graph.family import Cuts, padded
from harness.layout.modules import modules_in
from harness.trainers.launch import Launch
from harness.trainers.megatron.rope import scaling_flags

DEFAULT_STEPS = 1000  # Megatron does not start without a number of steps
RANK_CAPACITY = 1.5  # times the mean load: the rows that a full CUDA graph gives an expert rank

_BACKENDS = {"cudnn": "fused", "unfused": "unfused"}  # and "flash", at the version installed
_FSDP_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
_GRAPH_IMPLS = {"partial": "transformer_engine", "full": "full_iteration"}
# Under one scale for a whole tensor, gradients need E5M2's range. Under one for a block they don't.
_FP8_FORMATS = {"delayed": "hybrid", "tensorwise": "hybrid", "blockwise": "e4m3", "mxfp8": "e4m3"}

Sizes = Mapping[str, Any]
SizeFlags = dict[str, Callable[[Sizes], Any]]
JobFlags = dict[str, Callable[[Launch], Any]]

MODEL: SizeFlags = {
    "--num-layers": lambda sizes: sizes["layers"],
    "--mtp-num-layers": lambda sizes: sizes.get("mtp_layers"),
    "--hidden-size": lambda sizes: sizes["hidden"],
    "--ffn-hidden-size": lambda sizes: sizes["dense_ffn" if sizes["dense_layers"] else "ffn"],
    "--num-attention-heads": lambda sizes: sizes["heads"],
    "--vocab-size": lambda sizes: sizes["vocab"],
    "--max-position-embeddings": lambda sizes: sizes["positions"] or sizes["seq"],
    "--normalization": lambda sizes: sizes["norm"] == "rms_norm" and "RMSNorm",
    "--norm-epsilon": lambda sizes: sizes["eps"],
    "--hidden-dropout": lambda sizes: sizes["dropout"],
    "--attention-dropout": lambda sizes: sizes["attention_dropout"],
    "--swiglu": lambda sizes: sizes["activation"] == "silu",
    "--no-bias-gelu-fusion": lambda sizes: sizes["activation"] == "gelu",  # fused, it is tanh's
    "--disable-bias-linear": lambda sizes: not sizes["mlp_bias"],
    "--add-qkv-bias": lambda sizes: sizes["qkv_bias"] and not sizes["mlp_bias"],
    "--untie-embeddings-and-output-weights": lambda sizes: not sizes["tied_embeddings"],
    "--bert-no-binary-head": lambda sizes: not sizes["causal"],
}
ROPE: SizeFlags = {
    "--position-embedding-type": lambda sizes: "rope",
    "--rotary-base": lambda sizes: round(sizes["rope_base"]),
    "--rotary-percent": lambda sizes: sizes["rotary_share"] < 1 and sizes["rotary_share"],
}
ATTENTION: SizeFlags = {
    "--group-query-attention": lambda sizes: sizes["kv_heads"] != sizes["heads"],
    "--num-query-groups": lambda sizes: sizes["kv_heads"] != sizes["heads"] and sizes["kv_heads"],
    "--kv-channels": lambda sizes: (
        sizes["head_dim"] * sizes["heads"] != sizes["hidden"] and sizes["head_dim"]
    ),
    "--qk-layernorm": lambda sizes: sizes["qk_norm"],
    # The tokens that a query sees before and after its own.
    "--window-size": lambda sizes: any(windowed(sizes)) and f"{sizes['window'] - 1},0",
    "--window-attn-skip-freq": lambda sizes: (
        len(set(windowed(sizes))) > 1 and _pattern(windowed(sizes))
    ),
}
LATENT_ATTENTION: SizeFlags = {
    "--multi-latent-attention": lambda sizes: True,
    "--qk-layernorm": lambda sizes: True,  # here, the norms of the latents
    "--q-lora-rank": lambda sizes: sizes["q_rank"] or None,
    "--kv-lora-rank": lambda sizes: sizes["kv_rank"],
    "--qk-head-dim": lambda sizes: sizes["head_dim"] - sizes["rotary_dim"],
    "--qk-pos-emb-head-dim": lambda sizes: sizes["rotary_dim"],
    "--v-head-dim": lambda sizes: sizes["value_dim"],
}
MOE: SizeFlags = {
    "--num-experts": lambda sizes: sizes["experts"],
    "--moe-ffn-hidden-size": lambda sizes: sizes["ffn"],
    "--moe-router-topk": lambda sizes: sizes["top_k"],
    "--moe-grouped-gemm": lambda sizes: True,
    "--moe-permute-fusion": lambda sizes: True,
    "--moe-layer-freq": lambda sizes: (
        sizes["dense_layers"] > 0
        and _pattern([layer >= sizes["dense_layers"] for layer in range(sizes["layers"])])
    ),
    "--moe-shared-expert-intermediate-size": lambda sizes: (
        sizes["shared_experts"] * sizes["ffn"] or None
    ),
    "--moe-aux-loss-coeff": lambda sizes: sizes["aux_loss_coeff"] or None,
}
SOFTMAX_ROUTER: SizeFlags = {
    "--moe-router-pre-softmax": lambda sizes: not sizes["normalized_top_k"] or sizes["top_k"] == 1,
}
GROUPED_ROUTER: SizeFlags = {
    "--moe-router-score-function": lambda sizes: "sigmoid",
    "--moe-router-enable-expert-bias": lambda sizes: True,
    "--moe-router-load-balancing-type": lambda sizes: "seq_aux_loss",
    "--moe-router-num-groups": lambda sizes: sizes["expert_groups"],
    "--moe-router-group-topk": lambda sizes: sizes["top_groups"],
    "--moe-router-topk-scaling-factor": lambda sizes: sizes["routed_scale"],
}

LAYOUT: JobFlags = {
    # Without this one, the tokenizer's size replaces --vocab-size.
    "--padded-vocab-size": lambda job: padded(job.sizes, Cuts(job.layout.tp)).get(
        "vocab", job.sizes["vocab"]
    ),
    "--seq-length": lambda job: job.graph.seq,
    "--global-batch-size": lambda job: job.graph.batch,
    "--micro-batch-size": lambda job: job.layout.micro_batch,
    "--tensor-model-parallel-size": lambda job: job.layout.tp,
    "--sequence-parallel": lambda job: has_sp(job),
    "--tp-comm-overlap": lambda job: has_sp(job) and job.train.overlap == "all",
    "--context-parallel-size": lambda job: job.layout.cp,
    "--cp-comm-type": lambda job: _cp_comm_type(job),
    "--pipeline-model-parallel-size": lambda job: job.layout.pp,
    "--pipeline-model-parallel-layout": lambda job: _is_uneven(job) and _stages(job),
    "--num-virtual-stages-per-pipeline-rank": lambda job: (
        job.layout.vpp > 1 and not _is_uneven(job) and job.layout.vpp
    ),
    "--use-tp-pp-dp-mapping": lambda job: has_pp_inside_dp(job),
    "--expert-model-parallel-size": lambda job: bool(job.graph.experts) and job.layout.ep,
    "--expert-tensor-parallel-size": lambda job: bool(job.graph.experts) and job.expert_tp,
    "--use-distributed-optimizer": lambda job: (
        job.layout.zero > 0 or is_precision_aware(job) or bool(job.train.matmul_dtype)
    ),
    "--num-distributed-optimizer-instances": lambda job: (
        optimizer_instances(job) > 1 and optimizer_instances(job)
    ),
    "--overlap-grad-reduce": lambda job: _overlaps_dp(job),
    "--overlap-param-gather": lambda job: _overlaps_dp(job) and job.layout.zero > 0,
    "--recompute-granularity": lambda job: job.layout.recompute != "none" and job.layout.recompute,
    "--recompute-modules": lambda job: recompute_modules(job) or None,
}
DISPATCH: JobFlags = {
    "--moe-token-dispatcher-type": lambda job: "flex" if flex_backend(job) else "alltoall",
    "--moe-flex-dispatcher-backend": lambda job: flex_backend(job),
    # DeepSeek's router scores in fp32, and DeepEP and HybridEP send nothing else.
    "--moe-router-dtype": lambda job: (
        bool(flex_backend(job) or job.sizes["router"] == "grouped_router") and "fp32"
    ),
    "--overlap-moe-expert-parallel-comm": lambda job: job.train.ep_overlap,
    "--moe-shared-expert-overlap": lambda job: (
        job.sizes["shared_experts"] > 0
        and job.train.dispatcher == "alltoall"
        and not job.train.ep_overlap
    ),
    "--moe-router-force-load-balancing": lambda job: job.train.routing == "balanced",
    "--moe-expert-capacity-factor": lambda job: job.train.routing == "capacity" and 1,
    "--moe-pad-expert-input-to-capacity": lambda job: job.train.routing == "capacity",
    "--moe-expert-rank-capacity-factor": lambda job: pads_expert_ranks(job) and RANK_CAPACITY,
    "--moe-use-grouped-tensor": lambda job: pads_expert_ranks(job),
    "--moe-paged-stash": lambda job: pads_expert_ranks(job),  # saves only the rows that are used
}
FULL_RECOMPUTE: JobFlags = {
    "--recompute-method": lambda job: "block" if job.layout.recompute_layers else "uniform",
    "--recompute-num-layers": lambda job: job.layout.recompute_layers or 1,
}
FSDP: JobFlags = {
    "--use-megatron-fsdp": lambda job: True,
    "--data-parallel-sharding-strategy": lambda job: _FSDP_STRATEGIES[job.layout.zero],
    "--megatron-fsdp-main-grads-dtype": lambda job: job.train.grad_dtype or "fp32",
    "--init-model-with-meta-device": lambda job: True,  # or each rank first builds the whole model
    "--ckpt-format": lambda job: "fsdp_dtensor",
}
RECIPE: JobFlags = {
    "--bf16": lambda job: job.train.dtype == "bf16",
    "--fp16": lambda job: job.train.dtype == "fp16",
    "--grad-reduce-in-bf16": lambda job: job.train.dtype == job.train.grad_dtype == "bf16",
    "--accumulate-allreduce-grads-in-fp32": lambda job: (
        job.train.dtype == "fp16" and job.train.grad_dtype == "fp32"
    ),
    "--fp8-format": lambda job: job.train.matmul_dtype and _FP8_FORMATS[job.train.fp8_recipe],
    "--fp8-recipe": lambda job: job.train.matmul_dtype and job.train.fp8_recipe,
    "--fp8-param-gather": lambda job: bool(job.train.matmul_dtype),
    "--cuda-graph-impl": lambda job: _GRAPH_IMPLS.get(job.train.cuda_graphs),
    "--cuda-graph-modules": lambda job: graphed_modules(job) or None,
    # The check reads a value on the host, which a graph cannot hold.
    "--no-check-for-nan-in-loss-and-grad": lambda job: job.train.cuda_graphs == "full",
    "--attention-backend": lambda job: (
        job.train.attention and _BACKENDS.get(job.train.attention, "flash")
    ),
    "--cross-entropy-loss-fusion": lambda job: True,
    "--optimizer": lambda job: "adam" if "adam" in job.train.optimizer else job.train.optimizer,
    "--sgd-momentum": lambda job: 0 if job.train.optimizer == "sgd" else None,
    "--use-precision-aware-optimizer": lambda job: is_precision_aware(job),
    "--exp-avg-dtype": lambda job: moments_dtype(job),
    "--exp-avg-sq-dtype": lambda job: moments_dtype(job),
    "--optimizer-cpu-offload": lambda job: job.train.offload != "none",
    "--cpu-offloading-num-layers": lambda job: job.train.offload_layers or None,
    "--dataloader-inter-document-masking": lambda job: job.has_documents,
    # The loader would build seq × seq values for each sample, which causal attention never reads.
    "--no-create-attention-mask-in-dataloader": lambda job: True,
    "--train-iters": lambda job: job.steps or DEFAULT_STEPS,
}


def flags_of(launch: Launch) -> dict[str, list[str]]:
    """Each flag that the job needs, with the words that follow it."""
    sizes, layout = launch.sizes, launch.layout
    model = MODEL | (LATENT_ATTENTION if sizes.get("kv_rank") else ATTENTION)
    if launch.graph.experts:
        model |= MOE | (GROUPED_ROUTER if sizes["router"] == "grouped_router" else SOFTMAX_ROUTER)
    values = {flag: rule(sizes) for flag, rule in model.items()}
    if sizes["rotary_dim"]:
        values |= {flag: rule(sizes) for flag, rule in ROPE.items()} | scaling_flags(sizes)
    job = LAYOUT | (FULL_RECOMPUTE if layout.recompute == "full" else {})
    job |= DISPATCH if launch.graph.experts else {}
    job |= (FSDP if layout.zero in _FSDP_STRATEGIES else {}) | RECIPE
    values |= {flag: rule(launch) for flag, rule in job.items()}
    return {
        flag: [] if value is True else value if isinstance(value, list) else [str(value)]
        for flag, value in values.items()
        if value is not None and value is not False
    }


def windowed(sizes: Sizes) -> list[bool]:
    """Whether each layer's attention has a window that is shorter than the sequence."""
    has_window = 0 < sizes["window"] < sizes["seq"]
    is_full = islice(cycle(sizes["full_pattern"] or [False]), sizes["layers"])
    return [has_window and not full for full in is_full]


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


def _is_uneven(launch: Launch) -> bool:
    return len(set(launch.stage_layers)) > 1


def _stages(launch: Launch) -> str:
    """E is the embedding, t a layer, m a multi-token prediction layer and L the loss."""
    stages = "|".join(f"t*{layers}" if layers else "" for layers in launch.stage_layers)
    return f"E{stages}{'m' * launch.sizes.get('mtp_layers', 0)}L"


def _pattern(layers: list[bool]) -> str:
    """A 0 or 1 for each layer, in runs, as in ([0]*3+[1]*58)."""
    return "(" + "+".join(f"[{int(bit)}]*{len(list(run))}" for bit, run in groupby(layers)) + ")"
