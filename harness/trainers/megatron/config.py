"""Megatron-LM's flags, as a shell script. Read from megatron/training/arguments.py of core 0.21.

Each flag is spelt out in full where it is decided, so search for its name. `write` joins three
groups: `_model_flags` (with attention and MoE), `_layout_flags` (batch sizes, parallelism, ZeRO,
overlap and recompute) and `_recipe_flags` (precision, attention backend, optimizer and data).
`_environment` sets the variables.
"""

import shlex
from collections.abc import Iterator, Sequence

from harness.trainers.launch import Launch, comments

NAME, SUFFIX, LANGUAGE = "Megatron-LM", ".sh", "bash"

Flag = tuple[object, ...]  # its name, then its values

_BACKENDS = {"cudnn": "fused", "unfused": "unfused"}  # and "flash", at the version installed
_NO_FLAG = {
    "output_norms": "norms on a layer's results",
    "logit_cap": "capped logits",
    "scaled_embeddings": "scaled embeddings",
}


def lacks(launch: Launch) -> Iterator[str]:
    train, sizes = launch.train, launch.sizes
    if not (launch.graph.family and launch.graph.has_layouts):
        yield "it trains only the transformer families"
        return
    yield from (f"it has no flag for {what}" for key, what in _NO_FLAG.items() if sizes[key])
    if (sizes["activation"] == "silu") != (sizes["mlp"] != "plain_mlp") or (
        sizes["activation"] == "relu"
    ):
        yield f"it has no flag for this model's MLP with {sizes['activation']}"
    if train.lora:
        yield "it has no LoRA (train.lora)"
    if train.frozen:
        yield "it cannot freeze weights by name (train.frozen)"
    if train.base_dtype not in (None, train.dtype):
        yield f"it cannot store weights in {train.base_dtype} (train.base_dtype)"
    if train.loss == "fused":
        yield 'it has no chunked loss, and holds all the logits (train.loss = "fused")'
    if train.grad_dtype not in (None, "fp32", train.dtype):
        yield f"it cannot keep {train.dtype} weights' gradients in {train.grad_dtype}"
    if train.offload != "none" and train.optimizer != "adamw":
        yield f"it offloads only AdamW, not {train.optimizer} (train.offload)"


def refusals(launch: Launch) -> Iterator[str]:
    train, zero = launch.train, launch.layout.zero
    needs_zero = train.offload != "none" or train.optimizer == "adamw_8bit"
    if needs_zero and not zero and launch.data_ranks > 1:
        yield "needs ZeRO for an 8-bit or an offloaded optimizer"
    if launch.layout.recompute_layers and launch.layout.recompute == "selective":
        yield "applies selective recompute to every layer"
    if train.optimizer == "muon" and zero > 1:
        yield "has no Muon under ZeRO-2 or 3"


def notes(launch: Launch) -> Iterator[str]:
    train = launch.train
    yield "Add your data, tokenizer and learning rate as arguments of the script."
    if train.optimizer == "adamw_8bit":
        yield "Its 8-bit Adam keeps the moments in FP8, and needs Transformer Engine."
    if train.doc_len:
        yield "train.doc_len saves time only if your data loader gives packed (THD) batches."
    if train.compiled:
        yield "It has no flag for torch.compile (train.compiled), and uses its own fused kernels."


def write(launch: Launch, header: Sequence[str]) -> str:
    flags = (*_model_flags(launch), *_layout_flags(launch), *_recipe_flags(launch))
    script = "pretrain_gpt.py" if launch.sizes["causal"] else "pretrain_bert.py"
    lines = [f"{launch.torchrun} {script}", *(shlex.join(map(str, flag)) for flag in flags), '"$@"']
    return "#!/bin/sh\n" + comments(*header) + _environment(launch) + " \\\n  ".join(lines) + "\n"


def _environment(launch: Launch) -> str:
    """Megatron's TP and CP need kernels to start in the order issued; its FSDP refuses that."""
    layout = launch.layout
    if layout.zero >= 2:
        return "unset CUDA_DEVICE_MAX_CONNECTIONS\n"
    if layout.tp * layout.cp > 1:
        return "export CUDA_DEVICE_MAX_CONNECTIONS=1\n"
    return ""


def _model_flags(launch: Launch) -> Iterator[Flag]:
    sizes = launch.sizes
    yield "--num-layers", sizes["layers"]
    if sizes.get("mtp_layers"):
        yield "--mtp-num-layers", sizes["mtp_layers"]
    yield "--hidden-size", sizes["hidden"]
    yield "--ffn-hidden-size", sizes["dense_ffn" if sizes["dense_layers"] else "ffn"]
    yield "--num-attention-heads", sizes["heads"]
    yield from _latent_attention_flags(launch) if sizes.get("kv_rank") else _attention_flags(launch)
    yield "--vocab-size", sizes["vocab"]
    yield "--max-position-embeddings", sizes["positions"] or sizes["seq"]
    if not sizes["positions"]:
        yield "--position-embedding-type", "rope"
    if sizes["norm"] == "rms_norm":
        yield "--normalization", "RMSNorm"
    yield "--norm-epsilon", sizes["eps"]
    yield "--hidden-dropout", sizes["dropout"]
    yield "--attention-dropout", sizes["attention_dropout"]
    switches = {
        "--swiglu": sizes["activation"] == "silu",
        "--disable-bias-linear": not sizes["mlp_bias"],
        "--add-qkv-bias": sizes["qkv_bias"] and not sizes["mlp_bias"],
        "--untie-embeddings-and-output-weights": not sizes["tied_embeddings"],
        "--bert-no-binary-head": not sizes["causal"],
    }
    yield from ((flag,) for flag, wanted in switches.items() if wanted)
    if launch.graph.experts:
        yield from _moe_flags(launch)


def _attention_flags(launch: Launch) -> Iterator[Flag]:
    sizes = launch.sizes
    if sizes["kv_heads"] != sizes["heads"]:
        yield ("--group-query-attention",)
        yield "--num-query-groups", sizes["kv_heads"]
    if sizes["head_dim"] * sizes["heads"] != sizes["hidden"]:
        yield "--kv-channels", sizes["head_dim"]
    if 0 < sizes["rotary_share"] < 1:
        yield "--rotary-percent", sizes["rotary_share"]
    if sizes["qk_norm"]:
        yield ("--qk-layernorm",)
    if 0 < sizes["window"] < sizes["seq"]:
        yield "--window-size", f"{sizes['window'] - 1},0"  # the tokens before and after its own


def _latent_attention_flags(launch: Launch) -> Iterator[Flag]:
    sizes = launch.sizes
    yield ("--multi-latent-attention",)
    yield ("--qk-layernorm",)
    if sizes["q_rank"]:
        yield "--q-lora-rank", sizes["q_rank"]
    yield "--kv-lora-rank", sizes["kv_rank"]
    yield "--qk-head-dim", sizes["head_dim"] - sizes["rotary_dim"]
    yield "--qk-pos-emb-head-dim", sizes["rotary_dim"]
    yield "--v-head-dim", sizes["value_dim"]


def _moe_flags(launch: Launch) -> Iterator[Flag]:
    sizes = launch.sizes
    yield "--num-experts", sizes["experts"]
    yield "--moe-ffn-hidden-size", sizes["ffn"]
    yield "--moe-router-topk", sizes["top_k"]
    yield "--moe-token-dispatcher-type", "alltoall"
    yield ("--moe-grouped-gemm",)
    if dense := min(sizes["dense_layers"], sizes["layers"]):
        yield "--moe-layer-freq", f"([0]*{dense}+[1]*{sizes['layers'] - dense})"
    if sizes["shared_experts"]:
        yield "--moe-shared-expert-intermediate-size", sizes["shared_experts"] * sizes["ffn"]
    if sizes["router"] == "grouped_router":
        yield "--moe-router-score-function", "sigmoid"
        yield ("--moe-router-enable-expert-bias",)
        yield "--moe-router-num-groups", sizes["expert_groups"]
        yield "--moe-router-group-topk", sizes["top_groups"]
        yield "--moe-router-topk-scaling-factor", sizes["routed_scale"]
    elif not sizes["normalized_top_k"] or sizes["top_k"] == 1:
        yield ("--moe-router-pre-softmax",)


def _layout_flags(launch: Launch) -> Iterator[Flag]:
    layout = launch.layout
    yield "--seq-length", launch.graph.seq
    yield "--global-batch-size", launch.graph.batch
    yield "--micro-batch-size", layout.micro_batch
    yield "--tensor-model-parallel-size", layout.tp
    if layout.sp and layout.tp > 1:
        yield ("--sequence-parallel",)
    yield "--context-parallel-size", layout.cp
    yield "--pipeline-model-parallel-size", layout.pp
    if len(set(launch.stage_layers)) > 1:  # E is the embedding, t a layer and L the loss
        stages = "|".join(f"t*{layers}" if layers else "" for layers in launch.stage_layers)
        yield "--pipeline-model-parallel-layout", f"E{stages}L"
    elif layout.vpp > 1:
        yield "--num-virtual-stages-per-pipeline-rank", layout.vpp
    if layout.order.index("pp") < layout.order.index("dp") and min(layout.pp, layout.dp) > 1:
        yield ("--use-tp-pp-dp-mapping",)
    if launch.graph.experts:
        yield "--expert-model-parallel-size", layout.ep
        yield "--expert-tensor-parallel-size", launch.expert_tp
    yield from _zero_and_overlap_flags(launch)
    if layout.recompute != "none":
        yield "--recompute-granularity", layout.recompute
    if layout.recompute == "full":
        yield "--recompute-method", "block" if layout.recompute_layers else "uniform"
        yield "--recompute-num-layers", layout.recompute_layers or 1


def _zero_and_overlap_flags(launch: Launch) -> Iterator[Flag]:
    train, zero = launch.train, launch.layout.zero
    if zero or train.offload != "none" or train.optimizer == "adamw_8bit":
        yield ("--use-distributed-optimizer",)
    if zero >= 2:
        yield ("--use-megatron-fsdp",)
        yield (
            "--data-parallel-sharding-strategy",
            "optim_grads_params" if zero == 3 else "optim_grads",
        )
        yield "--ckpt-format", "fsdp_dtensor"
    if zero and launch.shard_ranks < launch.data_ranks:
        yield "--num-distributed-optimizer-instances", launch.data_ranks // launch.shard_ranks
    if train.overlap != "none" and launch.data_ranks > 1:
        yield ("--overlap-grad-reduce",)
        if zero:
            yield ("--overlap-param-gather",)
    if train.overlap == "all" and launch.layout.sp and launch.layout.tp > 1:
        yield ("--tp-comm-overlap",)


def _recipe_flags(launch: Launch) -> Iterator[Flag]:
    train = launch.train
    if train.dtype == "bf16":
        yield ("--bf16",)
    if train.dtype == "fp16":
        yield ("--fp16",)
    if train.dtype == train.grad_dtype == "bf16":
        yield ("--grad-reduce-in-bf16",)
    if train.dtype == "fp16" and train.grad_dtype == "fp32":
        yield ("--accumulate-allreduce-grads-in-fp32",)
    if train.matmul_dtype:
        yield "--fp8-format", "hybrid"
        yield "--fp8-recipe", "tensorwise"
    if train.attention:
        yield "--attention-backend", _BACKENDS.get(train.attention, "flash")
    yield "--optimizer", "adam" if train.optimizer.startswith("adamw") else train.optimizer
    if train.optimizer == "adamw_8bit" or train.offload != "none":
        yield ("--use-precision-aware-optimizer",)
    if train.optimizer == "adamw_8bit":
        yield "--exp-avg-dtype", "fp8"
        yield "--exp-avg-sq-dtype", "fp8"
    if train.offload != "none":
        yield ("--optimizer-cpu-offload",)
    if train.doc_len:
        yield ("--reset-attention-mask",)
        yield ("--reset-position-ids",)
    if launch.steps:
        yield "--train-iters", launch.steps
