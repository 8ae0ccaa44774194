"""Megatron-LM's launch script, and what it cannot run. `flags.py` has the flags."""

import shlex
from collections.abc import Iterator, Sequence
from math import gcd

from harness.trainers.launch import Launch, comments, lacked_settings
from harness.trainers.megatron import combined, flags, rules
from harness.trainers.megatron.dry import dry_command as dry_command
from harness.trainers.megatron.rope import dropped_scaling
from harness.trainers.megatron.script import planned_with

NAME, SUFFIX, LANGUAGE = "Megatron-LM", ".sh", "bash"
REQUIRES = ("megatron.core",)

_NO_FLAG = {
    "output_norms": "norms on a layer's results",
    "logit_cap": "capped logits",
    "scaled_embeddings": "scaled embeddings",
}
_BERT_SCRIPT = '"$(find . -name pretrain_bert.py | head -n 1)"'  # its folder differs by version


def lacks(launch: Launch) -> Iterator[str]:
    if not (launch.graph.family and launch.graph.has_layouts):
        yield "it trains only the transformer families"
        return
    yield from _model_lacks(launch)
    yield from _recipe_lacks(launch)
    yield from lacked_settings(launch, "megatron", routings=("balanced", "capacity"))
    yield from rules.lacks(launch)


def _model_lacks(launch: Launch) -> Iterator[str]:
    sizes = launch.sizes
    yield from (f"it has no flag for {what}" for key, what in _NO_FLAG.items() if sizes[key])
    if (sizes["activation"] == "silu") != (sizes["mlp"] != "plain_mlp") or (
        sizes["activation"] == "relu"
    ):
        yield f"it has no flag for this model's MLP with {sizes['activation']}"
    if sizes["layer"] == "parallel_layer":
        yield "it has no flag for attention and the MLP in parallel (use_parallel_residual)"
    if sizes["out_bias"] != sizes["mlp_bias"] or (sizes["mlp_bias"] and not sizes["qkv_bias"]):
        yield "it has biases on all of a layer's projections, on q, k and v alone, or on none"
    if sizes.get("mtp_layers") and not sizes["rotary_dim"]:
        yield "it has multi-token prediction only with rotary positions (model.mtp_layers)"


def _recipe_lacks(launch: Launch) -> Iterator[str]:
    train = launch.train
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
    if train.optimizer == "muon" and train.dtype == "fp16":
        yield "it has no Muon in fp16 (train.dtype)"
    if train.optimizer_state == "bf16":
        yield 'it always keeps master weights (train.optimizer_state = "bf16")'
    if train.optimizer_state == "bf16_moments":
        if train.optimizer != "adamw":
            yield f"it has no bf16 moments for {train.optimizer} (train.optimizer_state)"
        if train.offload != "none":
            yield "it keeps offloaded moments in fp32 (train.optimizer_state)"
    if train.offload == "weights":
        yield 'it cannot offload weights (train.offload = "weights")'
    if train.offload != "none" and train.optimizer != "adamw":
        yield f"it offloads only AdamW, not {train.optimizer} (train.offload)"
    if train.offload_layers >= launch.sizes["layers"]:
        yield "it cannot offload the last layer's activations (train.offload_layers)"
    if launch.has_documents and not launch.sizes["causal"]:
        yield "it packs documents only for causal models (train.doc_len)"


def refusals(launch: Launch) -> Iterator[str]:
    train, layout = launch.train, launch.layout
    if not layout.zero and launch.data_ranks > 1 and flags.is_precision_aware(launch):
        yield "needs ZeRO for an offloaded optimizer, or for moments in 8 or 16 bits"
    if layout.recompute_layers and layout.recompute == "selective":
        yield "applies selective recompute to every layer"
    if train.optimizer == "muon" and layout.zero > 1:
        yield "has no Muon under ZeRO-2 or 3"
    if layout.zero > 1 and train.dtype == "fp16":  # unscaling fails on a rank's empty shards
        yield "has no fp16 under ZeRO-2 or 3"
    if layout.cp > 1 and train.attention == "unfused":
        yield "has no context parallelism with unfused attention"
    if train.offload_layers and (layout.pp > 1 or layout.recompute != "none"):
        yield "offloads activations only without a pipeline and without recompute"
    if launch.graph.experts:
        yield from _expert_refusals(launch)
    yield from rules.refusals(launch)


def _expert_refusals(launch: Launch) -> Iterator[str]:
    layout, instances = launch.layout, flags.optimizer_instances(launch)
    has_pp_inside = flags.has_pp_inside_dp(launch)
    if instances == 1 and not has_pp_inside:
        return
    expert_dp = layout.tp * launch.data_ranks // (launch.expert_tp * layout.ep)
    if expert_dp % instances:
        yield f"cannot divide an expert's {expert_dp} replicas among {instances} ZeRO groups"
    if has_pp_inside and expert_dp != layout.dp:
        yield "puts pp inside dp only if ep × etp equals tp × cp"


def notes(launch: Launch) -> Iterator[str]:
    train = launch.train
    yield "Add your data, tokenizer and learning rate as arguments of the script."
    if not launch.steps:
        yield f"It stops after {combined.DEFAULT_STEPS:,} steps: set train.tokens or --train-iters."
    yield from (f"Not quite the same model: {what}." for what in _differences(launch))
    if launch.graph.experts and not launch.sizes["aux_loss_coeff"]:
        yield "The model gives no load-balancing loss. For one, add --moe-aux-loss-coeff."
    if train.optimizer == "adamw_8bit":
        yield "Its 8-bit Adam keeps the moments in FP8, and needs Transformer Engine."
    if train.optimizer == "muon":
        yield "Its Muon needs the package emerging_optimizers."
    if launch.has_documents:
        yield f"The time is for documents of {train.doc_len:,} tokens; it masks at your data's own."
    if launch.layout.cp > 1 and any(flags.windowed(launch.sizes)):
        yield "With a window, cp all-gathers keys and values. The estimate is for a ring."
    if train.compiled:
        yield "It has no flag for torch.compile (train.compiled), and uses its own fused kernels."
    if launch.graph.experts:
        yield from _expert_notes(launch)
    if train.cuda_graphs == "full":
        yield "A full CUDA graph needs Transformer Engine 2.7, and turns off the check for NaNs."


def _expert_notes(launch: Launch) -> Iterator[str]:
    train, graphed = launch.train, flags.graphed_modules(launch)
    if backend := flags.flex_backend(launch):
        branch = ", from its hybrid-ep branch" if backend == "hybridep" else ""
        yield f"The dispatcher needs DeepEP{branch}."
    if train.routing == "capacity":
        yield "Each expert is padded to the mean load, and the tokens over that are dropped."
    if flags.pads_expert_ranks(launch):
        yield (
            f"The graph gives each expert rank room for {flags.RANK_CAPACITY} times the mean load. "
            "A step that overflows it is run again."
        )
    if graphed and launch.sizes["dense_layers"] and "mlp" not in graphed:
        yield "With train.ep_overlap the dense MLPs run outside CUDA graphs, unlike the estimate."
    if graphed and "moe_preprocess" not in graphed:
        yield "The dispatcher's preprocessing runs outside CUDA graphs, since it pads to capacity."


def _differences(launch: Launch) -> Iterator[str]:
    """What Megatron computes differently, at the same cost."""
    sizes = launch.sizes
    if sizes["rotary_dim"] and (dropped := dropped_scaling(sizes)):
        yield f"it has no flag for rope_scaling's {', '.join(dropped)}"
    if sizes["embedding_dropout"] != sizes["dropout"]:
        yield f"the embeddings' dropout is {sizes['dropout']}, not {sizes['embedding_dropout']}"
    if sizes["layer"] == "post_norm_layer":
        yield "its BERT normalises before each branch, not after each residual add"
    if sizes.get("kv_rank") and not sizes["q_rank"]:
        yield "latent attention with no query rank has one more norm, before the queries"
    if not launch.graph.experts:
        return
    is_grouped, top_k = sizes["router"] == "grouped_router", sizes["top_k"]
    if top_k == 1 and sizes["normalized_top_k"]:
        yield "a token's one expert is weighted by its score, not by 1"
    if is_grouped and top_k > 1 and not sizes["normalized_top_k"]:
        yield "it always normalises the chosen experts' sigmoid scores"
    ranked = top_k // sizes["top_groups"]
    if is_grouped and sizes["top_groups"] < sizes["expert_groups"] and ranked != 2:
        yield f"it ranks a group of experts by its best {ranked}, not its best 2"


def settings(launch: Launch) -> dict[str, str]:
    """Each flag of the export, with its value as text. A user's run pads its vocabulary itself."""
    written = flags.flags_of(launch).items()
    return {flag: " ".join(words) for flag, words in written if flag != "--padded-vocab-size"}


def write(launch: Launch, header: Sequence[str]) -> str:
    script = "pretrain_gpt.py" if launch.sizes["causal"] else _BERT_SCRIPT
    arguments = (shlex.join([flag, *words]) for flag, words in flags.flags_of(launch).items())
    lines = [f"{launch.torchrun} {script}", *arguments, '"$@"']
    about = comments(*header, *planned_with(launch))
    return "#!/bin/sh\n" + about + _environment(launch) + " \\\n  ".join(lines) + "\n"


def _environment(launch: Launch) -> str:
    layout, train = launch.layout, launch.train
    variables: dict[str, int] = {}
    # TP and CP need kernels to start in the order issued. FSDP and EP overlap need several queues.
    if layout.zero < 2 and (train.ep_overlap or layout.tp * layout.cp > 1):
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = 32 if train.ep_overlap else 1
    if train.cuda_graphs != "none":  # or graphs fault on an allocator's expandable segments
        variables["NCCL_GRAPH_REGISTER"] = 0
    if flags.flex_backend(launch) == "hybridep":
        ranks = gcd(layout.ep * launch.expert_tp, launch.nvlink_domain)
        variables["NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"] = ranks
        variables["USE_MNNVL"] = int(launch.hosts_per_domain > 1)
    unset = "unset CUDA_DEVICE_MAX_CONNECTIONS\n" if layout.zero >= 2 else ""
    return unset + "".join(f"export {name}={value}\n" for name, value in variables.items())
