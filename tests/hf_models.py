"""Small models of transformers, with weights and tokens under which a router is balanced."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from harness.graph.execute import execute, weights_from
from support import spec_of

BATCH, SEQ = 4, 16
USUAL = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 48,
    "vocab_size": 64,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED = ROUTED | {"n_group": 1, "topk_group": 1}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "head_dim": 16,
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
LATENT |= {"v_head_dim": 6, "num_key_value_heads": 4, "head_dim": 4}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 4, "n_groups": 2, "ssm_state_size": 6}
CONFIGS = {
    "gemma3_text": ALTERNATING,
    "olmo3": ALTERNATING,
    "granite": {},
    "gpt_oss": ALTERNATING | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "llama4_text": {
        "num_local_experts": 4,
        "intermediate_size_mlp": 40,
        "attention_chunk_size": 8,
        "no_rope_layers": [1, 0, 1, 0],
    },
    "glm4_moe": GROUPED | {"first_k_dense_replace": 1},
    "deepseek_v2": GROUPED | LATENT | {"first_k_dense_replace": 1},
    "qwen3_next": DELTA
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": DELTA,
    "nemotron_h": MAMBA
    | GROUPED
    | {"layers_block_type": ["mamba", "moe", "attention", "mamba"], "chunk_size": 4}
    | {"moe_shared_expert_intermediate_size": 16},
    "mamba": {"state_size": 4},
    "kimi_linear": LATENT
    | {"layer_types": ["linear_attention", "full_attention"] * 2, "mlp_layer_types": ["dense"] * 4}
    | {"linear_num_heads": 4, "linear_head_dim": 8},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "mpt": {"max_seq_len": SEQ},
    "bitnet": {},
}


def config_of(name, **changes):
    transformers = pytest.importorskip("transformers")
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    return transformers.AutoConfig.for_model(name, **USUAL | CONFIGS.get(name, {}) | changes)


def spec_for(config, model=None, train=None, **tables):
    Path("config.json").write_text(config.to_json_string(use_diff=False))
    train = {"seq": SEQ, "global_batch": BATCH, "dtype": "fp32"} | (train or {})
    return spec_of(model={"hf_config": "config.json"} | (model or {}), train=train, **tables)


def spec_of_values(values, model=None, train=None, **tables):
    Path("config.json").write_text(json.dumps(values, indent=1))
    return spec_of(model={"hf_config": "config.json"} | (model or {}), train=train or {}, **tables)


def model_of(config):
    """Tokens 0 to 3 each have a feature that outweighs the rest, and picks their own experts."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(copy.deepcopy(config), **kernels).train()
    routers = ("gate.weight", "router.weight")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += 0.1 * torch.randn_like(weight)
            if name.endswith(routers) and len(weight) in (4, 8):
                weight *= 0.2
                weight[:, :4] += 0.4 * torch.eye(4).repeat_interleave(len(weight) // 4, 0)
        if any(name.endswith("experts") for name, _ in model.named_modules()):
            model.get_input_embeddings().weight[:4, :4] += 30 * torch.eye(4)
    return model


def batch():
    """Every run of four tokens has each of 0 to 3, so any shard of a sequence is balanced."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.rand(BATCH, SEQ // 4, 4, generator=generator).argsort().flatten(1)
    return {"input_ids": tokens, "labels": torch.randint(64, (BATCH, SEQ), generator=generator)}


def own_step(model, graph):
    """transformers' loss, then the graph's inputs, and transformers' gradients in their form."""
    data = batch()
    logits = model(input_ids=data["input_ids"], use_cache=False).logits
    loss = F.cross_entropy(logits.flatten(0, 1), data["labels"].flatten())
    trained = list(model.parameters())
    found = torch.autograd.grad(loss, trained, materialize_grads=True)

    def as_inputs(tensors):
        holder = copy.deepcopy(model)
        for weight, tensor in zip(holder.parameters(), tensors, strict=True):
            weight.data = tensor.detach().clone()
        with torch.no_grad():
            values = weights_from(graph, holder)
        return {
            (name, repeat): tensor.detach()
            for name, value in values.items()
            for repeat, tensor in enumerate(value if isinstance(value, list) else [value])
        }

    inputs, offsets = as_inputs(trained), as_inputs(map(torch.zeros_like, trained))
    gradients = {
        key: value - offsets[key]
        for key, value in as_inputs(found).items()
        if key[0] in graph.trained_weights
    }
    return float(loss.detach()), inputs | {(name, 0): data[name] for name in data}, gradients


def loss_of(graph, inputs):
    """The graph's loss on the inputs that `own_step` gives."""
    by_repeat = {t: [inputs[t.name, repeat] for repeat in range(t.count)] for t in graph.inputs}
    given = {t.name: values if t.block else values[0] for t, values in by_repeat.items()}
    return float(execute(graph, given)[graph.results[0]])
