"""The CPU time and peak memory of `predict` on many rows, and of `plan` beside many GEMMs.

python benchmarks/large_tables.py [--rows N...] [--gemms N]
"""

import argparse
import os
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from import_speed import write_matmuls

from harness.spec.load import presets


def write_runs(path: Path, rows: int) -> Path:
    """Measured runs of two models, in random layouts and in no order."""
    draw = random.Random(0)
    with path.open("w") as file:
        file.write("id,preset,device,nodes,global_batch,tp,pp,zero,micro_batch,recompute,step_s\n")
        for index in range(rows):
            choices = ["llama2_7b", "llama3_8b"], ["h100"], [2, 4, 8], [1024], [1, 2, 4], [1, 2]
            layout = [0, 1], [1, 2, 4], ["none", "full"]
            cells = index, *map(draw.choice, (*choices, *layout)), round(draw.uniform(5, 50), 2)
            file.write(",".join(map(str, cells)) + "\n")
    return path


def report(what: str, folder: Path, *words: object) -> None:
    """Run a command in a process of its own, with the folder's cost table and cache of fits."""
    files = {"HARNESS_COSTS": folder / "costs.sqlite", "HARNESS_FITS_CACHE": folder / "fits"}
    process = subprocess.Popen(
        [sys.executable, "-m", "harness", *map(str, words)],
        stdout=subprocess.DEVNULL,
        env=os.environ | {name: str(path) for name, path in files.items()},
        cwd=folder,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    print(f"{usage.ru_utime + usage.ru_stime:7.1f} s {usage.ru_maxrss / 1024:7,.0f} MiB  {what}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[3000, 30_000])
    parser.add_argument("--gemms", type=int, default=10_000)
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        for rows in options.rows:
            runs = write_runs(folder / "runs.csv", rows)
            report(f"predict {rows:,} rows", folder, "predict", runs, "--json")
        if options.gemms:
            plan = "plan", presets()["llama2_7b"], "--no-report"
            report("plan with an empty table", folder, *plan)
            matmuls = write_matmuls(folder / "matmuls.csv", options.gemms)
            report(f"import {options.gemms:,} GEMMs", folder, "costs", "import", matmuls)
            report("the first plan after that", folder, *plan)
            report("a later plan", folder, *plan)
            report("a later plan, for another mesh", folder, *plan, "--set", "mesh.nodes=4")


if __name__ == "__main__":
    main()
