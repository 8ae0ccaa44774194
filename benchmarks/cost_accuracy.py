"""The cost model's error on shapes that it was not fitted on: cost_accuracy.py FOLDER."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import process_time

import numpy as np
from tabulate import tabulate

from harness.costs.cost_model import CostModel
from harness.costs.device import Device, shipped
from harness.costs.importing import Imported
from harness.costs.model.fit import Z90
from harness.costs.model.profile import Profile, dumps, loads
from harness.costs.model.rebuild import build_profile, one_node, read_folder

DEVICES = "a100-sxm-80gb", "h100-sxm-80gb", "h200-sxm"
SOURCES = {"gemm": "aic-trtllm", "attention": "aic-sglang", "collective": "aic-nccl"}
COLUMNS = "200 rows", "80 %", "80 %, as a profile", "faster half", "no rows"
MANY_ROWS = 1000  # with more, one split's test rows are enough

Rows = Sequence[Imported]


def fitted(device: Device, rows: Rows) -> CostModel:
    return CostModel(
        one_node(device), {imported.row.key: imported.row for imported in rows}, profile=False
    )


def score(cost_model: CostModel, rows: Rows) -> tuple[float, float]:
    """The mean error, and the share of the rows that lie in their 90 % intervals."""
    estimates = cost_model.predict_all([replace(imported.row, time_us=None) for imported in rows])
    ratios = np.array(
        [
            estimate.time_us / imported.row.time_us
            for estimate, imported in zip(estimates, rows, strict=True)
        ]
    )
    widths = Z90 * np.array([estimate.uncertainty for estimate in estimates])
    return np.abs(ratios - 1).mean(), (np.abs(np.log(ratios)) <= widths).mean()


def cells(device: Device, rows: Rows, seeds: int) -> list[str]:
    few, most, stored = [], [], []
    for seed in range(seeds):
        order = [rows[index] for index in np.random.default_rng(seed).permutation(len(rows))]
        few.append(score(fitted(device, order[:200]), order[200:2200]))
        if seed == 0 or len(rows) < MANY_ROWS:
            seen, unseen = order[: len(rows) * 4 // 5], order[len(rows) * 4 // 5 :]
            most.append(score(fitted(device, seen), unseen))
            profile = loads(dumps(build_profile(device, seen)))
            stored.append(score(CostModel(one_node(device), {}, profile), unseen))
    by_time = sorted(rows, key=lambda imported: imported.row.time_us or 0)
    half = score(fitted(device, by_time[: len(rows) // 2]), by_time[len(rows) // 2 :])
    bare = score(CostModel(one_node(device), {}, Profile()), rows)
    means = (np.mean(scores, axis=0) for scores in (few, most, stored, [half], [bare]))
    return [f"{100 * error:.1f} ({100 * inside:.0f})" for error, inside in means]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CSV files, as `harness costs import` takes")
    parser.add_argument("--seeds", type=int, default=10, help="random splits for each cell")
    options = parser.parse_args()
    measured, table = read_folder(options.folder), []
    for kind, source in SOURCES.items():
        for name in DEVICES:
            rows = [
                imported
                for imported in measured
                if (imported.device, imported.row.shape.kind) == (name, kind)
                and imported.software["source"].startswith(source)
            ]
            if len(rows) > 200:
                table.append([kind, name, *cells(shipped()[name], rows, options.seeds)])
    print("Mean error in %, and in brackets the % of rows inside their 90 % intervals.\n")
    print(tabulate(table, ("kind", "device", *COLUMNS), "github"), end="\n\n", flush=True)
    for name in DEVICES:
        began = process_time()
        size = len(dumps(build_profile(shipped()[name], measured)))
        print(f"{name}, every source: {process_time() - began:.0f} s to fit, {size:,} bytes")


if __name__ == "__main__":
    main()
