"""A job's model as the config from which transformers builds it."""

from typing import Any

from harness.graph.capture.request import plain_config
from harness.graph.hf_config import config_values
from harness.trainers.launch import Launch

UNKNOWN = "a model that has no hf_config, and is not like Llama, Mistral, Mixtral, Qwen2 or Qwen3"
_CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "eps": "rms_norm_eps",
    "seq": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
    "attention_dropout": "attention_dropout",
}
_MIXTRAL_ROUTER = "softmax_router", 1
_OTHER_LAYERS = (
    "positions out_bias mlp_bias head_bias output_norms logit_cap dropout full_layers "
    "dense_layers shared_experts kv_rank mtp_layers"
)


def is_known(launch: Launch) -> bool:
    """Whether the model has such a config. It reads no file: a search asks for each layout."""
    sizes = launch.sizes
    return bool(_own_config(launch)) or not (
        launch.graph.family not in ("llama", "moe")
        or any(map(sizes.get, _OTHER_LAYERS.split()))
        or (sizes["norm"], sizes["activation"]) != ("rms_norm", "silu")
        or sizes["rotary_dim"] != sizes["head_dim"]
        or (sizes.get("router", "softmax_router"), sizes.get("routed_scale", 1)) != _MIXTRAL_ROUTER
        or not (sizes.get("normalized_top_k", True) or sizes["qk_norm"])
        or (sizes["qkv_bias"] and (launch.graph.experts or sizes["qk_norm"]))
    )


def _own_config(launch: Launch) -> str | None:
    """The spec's `hf_config`, unless it changes a size."""
    model = launch.spec.model
    return model.hf_config if model and not model.sizes else None


def transformers_config(launch: Launch) -> dict[str, Any]:
    """The config of a model that `is_known`."""
    if written := _own_config(launch):
        values = plain_config(config_values(launch.spec, written))
        return {key: value for key, value in values.items() if key != "auto_map"}  # names code
    sizes = launch.sizes
    config = {name: sizes[key] for key, name in _CONFIG_KEYS.items()}
    rope = {"rope_type": "default", "rope_theta": sizes["rope_base"]}
    config["rope_parameters"] = rope | dict(sizes["rope_scaling"])
    config["sliding_window"] = sizes["window"] or None
    if not launch.graph.experts:
        kind = "qwen3" if sizes["qk_norm"] else "qwen2" if sizes["qkv_bias"] else "mistral"
        return {"model_type": kind} | config
    config["num_experts_per_tok"] = sizes["top_k"]
    if not sizes["qk_norm"]:
        return {"model_type": "mixtral", "num_local_experts": sizes["experts"]} | config
    return (
        {"model_type": "qwen3_moe", "num_experts": sizes["experts"]}
        | config
        | {
            "moe_intermediate_size": sizes["ffn"],
            "norm_topk_prob": sizes["normalized_top_k"],
        }
    )
