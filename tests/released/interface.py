"""Describe the interface of whichever harness is imported, as one line for each promise.

To record a release, run this file in an empty folder with that release installed, and save what it
prints beside it as `COMMIT.txt`. Such a file never changes.
"""

import inspect
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import reduce
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import tomli_w
import typer

import harness
import harness_kernels
from harness.cli import app, main
from harness_kernels import check, generated, reference

SAMPLES = Path(__file__).parents[1] / "costs" / "samples"
MODEL = {"family": "llama", "layers": 4, "hidden": 256, "heads": 4, "ffn": 512, "vocab": 1024}
TRAIN = {"seq": 128, "global_batch": 16}
MESH = {"device": "h100", "devices_per_node": 4}
TINY = MODEL | {"layers": 1, "hidden": 32, "ffn": 64, "vocab": 64}
LINEAR = {
    "name": "y",
    "op": "nn.Linear",
    "inputs": ["x"],
    "args": {"in_features": 64, "out_features": 64},
}
SPECS = {
    "llama": {
        "model": MODEL,
        "train": TRAIN | {"tokens": 10**9},
        "mesh": MESH | {"usd_per_device_hour": 2},
    },
    "meshes": {
        "model": MODEL,
        "train": TRAIN,
        "mesh": [MESH | {"name": "a"}, MESH | {"name": "b"}],
    },
    "ops": {"model": {"inputs": {"x": {"shape": [64, 64]}}, "ops": [LINEAR]}, "mesh": MESH},
    "sweep": {"sweeps": [{"op": "F.relu", "inputs": [["n"]], "grid": {"n": [8]}}]},
    "tiny": {"model": TINY, "train": {"seq": 16, "global_batch": 2, "dtype": "fp32"}},
}
RUNS = """id,source,spec,dp,micro_batch,step_s,peak_gib
a,lab,llama.toml,4,1,0.05,1
b,lab,llama.toml,4,2,0.03,1
"""
COMMANDS = (
    "validate llama.toml --set plan.tp=2",
    "validate llama.toml --resolved",
    "validate sweep.toml",
    "plan llama.toml --no-report --explain --why tp=4 --export megatron",
    "plan meshes.toml --no-report",
    "plan ops.toml --no-report",
    "run sweep.toml --no-report --budget 600",
    "verify tiny.toml --top 1 --steps 1 --budget 0.5",
    "predict runs.csv --fit",
    "costs import gemm.csv --tag base",
    "costs list",
    "costs predict gemm.csv",
    "costs compare base base",
    "costs export table.csv",
    *(f"list {kind}" for kind in ("ops", "presets", "devices", "frameworks", "architectures")),
)
# Tables whose keys are data, such as the names of kernels.
DATA = ("assumed", "kernels", "factors", "software", "shard")
ATTRIBUTES = {
    "graph": "params trainable_params forward_flops step_flops",
    "result": "plans measured notes failed_checks meshes",
    "result.planned.export": "text plan refused notes",
    "result.planned.answers": "why rivals frontier batches",
    "plan": "layout step_s step_s_range peak_gib mfu tokens_per_s provenance",
    "plan.layout": "dp tp pp vpp cp ep zero sp recompute micro_batch schedule",
    "measured": "device new reused skipped failed",
    "verified": "failures verdicts",
    "verdict": "plan measured_step_s measured_peak_gib loss_error",
    "predicted": "rows scores",
}


def functions():
    """An argument must keep its default and, if it may be given by position, its place."""
    found = {f"harness.{name}": getattr(harness, name) for name in harness.__all__}
    for module in (harness_kernels, reference):
        found |= {f"{module.__name__}.{n}": getattr(module, n) for n in harness_kernels.__all__}
    for module, names in (
        (check, "Check check check_all check_interpreted available"),
        (generated, "Generated Declined"),
    ):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in names.split()}
    found["harness.Spec.with_budget"] = harness.Spec.with_budget
    for name, value in found.items():
        yield f"python {name}"
        if hasattr(value, "exit_status"):
            yield f"python {name} exits with {value.exit_status}"
        elif inspect.isfunction(value) or value in (harness.Layout, generated.Generated):
            parameters = inspect.signature(value).parameters.values()
            required = [each.name for each in parameters if each.default is each.empty]
            yield f"python {name} requires {' '.join(required)}".rstrip()
            for place, each in enumerate(parameters):
                where = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
                default = "" if each.default is each.empty else f" = {each.default!r}"
                yield f"python {name} takes {each.name} {where}{default}"


def commands(command=None, path="harness"):
    command = command or typer.main.get_command(app)
    yield f"command {path}"
    for each in command.params:
        for flag in each.opts if each.opts[0].startswith("-") else ():
            kind = "flag" if each.is_flag else "values" if each.multiple else "value"
            yield f"command {path} {flag}: {kind} = {each.default}"
    arguments = [each for each in command.params if not each.opts[0].startswith("-")]
    yield f"command {path} requires {sum(each.required for each in arguments)} arguments"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def spec_keys():
    schema = output("schema")

    def walk(node, path, seen):
        if name := node.get("$ref", "").rpartition("/")[2]:
            if name not in seen:
                yield from walk(schema["$defs"][name], path, {*seen, name})
            return
        for value in (*node.get("enum", ()), *([node["const"]] if "const" in node else ())):
            yield f"spec {path} = {value}"
        for key, inner in node.get("properties", {}).items():
            yield f"spec {(inner_path := f'{path}.{key}'.lstrip('.'))}"
            yield from walk(inner, inner_path, seen)
        for inner in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
            if isinstance(inner, dict):
                yield from walk(inner, path, seen)

    return walk(schema, "", set())


def results():
    """The keys of each command's JSON, and the names that a spec may use."""

    def walk(value, path):
        for each in value if isinstance(value, list) else ():
            yield from walk(each, path)
        for key, inner in value.items() if isinstance(value, dict) else ():
            yield f"{path}.{key}"
            yield from () if key in DATA else walk(inner, f"{path}.{key}")

    for words in COMMANDS:
        data = output(*words.split(), "--json")
        yield from walk(data, f"json of {words.partition(' --')[0]}: ")
        if words.startswith("list"):
            yield from (f"{words}: {each['name']}" for each in data[words.split()[1]])


def attributes():
    spec = harness.load_spec("llama.toml")
    values = {"graph": harness.build_graph(spec), "predicted": harness.predict_runs("runs.csv")}
    values["result"] = result = harness.plan_layouts(spec, export="megatron")
    values["verified"] = verified = harness.verify_plans(
        harness.load_spec("tiny.toml").with_budget(0.5), top=1, steps=1
    )
    values |= {
        "plan": result.plans[0],
        "verdict": verified.verdicts[0],
        "measured": verified.measured,
    }
    for path, names in ATTRIBUTES.items():
        first, *rest = path.split(".")
        value = reduce(getattr, rest, values[first])
        yield from (f"attribute {path}.{name}" for name in names.split() if hasattr(value, name))


def output(*words):
    out, err = StringIO(), StringIO()
    with (
        patch.object(sys, "argv", ["harness", *words]),
        redirect_stdout(out),
        redirect_stderr(err),
        suppress(SystemExit),
    ):
        main()
    assert out.getvalue(), err.getvalue()
    return json.loads(out.getvalue())


def promises():
    """It writes its inputs into the working directory."""
    for name, tables in SPECS.items():
        Path(f"{name}.toml").write_text(tomli_w.dumps(tables))
    Path("runs.csv").write_text(RUNS)
    Path("gemm.csv").write_bytes((SAMPLES / "gemm.csv").read_bytes())
    return {*functions(), *commands(), *spec_keys(), *results(), *attributes()}


if __name__ == "__main__":
    os.environ["HARNESS_COSTS"] = "costs.sqlite"
    print(*sorted(promises()), sep="\n")
