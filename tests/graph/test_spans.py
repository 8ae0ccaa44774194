"""Packed documents, sliding windows and a model's positions."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.errors import InputError
from harness.layout.layout import Layout
from harness.layout.mesh import shard
from harness.measure.job import Job, jobs_of
from harness.ops.kinds import workload
from harness.ops.layers import local_attention
from harness.ops.spans import Span
from support import spec_of, tensor

SIZES = {"layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "ffn": 48, "vocab": 64}
CONFIG = {
    "num_hidden_layers": 5,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 64,
}
LENGTHS = st.none() | st.integers(1, 24)


def llama(**train):
    return spec_of(model={"family": "llama", **SIZES}, train={"dtype": "fp32"} | train)


def imported(seq, **keys):
    Path("config.json").write_text(json.dumps(CONFIG | keys))
    return spec_of(model={"hf_config": "config.json"}, train={"seq": seq})


def cores(graph):
    return [node for node in graph.nodes if node.name.endswith(".core")]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(seq=st.integers(1, 20), doc_len=LENGTHS, window=LENGTHS, causal=st.booleans())
def test_local_attention_equals_attention_under_a_mask(seq, doc_len, window, causal):
    window = window if causal else None

    def sees(query, key):
        together = not doc_len or query // doc_len == key // doc_len
        return together and (not causal or 0 <= query - key < (window or seq))

    mask = torch.tensor([[sees(query, key) for key in range(seq)] for query in range(seq)])
    span = Span(causal, doc_len, window)
    assert span.mask(torch.arange(seq), torch.arange(seq)).equal(mask)
    assert span.scores(seq) == pytest.approx(int(mask.sum()), abs=seq / 2 * causal)
    for start in range(seq):
        queries = range(start, min(start + 3, seq))
        assert list(span.reach(queries, seq)) == mask[queries].any(0).nonzero().flatten().tolist()
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, seq, 4, requires_grad=True) for heads in (4, 2, 2)]
    found = local_attention(*inputs, doc_len, window, is_causal=causal, enable_gqa=True)
    expected = F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    results = [(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_documents_cost_what_so_many_sequences_do_and_leave_mfus_flops_alone():
    packed, short, long = (
        harness.build_graph(llama(dtype="bf16", **train))  # which always has a fused kernel
        for train in (
            {"seq": 64, "global_batch": 2, "doc_len": 16},
            {"seq": 16, "global_batch": 8},
            {"seq": 64, "global_batch": 2},
        )
    )
    [ours], [theirs] = ([node.instance for node in cores(each)] for each in (packed, short))
    assert Job(ours).record().shape == Job(theirs).record().shape
    assert [workload(ours, way) for way in (False, True)] == [
        workload(theirs, way) for way in (False, True)
    ]
    assert packed.step_flops == long.step_flops
    assert len(jobs_of(ours)[1].trial("cpu").once()) == 3


@pytest.mark.parametrize("cp", [2, 8])
@pytest.mark.parametrize("reach", [100, 512, 1500, 2048, 4096])
@pytest.mark.parametrize("kind", ["doc_len", "window"])
def test_each_rank_of_a_ring_does_an_equal_share(kind, reach, cp):
    spec = llama(seq=4096, doc_len=reach)
    if kind == "window":
        spec = imported(4096, model_type="mistral", sliding_window=reach)
    sharded = shard(spec, harness.build_graph(spec), Layout(cp=cp))
    [instruction] = [each for each in sharded.computes if each.node.name.endswith(".core")]
    share = workload(instruction.node.instance, False).flops / cp
    assert instruction.runs * workload(instruction.instance, False).flops == pytest.approx(
        share, rel=0.02
    )
    assert instruction.runs <= cp


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"model_type": "mistral"}, {8: 5}),
        ({"model_type": "mistral", "sliding_window": 16}, {None: 5}),
        ({"model_type": "gemma2"}, {None: 2, 8: 3}),
        ({"model_type": "qwen2", "max_window_layers": 1}, {None: 5}),
        (
            {"model_type": "qwen2", "max_window_layers": 1, "use_sliding_window": True},
            {None: 1, 8: 4},
        ),
        ({"model_type": "gemma2", "layer_types": ["full_attention"] * 5}, {None: 5}),
    ],
)
def test_the_config_says_which_layers_have_a_window(keys, windows):
    graph = harness.build_graph(imported(16, **{"sliding_window": 8} | keys))
    assert {node.instance.call.get("window"): node.count for node in cores(graph)} == windows


YARN = {"factor": 4.0, "original_max_position_embeddings": 8, "rope_type": "yarn"}


@pytest.mark.parametrize(
    ("seq", "keys", "warns"),
    [
        (8, {}, False),
        (9, {}, True),
        (32, {"rope_scaling": YARN}, False),
        (33, {"rope_scaling": YARN}, True),
    ],
)
def test_a_seq_beyond_the_configs_positions_warns(seq, keys, warns):
    graph = harness.build_graph(
        imported(seq, model_type="llama", max_position_embeddings=8, **keys)
    )
    assert ["beyond the model's" in each for each in graph.warnings] == [True] * warns


def test_a_seq_beyond_a_presets_positions_warns():
    graph = harness.build_graph(spec_of(model={"preset": "llama2_7b"}, train={"seq": 8192}))
    assert "beyond the model's 4,096 positions" in graph.warnings[0]


WRITTEN = {"inputs": {"x": tensor(4, 4)}, "ops": [{"name": "y", "op": "F.relu", "inputs": ["x"]}]}


@pytest.mark.parametrize(
    ("model", "train"),
    [
        ({"family": "resnet"}, {"doc_len": 8}),
        (WRITTEN, {"doc_len": 8}),
        (WRITTEN, {"expert_imbalance": 2}),
        ({"family": "llama", **SIZES}, {"doc_len": 8, "attention": "unfused"}),
        ({"family": "llama", **SIZES}, {"expert_imbalance": 2}),
        ({"family": "moe", **SIZES}, {"expert_imbalance": 4.5}),
    ],
)
def test_a_key_that_cannot_apply_is_refused_by_name(model, train):
    with pytest.raises(InputError, match=f"train.{next(iter(train))}: "):
        harness.build_graph(spec_of(model=model, train=train))
