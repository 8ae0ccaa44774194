"""Predicted against published training runs: python benchmarks/step_error.py RUNS.csv [--write]

Prints the errors with each run's model left out of the fit, then with its whole source left out.
--write stores the fit to all the runs as the shipped factors.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import tomli_w

from harness.api.predicting import estimate_runs
from harness.costs.table import CostTable
from harness.report.runs_view import scores_table
from harness.runs.estimated import EstimatedRun, RunPrediction
from harness.runs.fit import Learner
from harness.runs.score import score, scores
from harness.runs.table import read_runs
from harness.simulate.constants import FITTED, Factors

FEW_NODES = 8
HEADER = """\
# Factors on the constants of constants.py, written by benchmarks/step_error.py --write. They are
# fitted to the published runs that docs/accuracy.md credits.

"""


def model_of(each: EstimatedRun) -> object:
    """Models that differ only in depth, heads or vocabulary count as one, in every source."""
    model = each.run.spec and each.run.spec.model
    return model and (model.family, model.hidden)


def source_of(each: EstimatedRun) -> object:
    return each.run.source


def unseen(learner: Learner, fold_of) -> list[RunPrediction]:
    folds, found = defaultdict(set), []
    for at, each in enumerate(learner.runs):
        folds[fold_of(each)].add(at)
    for places in folds.values():
        factors = learner.factors(without=places)
        found += (learner.runs[at].predict(factors) for at in places)
    return found


def show(title: str, predictions: list[RunPrediction]) -> None:
    def small(each: RunPrediction) -> bool:
        return bool(each.run.spec and (each.run.spec.mesh.nodes or 1) <= FEW_NODES)

    table = scores(predictions)
    table[f"all, up to {FEW_NODES} nodes"] = score(list(filter(small, predictions)))
    for name, wanted in ((f"up to {FEW_NODES} nodes", True), ("larger", False)):
        own = [e for e in predictions if e.run.source == "ultrascale" and small(e) == wanted]
        table[f"ultrascale, {name}"] = score(own)
    print(f"\n{title}\n{scores_table(table)}", flush=True)


def write(factors: Factors) -> None:
    rounded = {
        scope: {
            name: float(f"{factor:.3g}")
            for name, factor in sorted(own.items())
            if abs(factor - 1) > 0.005
        }
        for scope, own in sorted(factors.items())
    }
    FITTED.write_text(HEADER + tomli_w.dumps({s: own for s, own in rounded.items() if own}))


def main(path: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        priced = estimate_runs(read_runs(path), CostTable(Path(folder, "empty.sqlite")))
    runs = [each for each in priced if isinstance(each, EstimatedRun)]
    print(f"{len(runs)} of {len(priced)} runs are priced.")
    learner = Learner(runs, lambda each: each.conditions.shipped, {})
    if "--write" in flags:
        write(learner.factors())
    show("With the run's model left out", unseen(learner, model_of))
    show("With the run's source left out", unseen(learner, source_of))


if __name__ == "__main__":
    main(*sys.argv[1:])
