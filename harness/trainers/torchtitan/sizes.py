"""A model's sizes from a flavor, an exported script, or logged arguments."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue

from harness.spec.fields import Layers, Size
from harness.tabular.saved import SavedFile
from harness.trainers.config_keys import checked
from harness.trainers.hf_model import model_table

_Count = Annotated[int, Field(ge=0, lt=2**40)]
_Number = Annotated[float, Field(ge=0, le=1e12)]
# Each size under the names that it has in the models' arguments. The first that is there holds.
_ARGUMENTS = {
    "layers": "n_layers",
    "hidden": "dim",
    "heads": "n_heads",
    "kv_heads": "n_kv_heads n_heads",
    "head_dim": "head_dim",
    "ffn": "hidden_dim",
    "vocab": "vocab_size",
    "eps": "norm_eps",
    "rope_base": "rope_theta",
    "qk_norm": "qk_norm",
    "tied_embeddings": "enable_weight_tying",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "rotary_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
    "dense_layers": "n_dense_layers",
    "dense_ffn": "inter_dim",
}
_EXPERT_ARGUMENTS = {
    "ffn": "moe_inter_dim",
    "experts": "num_experts",
    "top_k": "top_k",
    "shared_experts": "num_shared_experts",
    "scores": "score_func",
    "normalized_top_k": "route_norm",
    "routed_scale": "route_scale",
    "expert_groups": "num_expert_groups",
    "top_groups": "num_limited_groups",
}
_POSITIONS = "original_max_position_embeddings"
_SCALING_ARGUMENTS = {
    "llama3": {"factor": "scaling_factor"}
    | {name: name for name in ("low_freq_factor", "high_freq_factor", _POSITIONS)},
    "yarn": {"factor": "rope_factor", _POSITIONS: "original_seq_len"},
}


class _Described(BaseModel):
    """What `described` in model.py gives."""

    layers: Layers
    hidden: Size
    heads: Size
    kv_heads: Size
    head_dim: Size
    ffn: Size
    vocab: Size
    eps: _Number = 1e-5
    tied_embeddings: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    rope_base: _Number = 10000.0
    rope_scaling: dict[str, JsonValue] = {}
    masks_documents: bool = False
    experts: _Count = 0
    top_k: _Count = 0
    shared_experts: _Count = 0
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalized_top_k: bool = True
    routed_scale: _Number = 1.0
    expert_groups: Size | None = None
    top_groups: Size | None = None
    aux_loss_coeff: _Number = 0.0
    q_rank: _Count = 0
    kv_rank: _Count = 0
    rotary_dim: _Count = 0
    value_dim: _Count = 0
    dense_layers: _Count = 0
    dense_ffn: _Count = 0


def sizes_of(file: SavedFile, described: Any) -> dict[str, Any]:
    """A described model's sizes, checked, with the defaults of those that it leaves out."""
    return dict(checked(file, "model", described, _Described))


def described_by(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """A model from its logged arguments, flat. None if some are missing."""
    is_latent = "kv_lora_rank" in arguments
    names = _ARGUMENTS | (_EXPERT_ARGUMENTS if is_latent or arguments.get("moe_enabled") else {})
    sizes: dict[str, Any] = {}
    for size, spellings in names.items():
        given = (arguments.get(name) for name in spellings.split())
        if (value := next((value for value in given if value is not None), None)) is not None:
            sizes[size] = value
    try:
        if is_latent:
            sizes["head_dim"] = arguments["qk_nope_head_dim"] + sizes["rotary_dim"]
        elif "ffn" not in sizes:  # Llama's is 8/3 of its width, scaled and then rounded up
            width = int(8 * sizes["hidden"] // 3 * (arguments["ffn_dim_multiplier"] or 1))
            sizes["ffn"] = width + -width % arguments["multiple_of"]
            sizes["head_dim"] = sizes["hidden"] // sizes["heads"]
    except (KeyError, TypeError, ArithmeticError):
        return None
    for kind, scaling in _SCALING_ARGUMENTS.items():
        if arguments.keys() >= set(scaling.values()) and arguments[scaling["factor"]] != 1:
            factors = {key: arguments[name] for key, name in scaling.items()}
            sizes["rope_scaling"] = {"rope_type": kind} | factors
    sizes["masks_documents"] = arguments.get("attn_mask_type") == "block_causal"
    needed = [name for name, field in _Described.model_fields.items() if field.is_required()]
    needed += ["experts", "top_k"] if names != _ARGUMENTS else []
    return sizes if all(map(sizes.get, needed)) else None


def spec_model(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's `[model]`. Its router that scores by sigmoid is the one that has groups."""
    left_out = ["routed_scale"] if sizes["routed_scale"] == 1 else []
    if sizes["scores"] == "sigmoid":
        sizes = {**sizes, "router": "grouped_router"}
    else:
        left_out += ["expert_groups", "top_groups"]
    return model_table({size: sizes[size] for size in sizes if size not in left_out})
