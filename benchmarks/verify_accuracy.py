"""Predicted beside measured training steps on this machine: python benchmarks/verify_accuracy.py

Ops and collectives are timed alone, into a new cost table. Nothing is fitted to the steps. Words
pick the pairs whose names hold one of them; with --memory nothing is timed.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w
from tabulate import tabulate

import harness
from harness.costs.table import CostTable
from harness.pipeline.verifying import Verification, team_for
from harness.spec.schema import Spec
from harness.verify.verdict import Verdict


def features(given: int, made: int) -> dict[str, int]:
    return {"in_features": given, "out_features": made}


SIZES = {"layers": 4, "hidden": 256, "heads": 4, "vocab": 2048}
MLP = [
    {"name": "up", "op": "nn.Linear", "inputs": ["x"], "args": features(1024, 4096)},
    {"name": "active", "op": "F.gelu", "inputs": ["up"]},
    {"name": "down", "op": "nn.Linear", "inputs": ["active"], "args": features(4096, 1024)},
]
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama": ({"family": "llama", **SIZES, "ffn": 704}, {"seq": 128}),
    "wide llama": (
        {"family": "llama", "layers": 2, "hidden": 768, "heads": 12, "kv_heads": 4, "vocab": 4096},
        {"seq": 64, "global_batch": 4},
    ),
    "gpt": ({"family": "gpt", **SIZES}, {"seq": 128}),
    "bert": ({"family": "bert", **SIZES}, {"seq": 128}),
    "moe": ({"family": "moe", **SIZES, "layers": 2, "ffn": 512, "experts": 4}, {"seq": 128}),
    "resnet": ({"family": "resnet", "layers": 18, "hidden": 16}, {}),
    "mlp": ({"inputs": {"x": {"shape": [256, 1024]}}, "ops": MLP}, {"global_batch": 256}),
}
PLAIN = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "vpp": 1, "zero": 0, "sp": False}
PLAIN |= {"recompute": "none", "micro_batch": 2, "per_op": False}
PAIRS: list[tuple[str, dict[str, Any]]] = [
    ("llama", {}),
    ("llama", {"recompute": "full"}),
    ("wide llama", {}),
    ("gpt", {}),
    ("bert", {"recompute": "selective"}),
    ("moe", {}),
    ("resnet", {"micro_batch": 4}),
    ("llama", {"dp": 2}),
    ("llama", {"dp": 2, "zero": 3}),
    ("llama", {"tp": 2}),
    ("llama", {"tp": 2, "sp": True}),
    ("llama", {"cp": 2}),
    ("llama", {"pp": 2, "stage_layers": [2, 2], "schedule": "1f1b"}),
    ("llama", {"pp": 2, "stage_layers": [2, 2], "schedule": "zero_bubble"}),
    ("wide llama", {"dp": 2, "zero": 1}),
    ("gpt", {"dp": 2, "zero": 2}),
    ("gpt", {"pp": 2, "vpp": 2, "stage_layers": [1] * 4, "schedule": "interleaved"}),
    ("moe", {"dp": 2, "ep": 2}),
    ("resnet", {"dp": 2, "micro_batch": 4}),
    ("mlp", {"per_op": True}),
]
STEPS = 7
TARGETS = 10, 3  # per cent: the median error of the step, and the worst of peak memory


def ranks_of(layout: dict[str, Any]) -> int:
    return 2 if layout.keys() & {"dp", "tp", "pp", "cp", "per_op"} else 1


def name_of(model: str, layout: dict[str, Any]) -> str:
    shown = (f"{key} {value}" for key, value in layout.items() if key != "stage_layers")
    return ", ".join([model, *(shown if ranks_of(layout) > 1 else ["alone", *shown])]).lower()


def spec_of(model: str, layout: dict[str, Any], folder: Path) -> Spec:
    sizes, train = MODELS[model]
    tables = {
        "model": sizes,
        "train": {"dtype": "fp32", "global_batch": 8} | train,
        "mesh": {"devices_per_node": ranks_of(layout)},
        "plan": layout if "per_op" in layout else PLAIN | layout,
    }
    (path := folder / "pair.toml").write_text(tomli_w.dumps(tables))
    return harness.load_spec(path)


def verdicts(words: list[str], timed: bool, folder: Path) -> Iterator[tuple[str, Verdict]]:
    named = {name_of(*pair): pair for pair in PAIRS}
    chosen = {k: pair for k, pair in named.items() if not words or any(w in k for w in words)}
    for ranks in (1, 2):
        specs = {
            k: spec_of(*pair, folder) for k, pair in chosen.items() if ranks_of(pair[1]) == ranks
        }
        if not specs:
            continue
        table = CostTable(folder / f"{ranks}.sqlite")
        with team_for(next(iter(specs.values())), ranks, patience_s=600) as team:
            for name, spec in specs.items():
                run = Verification(spec, team, table)
                ranking, rows = run.measure(1)[:2] if timed else (run.rank({}, 1), {})
                yield name, run.verdict(ranking.plans[0], rows, STEPS if timed else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--memory", action="store_true")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, each in verdicts(options.words, not options.memory, Path(folder)):
            if each.failures:
                sys.exit(f"{name}: {each.failures[0]}")
            times = [1e3 * each.predicted_step_s, 1e3 * each.measured_step_s]
            peaks = [each.predicted.allocated / 2**20, each.measured_allocated_gib * 2**10]
            figures = [[*pair, 100 * (pair[0] / pair[1] - 1)] for pair in (times, peaks)]
            rows.append([name, len(each.outcomes), *figures[0], *figures[1]])
            print(name, *(f"{value:.1f}" for value in rows[-1][2:]), sep="\t", file=sys.stderr)
    headers = ["pair", "ranks", "step, ms", "measured", "off, %", "peak, MiB", "measured", "off, %"]
    shown = [0, 1, 5, 6, 7] if options.memory else range(8)
    table = [[row[column] for column in shown] for row in [headers, *rows]]
    print(tabulate(table, "firstrow", "pipe", floatfmt=".1f"))
    for what, column, target in [("step", 4, TARGETS[0]), ("peak", 7, TARGETS[1])][
        options.memory :
    ]:
        errors = [abs(row[column]) for row in rows]
        print(
            f"\n{what}: {statistics.median(errors):.1f} % at the median, {max(errors):.1f} % at "
            f"worst; {sum(each <= target for each in errors)} of {len(rows)} within {target} %"
        )


if __name__ == "__main__":
    main()
