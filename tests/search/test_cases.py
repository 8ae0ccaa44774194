"""Jobs that are easy to plan wrongly, each with its right answer."""

import json
import re
from pathlib import Path

import pytest

import harness
from support import command, one_op, op, spec_of, write_spec
from support import tensor as T

H100 = {"device": "h100"}


def best(**tables):
    return harness.plan_layouts(spec_of(**tables), top=1).plans[0]


def configured(model_type, layers, hidden, heads, ffn, vocab, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    sizes |= {"model_type": model_type, "intermediate_size": ffn, "vocab_size": vocab}
    Path("config.json").write_text(json.dumps(sizes | more))
    return {"hf_config": "config.json"}


def test_a_nodes_name_changes_nothing():
    def parts_s(name):
        ops = [op(name, "nn.Linear", "x", in_features=4096, out_features=4096)]
        model = {"inputs": {"x": T(4096, 4096, dtype="bf16")}, "ops": ops}
        return best(model=model, mesh=H100).parts_s

    assert parts_s("core") == parts_s("dense")
    assert parts_s("core")["attention"] == 0 < parts_s("core")["matmuls"]


def test_attention_with_narrower_values_takes_less():
    def attention_s(width):
        query, value = (T(1, 128, 4096, size, dtype="bf16") for size in (192, width))
        model = one_op("F.scaled_dot_product_attention", query, query, value, is_causal=True)
        return best(model=model, mesh=H100).parts_s["attention"]

    wide, usual, narrow = map(attention_s, (192, 128, 64))
    # The FLOPs fall to 5/6 and 2/3, and the softmax takes as long as before.
    assert 5 / 6 < usual / wide < 0.9
    assert 2 / 3 < narrow / wide < 0.8
