"""Predicted against published training runs: python benchmarks/step_error.py RUNS.csv... [--write]

Prints the errors with each run's model left out of the fit, then with its whole source left out.
--write stores the fit to all the runs as the shipped factors.
"""

import argparse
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


def model_of(estimated: EstimatedRun) -> object:
    """A run's fold by model. Those that differ only in depth, heads or vocabulary count as one."""
    model = estimated.run.spec and estimated.run.spec.model
    return model and (model.family, model.hidden)


def source_of(estimated: EstimatedRun) -> object:
    return estimated.run.source


def unseen(learner: Learner, fold_of) -> list[RunPrediction]:
    """Each run's prediction by a fit that leaves its fold out."""
    folds, predictions = defaultdict(set), []
    for index, estimated in enumerate(learner.runs):
        folds[fold_of(estimated)].add(index)
    for indices in folds.values():
        factors = learner.factors(without=indices)
        predictions += (learner.runs[index].predict(factors) for index in indices)
    return predictions


def show(title: str, predictions: list[RunPrediction]) -> None:
    def small(prediction: RunPrediction) -> bool:
        return bool(prediction.run.spec and (prediction.run.spec.mesh.nodes or 1) <= FEW_NODES)

    table = scores(predictions)
    table[f"all, up to {FEW_NODES} nodes"] = score(list(filter(small, predictions)))
    for name, wanted in ((f"up to {FEW_NODES} nodes", True), ("larger", False)):
        part = [
            prediction
            for prediction in predictions
            if prediction.run.source == "ultrascale" and small(prediction) == wanted
        ]
        table[f"ultrascale, {name}"] = score(part)
    print(f"\n{title}\n{scores_table(table)}", flush=True)


def write(factors: Factors) -> None:
    rounded = {
        scope: {
            name: float(f"{factor:.3g}")
            for name, factor in sorted(by_name.items())
            if abs(factor - 1) > 0.005
        }
        for scope, by_name in sorted(factors.items())
    }
    FITTED.write_text(
        HEADER + tomli_w.dumps({scope: by_name for scope, by_name in rounded.items() if by_name})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    rows = [run for path in options.tables for run in read_runs(path)]
    with tempfile.TemporaryDirectory() as folder:
        estimates = estimate_runs(rows, CostTable(Path(folder, "empty.sqlite")))
    runs = [estimated for estimated in estimates if isinstance(estimated, EstimatedRun)]
    print(f"{len(runs)} of {len(estimates)} runs are estimated.")
    learner = Learner(runs, lambda estimated: estimated.conditions.shipped, {})
    if options.write:
        write(learner.factors())
    show("With the run's model left out", unseen(learner, model_of))
    show("With the run's source left out", unseen(learner, source_of))


if __name__ == "__main__":
    main()
