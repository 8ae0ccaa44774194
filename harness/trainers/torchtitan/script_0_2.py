"""Train a model with torchtitan 0.2.2, whose TOML can only name a model that it ships.

Run it in place of `-m torchtitan.train`: torchrun ... THIS_FILE --job.config_file THE_TOML
"""
# mypy: disable-error-code="import-not-found,import-untyped"

from dataclasses import replace
from typing import Any

import torch
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.models.llama3.model.args import RoPEScalingArgs
from torchtitan.models.llama3.model.model import precompute_freqs_cis
from torchtitan.models.llama4.infra import parallelize as llama4
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3.infra import parallelize as qwen3
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
from torchtitan.train import Trainer, main

JOB: dict[str, Any] = {}
MODEL = JOB["model"]
SHIPPED = get_train_spec(MODEL["name"])
SCALING = MODEL["rope_scaling"]


def llama_scaling() -> Any:
    if not SCALING:
        return RoPEScalingArgs(scaling_factor=1.0)
    keys = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    return RoPEScalingArgs(*(SCALING[key] for key in keys))


def moe_args() -> Any:
    return MoEArgs(
        num_experts=MODEL["experts"],
        num_shared_experts=MODEL["shared_experts"],
        top_k=MODEL["top_k"],
        score_func=MODEL["scores"],
        route_norm=MODEL["normalized_top_k"],
        route_scale=MODEL["routed_scale"],
        score_before_experts=False,
        num_expert_groups=MODEL["expert_groups"],
        num_limited_groups=MODEL["top_groups"],
        load_balance_coeff=MODEL["score_bias_rate"],
    )


def llama3_args() -> dict[str, Any]:
    # Its MLP is 8/3 × dim × the multiplier wide, rounded up to `multiple_of`.
    return {
        "n_kv_heads": MODEL["kv_heads"],
        "ffn_dim_multiplier": MODEL["ffn"] / (4 * MODEL["hidden"]),
        "multiple_of": MODEL["ffn"],
        "rope_scaling_args": llama_scaling(),
    }


def qwen3_args() -> dict[str, Any]:
    args = {
        "n_kv_heads": MODEL["kv_heads"],
        "head_dim": MODEL["head_dim"],
        "hidden_dim": MODEL["ffn"],
        "qk_norm": MODEL["qk_norm"],
        "enable_weight_tying": MODEL["tied_embeddings"],
    }
    if "experts" in MODEL:
        args |= {"moe_enabled": True, "moe_inter_dim": MODEL["ffn"], "moe_args": moe_args()}
    return args


def deepseek_v3_args() -> dict[str, Any]:
    return {
        "n_dense_layers": MODEL["dense_layers"],
        "inter_dim": MODEL["dense_ffn"],
        "moe_inter_dim": MODEL["ffn"],
        "moe_args": moe_args(),
        "q_lora_rank": MODEL["q_rank"],
        "kv_lora_rank": MODEL["kv_rank"],
        "qk_nope_head_dim": MODEL["head_dim"] - MODEL["rotary_dim"],
        "qk_rope_head_dim": MODEL["rotary_dim"],
        "v_head_dim": MODEL["value_dim"],
        "rope_factor": SCALING.get("factor", 1.0),
        "original_seq_len": SCALING.get("original_max_position_embeddings", 4096),
        "beta_fast": SCALING.get("beta_fast", 32),
        "beta_slow": SCALING.get("beta_slow", 1),
        "mscale": SCALING.get("mscale_all_dim", 0.0),
    }


def model_args() -> Any:
    own = {"llama3": llama3_args, "qwen3": qwen3_args, "deepseek_v3": deepseek_v3_args}
    return type(SHIPPED.model_args["debugmodel"])(
        dim=MODEL["hidden"],
        n_layers=MODEL["layers"],
        n_heads=MODEL["heads"],
        vocab_size=MODEL["vocab"],
        norm_eps=MODEL["eps"],
        rope_theta=MODEL["rope_base"],
        attn_type="flex" if MODEL["masks_documents"] else "sdpa",
        attn_mask_type="block_causal" if MODEL["masks_documents"] else "causal",
        **own[MODEL["name"]](),
    )


class Model(SHIPPED.model_cls):  # type: ignore[name-defined]
    """The shipped model, with the biases and the rotary scaling that its arguments lack."""

    def __init__(self, args: Any) -> None:
        if SCALING.get("rope_type") == "yarn":  # which it applies only past the original length
            args.max_seq_len = max(args.max_seq_len, args.original_seq_len + 1)
        super().__init__(args)
        for linear in self.biased():
            linear.bias = torch.nn.Parameter(torch.empty(linear.out_features))

    def biased(self) -> list[Any]:
        names = ("wq", "wk", "wv") if MODEL["qkv_bias"] else ()
        return [getattr(layer.attention, name) for layer in self.layers.values() for name in names]

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        super().init_weights(buffer_device=buffer_device)
        for linear in self.biased():
            torch.nn.init.zeros_(linear.bias)

    def _precompute_rope_cache(self) -> torch.Tensor:
        """qwen3's table of cosines and sines, under Llama 3's scaling."""
        args = self.model_args
        turns = precompute_freqs_cis(
            args.head_dim, args.max_seq_len, args.rope_theta, llama_scaling()
        )
        return torch.cat([turns.real, turns.real, turns.imag, turns.imag], dim=-1)


def use_fsdp_on_one_rank() -> None:
    """Without FSDP, tp and pp train in fp32 and nothing is offloaded. 0.4 always applies it."""
    exists = ParallelDims._mesh_exist
    ParallelDims.fsdp_enabled = True
    ParallelDims._mesh_exist = lambda dims, name, size: name == "fsdp" or exists(dims, name, size)


def shard_tied_weights_together() -> None:
    """0.2.2 puts them in two FSDP groups and ties them later, which torch 2.13 and later refuse."""
    fully_shard, apply_fsdp = llama4.fully_shard, qwen3.apply_fsdp

    def apply_to_tied(model: Any, *args: Any, **settings: Any) -> None:
        def shard(modules: Any, **config: Any) -> None:
            if isinstance(modules, list):  # the last norm and the head
                fully_shard([model.tok_embeddings, *modules], **config)
            elif modules is not model.tok_embeddings:
                fully_shard(modules, **config)

        model.output.weight = model.tok_embeddings.weight
        llama4.fully_shard = shard
        apply_fsdp(model, *args, **settings)

    qwen3.apply_fsdp = apply_to_tied


if __name__ == "__main__":
    if MODEL["tied_embeddings"]:
        shard_tied_weights_together()
    flavors = {MODEL["flavor"]: model_args()}
    spec = replace(SHIPPED, model_cls=Model, model_args=flavors, pipelining_fn=pipeline_llm)
    register_train_spec(MODEL["name"], spec)
    if JOB["fsdp_on_one_rank"]:
        use_fsdp_on_one_rank()
    main(Trainer)
