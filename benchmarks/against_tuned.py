"""The search's winners against layouts that were tuned by hand.

    python benchmarks/against_tuned.py RUNS.csv [--source bridge] [--grade A]

Each run's model, cluster, batch and settings under [train] are searched with no pins. A winner that
is predicted to be far faster than the tuned layout is more likely the planner's error than a find.
So it is also set beside the fastest run of that model and GPU in the table, which was measured:
later releases often moved to the layout that the search finds.
"""

import argparse
import csv
import logging
import tempfile
from pathlib import Path

import harness
from harness.api.predicting import estimate_runs
from harness.costs.table import CostTable
from harness.runs.table import read_runs
from harness.spec.schema import PlanSpec

SUSPECT = 0.15


def tokens_per_device(row):
    devices = int(row["nodes"]) * int(row["devices_per_node"])
    return int(row["seq"]) * int(row["global_batch"]) / devices


def fastest_measured_s(row, rows):
    """The row's step at the best rate of its model and GPU, in its own precision or in bf16."""
    return tokens_per_device(row) * min(
        float(other["step_s"]) / tokens_per_device(other)
        for other in rows
        if other["step_s"]
        and all(other[key] == row[key] for key in ("model", "layers", "device", "seq", "task"))
        and other["matmul_dtype"] in ("", row["matmul_dtype"])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--source", default="bridge")
    parser.add_argument("--grade", default="A")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with options.table.open(newline="") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    runs = [
        run
        for run in read_runs(options.table)
        if (run.source, rows[run.id].get("grade")) == (options.source, options.grade)
    ]
    costs, gains, winners = Path(tempfile.mkdtemp(), "empty.sqlite"), [], {}
    for estimated in estimate_runs(runs, CostTable(costs)):
        # Both are predicted for the source's own cluster.
        mesh = estimated.run.spec.mesh.model_copy(update={"fabric": options.source})
        spec = estimated.run.spec.model_copy(update={"plan": PlanSpec(), "mesh": mesh})
        if (key := spec.model_dump_json()) not in winners:
            try:
                best = harness.plan_layouts(spec, costs=costs, top=1).plans[0]
                winners[key] = best.step_s, str(best.layout)
            except harness.HarnessError as error:
                winners[key] = float("nan"), str(error).splitlines()[0]
        step_s, layout = winners[key]
        gain = 1 - step_s / estimated.predict().step_s
        over_fastest = 1 - step_s / fastest_measured_s(rows[estimated.run.id], rows.values())
        gains.append((gain, over_fastest))
        print(f"{gain:+5.0%} {over_fastest:+5.0%} {estimated.run.id}\n      {layout}", flush=True)
    suspect = [over_fastest for gain, over_fastest in gains if not gain <= SUSPECT]
    print(
        f"{len(suspect)} of {len(gains)} winners are over {SUSPECT:.0%} faster, or were not found. "
        f"{sum(not gain <= SUSPECT for gain in suspect)} of those are also over {SUSPECT:.0%} "
        "faster than any measured run of their model and GPU."
    )


if __name__ == "__main__":
    main()
