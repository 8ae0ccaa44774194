"""What `script_dry.py` needs beside DeepSpeed's JSON: a transformers config, and the recipe."""

from collections.abc import Iterator
from typing import Any

from harness.errors import InputError
from harness.trainers.launch import Launch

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
_OTHER_LAYERS = (
    "positions out_bias mlp_bias head_bias output_norms logit_cap dropout full_layers "
    "dense_layers shared_experts kv_rank mtp_layers"
)


def dry_job(launch: Launch) -> dict[str, Any]:
    if reasons := "; ".join(_obstacles(launch)):
        raise InputError(
            f"DeepSpeed's JSON describes no model, and no script is shipped for {reasons}.\n"
            "  Run your own script under `harness dry-run`."
        )
    train, lora = launch.train, launch.train.lora
    return {
        "model": _model_config(launch),
        "seq": launch.graph.seq,
        "dtype": {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[train.dtype],
        "attention": "eager" if train.attention == "unfused" else "sdpa",
        "recompute": launch.layout.recompute != "none",
        "lora": lora and {"r": lora.rank, "target_modules": lora.targets or "all-linear"},
        "compiled": train.compiled,
    }


def _obstacles(launch: Launch) -> Iterator[str]:
    train, sizes = launch.train, launch.sizes
    if (
        launch.graph.family not in ("llama", "moe")
        or any(map(sizes.get, _OTHER_LAYERS.split()))
        or (sizes["norm"], sizes["activation"]) != ("rms_norm", "silu")
        or (sizes["qkv_bias"] and (launch.graph.experts or sizes["qk_norm"]))
    ):
        yield "a model that is not like Llama, Mistral, Mixtral, Qwen2 or Qwen3"
    unscripted = {
        "a pipeline": launch.layout.pp > 1,
        "ep, whose all-to-alls take their sizes from computed values": launch.layout.ep > 1,
        "train.frozen": train.frozen,
        "train.base_dtype": train.base_dtype not in (None, train.dtype),
        "train.loss": train.loss == "fused",
        "train.doc_len": train.doc_len,
        "train.optimizer": train.optimizer == "adamw_8bit",
    }
    yield from (what for what, used in unscripted.items() if used)


def _model_config(launch: Launch) -> dict[str, Any]:
    sizes = launch.sizes
    config = {name: sizes[key] for key, name in _CONFIG_KEYS.items()}
    config |= {"use_cache": False, "sliding_window": sizes["window"] or None}
    if not launch.graph.experts:
        kind = "qwen3" if sizes["qk_norm"] else "qwen2" if sizes["qkv_bias"] else "mistral"
        return config | {"model_type": kind}
    config["num_experts_per_tok"] = sizes["top_k"]
    if not sizes["qk_norm"]:
        return config | {"model_type": "mixtral", "num_local_experts": sizes["experts"]}
    return config | {
        "model_type": "qwen3_moe",
        "num_experts": sizes["experts"],
        "moe_intermediate_size": sizes["ffn"],
        "norm_topk_prob": sizes["normalized_top_k"],
    }
