"""Whether a change moves the predictions for a table of runs.

    python benchmarks/same_predictions.py RUNS.csv before.json --store    # before the change
    python benchmarks/same_predictions.py RUNS.csv before.json            # after it

It predicts from an empty cost table, and exits with 1 if any figure has moved by more than one part
in a million, or if a run has gained or lost its prediction.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from math import inf
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

TOLERANCE = 1e-6
MOST_SHOWN = 20


class FigureChange(NamedTuple):
    relative: float
    run: str
    figure: str
    before: float | None
    after: float | None


def predictions(runs: Path) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        words = ["predict", str(runs), "--json", "--costs", str(Path(folder, "empty.sqlite"))]
        command = [sys.executable, "-m", "harness", *words]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["rows"]


def figures(row: dict) -> dict[str, float]:
    """A run's figures, or none if it has no prediction. Error messages are not compared."""
    if "error" in row:
        return {}
    low, high = row["step_s_range"]
    return {"step_s": row["step_s"], "low_s": low, "high_s": high} | {
        key: float(row[key]) for key in ("peak_gib", "fits")
    }


def relative_change(old: float | None, new: float | None) -> float:
    if old is None or new is None:
        return inf
    return abs(new - old) / max(abs(old), abs(new), 1e-30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path)
    parser.add_argument("stored", type=Path)
    parser.add_argument("--store", action="store_true")
    options = parser.parse_args()
    if options.store:
        options.stored.write_text(json.dumps(predictions(options.runs)))
        return
    before, after = json.loads(options.stored.read_text()), predictions(options.runs)
    if [row["id"] for row in before] != [row["id"] for row in after]:
        sys.exit(f"{options.stored} was stored for other runs than those of {options.runs}.")
    changes = []
    for row, old, new in zip(before, map(figures, before), map(figures, after), strict=True):
        for key in old.keys() | new.keys():
            pair = old.get(key), new.get(key)
            changes.append(FigureChange(relative_change(*pair), row["id"], key, *pair))
    moved = sorted(
        (change for change in changes if change.relative > TOLERANCE),
        key=lambda change: -change.relative,
    )
    if moved:
        print(tabulate(moved[:MOST_SHOWN], ("change", "run", "figure", "before", "after")))
    largest = max((change.relative for change in changes), default=0)
    runs_moved = len({change.run for change in moved})
    print(f"{runs_moved:,} of {len(after):,} runs moved. The largest change is {largest:.2g}.")
    sys.exit(bool(moved))


if __name__ == "__main__":
    main()
