"""The cost model's error on shapes that it was not fitted on: cost_accuracy.py FOLDER."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from time import process_time

import numpy as np
from tabulate import tabulate

from harness.costs.cost_model import CostModel
from harness.costs.device import Device, shipped
from harness.costs.importing import Imported
from harness.costs.model.fit import Z90
from harness.costs.model.fit_names import fit_name
from harness.costs.model.profile import Profile, dumps, loads
from harness.costs.model.rebuild import build_profile, one_node, read_folder

DEVICES = "a100-sxm-80gb", "h100-sxm-80gb", "h200-sxm"
SOURCES = {"gemm": "aic-trtllm", "attention": "aic-sglang", "collective": "aic-nccl"}
COLUMNS = "200 rows", "80 %", "80 %, as a profile", "faster half", "no rows"
RECENT_DEVICES = "h100-sxm-80gb", "h200-sxm", "b200", "gb200", "gb300"
RECENT = (  # what it is, the names of its fits, and the source
    ("FP8 GEMMs", "gemm fp8*", "aic-trtllm"),
    ("FP8 GEMMs", "gemm fp8*", "aic-sglang"),
    ("expert blocks", "expert_block*", "aic-trtllm"),
    ("dispatch", "dispatch *", "aic-sglang0.5.12"),
    ("dispatch", "dispatch *", "aic-sglang0.5.6"),
    ("dispatch", "dispatch *", "aic-trtllm"),
    ("latent attention", "attention latent", "aic-trtllm"),
    ("FP8 casts", "pointwise fp8", "aic-trtllm"),
)
FEW_ROWS = 200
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


def shuffled(rows: Rows, seed: int) -> Rows:
    return [rows[index] for index in np.random.default_rng(seed).permutation(len(rows))]


def cell(scores: Sequence[tuple[float, float]]) -> str:
    error, inside = np.mean(scores, axis=0)
    return f"{100 * error:.1f} ({100 * inside:.0f})"


def cells(device: Device, rows: Rows, seeds: int) -> list[str]:
    most, stored = [], []
    for seed in range(seeds if len(rows) < MANY_ROWS else 1):
        order = shuffled(rows, seed)
        seen, unseen = order[: len(rows) * 4 // 5], order[len(rows) * 4 // 5 :]
        most.append(score(fitted(device, seen), unseen))
        profile = loads(dumps(build_profile(device, seen)))
        stored.append(score(CostModel(one_node(device), {}, profile), unseen))
    by_time = sorted(rows, key=lambda imported: imported.row.time_us or 0)
    half = score(fitted(device, by_time[: len(rows) // 2]), by_time[len(rows) // 2 :])
    bare = score(CostModel(one_node(device), {}, Profile()), rows)
    return [from_few(device, rows, seeds), *map(cell, (most, stored, [half], [bare]))]


def from_few(device: Device, rows: Rows, seeds: int) -> str:
    """The score from 200 random rows, on up to 2,000 others."""
    scores = []
    for seed in range(seeds):
        order = shuffled(rows, seed)
        scores.append(score(fitted(device, order[:FEW_ROWS]), order[FEW_ROWS : FEW_ROWS + 2000]))
    return cell(scores)


def rows_of(measured: Rows, device: str, fits: str, source: str) -> Rows:
    """One source's rows on one device, of the fits whose names match the pattern."""
    return [
        imported
        for imported in measured
        if imported.device == device
        and imported.software["source"].startswith(source)
        and fnmatch(fit_name(imported.row, gpu=True), fits)
    ]


def print_dense(measured: Rows, seeds: int) -> None:
    table = [
        [kind, name, *cells(shipped()[name], rows, seeds)]
        for kind, source in SOURCES.items()
        for name in DEVICES
        if len(rows := rows_of(measured, name, kind, source)) > FEW_ROWS
    ]
    print(tabulate(table, ("kind", "device", *COLUMNS), "github"), end="\n\n", flush=True)
    for name in DEVICES:
        began = process_time()
        size = len(dumps(build_profile(shipped()[name], measured)))
        print(f"{name}, every source: {process_time() - began:.0f} s to fit, {size:,} bytes")


def print_recent(measured: Rows, seeds: int) -> None:
    table = []
    for kind, fits, source in RECENT:
        table.append([kind, source])
        for name in RECENT_DEVICES:
            rows = rows_of(measured, name, fits, source)
            table[-1].append(from_few(shipped()[name], rows, seeds) if rows[FEW_ROWS:] else "")
    print(tabulate(table, ("200 rows of", "source", *RECENT_DEVICES), "github"), end="\n\n")


def main() -> None:
    tables = {"recent": print_recent, "dense": print_dense}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CSV files, as `harness costs import` takes")
    parser.add_argument("--seeds", type=int, default=10, help="random splits for each cell")
    parser.add_argument("--only", choices=tables, help="recent is FP8, experts and dispatch")
    options = parser.parse_args()
    measured = read_folder(options.folder)
    print("Mean error in %, and in brackets the % of rows inside their 90 % intervals.\n")
    for name in [options.only] if options.only else tables:
        tables[name](measured, options.seeds)


if __name__ == "__main__":
    main()
