"""Predicted beside measured training steps on this machine: python benchmarks/verify_accuracy.py

Before each run of a pair, its ops and collectives are timed alone into a new cost table. Nothing is
fitted to the steps. A pair's figures are the medians of its rounds. Words pick the pairs whose
names hold one of them; --held-out takes other models; with --memory nothing is timed.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from numpy.typing import NDArray
from tabulate import tabulate

import harness
from harness.api.verifying import Verification, ranks_for
from harness.costs.table import CostTable
from harness.spec.schema import Spec
from harness.verify.verdict import Verdict


def features(inputs: int, outputs: int) -> dict[str, int]:
    return {"in_features": inputs, "out_features": outputs}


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
    "deep llama": (
        {"family": "llama", "layers": 6, "hidden": 384, "heads": 6, "kv_heads": 2, "vocab": 3072},
        {"seq": 96, "global_batch": 4},
    ),
    "long gpt": (
        {"family": "gpt", "layers": 2, "hidden": 192, "heads": 6, "vocab": 1024},
        {"seq": 384, "global_batch": 4},
    ),
    "wide bert": (
        {"family": "bert", "layers": 2, "hidden": 512, "heads": 8, "vocab": 8192},
        {"seq": 64},
    ),
    "fine moe": (
        {"family": "moe", **SIZES, "layers": 2, "hidden": 320, "ffn": 256, "experts": 8},
        {"seq": 192},
    ),
    "resnet-34": ({"family": "resnet", "layers": 34, "hidden": 24}, {"global_batch": 4}),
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
HELD_OUT: list[tuple[str, dict[str, Any]]] = [
    ("deep llama", {"recompute": "selective"}),
    ("long gpt", {"micro_batch": 1}),
    ("wide bert", {"micro_batch": 4}),
    ("resnet-34", {}),
    ("deep llama", {"dp": 2, "zero": 3, "micro_batch": 1}),
    ("deep llama", {"tp": 2, "sp": True, "recompute": "full"}),
    ("deep llama", {"cp": 2}),
    ("long gpt", {"tp": 2}),
    ("long gpt", {"pp": 2, "stage_layers": [1, 1], "schedule": "1f1b", "micro_batch": 1}),
    ("wide bert", {"dp": 2, "zero": 1}),
    ("wide bert", {"tp": 2, "sp": True}),
    ("fine moe", {"dp": 2, "ep": 2, "zero": 2}),
    ("resnet-34", {"dp": 2}),
]
STEPS = 7
STEP_TARGET = 10  # per cent, for the median error of the step time
PEAK_TARGET = 3  # per cent, for the worst error of peak memory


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


def verdicts(pairs: dict[str, Any], timed: bool, folder: Path) -> Iterator[tuple[str, Verdict]]:
    for ranks in (1, 2):
        specs = {
            name: spec_of(*pair, folder)
            for name, pair in pairs.items()
            if ranks_of(pair[1]) == ranks
        }
        if not specs:
            continue
        with ranks_for(next(iter(specs.values())), ranks, hang_timeout_s=600) as processes:
            for name, spec in specs.items():
                run = Verification(spec, processes, CostTable(folder / f"{name}.sqlite"))
                ranking, rows = run.measure(1)[:2] if timed else (run.rank({}, 1), {})
                yield name, run.verdict(ranking.plans[0], rows, STEPS if timed else 1)


def round_of(pairs: dict[str, Any], timed: bool) -> Iterator[list[float]]:
    """For each pair: the predicted and measured step in ms, then the same for the peak in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        for name, verdict in verdicts(pairs, timed, Path(folder)):
            if verdict.failures:
                sys.exit(f"{name}: {verdict.failures[0]}")
            figures = [1e3 * verdict.predicted_step_s, 1e3 * verdict.measured_step_s]
            figures += [verdict.predicted.allocated / 2**20, verdict.measured_allocated_gib * 2**10]
            print(name, *(f"{value:.1f}" for value in figures), sep="\t", file=sys.stderr)
            yield figures


def error_percent(figures: NDArray) -> NDArray:
    """The error of the first column against the second."""
    return 100 * (figures[..., 0] / figures[..., 1] - 1)


def summary(what: str, errors: NDArray, target: float) -> str:
    sizes = abs(errors)
    return (
        f"{what}: {np.median(sizes):.1f} % at the median, {sizes.max():.1f} % at worst, bias "
        f"{np.median(errors):+.1f} %; {(sizes <= target).sum()} of {sizes.size} within {target} %"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    named = {name_of(*pair): pair for pair in (HELD_OUT if options.held_out else PAIRS)}
    pairs = {
        name: pair
        for name, pair in named.items()
        if any(word in name for word in options.words or [""])
    }
    timed, ranks = not options.memory, np.array([ranks_of(layout) for _, layout in pairs.values()])
    rounds = np.array([list(round_of(pairs, timed)) for _ in range(options.rounds if timed else 1)])
    steps, peaks = np.split(np.median(rounds, 0), 2, axis=1)
    columns = [("pair", pairs), ("ranks", ranks)]
    shown = {"step, ms": steps, "peak, MiB": peaks} if timed else {"peak, MiB": peaks}
    for name, figures in shown.items():
        columns += [
            (name, figures[:, 0]),
            ("measured", figures[:, 1]),
            ("off, %", error_percent(figures)),
        ]
    headers, values = zip(*columns, strict=True)
    print(tabulate(zip(*values, strict=True), headers, "pipe", floatfmt=".1f"), end="\n\n")
    print(summary("peak", error_percent(peaks), PEAK_TARGET))
    if timed:
        print(summary("step", error_percent(steps), STEP_TARGET))
        for count in np.unique(ranks):
            print(summary(f"  on {count}", error_percent(steps[ranks == count]), STEP_TARGET))
        for number, round_figures in enumerate(rounds, 1):
            print(summary(f"  round {number} alone", error_percent(round_figures), STEP_TARGET))
    if len(rounds) > 1:
        repeats = np.stack([rounds[1:, :, 1], rounds[:-1, :, 1]], -1)
        print(
            summary("a measured step against the round before", error_percent(repeats), STEP_TARGET)
        )


if __name__ == "__main__":
    main()
