"""Commands that need no torch, against importing it: python benchmarks/start_up.py"""

import subprocess
import sys
import time
from statistics import median

from tabulate import tabulate

REPEATS = 7
COMMANDS = {
    "import torch": ["-c", "import torch"],
    "harness --help": ["-m", "harness", "--help"],
    "harness init": ["-m", "harness", "init"],
    "harness list devices": ["-m", "harness", "list", "devices"],
}


def seconds(arguments: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    runs = [[seconds(arguments) for arguments in COMMANDS.values()] for _ in range(REPEATS)]
    times = [median(samples) for samples in zip(*runs, strict=True)]
    medians = dict(zip(COMMANDS, times, strict=True))
    torch_s = medians["import torch"]
    rows = [(name, median_s, median_s / torch_s) for name, median_s in medians.items()]
    print(tabulate(rows, ("command", "median s", "of import torch"), "pipe", floatfmt=".2f"))
    sys.exit(medians["harness --help"] >= torch_s / 4)


if __name__ == "__main__":
    main()
