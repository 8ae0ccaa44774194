"""Measuring only the ops that decide the plan, against measuring all: python benchmarks/deciding.py

A small Llama on 8 of this machine's devices. Each run starts from an empty table, and its pick is
estimated under a table that holds every op of every layout.
"""

import tempfile
from pathlib import Path

from tabulate import tabulate

import harness
from harness.api.planning import planning_of
from harness.costs.table import CostTable

SPEC = """
model = { family = "llama", layers = 8, hidden = 256, heads = 8, ffn = 768, vocab = 2048 }
train = { seq = 128, global_batch = 32, dtype = "fp32" }
mesh = { device = "local", devices_per_node = 8 }
calibrate = { budget_s = 600, impls = ["eager"] }
"""
RUNS = 5


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name, "small.toml")).write_text(SPEC)
        spec, full, rows = harness.load_spec(path), Path(name, "full.sqlite"), []
        everything = harness.calibrate(spec, costs=full, every_layout=True).measured
        planning = planning_of(spec)
        known = CostTable(full).known(planning.cluster.device.name)[1]
        planner, [best] = planning.planner(known), planning.rank(known, 1).plans
        for run in range(RUNS):
            result = harness.run(spec, costs=Path(name, f"{run}.sqlite"))
            pick = result.plans[0].layout
            loss = 100 * (planner.plan(pick).step_s / best.step_s - 1)
            rows.append((result.measured.new, result.measured.seconds, pick, loss))
    print(tabulate(rows, ("measurements", "s", "pick", "% over the best"), "pipe", floatfmt=".1f"))
    print(f"\nThe full table: {everything.new} measurements in {everything.seconds:.0f} s.")
    print(f"Its best of {len(planning.space):,} layouts: {best.layout}.")


if __name__ == "__main__":
    main()
