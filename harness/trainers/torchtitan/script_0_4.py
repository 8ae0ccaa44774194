"""A recipe for torchtitan 0.4, which also runs it.

    torchrun ... THIS_FILE --tokenizer FOLDER [--data FILE.jsonl] [--lr RATE] [torchtitan's options]

0.4 fuses its projections, masks attention by document and compiles only small regions, and its
selective recompute keeps every dense matmul. So it differs from the plan, which is of 0.2.2.
"""
# mypy: disable-error-code="import-not-found,import-untyped"

import argparse
import sys
from dataclasses import fields
from functools import partial
from typing import Any

from torch import nn
from torchtitan import train
from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import DebugConfig, TrainingConfig, transform
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models import common
from torchtitan.models.common import config_utils, decoder_sharding
from torchtitan.models.common.activation import Sigmoid
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.common.attention.cp_attention import AllGatherKVFlexInnerAttention
from torchtitan.models.common.moe import RoundRobinTokenChoiceTopKRouter
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.deepseek_v3 import flavors as deepseek
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.trainer import Trainer

JOB: dict[str, Any] = {}
MODEL = JOB["model"]
DIM, SEQ = MODEL["hidden"], JOB["training"]["max_context_length"]
HAS_CP = JOB["parallelism"]["context_parallel_degree"] > 1
HAS_EP = JOB["parallelism"].get("expert_parallel_degree", 1) > 1
ATTENTION = "flex"  # on Hopper, "varlen" needs FlashAttention-3, which pip does not bring

INIT = {"weight": partial(nn.init.normal_, std=0.02), "bias": nn.init.zeros_}
NORM_INIT = {"weight": nn.init.ones_}
EXPERTS_INIT = dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), INIT["weight"])


def norm(size: int, sharding: Any = None) -> Any:
    return RMSNorm.Config(
        normalized_shape=size, eps=MODEL["eps"], param_init=NORM_INIT, sharding_config=sharding
    )


def rope(size: int) -> Any:
    scaling, args = MODEL["rope_scaling"], {}
    if scaling.get("rope_type") == "llama3":
        keys = "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
        args = {"scaling": "llama", "scaling_factor": scaling["factor"]}
        args |= {key: scaling[key] for key in keys}
    elif scaling:
        args = {"scaling": "yarn", "rope_factor": scaling["factor"]}
        args["original_seq_len"] = scaling.get("original_max_position_embeddings", 4096)
        args |= {key: scaling[key] for key in ("beta_fast", "beta_slow") if key in scaling}
    kind = common.ComplexRoPE if scaling or "kv_rank" in MODEL else common.CosSinRoPE
    return kind.Config(dim=size, max_context_length=SEQ, theta=MODEL["rope_base"], **args)


def attention(index: int) -> Any:
    if "kv_rank" in MODEL:
        latent = deepseek.make_mla_attention_config(
            layer_id=index,
            dim=DIM,
            n_heads=MODEL["heads"],
            q_lora_rank=MODEL["q_rank"],
            kv_lora_rank=MODEL["kv_rank"],
            qk_nope_head_dim=MODEL["head_dim"] - MODEL["rotary_dim"],
            qk_rope_head_dim=MODEL["rotary_dim"],
            v_head_dim=MODEL["value_dim"],
            mscale=MODEL["rope_scaling"].get("mscale_all_dim", 0.0),
            attn_backend=ATTENTION,
            linear_init=INIT,
            norm_init=NORM_INIT,
            depth_init=lambda _: INIT,
            rope=rope(MODEL["rotary_dim"]),
            enable_sp=True,
        )
        latent.q_norm.eps = latent.kv_norm.eps = MODEL["eps"]
        return latent
    grouped = config_utils.make_gqa_config(
        dim=DIM,
        n_heads=MODEL["heads"],
        n_kv_heads=MODEL["kv_heads"],
        head_dim=MODEL["head_dim"],
        wqkv_param_init=INIT,
        wo_param_init=INIT,
        inner_attention=config_utils.get_attention_config(ATTENTION),
        rope=rope(MODEL["head_dim"]),
        qk_norm=norm(MODEL["head_dim"]) if MODEL["qk_norm"] else None,
        enable_sp=True,
    )
    grouped.qkv_linear.wqkv.bias = MODEL["qkv_bias"]
    return grouped


def feed_forward(index: int) -> Any:
    dense = {"dim": DIM, "w13_param_init": INIT, "w2_param_init": INIT, "enable_sp": True}
    if "experts" not in MODEL or index < MODEL.get("dense_layers", 0):
        width = MODEL.get("dense_ffn", MODEL["ffn"])
        return config_utils.make_ffn_config(hidden_dim=width, **dense)
    routed = {"dim": DIM, "num_experts": MODEL["experts"], "top_k": MODEL["top_k"]}
    shared = None
    if width := MODEL["ffn"] * MODEL["shared_experts"]:
        shared = config_utils.make_shared_expert_ffn_config(hidden_dim=width, **dense)
    moe = config_utils.make_moe_config(
        num_experts=MODEL["experts"],
        router=deepseek.make_deepseek_v3_router_config(
            gate_param_init=INIT,
            score_func=(Sigmoid if MODEL["scores"] == "sigmoid" else common.Softmax).Config(),
            route_norm=MODEL["normalized_top_k"],
            route_scale=MODEL["routed_scale"],
            num_expert_groups=MODEL["expert_groups"],
            num_limited_groups=MODEL["top_groups"],
            **routed,
        ),
        routed_experts=config_utils.make_routed_experts_config(
            hidden_dim=MODEL["ffn"], param_init=EXPERTS_INIT, enable_ep=HAS_EP, **routed
        ),
        shared_experts=shared,
        load_balance_coeff=MODEL["score_bias_rate"],
        aux_loss_coeff=MODEL["aux_loss_coeff"] or None,
        enable_sp=True,
    )
    if JOB["forces_balance"]:
        forced = RoundRobinTokenChoiceTopKRouter.Config
        moe.router = forced(**{key.name: getattr(moe.router, key.name) for key in fields(forced)})
    return moe


def model() -> Any:
    """The decoder. Qwen3's classes make a Llama too, since they take each layer's parts."""
    model_class, block_class = Qwen3Model, Qwen3TransformerBlock
    if "kv_rank" in MODEL:
        model_class, block_class = deepseek.DeepSeekV3Model, deepseek.DeepSeekV3TransformerBlock
    sharding = decoder_sharding.norm_sharding_config(enable_sp=True)
    layers = [
        block_class.Config(
            attention_norm=norm(DIM, sharding),
            attention=attention(index),
            ffn_norm=norm(DIM, sharding),
            feed_forward=feed_forward(index),
        )
        for index in range(MODEL["layers"])
    ]
    config = model_class.Config(
        max_context_length=SEQ,
        dim=DIM,
        vocab_size=MODEL["vocab"],
        enable_weight_tying=MODEL["tied_embeddings"],
        tok_embeddings=common.Embedding.Config(
            num_embeddings=MODEL["vocab"],
            embedding_dim=DIM,
            param_init={"weight": skip_param_init if MODEL["tied_embeddings"] else INIT["weight"]},
            sharding_config=decoder_sharding.token_embedding_sharding_config(enable_sp=True),
        ),
        layers=layers,
        norm=norm(DIM, decoder_sharding.pre_lm_head_norm_sharding_config(enable_sp=True)),
        lm_head=common.Linear.Config(
            in_features=DIM,
            out_features=MODEL["vocab"],
            param_init=INIT,
            sharding_config=decoder_sharding.lm_head_sharding_config(),
        ),
    )
    if not JOB["compile_regions"]:
        config.local_compile_regions = []
    return config


def recipe() -> Any:
    dataset = DATASETS["c4_test" if OPTIONS.data else "c4"]
    if OPTIONS.data:
        dataset.source.load_dataset_kwargs["data_files"] = OPTIONS.data
    remat = {
        "none": None,
        "selective": activation_remat.DefaultActivationRematConfig(),
        "full": activation_remat.FullActivationRematConfig(),
    }
    parallelism, transforms = ParallelismConfig(**JOB["parallelism"]), []
    if HAS_CP:
        parallelism.context_parallel_load_balancer = HeadTailCPLoadBalancer.Config()
        kernels = {FlexInnerAttention: AllGatherKVFlexInnerAttention}
        transforms.append(transform.ContextParallelTransform(inner_attention_map=kernels))
    if JOB["async_tp"]:
        transforms.append(transform.AsyncTensorParallelTransform(enable_sequence_parallel=True))
    seeded_apart = ["pp", "dp_shard"] if JOB["training"]["enable_cpu_offload"] else ["pp"]
    adamw = AdamW.Config(pattern=".*", lr=OPTIONS.lr)
    return Trainer.Config(
        model=transform.transform_model_config_(model(), transforms),
        hf_assets_path=OPTIONS.tokenizer,
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=dataset)),
        loss=CrossEntropyLoss.Config(global_vocab_size=MODEL["vocab"]),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[adamw])),
        training=TrainingConfig(**JOB["training"]),
        parallelism=parallelism,
        activation_remat=remat[JOB["recompute"]],
        debug=DebugConfig(distinct_seed_mesh_axes=seeded_apart),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--tokenizer", required=True, help="a folder with tokenizer.json")
    parser.add_argument("--data", help='JSON lines, each with a "text"; by default, C4')
    parser.add_argument("--lr", type=float, default=3e-4)
    OPTIONS, others = parser.parse_known_args()
    sys.argv[1:] = ["--module", "__main__", "--config", "recipe", *others]
    train.main()
