"""The flags that describe Megatron-LM's model. Each is written from a family's sizes."""

import re
from collections.abc import Callable, Mapping
from itertools import cycle, groupby, islice
from typing import Any

from harness.graph.family import Cuts, padded
from harness.spec.fields import MAX_LAYERS
from harness.trainers.megatron import rope
from harness.trainers.megatron.arguments import (
    NEEDED,
    Arguments,
    Flag,
    Flags,
    Undecided,
    count,
    number,
    pattern,
    positive,
    switch,
    word,
)

Sizes = Mapping[str, Any]
# The tokens of the files that each kind of tokenizer is usually given.
USUAL_VOCABS = {
    "gpt2bpetokenizer": 50257,
    "llama2tokenizer": 32000,
    "bertwordpiecelowercase": 30522,
    "bertwordpiececase": 28996,
}


def _size(size: str, kind: Callable[[str], Any] = positive, **options: Any) -> Flag:
    """A flag whose value is one of the family's sizes."""
    return Flag(kind, lambda sizes: sizes[size], f"model.{size}", **options)


def _window(text: str) -> int:
    """From the tokens that a query sees before and after its own; -1 is all."""
    if not (found := re.fullmatch(r"[(\[]?(-1|\d{1,12})[, ]+-?\d+[)\]]?", text)):
        raise ValueError("two numbers, such as 4095,0")
    return int(found[1]) + 1


MODEL: Flags = {
    "--num-layers": _size("layers", default=NEEDED, also="--encoder-num-layers"),
    "--mtp-num-layers": Flag(
        count, lambda sizes: sizes.get("mtp_layers"), "model.mtp_layers", lambda n, _: n or None
    ),
    "--hidden-size": _size("hidden", default=NEEDED),
    "--ffn-hidden-size": Flag(
        positive,
        lambda sizes: sizes["dense_ffn" if sizes["dense_layers"] else "ffn"],
        "model.ffn",
        lambda _, args: expert_ffn(args) if has_experts(args) else _ffn(args),
    ),
    "--num-attention-heads": _size("heads", default=NEEDED),
    "--vocab-size": _size("vocab", read=lambda _, args: _vocab(args)),
    "--make-vocab-size-divisible-by": Flag(positive, default=128),
    "--tokenizer-type": Flag(word, default=""),
    "--max-position-embeddings": Flag(
        positive,
        lambda sizes: sizes["positions"] or sizes["seq"],
        "model.positions",
        lambda rows, args: (rows or args["--seq-length"]) if rope.is_learned(args) else 0,
    ),
    "--normalization": Flag(
        word,
        lambda sizes: sizes["norm"] == "rms_norm" and "RMSNorm",
        "model.norm",
        lambda norm, _: "rms_norm" if norm == "rmsnorm" else "layer_norm",
        default="layernorm",
    ),
    "--norm-epsilon": _size("eps", number, default=1e-5, also="--layernorm-epsilon"),
    "--hidden-dropout": _size("dropout", number, default=0.1),
    "--attention-dropout": _size("attention_dropout", number, default=0.1),
    "--swiglu": Flag(
        switch,
        lambda sizes: sizes["activation"] == "silu",
        "model.activation",
        lambda is_given, args: "silu" if is_given else _other_activation(args),
    ),
    # Fused, GELU is tanh's.
    "--no-bias-gelu-fusion": Flag(switch, lambda sizes: sizes["activation"] == "gelu"),
    "--quick-geglu": Flag(switch),
    "--squared-relu": Flag(switch),
    "--disable-bias-linear": Flag(
        switch,
        lambda sizes: not sizes["mlp_bias"],
        "model.bias",
        lambda is_given, _: not is_given,
        also="--no-add-bias-linear",
    ),
    "--add-qkv-bias": Flag(
        switch,
        lambda sizes: sizes["qkv_bias"] and not sizes["mlp_bias"],
        "model.qkv_bias",
        lambda is_given, _: is_given or None,
    ),
    "--untie-embeddings-and-output-weights": Flag(
        switch,
        lambda sizes: not sizes["tied_embeddings"],
        "model.tied_embeddings",
        lambda is_given, _: not is_given,
    ),
    "--bert-no-binary-head": Flag(
        switch, lambda sizes: not sizes["causal"], also="--no-bert-binary-head"
    ),
}
ROPE: Flags = {
    "--position-embedding-type": Flag(
        word,
        lambda sizes: "rope",
        "model.rope_scaling",
        lambda _, args: rope.stated_scaling(args),
        default="learned_absolute",
    ),
    "--use-rotary-position-embeddings": Flag(switch),
    "--no-position-embedding": Flag(switch, also="--no-add-position-embedding"),
    "--rotary-base": Flag(
        number,
        lambda sizes: round(sizes["rope_base"]),
        "model.rope_base",
        lambda base, args: base if rope.is_rotary(args) else None,
        default=10000,
        also="--rope-theta --rotary-position-embeddings-theta",
    ),
    "--rotary-percent": Flag(
        number,
        lambda sizes: sizes["rotary_share"] < 1 and sizes["rotary_share"],
        "model.rotary_share",
        lambda share, args: share if rope.is_rotary(args) else 0.0,
        default=1.0,
    ),
}
ATTENTION: Flags = {
    "--group-query-attention": Flag(switch, lambda sizes: sizes["kv_heads"] != sizes["heads"]),
    "--num-query-groups": Flag(
        positive,
        lambda sizes: sizes["kv_heads"] != sizes["heads"] and sizes["kv_heads"],
        "model.kv_heads",
        lambda groups, args: (
            groups
            if args["--group-query-attention"]
            else args["--num-key-value-heads"] or args["--num-attention-heads"]
        ),
        default=1,
    ),
    "--num-key-value-heads": Flag(positive),  # Megatron-DeepSpeed's
    "--kv-channels": Flag(
        positive,
        lambda sizes: sizes["head_dim"] * sizes["heads"] != sizes["hidden"] and sizes["head_dim"],
        "model.head_dim",
    ),
    "--qk-layernorm": _size("qk_norm", switch),
    "--window-size": Flag(
        _window,
        lambda sizes: any(windowed(sizes)) and f"{sizes['window'] - 1},0",
        "model.window",
        lambda window, _: window or None,
    ),
    "--window-attn-skip-freq": Flag(
        pattern,
        lambda sizes: len(set(windowed(sizes))) > 1 and _in_runs(windowed(sizes)),
        "model.full_pattern",
        lambda skips, args: _full_pattern(skips) if skips and args["--window-size"] else None,
    ),
}
LATENT_ATTENTION: Flags = {
    "--multi-latent-attention": Flag(switch, lambda sizes: True),
    "--qk-layernorm": Flag(switch, lambda sizes: True, is_timed=True),  # here, of the latents
    "--q-lora-rank": Flag(positive, lambda sizes: sizes["q_rank"] or None, "model.q_rank"),
    "--kv-lora-rank": _size("kv_rank", default=32),
    "--qk-head-dim": Flag(
        positive,
        lambda sizes: sizes["head_dim"] - sizes["rotary_dim"],
        "model.head_dim",
        lambda plain, args: plain + args["--qk-pos-emb-head-dim"],
        default=128,
    ),
    "--qk-pos-emb-head-dim": _size("rotary_dim", default=64),
    "--v-head-dim": _size("value_dim", default=128),
}
MOE: Flags = {
    "--num-experts": _size("experts", count),
    "--moe-ffn-hidden-size": Flag(
        positive,
        lambda sizes: sizes["ffn"],
        "model.dense_ffn",  # since with this flag, --ffn-hidden-size is the dense layers'
        lambda _, args: _ffn(args) if _dense_layers(args["--moe-layer-freq"]) else None,
    ),
    "--moe-router-topk": _size("top_k", default=2),
    "--moe-grouped-gemm": Flag(switch, lambda sizes: True, is_timed=True),
    "--moe-permute-fusion": Flag(switch, lambda sizes: True, is_timed=True),
    "--moe-layer-freq": Flag(
        pattern,
        lambda sizes: (
            sizes["dense_layers"] > 0
            and _in_runs([layer >= sizes["dense_layers"] for layer in range(sizes["layers"])])
        ),
        "model.dense_layers",
        lambda layers, _: _dense_layers(layers) or None,
        default=1,
    ),
    "--moe-shared-expert-intermediate-size": Flag(
        count,
        lambda sizes: sizes["shared_experts"] * sizes["ffn"] or None,
        "model.shared_experts",
        lambda width, args: width // expert_ffn(args) if width else None,
    ),
    "--moe-aux-loss-coeff": Flag(
        number, lambda sizes: sizes["aux_loss_coeff"] or None, "model.aux_loss_coeff", default=0.0
    ),
    "--moe-router-topk-scaling-factor": Flag(
        number,
        lambda sizes: (
            (sizes["router"] == "grouped_router" or sizes["routed_scale"] != 1)
            and sizes["routed_scale"]
        ),
        "model.routed_scale",
    ),
}
SOFTMAX_ROUTER: Flags = {
    "--moe-router-pre-softmax": Flag(
        switch,
        lambda sizes: not sizes["normalized_top_k"] or sizes["top_k"] == 1,
        "model.normalized_top_k",
        lambda is_given, _: not is_given,
    ),
}
GROUPED_ROUTER: Flags = {
    "--moe-router-score-function": Flag(
        word,
        lambda sizes: "sigmoid",
        "model.router",
        lambda *_: "grouped_router",
        default="softmax",
    ),
    "--moe-router-enable-expert-bias": Flag(switch, lambda sizes: True),
    "--moe-router-load-balancing-type": Flag(str, lambda sizes: "seq_aux_loss"),
    "--moe-router-num-groups": _size("expert_groups"),
    "--moe-router-group-topk": _size("top_groups"),
}


def windowed(sizes: Sizes) -> list[bool]:
    """Whether each layer's attention has a window that is shorter than the sequence."""
    has_window = 0 < sizes["window"] < sizes["seq"]
    is_full = islice(cycle(sizes["full_pattern"] or [False]), sizes["layers"])
    return [has_window and not full for full in is_full]


def padded_vocab(vocab: int, tp: int) -> int:
    """The size at which harness times a vocabulary."""
    return padded({"vocab": vocab}, Cuts(tp)).get("vocab", vocab)


def has_experts(args: Arguments) -> bool:
    """Megatron-DeepSpeed's dense models have one expert."""
    return (args["--num-experts"] or 0) > args["--deepspeed"]


def expert_ffn(args: Arguments) -> int:
    return args["--moe-ffn-hidden-size"] or _ffn(args)


def _ffn(args: Arguments) -> int:
    if given := args["--ffn-hidden-size"]:
        return given
    hidden = args["--hidden-size"]
    return max(8 * hidden // 3 // 64, 1) * 64 if args["--swiglu"] else 4 * hidden


def _other_activation(args: Arguments) -> str:
    if args["--squared-relu"]:
        return "relu"
    return "gelu" if args["--no-bias-gelu-fusion"] or args["--quick-geglu"] else "gelu_tanh"


def _vocab(args: Arguments) -> int:
    """The size that Megatron pads it to, or the size before that if harness pads it alike."""
    tokens = args["--vocab-size"] or USUAL_VOCABS.get(args["--tokenizer-type"])
    tp, rows = args["--tensor-model-parallel-size"], args["--padded-vocab-size"]
    if not tokens:
        if not rows:
            raise Undecided("its tokenizer gives the vocabulary")
        return rows
    rows = rows or tokens + -tokens % (args["--make-vocab-size-divisible-by"] * tp)
    return tokens if args["--vocab-size"] and padded_vocab(tokens, tp) == rows else rows


def _full_pattern(skips: int | list[int]) -> list[bool]:
    """A period of n leaves every n-th layer without a window."""
    if isinstance(skips, list):
        return [not has_window for has_window in skips]
    return [False] * min(skips - 1, MAX_LAYERS - 1) + [True]


def _dense_layers(has_experts: int | list[int]) -> int:
    return has_experts.count(0) if isinstance(has_experts, list) else 0


def _in_runs(layers: list[bool]) -> str:
    """A 0 or 1 for each layer, in runs, as in ([0]*3+[1]*58)."""
    return "(" + "+".join(f"[{int(bit)}]*{len(list(run))}" for bit, run in groupby(layers)) + ")"
