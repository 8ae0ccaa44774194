"""A job's model as the config from which transformers builds it, and the way back to a spec."""

import json
from collections.abc import Mapping
from typing import Any

from harness.graph.capture.request import plain_config
from harness.graph.hf_config import config_values
from harness.spec.schema import Sizes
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
_EXPERT_KEYS = {  # by model_type
    "mixtral": {"top_k": "num_experts_per_tok", "experts": "num_local_experts"},
    "qwen3_moe": {
        "top_k": "num_experts_per_tok",
        "experts": "num_experts",
        "ffn": "moe_intermediate_size",
        "normalized_top_k": "norm_topk_prob",
    },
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
    return _config_of(launch.sizes)


def model_table(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's `[model]` for a decoder's sizes, less those that it has none of."""
    given = {key: sizes[key] for key in Sizes.model_fields if sizes.get(key)}
    given.pop("normalized_top_k", None)  # which is true unless it is stated
    if not sizes.get("normalized_top_k", True):
        given["normalized_top_k"] = False
    return {"family": "moe" if sizes.get("experts") else "llama"} | given


def model_of_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's `[model]` for a config: the sizes that it was written from, or else the config."""
    kind, rope = str(config.get("model_type")), config.get("rope_parameters")
    keys = _CONFIG_KEYS | _EXPERT_KEYS.get(kind, {})
    if isinstance(rope, dict) and config.keys() >= set(keys.values()):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        sizes = {size: config[name] for size, name in keys.items()} | {
            "qk_norm": kind.startswith("qwen3"),
            "qkv_bias": kind == "qwen2",
            "window": config.get("sliding_window"),
            "rope_base": rope.get("rope_theta"),
            "rope_scaling": {} if rope.get("rope_type") == "default" else scaling,
        }
        if _config_of(sizes) == config:
            return model_table(sizes)
    return {"hf_config": json.dumps(config)}


def _config_of(sizes: Mapping[str, Any]) -> dict[str, Any]:
    if sizes.get("experts"):
        kind = "qwen3_moe" if sizes["qk_norm"] else "mixtral"
    else:
        kind = "qwen3" if sizes["qk_norm"] else "qwen2" if sizes["qkv_bias"] else "mistral"
    keys = [*_CONFIG_KEYS.items(), *_EXPERT_KEYS.get(kind, {}).items()]
    config = {"model_type": kind} | {name: sizes[size] for size, name in keys}
    rope = {"rope_type": "default", "rope_theta": sizes["rope_base"]}
    config["rope_parameters"] = rope | dict(sizes["rope_scaling"])
    config["sliding_window"] = sizes["window"] or None
    if sizes["window"] and kind.startswith("qwen"):  # which ignore a window unless they are told
        config |= {"use_sliding_window": True, "max_window_layers": 0}
    return config
