"""The search's winners against layouts that were tuned by hand.

    python benchmarks/against_tuned.py RUNS.csv [--source bridge] [--grade A]

Each run's model, cluster, batch and settings under [train] are searched with no pins. A winner that
is predicted to be far faster than the tuned layout is more likely the planner's error than a find.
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--source", default="bridge")
    parser.add_argument("--grade", default="A")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with options.table.open(newline="") as file:
        grades = {row["id"]: row.get("grade") for row in csv.DictReader(file)}
    runs = [
        run
        for run in read_runs(options.table)
        if (run.source, grades[run.id]) == (options.source, options.grade)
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
        gains.append(1 - step_s / estimated.predict().step_s)
        print(f"{gains[-1]:+5.0%} {estimated.run.id}\n      {layout}", flush=True)
    suspect = sum(not gain <= SUSPECT for gain in gains)
    print(f"{suspect} of {len(gains)} winners are over {SUSPECT:.0%} faster, or were not found.")


if __name__ == "__main__":
    main()
