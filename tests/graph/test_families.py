"""Families and imported architectures, with transformers as the oracle."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import harness
from harness.errors import InputError
from harness.graph.build import padded_graph
from harness.graph.execute import execute
from harness.graph.family import Cuts, families
from harness.graph.fusion import fuse
from harness.graph.hf_config import model_types
from harness.layout.layout import Layout
from harness.layout.mesh import shard
from support import ROOT, command, spec_of, write_spec

BATCH, SEQ, HIDDEN, HEADS, FFN, VOCAB, EXPERTS = 2, 8, 32, 4, 48, 64, 8
TRAIN = {"seq": SEQ, "global_batch": BATCH, "dtype": "fp32"}
SIZES = {"layers": 2, "hidden": HIDDEN, "heads": HEADS, "ffn": FFN, "vocab": VOCAB}
USUAL = {
    "num_hidden_layers": 2,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "intermediate_size": FFN,
    "vocab_size": VOCAB,
}
GQA = USUAL | {"num_key_value_heads": 2}
GPT2 = {"n_layer": 2, "n_embd": HIDDEN, "n_head": HEADS, "n_inner": FFN, "vocab_size": VOCAB}
ROUTED = {"num_experts_per_tok": 2, "num_local_experts": EXPERTS}
LATENT = USUAL | {
    "num_hidden_layers": 3,
    "num_key_value_heads": HEADS,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 20,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
    "rope_interleave": False,  # which only reorders rows of the weights
}
CONFIGS = {
    "llama": ("llama", USUAL),
    "llama-gqa-tied": ("llama", GQA | {"tie_word_embeddings": True, "head_dim": 12}),
    "llama-biases": ("llama", USUAL | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", GQA),
    "qwen2": ("qwen2", GQA),
    "qwen2-window": (
        "qwen2",
        GQA | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GQA | {"head_dim": 16, "attention_bias": True}),
    "gemma2": ("gemma2", GQA | {"head_dim": 16, "attn_logit_softcapping": None}),
    "gemma2-window": (
        "gemma2",
        GQA | {"attn_logit_softcapping": None, "sliding_window": 3, "num_hidden_layers": 5},
    ),
    "phi3": ("phi3", GQA | {"partial_rotary_factor": 0.5, "resid_pdrop": 0.1}),
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": ("gpt2", GPT2 | {"tie_word_embeddings": False, "activation_function": "relu"}),
    "neox": ("gpt_neox", USUAL),
    "neox-serial": ("gpt_neox", USUAL | {"use_parallel_residual": False, "rotary_pct": 1.0}),
    "bert": ("bert", USUAL),
    "mixtral": ("mixtral", GQA | ROUTED),
    "qwen3_moe": ("qwen3_moe", GQA | ROUTED | {"moe_intermediate_size": 20}),
    "deepseek_v3": ("deepseek_v3", LATENT),
    "deepseek_v3-plain-q": ("deepseek_v3", LATENT | {"q_lora_rank": None}),
}
FAMILIES = {
    "llama": ("llama", USUAL | {"rms_norm_eps": 1e-5}),
    "gpt": ("gpt2", GPT2 | {"n_positions": SEQ}),
    "bert": ("bert", USUAL),
    "moe": ("mixtral", USUAL | ROUTED | {"num_key_value_heads": HEADS}),
}
# From a weight's name in the graph to the end of its name in transformers.
RENAMES = {
    "gpt2": {"embed_tokens": "wte", "embeddings.positions": "wpe", "^norm": "ln_f", "layers": "h"},
    "gpt_neox": {"embed_tokens": "embed_in", "^norm": "final_layer_norm"},
    "bert": {
        "embed_tokens": "word_embeddings",
        "embeddings.positions": "position_embeddings",
        "embeddings.types": "token_type_embeddings",
        "attended_layernorm": "attention.output.LayerNorm",
        "output_layernorm": "output.LayerNorm",
        "layernorm": "LayerNorm",
        "lm_head": "predictions",
        "layers": "layer",
        "mlp.": "",
    },
}


def reference(model_type, keys):
    unset = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(model_type, **keys, **unset)
    auto = transformers.AutoModelForMaskedLM if model_type == "bert" else None
    model = (auto or transformers.AutoModelForCausalLM).from_config(
        config, experts_implementation="eager"
    )
    torch.manual_seed(0)
    for weight in model.parameters():  # biases start at zero and norms at one, which hides faults
        torch.nn.init.normal_(weight, std=0.3)
    model.config.save_pretrained("saved")
    return model.eval()


def balance(model):
    """Token t picks experts 2t and 2t + 1, by a feature that outweighs the rest. Gives tokens."""
    with torch.no_grad():
        model.get_input_embeddings().weight[:4, :4] += 300 * torch.eye(4)
        for name, weight in model.named_parameters():
            if name.endswith("post_attention_layernorm.weight"):
                weight[:4] = 1
            elif name.endswith("mlp.gate.weight"):
                weight[:, :4] = 0.1 * weight[:, :4] + 0.4 * torch.eye(4).repeat_interleave(2, 0)
    return torch.stack([torch.randperm(SEQ) % 4 for _ in range(BATCH)])


def regrouped(weight, sizes, groups):
    """From one matrix after another to a slice of each in every group."""
    return torch.cat([each.unflatten(0, (groups, -1)) for each in weight.split(sizes)], 1).flatten(
        0, 1
    )


def weight_of(model, name):
    """Transformers' weight as the graph holds it. Gradients flow back to the original."""
    kind = model.config.model_type
    for old, new in RENAMES.get(kind, {}).items():
        name = re.sub(old, new, name)
    half = {"experts.gate_proj": 0, "experts.up_proj": 1}.get(".".join(name.split(".")[-2:]))
    name = name if half is None else f"{name.rpartition('.')[0]}.gate_up_proj"
    [weight] = [each for key, each in model.named_parameters() if f".{key}".endswith(f".{name}")]
    if weight.ndim == 3:
        return (weight if half is None else weight.chunk(2, 1)[half]).mT
    if kind == "gemma2" and "norm" in name:
        return 1 + weight
    if kind == "gpt2" and ".c_" in name:
        weight = weight.t()
    if "c_attn" in name:
        return regrouped(weight, HIDDEN, HEADS)
    if "qkv_proj" in name:
        return regrouped(weight, [HIDDEN, HIDDEN // 2, HIDDEN // 2], 2)
    return regrouped(weight, FFN, 2) if "gate_up_proj" in name else weight


def by_repeat(graph, find):
    found = {each.name: find(each.name) for each in graph.parameters if not each.block}
    for weight in (weight for weight in graph.parameters if weight.block):
        own = weight.name.removeprefix(weight.block.name)
        places = (index for index, block in enumerate(graph.layers) if block is weight.block)
        found[weight.name] = [find(f"layers.{index}{own}") for index in places]
    return found


def assert_same(graph, inputs, model, expected, flops):
    assert graph.params == model.num_parameters()
    assert graph.forward_flops == flops
    loss = execute(graph, inputs)["loss"]
    torch.testing.assert_close(loss, expected)
    ours, theirs = (torch.autograd.grad(each, [*model.parameters()]) for each in (loss, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def assert_same_transformer(graph, model, monkeypatch):
    routed = any("experts" in each.name for each in graph.parameters)
    tokens = balance(model) if routed else torch.randint(VOCAB, (BATCH, SEQ))
    labels, types = torch.randint(VOCAB, (BATCH, SEQ)), torch.randint(2, (BATCH, SEQ))
    inputs = {"tokens": tokens, "labels": labels, "position_ids": torch.arange(SEQ)}
    inputs |= {"type_ids": types, "score_bias": torch.zeros(EXPERTS)}
    more = {"token_type_ids": types} if "type_ids" in graph.types else {}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits = model(tokens, **more).logits
    flops = counter.get_total_flops()
    if "cos" in graph.types:  # the graph is given these tables, so it has no FLOPs for them
        with FlopCounterMode(display=False) as counter:
            cos, sin = model.base_model.rotary_emb(logits, torch.arange(SEQ)[None])
        inputs, flops = inputs | {"cos": cos[0], "sin": sin[0]}, flops - counter.get_total_flops()
    inputs |= by_repeat(graph, lambda name: weight_of(model, name))
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    run = type(graph.nodes[0].instance.call).run

    def without_dropout(call, *given):
        return run(call.with_args(**dict.fromkeys({"p", "dropout_p"} & {*call.named}, 0)), *given)

    monkeypatch.setattr("harness.ops.call.Call.run", without_dropout)
    assert_same(graph, inputs, model, expected, flops)


def family_spec(family, train=TRAIN, **sizes):
    return spec_of(model={"family": family, **SIZES, **sizes}, train=train)


def config_spec(case):
    model_type, keys = CONFIGS[case]
    transformers.AutoConfig.for_model(model_type, **keys).save_pretrained("saved")
    return spec_of(model={"hf_config": "saved"}, train=TRAIN)


def test_every_family_and_architecture_has_a_case():
    assert {model_type for model_type, _ in CONFIGS.values()} == set(model_types())
    assert {*FAMILIES, "resnet"} == set(families())


@pytest.mark.parametrize("family", FAMILIES)
def test_family_equals_transformers(family, monkeypatch):
    graph = harness.build_graph(family_spec(family))
    assert_same_transformer(graph, reference(*FAMILIES[family]), monkeypatch)


@pytest.mark.parametrize("case", CONFIGS)
def test_architecture_equals_transformers(case, monkeypatch):
    model = reference(*CONFIGS[case])
    graph = harness.build_graph(spec_of(model={"hf_config": "saved"}, train=TRAIN))
    assert_same_transformer(graph, model, monkeypatch)


@pytest.mark.parametrize(
    ("layers", "depths", "layer_type", "wide"),
    [(18, [2, 2, 2, 2], "basic", 4), (50, [3, 4, 6, 3], "bottleneck", 16)],
)
def test_resnet_equals_transformers(layers, depths, layer_type, wide):
    sizes = {"family": "resnet", "layers": layers, "hidden": 4, "vocab": 10}
    graph = harness.build_graph(spec_of(model=sizes, train={"global_batch": 2, "dtype": "fp32"}))
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4,
        hidden_sizes=[wide << stage for stage in range(4)],
        depths=depths,
        layer_type=layer_type,
        num_labels=10,
    )
    model = transformers.ResNetForImageClassification(config).train()
    inputs = {"images": torch.randn(2, 3, 224, 224), "labels": torch.tensor([3, 7])}
    with FlopCounterMode(display=False) as counter:
        expected = model(inputs["images"], labels=inputs["labels"]).loss

    held = dict(model.named_parameters()) | {k: v.clone() for k, v in model.named_buffers()}
    words = {"first": "layer.0", "second": "layer.1", "third": "layer.2", "conv": "convolution"}
    words |= {"bn": "normalization", "stem": "resnet.embedder.embedder", "fc": "classifier.1"}
    for each in (each for each in graph.inputs if each.usage != "data"):
        name = ".".join(words.get(word, word) for word in each.name.split("."))
        if not each.block:
            inputs[each.name] = held[name]
            continue
        stage, own = int(name[len("stage")]) - 1, name.partition(".")[2]
        repeats = [0] if "entry" in name else range(1, depths[stage])
        inputs[each.name] = [
            held[f"resnet.encoder.stages.{stage}.layers.{i}.{own}"] for i in repeats
        ]
    assert_same(graph, inputs, model, expected, counter.get_total_flops())


def moves(spec, tp, sp):
    """The collectives on activations in one layer, forward and backward, and all those on dp."""
    sharded = shard(spec, padded_graph(spec, Cuts(tp)), Layout(dp=BATCH, tp=tp, sp=sp))
    assert not [
        each
        for instruction in sharded.instructions
        for each in instruction.forward
        if each.axis == "dp"
    ]
    weights = {each.name for each in sharded.graph.parameters}
    assert not [
        instruction
        for instruction in sharded.instructions
        if instruction.forward and instruction.inputs[0] in weights
    ]
    layer = [each for each in sharded.segments if each.block][-1]
    instructions = [
        instruction for instruction in layer.instructions if instruction.inputs[0] not in weights
    ]
    return [
        Counter((c.kind, c.bytes) for s in instructions for c in getattr(s, way) if c.axis == "tp")
        for way in ("forward", "backward")
    ]


STREAM = SEQ * HIDDEN * 4  # the bytes of one sequence's hidden states
DENSE = ["llama-gqa-tied", "qwen3", "gemma2", "phi3", "gpt2", "neox-serial", "bert"]


@pytest.mark.parametrize("case", DENSE)
def test_a_layer_has_megatrons_collectives(case):
    spec = config_spec(case)
    assert moves(spec, 2, sp=False) == [{("all_reduce", STREAM): 2}] * 2
    scattered = {("all_gather", STREAM): 2, ("reduce_scatter", STREAM): 2}
    assert moves(spec, 2, sp=True) == [scattered] * 2


def test_parallel_branches_share_one_reduction():
    assert moves(config_spec("neox"), 2, sp=False)[0] == {("all_reduce", STREAM): 1}


@pytest.mark.parametrize("case", ["mixtral", "deepseek_v3"])
def test_experts_are_combined_before_they_are_reduced(case):
    spec = config_spec(case)
    assert moves(spec, 2, sp=False)[0] == {("all_reduce", STREAM): 2}
    forward = moves(spec, 2, sp=True)[0]
    assert forward.pop(("reduce_scatter", STREAM)) == 2
    assert all(kind == "all_gather" and size <= STREAM for kind, size in forward)


@pytest.mark.parametrize("seq", [1, 7])
def test_experts_take_any_seq_and_say_what_is_padded(seq):
    graph = harness.build_graph(family_spec("moe", TRAIN | {"seq": seq}, experts=5))
    assert "padded" in graph.warnings[0]
    inputs = {
        each.name: torch.ones(each.count, *each.type.shape, dtype=each.type.dtype)
        for each in graph.inputs
    }
    inputs |= {each.name: inputs[each.name][0] for each in graph.inputs if not each.block}
    assert execute(graph, inputs)["loss"].isfinite()


def test_the_vocabulary_is_padded_only_for_a_tp_that_needs_it():
    spec = family_spec("bert", vocab=30522)
    rows = [padded_graph(spec, Cuts(tp)).types["embed_tokens.weight"].shape[0] for tp in (1, 2, 4)]
    assert rows == [30522, 30522, 30720]


@pytest.mark.parametrize("family", ["llama", "moe"])
def test_fused_kernels_find_their_regions(family):
    fused = {node.op for node in fuse(harness.build_graph(family_spec(family))).nodes}
    assert {"fused.add_rms_norm", "fused.swiglu", "fused.rope"} <= fused


@pytest.mark.parametrize(
    ("model", "train", "message"),
    [
        ({"family": "lama"}, {}, "Did you mean 'llama'"),
        ({"family": "gpt", "layers": 2}, {}, "model.hidden: the gpt family needs"),
        ({"family": "llama", **SIZES, "experts": 4}, {}, "model.experts: the llama family has no"),
        ({"family": "bert", **SIZES, "top_k": 1}, {}, "model.top_k: the bert family has no"),
        ({"family": "gpt", **SIZES, "heads": 5}, {}, "5 heads do not divide hidden"),
        ({"family": "llama", **SIZES, "kv_heads": 3}, {}, "kv_heads = 3 does not divide"),
        ({"family": "llama", **SIZES, "head_dim": 7}, {}, "in pairs"),
        ({"family": "moe", **SIZES, "top_k": 9}, {}, "top_k = 9 is more than the 8 experts"),
        ({"family": "gpt", "layers": 1, "hidden": 2**39, "heads": 1}, {}, "too large"),
        ({"family": "resnet", "heads": 4}, {}, "model.heads: the resnet family has no"),
        ({"family": "resnet"}, {"seq": 8}, "train.seq: the resnet family has no"),
        ({"family": "resnet", "layers": 51}, {}, "no ResNet-51"),
    ],
)
def test_refusals(model, train, message):
    with pytest.raises(InputError, match=message):
        harness.build_graph(spec_of(model=model, train=train))


PUBLISHED = {
    "llama2_7b": 6_738_415_616,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "mixtral_8x7b": 46_702_792_704,
    "bert_base": 109_514_298,
    "resnet50": 25_557_032,
}


@pytest.mark.parametrize("path", sorted((ROOT / "specs").glob("*.toml")), ids=lambda p: p.stem)
def test_shipped_specs_build(path: Path):
    if (spec := harness.load_spec(path)).model:
        graph = harness.build_graph(spec)
        assert graph.params == PUBLISHED.get(path.stem, graph.params)
        if named := re.search(r"(?:^t|gpt3)_(\d+)([bt])", path.stem):
            size = int(named[1]) * {"b": 1e9, "t": 1e12}[named[2]]
            assert graph.params == pytest.approx(size, rel=0.03)


@pytest.mark.parametrize("name", ["bert_base", "resnet50", "matrix"])
def test_shipped_specs_plan(name):
    assert command("plan", ROOT / "specs" / f"{name}.toml", "--no-report", "--json").json["plans"]


def test_resnet_needs_no_sizes():
    path = write_spec(model={"family": "resnet"})
    assert command("validate", path, "--json").json["params"] == PUBLISHED["resnet50"]
