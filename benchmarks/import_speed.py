"""Time `harness costs import` of a generated CSV, and reading the table afterwards.

python benchmarks/import_speed.py [ROWS]
"""

import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from harness.costs.rows import collective_row
from harness.costs.table import CostTable
from harness.tabular.files import MAX_ROWS

DEVICE = "h100-sxm-80gb"


def write_matmuls(path: Path, rows: int) -> Path:
    draw = random.Random(0)
    with path.open("w") as file:
        file.write("source,device,dtype,batch,m,n,k,time_us\n")
        for m in range(1, rows + 1):
            n, k = draw.randrange(64, 16384, 64), draw.randrange(64, 16384, 64)
            file.write(f"drawn,{DEVICE},bf16,1,{m},{n},{k},{3 + m * n * k / 3e8:.4f}\n")
    return path


def report(what: str, action: Callable[[], object]) -> None:
    began = perf_counter()
    action()
    print(f"{perf_counter() - began:7.3f} s  {what}")


def main(rows: int) -> None:
    with TemporaryDirectory() as folder:
        table = CostTable(Path(folder, "costs.sqlite"))

        def run_import(path: Path, status: int) -> None:
            words = ["-m", "harness", "costs", "import", str(path), "--costs", str(table.path)]
            done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
            assert done.returncode == status, done.stderr

        matmuls = write_matmuls(Path(folder, "matmuls.csv"), rows)
        too_many = write_matmuls(Path(folder, "too_many.csv"), MAX_ROWS + 1)
        report(f"import {rows:,} rows, start-up included", lambda: run_import(matmuls, 0))
        report("import them again", lambda: run_import(matmuls, 0))
        report(f"refuse {MAX_ROWS + 1:,} rows", lambda: run_import(too_many, 2))
        report("read them for a plan", lambda: table.known(DEVICE))
        table.add(table.open_set(DEVICE, {}), collective_row("all_reduce", 2, 2, 8, time_us=9.0))
        report("read them again after a new measurement", lambda: table.known(DEVICE))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
