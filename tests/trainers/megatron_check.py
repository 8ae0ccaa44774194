"""Pass exports through Megatron's parser and checks, and print what its config holds, as JSON.

It runs in the trainer's Python, with no GPU. Its input is a JSON list of cases, each with
`devices`, `argv` and `env`. The names in its output are those of harness's sizes and knobs.
With `--logs`, it gives for each case the text that Megatron logs instead.
"""

import io
import json
import os
import sys
from contextlib import ExitStack, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

# What the user adds.
DATA = ["--mock-data", "--tokenizer-type", "NullTokenizer", "--lr", "1e-4"]
PERMUTES = (
    "permute permute_with_probs sort_chunks_by_index sort_chunks_by_index_with_probs unpermute"
)


def fused_adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad):
    """The checks read only its signature."""


def as_if_installed():
    """Patches for the checks that ask only whether an H100 and Transformer Engine are there."""
    core = "megatron.core"
    yield patch("megatron.training.arguments.get_device_arch_version", lambda: 9)
    yield patch("torch.cuda.get_device_capability", lambda: (9, 0))
    yield patch(f"{core}.transformer.transformer_config.is_te_min_version", lambda *_: True)
    yield patch(f"{core}.models.common.embeddings.rope_utils.fused_apply_rotary_pos_emb", print)
    for name in PERMUTES.split():
        yield patch(f"{core}.transformer.moe.moe_utils.fused_{name}", print)
    optimizers = SimpleNamespace(FusedAdam=fused_adam)
    yield patch.dict(sys.modules, {"transformer_engine.pytorch.optimizers": optimizers})


def checked(case):
    from megatron.training import argument_utils, arguments

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, case["env"], WORLD_SIZE=str(case["devices"])))
        stack.enter_context(patch.object(sys, "argv", ["", *case["argv"], *DATA]))
        for stand_in in as_if_installed():
            stack.enter_context(stand_in)
        args = arguments.validate_args(arguments.parse_args())
        config = argument_utils.pretrain_cfg_container_from_args(
            args,
            argument_utils.gpt_config_from_args(args),
            data_cfg=argument_utils.gpt_data_config_from_args(args),
        )
        config.validate()
        config.finalize()
    return args, config


def model_of(gpt):
    from megatron.core.transformer.utils import is_layer_window_attention

    layer = gpt.transformer
    has_window = [
        is_layer_window_attention(layer.window_size, layer.window_attn_skip_freq, number + 1)
        for number in range(layer.num_layers)
    ]
    is_rotary = gpt.position_embedding_type != "learned_absolute"
    scaling = ["llama3", gpt.rope_scaling_factor] if gpt.rope_scaling else [None, None]
    if gpt.position_embedding_type == "yarn":
        scaling = ["yarn", layer.yarn_rotary_scaling_factor]
    return {
        "layers": layer.num_layers,
        "mtp_layers": layer.mtp_num_layers or 0,
        "hidden": layer.hidden_size,
        "heads": layer.num_attention_heads,
        "kv_heads": layer.num_query_groups,
        "head_dim": layer.kv_channels,
        "ffn": layer.ffn_hidden_size,
        "vocab": None if gpt.should_pad_vocab else gpt.vocab_size,
        "eps": layer.layernorm_epsilon,
        "norm": {"RMSNorm": "rms_norm", "LayerNorm": "layer_norm"}[layer.normalization],
        "tied_embeddings": gpt.share_embeddings_and_output_weights,
        "qkv_bias": layer.add_qkv_bias,
        "mlp_bias": layer.add_bias_linear,
        "qk_norm": layer.qk_layernorm,
        "dropout": layer.hidden_dropout,
        "attention_dropout": layer.attention_dropout,
        "rotary_dim": int(layer.kv_channels * gpt.rotary_percent) if is_rotary else 0,
        "rope": [gpt.rotary_base, *scaling],
        "windows": [layer.window_size[0] + 1 if local else 0 for local in has_window],
    }


def latent_attention_of(layer):
    factor = layer.rotary_scaling_factor
    return {
        "kv_rank": layer.kv_lora_rank,
        "q_rank": layer.q_lora_rank or 0,
        "head_dim": layer.qk_head_dim + layer.qk_pos_emb_head_dim,
        "rotary_dim": layer.qk_pos_emb_head_dim,
        "value_dim": layer.v_head_dim,
        "rope": [layer.rotary_base, *([None, None] if factor == 1 else [layer.rope_type, factor])],
    }


def experts_of(layer):
    kinds, shared = layer.moe_layer_freq, layer.moe_shared_expert_intermediate_size or 0
    is_grouped = layer.moe_router_score_function == "sigmoid" and layer.moe_router_dtype == "fp32"
    is_flex = layer.moe_token_dispatcher_type == "flex"
    is_padded = layer.moe_pad_expert_input_to_capacity and layer.moe_expert_capacity_factor == 1
    is_forced = layer.moe_router_force_load_balancing
    return {
        "experts": layer.num_moe_experts,
        "top_k": layer.moe_router_topk,
        "ffn": layer.moe_ffn_hidden_size,
        "dense_ffn": layer.ffn_hidden_size,
        "dense_layers": kinds.index(1) if isinstance(kinds, list) else 0,
        "shared_experts": shared / layer.moe_ffn_hidden_size,
        "aux_loss_coeff": layer.moe_aux_loss_coeff,
        "router": "grouped_router" if is_grouped else "softmax_router",
        "normalized_top_k": not layer.moe_router_pre_softmax,
        "routed_scale": layer.moe_router_topk_scaling_factor or 1.0,
        "etp": layer.expert_tensor_parallel_size,
        "dispatcher": layer.moe_flex_dispatcher_backend if is_flex else "alltoall",
        "ep_overlap": layer.overlap_moe_expert_parallel_comm,
        "overlaps_shared_experts": layer.moe_shared_expert_overlap,
        "routing": "capacity" if is_padded else "balanced" if is_forced else "real",
    }


def layout_of(args, config):
    layer, ddp = config.model.transformer, config.ddp
    pp, vpp = layer.pipeline_model_parallel_size, layer.virtual_pipeline_model_parallel_size or 1
    layers = [layer.num_layers // (pp * vpp)] * (pp * vpp)
    if split := layer.pipeline_model_parallel_layout:
        chunks = (split.layout[rank][chunk] for chunk in range(vpp) for rank in range(pp))
        layers = [[kind.name for kind in chunk].count("decoder") for chunk in chunks]
    zero = int(ddp.use_distributed_optimizer)
    if ddp.use_megatron_fsdp:
        zero = {"optim_grads": 2, "optim_grads_params": 3}[ddp.data_parallel_sharding_strategy]
    data_ranks = args.data_parallel_size * layer.context_parallel_size
    dtype = "bf16" if layer.bf16 else "fp16" if layer.fp16 else "fp32"
    is_partial = layer.recompute_method == "block"
    is_selective = layer.recompute_granularity == "selective"
    graphs = {"none": "none", "transformer_engine": "partial", "full_iteration": "full"}
    return {
        "dp": args.data_parallel_size,
        "tp": layer.tensor_model_parallel_size,
        "cp": layer.context_parallel_size,
        "ep": layer.expert_model_parallel_size,
        "sp": layer.sequence_parallel,
        "pp": pp,
        "vpp": vpp,
        "stage_layers": layers,
        "zero": zero,
        "zero_group": data_ranks // ddp.num_distributed_optimizer_instances if zero else 1,
        "recompute": layer.recompute_granularity or "none",
        "recompute_layers": layer.recompute_num_layers if is_partial else None,
        "micro_batch": config.train.micro_batch_size,
        "batch": config.train.global_batch_size,
        "seq": config.data.dataset.sequence_length,
        "masks_documents": config.data.dataset.inter_document_masking,
        "dtype": dtype,
        "grad_dtype": "fp32" if ddp.grad_reduce_in_fp32 else dtype,
        "matmul_dtype": "fp8" if layer.fp8 else None,
        "fp8_recipe": layer.fp8_recipe if layer.fp8 and layer.fp8_param else None,
        "cuda_graphs": graphs[layer.cuda_graph_impl],
        "recompute_modules": sorted(layer.recompute_modules) if is_selective else [],
        "bf16_moments": str(config.optimizer.exp_avg_sq_dtype) == "torch.bfloat16",
        "offload_layers": layer.cpu_offloading_num_layers,
    }


def read(case):
    try:
        args, config = checked(case)
    except (Exception, SystemExit) as error:
        return {"error": repr(error)}
    layer = config.model.transformer
    found = model_of(config.model) | layout_of(args, config)
    found |= latent_attention_of(layer) if layer.multi_latent_attention else {}
    return found | (experts_of(layer) if layer.num_moe_experts else {})


def logged(case):
    with redirect_stdout(io.StringIO()) as log:
        outcome = read(case)
    return outcome.get("error") or log.getvalue()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        results = list(map(logged if "--logs" in sys.argv else read, json.load(sys.stdin)))
    print("\n" + json.dumps(results))
