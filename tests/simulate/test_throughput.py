"""MFU, TFLOP/s and tokens/s, against published formulas and torch's own counter."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import harness
from harness.report.data import plan_data
from support import small_llama, spec_of

H100 = {"device": "h100", "nodes": 1, "devices_per_node": 4}
PINS = {"dp": 4, "zero": 0, "recompute": "none", "micro_batch": 2}


def plan_of(model=None, train=None):
    train = {"seq": 512, "dtype": "bf16", "kernels": "eager"} | (train or {})
    spec = spec_of(**small_llama(model, train, mesh=H100, plan=PINS))
    return plan_data(harness.plan_layouts(spec, top=1).plans[0])


@pytest.mark.parametrize(
    ("model", "train", "keys", "causal_keys"),
    [
        ({}, {}, 512, 256),
        ({}, {"doc_len": 128}, 128, 64),
        ({"family": "bert"}, {}, 512, 512),
    ],
)
def test_causal_mfu_leaves_out_the_masked_scores(model, train, keys, causal_keys):
    """Attention is 12 × layers × hidden FLOPs for each key that a token sees (PaLM, appendix B)."""
    plan = plan_of(model, train)
    per_token = plan["tflops_per_device"] * 1e12 / plan["tokens_per_s_per_device"]
    causal_per_token = plan["mfu_causal"] * 989e12 / plan["tokens_per_s_per_device"]
    assert per_token - causal_per_token == pytest.approx(
        12 * 4 * 64 * (keys - causal_keys), abs=0.01
    )
    assert plan["mfu"] == pytest.approx(plan["tflops_per_device"] / 989)
    assert plan["tokens_per_s_per_device"] == pytest.approx(8 * 512 / 4 / plan["step_s"])


def test_tflops_are_what_torch_counts_in_a_step_of_the_real_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 128, "vocab_size": 256, "attn_implementation": "eager"}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    tokens = torch.zeros(2, 128, dtype=torch.long)  # one device's share of the batch
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    plan = plan_of(train={"seq": 128})
    flops = plan["tflops_per_device"] * 1e12 * plan["step_s"]
    assert flops == pytest.approx(counter.get_total_flops(), rel=1e-3)
