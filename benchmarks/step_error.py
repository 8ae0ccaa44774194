"""Predicted steps beside published training runs: python benchmarks/step_error.py RUNS.csv

Takes the runs whose layout the planner can express. Nothing in harness is fitted to them.
"""

import csv
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import tomli_w
from tabulate import tabulate

import harness
from harness.pipeline.planning import planning_of
from harness.plan.layout import Layout

SIZES = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
ALLOWED = {
    "family": ("llama", "gpt"),
    "attention": ("", "flash1", "flash2", "flash3", "cudnn"),
    "schedule": ("", "1f1b"),
    "recompute": ("", "none", "full"),  # trainers mean several things by "selective"
    "zero_group": ("",),
    **dict.fromkeys(("vpp", "cp", "ep"), ("", "1")),
}
MOST_NODES = 8


def predicted_s(row: dict[str, str], path: Path) -> float:
    def numbers(*keys: str) -> dict[str, int]:
        return {key: int(row[key]) for key in keys if row[key]}

    tied = {"tied_embeddings": row["tied_embeddings"] == "true"} if row["tied_embeddings"] else {}
    tables = {
        "model": {"family": row["family"], **numbers(*SIZES), **tied},
        "train": {"dtype": row["dtype"], **numbers("seq", "global_batch")},
        "mesh": {
            "device": row["device"],
            **numbers("nodes", "devices_per_node", "inter_node_gbps"),
        },
    }
    path.write_text(tomli_w.dumps(tables))
    degrees = numbers("dp", "tp", "pp", "zero", "micro_batch")
    layout = Layout(**degrees, sp=row["sp"] == "true", recompute=row["recompute"] or "none")
    planning = planning_of(harness.load_spec(path))
    if layout not in planning.space:
        raise harness.InputError("not in the space")
    return planning.planner({}).plan(layout).step_s


def main(runs: str) -> None:
    ratios = defaultdict(list)
    with open(runs, newline="") as file, tempfile.TemporaryDirectory() as folder:
        for row in csv.DictReader(file):
            covered = all(row[key] in values for key, values in ALLOWED.items())
            if covered and row["step_s"] and int(row["nodes"]) <= MOST_NODES:
                try:
                    step_s = predicted_s(row, Path(folder, "run.toml"))
                except harness.InputError:
                    continue
                ratios[row["source"]].append(step_s / float(row["step_s"]))
    rows = [
        (
            source,
            len(found),
            statistics.median(found),
            100 * statistics.mean(abs(r - 1) for r in found),
        )
        for source, found in sorted(ratios.items())
    ]
    headers = "source", "runs", "predicted over measured, median", "mean error, %"
    print(tabulate(rows, headers, "pipe", floatfmt=("", "", ".2f", ".0f")))


if __name__ == "__main__":
    main(*sys.argv[1:])
