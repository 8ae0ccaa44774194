"""Predicted peak memory against torch's allocator: `verify` on the dry GPU, over shipped specs.

    python benchmarks/verify_memory.py [SPEC ...]

It also gives the allocator's slack as a share of the activations, for the trainer `other`.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tabulate import tabulate

from harness.dry import dry_environment
from harness.simulate.constants import MEMORY

SPECS = Path(__file__).parents[1] / "specs"
NAMES = ("llama3_8b", "llama3_70b", "bert_large", "mixtral_8x7b", "t_18b", "llama2_7b")


class MemoryRow(NamedTuple):
    spec: str
    layout: str
    reserved_gib: float
    reserved_error: float
    allocated_error: float
    slack: float  # as a share of the activations


def verified(spec: Path) -> list[dict]:
    arguments = ["verify", str(spec), "--json", "--no-report", "--steps=1", "--budget=1"]
    arguments += ["--set=train.framework=other", "--ranks=1", "--time-limit=1e5"]
    command = [sys.executable, "-m", "harness", *arguments]
    done = subprocess.run(command, env=dry_environment(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)["plans"]


def main() -> None:
    rows = []
    for spec in map(Path, sys.argv[1:]) if sys.argv[1:] else (SPECS / f"{n}.toml" for n in NAMES):
        for plan in verified(spec):
            reserved, allocated = plan["measured_peak_gib"], plan["measured_allocated_gib"]
            slack = reserved - allocated - MEMORY["allocator_gib"].usual
            activations = plan["parts_gib"]["activations"] + plan["parts_gib"]["temporaries"]
            layout = "tp {tp}, pp {pp}, ZeRO-{zero}, {recompute}, × {micro_batch}".format(**plan)
            errors = plan["peak_gib"] / reserved - 1, plan["allocated_gib"] / allocated - 1
            rows.append(MemoryRow(spec.stem, layout, reserved, *errors, slack / activations))
    headers = "spec", "layout", "reserved GiB", "reserved error", "allocated error", "slack"
    print(tabulate(rows, headers, floatfmt=("", "", ".1f", "+.1%", "+.1%", ".1%")))
    for name in ("reserved", "allocated"):
        errors = [abs(getattr(row, f"{name}_error")) for row in rows]
        print(f"{name}: mean error {fmean(errors):.1%}, worst {max(errors):.1%}")
    print(f"mean slack: {fmean(row.slack for row in rows):.1%}")


if __name__ == "__main__":
    main()
