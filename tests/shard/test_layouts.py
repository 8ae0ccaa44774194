"""Named layouts as placements: on real shards, and against the closed forms of their traffic."""

import json
import threading
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import harness
from harness.errors import InputError
from harness.graph.build import padded_graph
from harness.graph.execute import execute
from harness.graph.family import UNCUT
from harness.graph.fusion import fuse
from harness.layout.layout import Layout
from harness.layout.mesh import cuts_of, expert_ranks, shard
from harness.program.owners import Owners
from harness.program.programs import Programs
from harness.verify.comm import volumes
from ranks import check_in_threads, random_inputs
from support import spec_of

BATCH, SEQ, HIDDEN, HEADS, KV_HEADS, EXPERTS, TOP_K = 4, 16, 32, 4, 2, 8, 2
SIZES = {"layers": 1, "hidden": HIDDEN, "heads": HEADS, "ffn": 48, "vocab": 64, "dropout": 0.0}
MODELS = {
    "llama": {"kv_heads": KV_HEADS},
    "gpt": {},
    "bert": {},
    "moe": {"kv_heads": KV_HEADS, "experts": EXPERTS, "top_k": TOP_K},
}
STREAM = SEQ * HIDDEN * 4  # the bytes of one sequence's hidden states
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "intermediate_size": 48,
    "moe_intermediate_size": 20,
    "vocab_size": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
}


def spec_for(family, model=None, **train):
    train = {"seq": SEQ, "global_batch": BATCH, "dtype": "fp32"} | train
    if family == "deepseek":
        Path("config.json").write_text(json.dumps(DEEPSEEK))
        return spec_of(model={"hf_config": "config.json"}, train=train)
    return spec_of(
        model={"family": family, **SIZES, **MODELS[family], **(model or {})}, train=train
    )


def laid(spec, fused=False, **settings):
    """One micro-batch for each rank of dp, of which ep takes its share."""
    layout = Layout(micro_batch=BATCH // expert_ranks(Layout(**settings)).dp, **settings)
    graph = padded_graph(spec, cuts_of(harness.build_graph(spec), layout))
    return shard(spec, fuse(graph) if fused else graph, layout)


def traffic(sharded, part):
    """Forward and backward, of the nodes with this word in their names, but not on weights."""
    weights = {each.name for each in sharded.graph.parameters}
    instructions = [
        instruction
        for instruction in sharded.instructions
        if part in instruction.node.name.split(".") and instruction.inputs[0] not in weights
    ]
    return [
        Counter(each for instruction in instructions for each in getattr(instruction, way))
        for way in ("forward", "backward")
    ]


def summed_over(sharded, weight):
    return {each.axis for s in sharded.instructions if s.inputs == (weight,) for each in s.backward}


@pytest.mark.parametrize(
    ("family", "train", "settings"),
    [
        ("llama", {}, {"cp": 2}),
        ("llama", {}, {"cp": 2, "tp": 2, "sp": True, "fused": True}),
        ("llama", {}, {"tp": 4}),
        ("llama", {"seq": 13}, {"cp": 2, "tp": 2, "sp": True}),
        ("llama", {"attention": "unfused"}, {"cp": 2, "tp": 2}),
        ("llama", {"doc_len": 6}, {"cp": 2}),
        ("llama", {"seq": 6}, {"cp": 2}),  # shards that cannot be halved
        ("llama", {"lora": {"rank": 2, "targets": ["v_proj"]}}, {"cp": 2}),
        ("gpt", {}, {"cp": 4, "tp": 2, "sp": True}),
        ("bert", {}, {"cp": 2}),
        ("moe", {}, {"tp": 2}),
        ("moe", {"expert_imbalance": 1.5}, {"ep": 2}),
        ("moe", {}, {"cp": 2, "tp": 2, "sp": True}),
        ("moe", {}, {"ep": 2, "tp": 2}),
        ("moe", {}, {"ep": 4, "tp": 2, "sp": True, "fused": True}),
        ("moe", {}, {"ep": 4, "cp": 2}),
        ("moe", {}, {"ep": 4, "cp": 2, "tp": 2, "sp": True}),
        ("moe", {}, {"ep": 2, "cp": 4}),
        ("moe", {}, {"ep": 2, "tp": 4, "sp": True, "etp": 2}),
        ("moe", {}, {"ep": 2, "tp": 4, "sp": True, "etp": 1, "fused": True}),
        ("moe", {}, {"ep": 2, "tp": 2, "sp": True, "etp": 2}),
        ("deepseek", {}, {"ep": 4, "tp": 4, "cp": 2, "sp": True, "etp": 2}),
        ("moe", {}, {"ep": 4, "cp": 4, "tp": 2, "sp": True, "fused": True}),
        ("deepseek", {}, {"ep": 2, "cp": 2, "tp": 2, "sp": True}),
    ],
    ids=str,
)
def test_shards_give_the_whole_loss_and_gradients_by_the_listed_collectives(
    family, train, settings
):
    sharded = laid(spec_for(family, **train), **settings)
    listed = [
        each
        for instruction in sharded.instructions
        for each in instruction.forward + instruction.backward
    ]
    assert volumes(check_in_threads(sharded, tolerance=2e-3)) == volumes(listed)


@pytest.mark.parametrize("fused", [False, True])
def test_a_ring_moves_only_keys_and_values(fused):
    sharded = laid(spec_for("llama"), fused, cp=4, tp=2, sp=True)
    [core] = [instruction for instruction in sharded.computes if instruction.runs > 1]
    assert (core.runs, core.instance.outputs[0].shape) == (4, (BATCH, 2, SEQ // 4, 8))
    size = 2 * BATCH * STREAM * KV_HEADS // HEADS // 2
    assert core.forward == (("all_gather", "cp", size),)
    assert core.backward == (("all_gather", "cp", size), ("reduce_scatter", "cp", size))
    weights = {each.name for each in sharded.graph.parameters}
    others = [s for s in sharded.instructions if s is not core and s.inputs[0] not in weights]
    assert not [each for s in others for each in s.forward + s.backward if each.axis == "cp"]
    assert all("cp" in summed_over(sharded, name) for name in weights)


@pytest.mark.parametrize(
    ("settings", "axes", "summed"),
    [
        ({"ep": 4}, ["ep"], set()),
        ({"ep": 2, "cp": 2}, ["cp"], set()),
        ({"ep": 4, "tp": 2, "sp": True}, ["tp", "ep"], set()),
        ({"ep": 8, "cp": 2, "tp": 2, "sp": True}, ["tp", "cp", "ep"], set()),
        ({"ep": 2, "cp": 4}, ["cp.ep"], {"cp.dp"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("fused", [False, True])
def test_tokens_reach_their_experts_by_all_to_alls(settings, axes, summed, fused):
    sharded = laid(spec_for("moe"), fused, **settings)
    size = BATCH * STREAM * TOP_K // torch.Size(sharded.mesh.sizes).numel()
    assert traffic(sharded, "mlp") == [{("all_to_all", axis, size): 2 for axis in axes}] * 2
    weight = "layers.mlp.experts.up_proj"
    assert sharded.types[weight].shape == (EXPERTS // settings["ep"], HIDDEN, 48)
    assert summed_over(sharded, weight) == summed


@pytest.mark.parametrize(
    ("settings", "axes"),
    [
        ({"dp": 16, "tp": 2, "sp": True, "ep": 32}, (1, 2, 1, 16)),
        ({"dp": 4, "tp": 2, "ep": 4}, (2, 1, 1, 4)),
        ({"dp": 3, "cp": 2, "tp": 4, "sp": True, "ep": 6}, (4, 1, 2, 3)),
        ({"cp": 8, "tp": 4, "sp": True, "ep": 8}, (1, 4, 2, 1)),
        ({"dp": 2, "cp": 4, "ep": 2}, (1, 1, 2, 1)),
        ({"dp": 2}, (1, 1, 1, 1)),
    ],
)
def test_experts_take_the_innermost_ranks(settings, axes):
    assert expert_ranks(Layout(**settings)) == axes


@pytest.mark.parametrize(("imbalance", "ep", "factor"), [(1.5, 4, 1.5), (3, 2, 2), (3, 1, 1)])
def test_the_busiest_rank_takes_more_rows_of_the_same_model(imbalance, ep, factor):
    specs = spec_for("moe"), spec_for("moe", expert_imbalance=imbalance)
    graphs, (even, uneven) = map(harness.build_graph, specs), (laid(s, ep=ep) for s in specs)
    assert len({graph.step_flops for graph in graphs}) == 1
    assert uneven.graph.assumed["train.expert_imbalance"] == imbalance
    rows = "layers.mlp.experts.gated"
    assert uneven.types[rows].nbytes == factor * even.types[rows].nbytes
    sent = [sum(volumes(traffic(each, "mlp")[0].elements()).values()) for each in (even, uneven)]
    assert sent[1] == factor * sent[0]
    inputs = random_inputs(even.graph)
    torch.testing.assert_close(*(execute(each.graph, inputs)["loss"] for each in (even, uneven)))


def test_split_experts_sum_a_tokens_gradient_once():
    backward = traffic(laid(spec_for("moe"), tp=2), "mlp")[1]
    weights = BATCH * SEQ * TOP_K * 4
    assert backward == {("all_reduce", "tp", BATCH * STREAM): 1, ("all_reduce", "tp", weights): 1}


def test_heads_of_keys_repeat_and_sizes_are_padded_only_in_the_layouts_graph():
    spec = spec_for("llama", {"ffn": 50}, seq=13)
    graph, sharded = harness.build_graph(spec), laid(spec, tp=4, sp=True)
    assert graph.types["layers.self_attn.k_proj.weight"].shape == (KV_HEADS * 8, HIDDEN)
    assert sharded.types["layers.self_attn.k_proj.weight"].shape == (8, HIDDEN)
    assert sharded.types["layers.mlp.up_proj.weight"].shape == (13, HIDDEN)
    assert sharded.types["layers.carry"].shape == (BATCH, 4, HIDDEN)
    with pytest.raises(InputError, match="tp = 3 does not divide the model's heads"):
        laid(spec, tp=3)


def test_tp_and_kv_heads_divide_one_way_or_the_other():
    graph = harness.build_graph(spec_for("llama", {"hidden": 48, "heads": 12, "kv_heads": 4}))
    assert [tp for tp in range(1, 25) if graph.splits_by(tp)] == [1, 2, 4, 12]
    assert cuts_of(graph, Layout(tp=2, cp=2, sp=True)) == UNCUT


@pytest.mark.parametrize("family", ["llama", "gpt"])
def test_unfused_attention_is_the_same_function(family):
    fused, unfused = (
        harness.build_graph(spec_for(family, **train)) for train in ({}, {"attention": "unfused"})
    )
    assert (unfused.params, unfused.forward_flops) == (fused.params, fused.forward_flops)
    inputs = random_inputs(fused) | {"attention_mask": torch.ones(SEQ, SEQ).tril().bool()}
    torch.testing.assert_close(execute(unfused, inputs)["loss"], execute(fused, inputs)["loss"])
    differing = {n.name for n in unfused.nodes} ^ {n.name for n in fused.nodes}
    assert all("core" in name.split(".") for name in differing)


@pytest.mark.parametrize("tp", [1, 4])
def test_unfused_attention_keeps_what_korthikanti_counts(tp):
    """Equations 1 and 2 of arXiv:2205.05198, which leave out the norms' statistics."""
    s, h, a = 512, 256, 8
    sizes = {"layers": 2, "hidden": h, "heads": a, "ffn": 4 * h, "dropout": 0.1}
    spec = spec_for("gpt", sizes, seq=s, dtype="bf16", attention="unfused")
    local = Programs(spec, harness.build_graph(spec), gpu=True).get(
        Layout(tp=tp, micro_batch=BATCH)
    )
    layer = local.activation_bytes.kept[Owners.segment(1, "none")]
    expected = s * BATCH * h * (10 + 24 / tp) + 5 * a * s * s * BATCH / tp
    assert layer == pytest.approx(expected, abs=16 * s * BATCH)


@pytest.mark.parametrize(
    ("family", "train", "projections"),
    [
        ("llama", {}, {"qkv_proj", "gate_up_proj"}),
        ("llama", {"lora": {"rank": 2}}, {"q_proj", "gate_proj"}),
        ("moe", {}, {"qkv_proj", "experts"}),
        ("gpt", {}, {"c_attn", "c_fc"}),
    ],
)
def test_a_trainer_packs_projections_and_leaves_the_model_what_it_is(family, train, projections):
    plain, packed = (
        harness.build_graph(spec_for(family, **train, framework=each))
        for each in ("other", "megatron")
    )
    assert projections <= {word for node in packed.nodes for word in node.name.split(".")}
    assert (packed.params, packed.forward_flops) == (plain.params, plain.forward_flops)


def test_every_rank_of_a_causal_ring_computes_as_many_scores(monkeypatch):
    scores, attend = Counter(), torch.nn.functional.scaled_dot_product_attention

    def counted(query, key, *args, **kwargs):
        scores[threading.get_ident()] += query.shape[-2] * key.shape[-2]
        return attend(query, key, *args, **kwargs)

    sharded = laid(spec_for("llama"), cp=4)
    monkeypatch.setattr("harness.ops.sinks.F", Mock(scaled_dot_product_attention=counted))
    check_in_threads(sharded, tolerance=2e-3)
    assert list(scores.values()) == [(SEQ // 8) ** 2 * 9] * 4  # of the triangle's 36 blocks
