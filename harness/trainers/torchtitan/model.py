"""Which models torchtitan's layers can make, and a model as the exported scripts read it."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import tomli

from harness.trainers.launch import Launch

CUSTOM = "custom"
_TELL_FLAVORS_APART = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "experts")
_NO_LAYER = {
    "positions": "learned positions",
    "out_bias": "a bias on attention's output",
    "mlp_bias": "biases in the MLP",
    "head_bias": "a bias on the logits",
    "output_norms": "norms on a layer's results",
    "logit_cap": "capped logits",
    "scaled_embeddings": "scaled embeddings",
    "dropout": "dropout",
    "attention_dropout": "dropout in attention",
    "mtp_layers": "multi-token prediction (model.mtp_layers)",
}
_SIZES = "layers hidden heads kv_heads head_dim ffn vocab eps tied_embeddings qk_norm qkv_bias"
_EXPERT_SIZES = "experts top_k shared_experts normalized_top_k routed_scale"
_LATENT_SIZES = "q_rank kv_rank rotary_dim value_dim dense_layers dense_ffn"


def lacks(launch: Launch) -> Iterator[str]:
    """The parts of the model that torchtitan has no layer for."""
    sizes = launch.sizes
    if not (launch.graph.family and sizes.get("causal")):
        yield "it trains only decoders of the transformer families"
        return
    latent, scaling = bool(sizes.get("kv_rank")), rope_scaling(launch).get("rope_type")
    missing = {what: sizes.get(key) for key, what in _NO_LAYER.items()} | {
        "LayerNorm": sizes["norm"] != "rms_norm",
        "a parallel residual": sizes["layer"] == "parallel_layer",
        "an MLP other than SwiGLU": sizes["activation"] != "silu" or sizes["mlp"] == "plain_mlp",
        "a sliding window": 0 < sizes["window"] < min(sizes["seq"], sizes["doc_len"]),
        "partial rotary positions": not latent and sizes["rotary_dim"] != sizes["head_dim"],
        "another attention scale": not latent and sizes["attention_scale"],
        f"{scaling} rotary scaling": scaling not in (None, "yarn" if latent else "llama3"),
        "dense layers before these experts": not latent and sizes["dense_layers"],
        "tied embeddings with latent attention": latent and sizes["tied_embeddings"],
    }
    yield from (f"its models cannot have {what}" for what, used in missing.items() if used)


def architecture(launch: Launch) -> str:
    """The torchtitan model whose layers make this one. qwen3's are llama3's, with more options."""
    sizes = launch.sizes
    if sizes.get("kv_rank"):
        return "deepseek_v3"
    plain_heads = sizes["head_dim"] * sizes["heads"] == sizes["hidden"] and not sizes["qk_norm"]
    is_llama = plain_heads and not (launch.graph.experts or sizes["tied_embeddings"])
    return "llama3" if is_llama else "qwen3"


def flavor(launch: Launch) -> str:
    """The name of the shipped flavor that has these sizes, or "custom"."""
    sizes = [launch.sizes.get(size, 0) for size in _TELL_FLAVORS_APART]
    for name, shipped in flavors(architecture(launch)).items():
        if [shipped.get(size, 0) for size in _TELL_FLAVORS_APART] == sizes:
            return name
    return CUSTOM


def flavors(name: str) -> dict[str, dict[str, Any]]:
    """The flavors that 0.2.2 ships of a model, each as `described` would give it."""
    model = _shipped().get(name, {})
    found: dict[str, dict[str, Any]] = {}
    for flavor_name, own in model.get("flavors", {}).items():
        base = found.get(own.get("like"), {"name": name} | model["defaults"])
        found[flavor_name] = base | own | {"flavor": flavor_name}
    return found


def rope_scaling(launch: Launch) -> dict[str, Any]:
    """With the keys of a Hugging Face config. Empty if positions are not scaled."""
    scaling = dict(launch.sizes.get("rope_scaling", {}))
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    return {} if kind == "default" else scaling | {"rope_type": kind}


def described(launch: Launch) -> dict[str, Any]:
    sizes = launch.sizes
    found = {"name": architecture(launch), "flavor": flavor(launch)}
    found |= {key: sizes[key] for key in _SIZES.split()}
    values: dict[str, Any] = {
        "rope_base": sizes.get("rope_base", 10000.0),
        "rope_scaling": rope_scaling(launch),
        "masks_documents": launch.has_documents,
    }
    if launch.graph.experts:
        grouped = sizes["router"] == "grouped_router"
        values |= {key: sizes[key] for key in _EXPERT_SIZES.split()} | {
            "scores": "sigmoid" if grouped else "softmax",
            "expert_groups": sizes["expert_groups"] if grouped else None,
            "top_groups": sizes["top_groups"] if grouped else None,
            "score_bias_rate": 1e-3 if grouped else None,  # DeepSeek-V3's, and torchtitan's default
            "aux_loss_coeff": sizes.get("aux_loss_coeff", 0.0),
        }
    if sizes.get("kv_rank"):
        values |= {key: sizes[key] for key in _LATENT_SIZES.split()}
    return found | values


@cache
def _shipped() -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))
