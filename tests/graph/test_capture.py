"""Configs that no template covers. `verify/test_captured.py` checks their values."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import harness
from harness import InputError
from harness.graph import hf_config
from harness.graph.capture.request import cache_folder, captured_config
from hf_models import (
    CONFIGS,
    USUAL,
    config_of,
    loss_of,
    model_of,
    own_step,
    spec_for,
    spec_of_values,
)
from support import command, small_llama, spec_of, write_spec

transformers = pytest.importorskip("transformers")
NODE = {"device": "h100", "nodes": 1}
SMALL = {key: value for key, value in USUAL.items() if value}
GRANITE = SMALL | {"model_type": "granite"}
VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}


def graph_of(values, model=None, train=None):
    return harness.build_graph(spec_of_values(values, model, {"seq": 16} | (train or {})))


def count(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("name", CONFIGS)
def test_parameters_are_transformers(name):
    config = config_of(name)
    assert harness.build_graph(spec_for(config)).params == count(model_of(config))


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("gemma3_text", ["0-2/2", "1-3/2"] * 2),
        ("nemotron_h", ["0-3/2", "1", "2", "0-3/2"]),
        ("glm4_moe", ["0", "1-3", "1-3", "1-3"]),
        ("granite", ["0-3"] * 4),
    ],
)
def test_each_kind_of_layer_is_held_once_and_the_order_is_kept(name, order):
    graph = harness.build_graph(spec_for(config_of(name)))
    assert [block.name.removeprefix("model.layers.") for block in graph.layers] == order


@pytest.mark.parametrize("name", ["gemma3_text", "olmo3", "granite", "opt", "bitnet", "gpt_oss"])
def test_tp_splits_what_transformers_own_plan_splits(name):
    config = config_of(name)
    weights = harness.build_graph(spec_for(config)).parameters
    ours = {w.name.split(".", 3)[3]: w.shard.get("tensor") for w in weights if w.block}
    theirs = {
        f"{module.removeprefix('layers.*.')}.weight": int(style.startswith("rowwise"))
        for module, style in (config.base_model_tp_plan or {}).items()
        if style.startswith(("colwise", "rowwise"))
    }
    if not theirs:
        pytest.skip("this transformers has no plan for it")
    assert {name: ours[name] for name in theirs} == theirs


def test_a_second_graph_comes_from_the_cache_without_transformers():
    captured_config.cache_clear()
    graph = graph_of(GRANITE | {"vocab_size": 77}, train={"global_batch": 3})
    script = (
        "import sys, harness; graph = harness.build_graph(harness.load_spec('spec.toml'));"
        "print(graph.params, graph.forward_flops, 'transformers' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert printed.split() == [str(graph.params), str(graph.forward_flops), "False"]
    for path in cache_folder().iterdir():  # as a full disk would leave them
        path.write_bytes(path.read_bytes()[:100])
    captured_config.cache_clear()
    other = graph_of(GRANITE | {"vocab_size": 77}, train={"global_batch": 6})
    assert other.forward_flops == 2 * graph.forward_flops


def test_only_the_text_model_of_a_wrapper_is_trained():
    text = SMALL | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
    values = {"model_type": "qwen3_vl", "text_config": text, "vision_config": VISION}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    graph, tower = graph_of(values), count(model.model.visual)
    assert (graph.params, graph.trainable_params) == (count(model), count(model) - tower)
    assert f"{tower:,} parameters that text never reaches, in model.visual" in graph.warnings[0]
    one = {"device": "h100", "devices_per_node": 1}
    [plan] = harness.plan_layouts(spec_of_values(values, mesh=one), top=1).plans
    assert plan.memory.weights == 2 * count(model)


@pytest.mark.parametrize("known", ["LlamaForCausalLM", "GraniteForCausalLM"])
def test_a_known_architecture_under_another_model_type(known):
    remote = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    graph = graph_of(SMALL | {"model_type": "own", "architectures": [known], "auto_map": remote})
    assert (graph.params, bool(graph.family)) == (graph_of(GRANITE).params, "Llama" in known)


def test_a_models_own_code_runs_only_if_it_is_trusted(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.GraniteConfig):\n    model_type = 'own'\n"
        "class Model(transformers.GraniteForCausalLM):\n    config_class = Config\n"
    )
    remote = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    spec = spec_of_values(SMALL | {"model_type": "own", "auto_map": remote})
    with pytest.raises(InputError, match="--trust-code"):
        harness.build_graph(harness.load_spec("spec.toml"))
    assert not Path("ran").exists()
    assert harness.build_graph(spec).params == graph_of(GRANITE).params


def test_a_config_cannot_choose_a_kernel_to_download():
    kernels = {"_attn_implementation": "someone/kernel", "attn_implementation": "someone/kernel"}
    assert graph_of(GRANITE | kernels).params == graph_of(GRANITE).params


def test_a_config_reads_as_people_type_it():
    typed = GRANITE | {"model_type": " Granite", "hidden_size": 32.0, "num_key_value_heads": 2.0}
    assert graph_of(typed).params == graph_of(GRANITE).params


def test_a_hub_id(monkeypatch, tmp_path):
    """The hub's client reads its own cache when it is offline."""
    stored, commit = tmp_path / "hub" / "models--someone--small", "0" * 40
    for name, text in (
        ("refs/main", commit),
        (f"snapshots/{commit}/config.json", json.dumps(GRANITE)),
    ):
        (stored / name).parent.mkdir(parents=True)
        (stored / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(stored.parent))
    graph = harness.build_graph(spec_of(model={"hf_config": "someone/small"}))
    assert graph.params == graph_of(GRANITE).params
    with pytest.raises(InputError, match="the hub gave no config for 'someone/absent'"):
        harness.build_graph(spec_of(model={"hf_config": "someone/absent"}))


def test_sizes_that_a_config_leaves_out_are_listed_as_assumed():
    values = {key: value for key, value in GRANITE.items() if key != "num_hidden_layers"}
    assumed = graph_of(values | {"num_layers": 8}).assumed
    assert {key: value for key, value in assumed.items() if "model" in key} == {"model.layers": 32}


def test_the_specs_sizes_override_the_configs():
    values = SMALL | CONFIGS["gemma3_text"] | {"model_type": "gemma3_text"}
    graph = graph_of(values, {"layers": 7, "ffn": 40})
    pattern = (values["layer_types"] * 2)[:7]
    config = config_of(
        "gemma3_text", num_hidden_layers=7, intermediate_size=40, layer_types=pattern
    )
    assert (graph.params, [block.count for block in graph.blocks]) == (
        count(model_of(config)),
        [4, 3],
    )
    with pytest.raises(InputError, match=r"no key for model\.experts"):
        graph_of(values, {"experts": 4})


BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}


@pytest.mark.parametrize(
    ("model_type", "settings", "bits", "stored"),
    [
        ("llama", BNB, 4.5, "_proj"),
        ("granite", BNB | {"llm_int8_skip_modules": ["self_attn"]}, 4.5, "mlp"),
        ("granite", {"quant_method": "bitsandbytes", "load_in_8bit": True}, 8, "_proj"),
        ("llama", {"quant_method": "fp8"}, 8, "_proj"),
        ("gpt_oss", {"quant_method": "mxfp4"}, 4.25, "experts"),
    ],
)
def test_a_quantised_checkpoint_sets_how_frozen_weights_are_stored(
    model_type, settings, bits, stored
):
    wide = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "model_type": model_type}
    values = SMALL | CONFIGS.get(model_type, {}) | wide
    plain, graph = (
        graph_of(values | more, train={"lora": {"rank": 2, "targets": ["q_proj"]}})
        for more in ({}, {"quantization_config": settings})
    )
    matrices = (
        w for w in plain.parameters if w.block and w.type.ndim in (2, 3) and stored in w.name
    )
    packed = sum(w.type.numel * w.count for w in matrices if not w.type.requires_grad)
    saved = sum(
        sign * w.type.nbytes * w.count
        for sign, g in ((1, plain), (-1, graph))
        for w in g.parameters
    )
    assert (graph.params, saved) == (plain.params, packed * (16 - bits) / 8)


@pytest.mark.parametrize("source", ["template", "captured"])
def test_mtp_layers_have_deepseeks_weights(source):
    """DeepSeek-V3's checkpoint has a layer, `eh_proj` and three norms for each."""
    values = SMALL | {"model_type": "llama" if source == "template" else "granite"}
    plain, shallower = graph_of(values), graph_of(values, {"layers": 3})
    graph, hidden = graph_of(values, {"mtp_layers": 2}), values["hidden_size"]
    layer, head = plain.params - shallower.params, 2 * 16 * hidden * values["vocab_size"]
    assert graph.params == plain.params + 2 * (layer + 2 * hidden**2 + 3 * hidden)
    added = plain.forward_flops - shallower.forward_flops + 2 * 16 * 2 * hidden**2 + head
    assert graph.forward_flops == plain.forward_flops + 2 * added


def test_mtp_layers_reach_the_export_or_are_refused():
    write_spec(**small_llama({"mtp_layers": 1}, {"dtype": "bf16"}, mesh=NODE))
    plan = "plan", "spec.toml", "--no-report", "--json", "--export"
    assert "--mtp-num-layers 1" in command(*plan, "megatron").json["export"]["text"]
    assert "multi-token prediction" in command(*plan, "torchtitan").err
    with pytest.raises(InputError, match=r"model\.mtp_layers: it needs a language model"):
        harness.build_graph(spec_of(model={"family": "resnet", "mtp_layers": 1}))


def test_frozen_layers_are_counted_in_the_models_order():
    config = config_of("gemma3_text")
    graph = harness.build_graph(spec_for(config, train={"frozen": ["layers.0-2"]}))
    model = model_of(config)
    assert graph.trainable_params == count(model) - count(model.model.layers[:3])
    loss, inputs, _ = own_step(model, graph)
    assert loss_of(graph, inputs) == pytest.approx(loss)


def test_a_plan_says_what_the_model_cannot_have_and_what_rests_on_the_datasheet():
    spec_for(config_of("nemotron_h"), train={"global_batch": 8}, mesh=NODE)
    shown = command("plan", "spec.toml", "--no-report").out
    assert (
        "No cp: model.layers.0-3/2.mixer.causal_conv (scans.causal_conv) needs the whole" in shown
    )
    assert "The time of scans.mamba2_scan rests on the datasheet" in shown
    assert [*command("plan", "spec.toml", "--no-report", "--json").json["unavailable"]] == ["cp"]
    refused = command("plan", "spec.toml", "--no-report", "--why", "cp=2")
    assert "cp = 2 is not possible for this model" in refused.out + refused.err


def test_a_measured_scan_no_longer_rests_on_the_datasheet(quick):
    calibrate = {"categories": ["scan"], "impls": "eager", "budget_s": 5}
    spec_for(config_of("nemotron_h"), calibrate=calibrate, plan={"micro_batch": 4})
    assert "rests on the datasheet" in command("plan", "spec.toml", "--no-report").out
    assert "rests on the datasheet" not in command("run", "spec.toml", "--no-report").out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "graniet"}, "has no model_type 'graniet'"),
        ({"model_type": "granite", "hidden_size": "wide"}, "cannot build it: .*hidden_size"),
        ({"model_type": "granite", "num_hidden_layers": 10**9}, "from 1 to 10,000"),
        ({"model_type": "granite", "num_key_value_heads": 3}, "GraniteForCausalLM fails on"),
        ({"model_type": "jetmoe"}, r"in model\.layers\.0\..* from a tensor's values"),
        ({"model_type": "granite", "quantization_config": {"quant_method": "awq"}}, '"awq" is not'),
    ],
)
def test_refusals_give_the_cause(changes, words):
    with pytest.raises(InputError, match=words):
        graph_of(SMALL | changes)


def test_exports_that_write_a_model_refuse_a_captured_one():
    spec_of_values(GRANITE, mesh=NODE)
    plan = "plan", "spec.toml", "--no-report", "--export"
    assert [command(*plan, name).status for name in ("megatron", "torchtitan", "deepspeed")] == [
        2,
        2,
        0,
    ]


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gemma2", "mixtral", "gpt_neox"])
def test_a_template_agrees_with_its_captured_graph(model_type):
    """`benchmarks/captured_against_templates.py` has all twelve, under more layouts."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_hidden_layers": 4}
    values = sizes | {"intermediate_size": 8192, "vocab_size": 50257, "model_type": model_type}
    pins = {"tp": 2, "sp": True, "pp": 2, "cp": 1, "ep": 1, "micro_batch": 2, "zero": 1}
    pins |= {"recompute": "selective", "schedule": "1f1b", "stage_layers": [2, 2]}
    spec = spec_of_values(values, train={"global_batch": 32}, mesh=NODE, plan=pins)
    [template] = harness.plan_layouts(spec, top=1).plans
    with patch.object(hf_config, "_architecture", side_effect=hf_config._NotCovered("", "")):
        [captured] = harness.plan_layouts(spec, top=1).plans
    assert (bool(template.program.graph.family), captured.program.graph.family) == (True, "")
    assert captured.step_s == pytest.approx(template.step_s, rel=0.02)
    assert captured.peak_gib == pytest.approx(template.peak_gib, rel=0.02)


def test_more_tp_than_kv_heads_repeats_them_as_a_template_does():
    pins = {"tp": 4, "pp": 1, "cp": 1, "zero": 0, "sp": False, "micro_batch": 1}
    plans = (
        harness.plan_layouts(
            spec_of_values(SMALL | {"model_type": name}, mesh=NODE, plan=pins)
        ).plans[0]
        for name in ("llama", "granite")
    )
    assert len({plan.memory.weights for plan in plans}) == 1
