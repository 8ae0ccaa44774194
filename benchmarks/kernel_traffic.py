"""The bytes that each hand-written kernel moves, beside the least that it must and eager's.

    python benchmarks/kernel_traffic.py [tokens]

It needs no GPU: the kernels' own loads and stores are counted in Triton's interpreter.
"""

import os
import sys
import warnings
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

from tabulate import tabulate

from harness.measure.kernel_cases import kernel_cases
from kernel_tools.traffic import count_passes


def main(tokens: int = 16) -> None:
    rows = []
    for case in kernel_cases(tokens):
        args, _ = case.make_inputs("cpu")
        fused = count_passes(case.implementations["triton"], *args)
        eager = count_passes(case.implementations["eager"], *args)
        for direction, least in case.least_bytes.items():
            row = {"kernel": f"`{case.name}`", "pass": direction, "least bytes": f"{least:,}"}
            for name, passes in (("Triton", fused), ("eager", eager)):
                moved = passes[direction].moved_bytes(args[0].numel())
                row[f"{name} bytes"] = f"{moved:,} ({moved / least:.3f}×)"
                row[f"{name} launches"] = str(len(passes[direction].launches))
            rows.append(row)
    print(tabulate(rows, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes outside the mask
    main(*map(int, sys.argv[1:]))
