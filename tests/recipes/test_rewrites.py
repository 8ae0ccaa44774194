"""Each recipe's graph: its weights, its gradients, its shards and its refusals."""

import json
from pathlib import Path

import pytest
import torch

import harness
from harness.errors import InputError
from harness.graph.build import padded_graph
from harness.graph.execute import execute
from harness.graph.family import Cuts
from harness.graph.fusion import fuse
from harness.graph.recipes.freezing import matches
from harness.layout.layout import Layout
from harness.layout.mesh import cuts_of, shard
from ranks import check_in_threads, random_inputs
from support import ROOT, command, graph_of, op, small_llama, spec_of, tensor, write_spec

LORA = {"lora": {"rank": 4}}
MOE = {"family": "moe", "experts": 4, "ffn": 32}


def built(model=None, **train):
    return harness.build_graph(spec_of(**small_llama(model, train)))


def trained(graph):
    return {each.name for each in graph.parameters if each.type.requires_grad}


@pytest.mark.parametrize(
    ("recipe", "adapters"),
    [
        ({"lora": {"rank": 16}}, 41_943_040),
        ({"lora": {"rank": 16}, "base_dtype": "nf4", "loss": "fused"}, 41_943_040),
        ({"lora": {"rank": 8, "targets": ["q_proj", "v_proj"]}}, 3_407_872),  # PEFT's default
    ],
)
def test_llama3_has_pefts_adapters(recipe, adapters):
    path = write_spec(model={"preset": "llama3_8b"}, train=recipe)
    found = command("validate", path, "--json").json
    assert (found["trainable_params"], found["params"]) == (adapters, 8_030_261_248 + adapters)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [  # inputs plus outputs, over a layer's projections; the head and the router have no adapter
        ({"family": "gpt"}, (64 + 192) + (64 + 64) + 2 * (64 + 128)),
        (MOE, 4 * (64 + 64) + 4 * 3 * (64 + 32)),
    ],
)
def test_packed_projections_and_experts_are_adapted(model, sizes):
    assert built(model, **LORA).trainable_params == 4 * sizes * 4


@pytest.mark.parametrize(
    ("pattern", "name", "found"),
    [
        ("layers.1.*", "layers.1.mlp.up_proj.weight", True),
        ("layers.1.*", "layers.10.mlp.up_proj.weight", False),
        ("layers.1", "model.layers.1.mlp.up_proj.weight", True),
        ("model.layers.2-11.mlp", "layers.10.mlp.up_proj.weight", True),
        ("layers.2-11", "layers.12.mlp.up_proj.weight", False),
        ("layers.[0-3].*", "layers.3.mlp.up_proj.weight", True),
        ("*embed*", "embed_tokens.weight", True),
        ("proj", "layers.1.mlp.up_proj.weight", False),
    ],
)
def test_patterns(pattern, name, found):
    assert matches(pattern, name) == found


def test_frozen_layers_split_the_block_and_keep_the_function():
    whole, graph = built(), built(frozen=["embed_tokens", "layers.0-1", "layers.3.mlp"])
    assert {b.name: b.count for b in graph.blocks} == {
        "layers.0-1": 2,
        "layers.2": 1,
        "layers.3": 1,
    }
    layer = 4 * 64 * 64 + 3 * 64 * 128 + 2 * 64
    assert graph.params == whole.params
    assert graph.trainable_params == 2 * layer - 3 * 64 * 128 + 64 + 256 * 64
    assert not any(node.instance.has_backward for node in graph.nodes if node.count == 2)

    given = random_inputs(whole)
    split = {name: value for name, value in given.items() if not isinstance(value, list)}
    for each in graph.inputs:
        if each.block:
            first, rest = int(each.block.name[7]), each.name.removeprefix(each.block.name)
            split[each.name] = given[f"layers{rest}"][first : first + each.count]
    assert execute(graph, split)["loss"] == execute(whole, given)["loss"]


@pytest.mark.parametrize(
    "recipe",
    [LORA, {"frozen": ["embed_tokens", "layers.0", "q_proj"]}, LORA | {"base_dtype": "nf4"}],
)
def test_gradients_flow_where_autograd_sends_them(recipe):
    graph = built(loss="fused", **recipe)
    values = execute(graph, random_inputs(graph))
    for node in graph.nodes:
        for name, kind in zip(node.outputs, node.instance.outputs, strict=True):
            assert (values[name].requires_grad, values[name].dtype) == (
                kind.requires_grad,
                kind.dtype,
            )
    assert fuse(graph).trainable_params == graph.trainable_params


def test_frozen_weights_have_no_gradient_matmuls():
    whole, graph = built(), built(frozen=["*_proj"])
    gradient_flops = 2 * 8 * 32 * (whole.params - graph.trainable_params)
    assert graph.useful_flops == whole.useful_flops - gradient_flops


def test_nf4_takes_four_and_a_half_bits():
    def stored(graph):
        return sum(each.type.nbytes * each.count for each in graph.inputs if each.usage != "data")

    projections = 4 * (4 * 64 * 64 + 3 * 64 * 128)
    saving = stored(built(**LORA)) - stored(built(**LORA, base_dtype="nf4"))
    assert saving == projections * (32 - 4.5) / 8


@pytest.mark.parametrize(
    ("model", "recipe", "layout"),
    [
        ({}, LORA | {"loss": "fused"}, {"tp": 2, "sp": True, "micro_batch": 4}),
        ({"tied_embeddings": True}, {"loss": "fused", "frozen": "layers.1"}, {"tp": 2}),
        ({}, LORA | {"loss": "fused"}, {"tp": 2, "cp": 2, "sp": True}),
        ({}, {"loss": "fused"}, {"cp": 2}),
    ],
)
def test_shards_compute_the_whole(model, recipe, layout):
    spec = spec_of(**small_llama(model | {"layers": 2}, recipe | {"seq": 8}))
    layout = Layout(**{"micro_batch": 8} | layout)
    sharded = shard(spec, padded_graph(spec, cuts_of(harness.build_graph(spec), layout)), layout)
    weights = {each.name for each in sharded.graph.inputs if each.usage != "data"}
    assert not [
        instruction.inputs
        for instruction in sharded.instructions
        if instruction.forward and instruction.inputs[0] in weights
    ]
    check_in_threads(sharded, 2e-3)


def test_adapters_add_only_traffic_of_their_rank():
    def traffic(**recipe):
        spec = spec_of(**small_llama(train=recipe))
        instructions = shard(
            spec, padded_graph(spec, Cuts(tp=2)), Layout(tp=2, micro_batch=8)
        ).instructions
        wide = (c for s in instructions if s.node.block for c in s.forward + s.backward)
        return sorted(each for each in wide if each.bytes >= 8 * 32 * 64 * 4)

    assert traffic(**LORA) == traffic()


def test_a_capped_tied_head_is_fused():
    sizes = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 32, "vocab_size": 50}
    Path("config.json").write_text(
        json.dumps(
            {"model_type": "gemma2", "num_hidden_layers": 2, "num_attention_heads": 4} | sizes
        )
    )
    plain, fused = (
        harness.build_graph(
            spec_of(
                model={"hf_config": "config.json"}, train={"seq": 8, "dtype": "fp32", "loss": x}
            )
        )
        for x in ("plain", "fused")
    )
    assert not any(kind.shape[-1:] == (50,) for kind in fused.types.values())
    assert fused.forward_flops == plain.forward_flops
    given = random_inputs(plain)
    torch.testing.assert_close(execute(fused, given)["loss"], execute(plain, given)["loss"])


def test_an_imported_model_takes_them_all():
    pytest.importorskip("transformers")
    ids = tensor(6, 7, dtype="int64")
    model = {
        "module": f"{ROOT / 'tests/graph/imported_models.py'}:llama",
        "inputs": {"labels": ids, "input_ids": ids},
    }
    recipe = {"lora": {"rank": 2, "targets": "q_proj"}, "frozen": "model.layers.0.*"}
    recipe |= {"base_dtype": "nf4", "loss": "fused", "dtype": "fp32"}
    graph = harness.build_graph(spec_of(model=model, train=recipe))
    assert {name.split(".", 3)[3] for name in trained(graph)} == {
        f"self_attn.q_proj.lora_{letter}.weight" for letter in "AB"
    }
    assert not any(n.instance.has_backward for n in graph.nodes if ".layers.0." in n.name)
    assert graph.nodes[-1].op == "recipe.linear_cross_entropy"


def test_a_written_graph_takes_them_too():
    inputs = {"x": tensor(4, 32), "y": tensor(4, dtype="int64")}
    inputs |= {"w": tensor(32, 48, parameter=True), "out": tensor(48, 10, parameter=True)}
    ops = [op("up", "torch.mm", "x", "w"), op("logits", "torch.matmul", "up", "out")]
    recipe = LORA | {"matmul_dtype": "fp8", "loss": "fused", "dtype": "fp32"}
    graph = graph_of(inputs, *ops, op("loss", "F.cross_entropy", "logits", "y"), train=recipe)
    assert graph.trainable_params == 4 * (32 + 48)
    assert [n.name for n in graph.nodes if n.op.startswith("recipe.")] == ["up", "loss"]
    assert execute(graph, random_inputs(graph))["loss"].requires_grad


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"lora": {"rank": 4, "targets": "q_prj"}}, "(?s)lora.targets.*Did you mean 'q_proj'"),
        ({"frozen": "layers.9.*"}, "(?s)matches no weight.*layers.0-3"),
        ({"frozen": ["mlp", "embed_token"]}, "Did you mean 'embed_tokens'"),
        ({"frozen": "*"}, "every weight is frozen"),
        (LORA | {"frozen": "layers"}, "names every target"),
        ({"base_dtype": "nf4"}, "Add `lora` or `frozen`"),
        (LORA | {"base_dtype": "nf4", "matmul_dtype": "fp8"}, "Remove matmul_dtype or base_dtype"),
        ({"lora": {"rank": 4, "targets": "lm_head"}, "loss": "fused"}, "adapter on the head"),
    ],
)
def test_refusals(recipe, message):
    with pytest.raises(InputError, match=message):
        built(**recipe)
