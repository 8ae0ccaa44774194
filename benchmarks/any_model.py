"""Plan every causal language model of transformers, at its default config, on 8 H100s.

    python benchmarks/any_model.py [MODEL_TYPE ...]

A model counts if its graph has transformers' parameter count and a plan is found. Where the default
model is too large to train in full on one node, the plan is for LoRA on 4-bit weights; one that is
too large even for that is listed as such and does not count. For a model without experts or scans,
the graph's forward FLOPs are set beside those that torch counts as transformers runs it.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import harness

SPEC = """
[model]
hf_config = "config.json"
[train]
global_batch = 8
{recipe}
[mesh]
device = "H100"
nodes = 1
"""
RECIPES = {"full": "", "QLoRA": 'lora = { rank = 8 }\nbase_dtype = "nf4"'}
BYTES, NODE_BYTES = {"full": 16, "QLoRA": 0.56}, 8 * 78e9  # for a parameter; of the eight cards


def default_model(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def counted_flops(model, seq):
    with FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False) as counter:
        model.eval()(
            input_ids=torch.zeros(1, seq, dtype=torch.long, device="meta"), use_cache=False
        )
    return counter.get_total_flops()


def spec_in(folder, recipe):
    (folder / "spec.toml").write_text(SPEC.format(recipe=RECIPES[recipe]))
    return harness.load_spec(folder / "spec.toml")


def survey(model_type, folder, plans):
    """The model's verdict, what else there is to say of it, and the error in its FLOPs."""
    try:
        model = default_model(model_type)
        values = json.loads(model.config.to_json_string(use_diff=False))
    except Exception:  # harness has to refuse it too
        model, values = None, {"model_type": model_type}
    values["architectures"] = [type(model).__name__ if model else CLASSES[model_type]]
    (folder / "config.json").write_text(json.dumps(values))
    try:
        graph = harness.build_graph(spec_in(folder, "full"))
    except harness.InputError as error:
        return (
            "refused",
            str(error).splitlines()[0].partition("config.json: ")[2] or str(error),
            None,
        )
    if model is None:
        return "no oracle", "transformers cannot build its default config", None
    if graph.params != (params := sum(weight.numel() for weight in model.parameters())):
        return "WRONG", f"{graph.params:,} parameters, where transformers has {params:,}", None
    lacks = [knob for knob in ("tp", "sp", "pp", "cp") if graph.obstacle(knob)]
    notes, error = [f"no {', '.join(lacks)}"] if lacks else [], None
    if not graph.experts and all(node.instance.call.op.category != "scan" for node in graph.nodes):
        try:
            error = graph.forward_flops / graph.batch / counted_flops(model, graph.seq) - 1
            notes.append(f"FLOPs {error:+.2%}")
        except Exception as failure:
            notes.append(f"torch cannot count its FLOPs ({type(failure).__name__})")
    for recipe in (name for name in RECIPES if plans and params * BYTES[name] < NODE_BYTES):
        try:
            costs = folder / "costs.sqlite"
            [best] = harness.plan_layouts(spec_in(folder, recipe), costs=costs, top=1).plans
            return f"plans ({recipe})", "; ".join([*notes, str(best.layout)]), error
        except harness.NoFitError:
            pass
    return (
        "too large" if plans else "captured",
        "; ".join([f"{params / 1e9:,.1f} B", *notes]),
        error,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", default=list(CLASSES))
    parser.add_argument("--no-plans", action="store_true", help="Only capture and count.")
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    verdicts, errors = Counter(), []
    for model_type in options.model_types:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, notes, error = survey(model_type, Path(folder), not options.no_plans)
            except Exception as failure:
                verdict, notes, error = "CRASH", repr(failure)[:300], None
        verdicts[verdict] += 1
        errors += [] if error is None else [abs(error)]
        print(
            f"{model_type:28} {time.perf_counter() - start:4.0f} s  {verdict}: {notes}", flush=True
        )
    print(f"\ntransformers {transformers.__version__}: {dict(verdicts.most_common())}")
    print(f"FLOPs within 1 %: {sum(error <= 0.01 for error in errors)} of {len(errors)}")
    return bool(verdicts["WRONG"] or verdicts["CRASH"])


if __name__ == "__main__":
    sys.exit(main())
