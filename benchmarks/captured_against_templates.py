"""For each architecture that has a template, estimate the same layouts from its captured graph.

    python benchmarks/captured_against_templates.py [MODEL_TYPE ...]

The template and transformers' code are two descriptions of one model, made independently. The
layouts are the template's best, and others that between them use every kind of parallelism.
"""

import json
import logging
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import tomli_w

import harness
from harness.graph import hf_config


def sizes(layers, hidden, heads, ffn, vocab, kv_heads=None, **more):
    names = "num_hidden_layers hidden_size num_attention_heads intermediate_size vocab_size"
    values = dict(zip(names.split(), (layers, hidden, heads, ffn, vocab), strict=True))
    return values | ({"num_key_value_heads": kv_heads} if kv_heads else {}) | more


CONFIGS = {  # at the sizes of published models
    "llama": sizes(32, 4096, 32, 14336, 128256, 8),
    "mistral": sizes(32, 4096, 32, 14336, 32000, 8, sliding_window=1024),
    "qwen2": sizes(28, 3584, 28, 18944, 152064, 4),
    "qwen3": sizes(36, 4096, 32, 12288, 151936, 8),
    "gemma2": sizes(42, 3584, 16, 14336, 256000, 8, sliding_window=1024),
    "phi3": sizes(32, 3072, 32, 8192, 32064, 32),
    "mixtral": sizes(32, 4096, 32, 14336, 32000, 8),
    "qwen3_moe": sizes(48, 2048, 32, 6144, 151936, 4, head_dim=128, moe_intermediate_size=768),
    "deepseek_v3": sizes(8, 7168, 128, 18432, 129280, 128, moe_intermediate_size=2048),
    "gpt2": {"n_layer": 36, "n_embd": 1280, "n_head": 20, "vocab_size": 50257},
    "gpt_neox": sizes(32, 4096, 32, 16384, 50432),
    "bert": sizes(24, 1024, 16, 4096, 30522),
}
PLAIN = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "sp": False, "zero": 3, "recompute": "none"}
LAYOUTS = {
    "best": None,
    "dp": {},
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sp": True, "recompute": "selective"},
    "pp": {"pp": 2, "zero": 1, "schedule": "1f1b", "recompute": "full"},
    "cp": {"cp": 2},
    "ep": {"ep": 8},
}


def best_plan(folder, pins, is_large):
    mesh = {"device": "h200", "nodes": 8 if is_large else 1}
    spec = {"model": {"hf_config": "config.json"}, "train": {"global_batch": 256}, "mesh": mesh}
    (folder / "spec.toml").write_text(tomli_w.dumps(spec | {"plan": pins}))
    result = harness.plan_layouts(
        harness.load_spec(folder / "spec.toml"), costs=folder / "c", top=1
    )
    return result.plans[0]


def differences(model_type, folder, layouts=LAYOUTS):
    """By layout, the captured graph's step time and peak memory over the template's, less one."""
    values = CONFIGS[model_type] | {"model_type": model_type}
    values["architectures"] = [hf_config._entry(model_type)["class"]]
    (folder / "config.json").write_text(json.dumps(values))
    has_experts = model_type in ("mixtral", "qwen3_moe", "deepseek_v3")
    for name, changes in layouts.items():
        if name == "ep" and not has_experts:
            continue
        pins = {} if changes is None else PLAIN | {"micro_batch": 2} | changes
        pins |= {"ep": 8} if has_experts and name == "pp" else {}  # or it would not fit
        template = best_plan(folder, pins, has_experts)
        layout = template.layout
        pins = {knob: getattr(layout, knob) for knob in (*PLAIN, "micro_batch", "schedule", "vpp")}
        pins |= {"stage_layers": list(template.stage_layers)} if layout.pp > 1 else {}
        pins |= {
            key: n
            for key in ("zero_group", "recompute_layers", "etp")
            if (n := getattr(layout, key))
        }
        with patch.object(hf_config, "_architecture", side_effect=hf_config._NotCovered("", "")):
            captured = best_plan(folder, pins, has_experts)
        yield name, captured.step_s / template.step_s - 1, captured.peak_gib / template.peak_gib - 1


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    worst = 0.0
    print("step time / peak memory, captured against the template")
    for model_type in sys.argv[1:] or CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            found = list(differences(model_type, Path(folder)))
        worst = max(worst, *(abs(error) for _, *errors in found for error in errors))
        cells = (f"{name} {time:+.1%} / {memory:+.1%}" for name, time, memory in found)
        print(f"{model_type:12}", "   ".join(cells), flush=True)
    print(f"the largest difference is {worst:.1%}")
