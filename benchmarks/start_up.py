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
    runs = [[seconds(each) for each in COMMANDS.values()] for _ in range(REPEATS)]
    times = [median(each) for each in zip(*runs, strict=True)]
    rows = [(name, each, each / times[0]) for name, each in zip(COMMANDS, times, strict=True)]
    print(tabulate(rows, ("command", "median s", "of import torch"), "pipe", floatfmt=".2f"))
    sys.exit(times[1] >= times[0] / 4)


if __name__ == "__main__":
    main()
