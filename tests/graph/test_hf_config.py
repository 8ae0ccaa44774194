"""Reading config.json. `test_families.py` compares the resulting graphs with transformers."""

import contextlib
import json
from pathlib import Path

import pytest

import harness
from harness.errors import InputError
from harness.graph.family import expand_family
from harness.graph.hf_config import model_types, read_config
from support import command, spec_of, write_spec

SMALL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 96,
    "moe_intermediate_size": 16,
    "vocab_size": 128,
}


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setattr("harness.graph.hf_config.find_spec", lambda _: None)


def keys(layers, hidden, heads, ffn, vocab, **more):
    names = "num_hidden_layers hidden_size num_attention_heads intermediate_size vocab_size"
    return dict(zip(names.split(), (layers, hidden, heads, ffn, vocab), strict=True)) | more


def build(config, train=None, **sizes):
    text = config if isinstance(config, str) else json.dumps(config, indent=2)
    Path("config.json").write_text(text, encoding="utf-8")
    spec = spec_of(model={"hf_config": "config.json", **sizes}, train=train or {})
    return harness.build_graph(spec)


# What a config leaves out is transformers' default for that architecture.
@pytest.mark.parametrize(
    ("model_type", "config", "params"),
    [
        ("llama", keys(32, 4096, 32, 11008, 32000), 6_738_415_616),
        ("mistral", keys(32, 4096, 32, 14336, 32000), 7_241_732_096),
        ("mixtral", keys(32, 4096, 32, 14336, 32000), 46_702_792_704),
        ("qwen2", keys(28, 3584, 28, 18944, 152064, num_key_value_heads=4), 7_615_616_512),
        ("qwen3", keys(36, 4096, 32, 12288, 151936, num_key_value_heads=8), 8_190_735_360),
        (
            "qwen3_moe",
            keys(48, 2048, 32, 6144, 151936, head_dim=128, moe_intermediate_size=768),
            30_532_122_624,
        ),
        ("gemma2", keys(42, 3584, 16, 14336, 256000, num_key_value_heads=8), 9_241_705_984),
        ("phi3", keys(32, 3072, 32, 8192, 32064), 3_821_079_552),
        ("gpt_neox", keys(12, 768, 12, 3072, 50304), 162_322_944),
        ("bert", keys(12, 768, 12, 3072, 30522), 109_514_298),
        ("gpt2", {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257}, 124_439_808),
        (
            "deepseek_v3",
            keys(61, 7168, 128, 18432, 129280, moe_intermediate_size=2048),
            671_026_404_352,
        ),
    ],
)
def test_published_counts(model_type, config, params):
    assert build(config | {"model_type": model_type}).params == params


@pytest.mark.parametrize("written", ["model", "model/config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_or_folder_relative_to_the_spec(written, encoding):
    Path("far/model").mkdir(parents=True)
    Path("far/model/config.json").write_text(json.dumps(SMALL, indent=1), encoding, newline="\r\n")
    spec = harness.load_spec(write_spec("far/spec.toml", model={"hf_config": written}))
    assert harness.build_graph(spec).params == build(SMALL).params


@pytest.mark.parametrize("written", ["org/model", ".", "x" * 400, "a\0b"])
def test_a_missing_file_is_reported_on_the_specs_line(written):
    with pytest.raises(InputError, match=r"spec.toml:2: model.hf_config: there is no file"):
        harness.build_graph(spec_of(model={"hf_config": written}))


def test_the_specs_sizes_override_the_configs():
    changed = SMALL | {"num_hidden_layers": 5, "tie_word_embeddings": True}
    assert build(SMALL, layers=5, tied_embeddings=True).params == build(changed).params
    with pytest.raises(InputError, match=r"model\.experts: the llama family has no such size"):
        build(SMALL, experts=4)


@pytest.mark.parametrize(("layers", "counts"), [(2, [2]), (3, [3]), (5, [3, 2])])
def test_dense_layers_come_first(layers, counts):
    graph = build(SMALL | {"model_type": "deepseek_v3"}, layers=layers)
    assert [block.count for block in graph.blocks] == counts


def test_seq_stays_within_learned_positions():
    config = SMALL | {"model_type": "gpt2", "n_positions": 100}
    assert build(config).seq == 100
    with pytest.raises(InputError, match=r"train\.seq: .* 100 learned positions"):
        build(config, {"seq": 101})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, 'config.json:2: model_type: "mamba" is not supported'),
        ({"model_type": "rotary"}, '"rotary" is not supported'),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "xielu"}, 'config.json:10: hidden_act: "xielu" is not supported'),
        ({"quantization_config": {"quant_method": "gptq"}}, 'quantization_config: "gptq"'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor: 0.5"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention: true"),
        ({"model_type": "gpt2", "n_embd": 32}, "hidden_size: disagrees with n_embd"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "decoder_sparse_step: 2"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [1]}, "mlp_only_layers"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"]}, "layer_types"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "do not form 7 equal groups"),
        ({"model_type": "deepseek_v3", "num_key_value_heads": 2}, "latent attention has a key"),
        ({"num_hidden_layers": 10_001}, "config.json:3: num_hidden_layers: .* 10,000"),
        ({"hidden_size": "64"}, 'config.json:4: hidden_size: "64" is not a positive whole'),
        ({"hidden_size": None}, "hidden_size: null"),
        ({"num_key_value_heads": 3}, "model.hf_config: kv_heads = 3 does not divide"),
    ],
)
def test_refusals_name_the_key(changes, message, without_transformers):
    with pytest.raises(InputError, match=message):
        build(SMALL | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "config.json:1: not valid JSON"),
        ('{\n"model_type": "llama",\n// no\n}', "config.json:3: not valid JSON"),
        ("[]", "expected an object"),
        ("{}", "model_type: this key is required"),
        ('{"model_type": "llama"}', "num_hidden_layers: this key is required"),
        ('{"vocab_size": 1, "vocab_size": 2}', "vocab_size: has two values"),
        pytest.param("[" * 100_000, "too deep", id="deep"),
        pytest.param('{"a": ' + "9" * 10_000 + "}", "too long", id="long"),
    ],
)
def test_broken_files(text, message):
    with pytest.raises(InputError, match=message):
        build(text)


ODD = [
    None,
    True,
    0,
    -1,
    1,
    0.5,
    float("nan"),
    float("inf"),
    2**40 - 1,
    10**400,
    "x",
    [[]],
    {"": 1},
]
OPTIONAL = """
architectures head_dim hidden_act rms_norm_eps sliding_window layer_types rope_parameters rotary_pct
partial_rotary_factor quantization_config num_experts_per_tok n_group topk_group q_lora_rank
n_shared_experts first_k_dense_replace query_pre_attn_scalar n_inner attention_dropout
max_position_embeddings
"""


@pytest.mark.parametrize("model_type", model_types())
def test_any_value_is_read_or_refused(model_type, without_transformers):
    spec = spec_of(model={"hf_config": "config.json"})
    for key in [*SMALL, *OPTIONAL.split()]:
        for value in ODD:
            config = SMALL | {"model_type": model_type, key: value}
            Path("config.json").write_text(json.dumps(config))
            with contextlib.suppress(InputError):
                (family, sizes), _ = read_config(spec, spec.model)
                if model_type == "deepseek_v3" and value in (None, 0, 1, 2**40 - 1):
                    expand_family(spec, family, sizes)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"model_type": "mistral", "sliding_window": 15}, None),
        ({"model_type": "gemma2"}, "attn_logit_softcapping"),
        ({"model_type": "mixtral", "output_router_logits": True}, "load-balancing loss"),
        ({"model_type": "deepseek_v3"}, "multi-token prediction"),
        ({"quantization_config": {"quant_method": "fp8"}}, "in fp8"),
    ],
)
def test_what_is_approximate_warns(changes, warning):
    found = build(SMALL | changes, {"seq": 16}).warnings
    assert [warning in each for each in found] == [True] * bool(warning)


def test_without_transformers_the_error_names_the_extra(without_transformers):
    Path("config.json").write_text(json.dumps(SMALL | {"model_type": "t5"}))
    outcome = command("validate", write_spec(model={"hf_config": "config.json"}))
    assert (outcome.status, '"t5" is not supported' in outcome.err) == (2, True)
    assert "pip install 'harness-planner[transformers]'" in outcome.err
