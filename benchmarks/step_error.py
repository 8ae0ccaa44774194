"""Predicted against published training runs: python benchmarks/step_error.py RUNS.csv... [--write]

Prints the errors with each run's model left out of the fit, then with its whole source left out.
--write stores the fit to all the runs as the shipped factors, and each kind of job's track record.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from math import log
from pathlib import Path
from statistics import fmean

import numpy as np
import tomli_w
from tabulate import tabulate

from harness.api.predicting import estimate_runs
from harness.costs.device import shipped
from harness.costs.table import CostTable
from harness.report.runs_view import scores_table
from harness.runs.estimated import EstimatedRun
from harness.runs.fit import Learner
from harness.runs.score import score, scores
from harness.runs.table import read_runs
from harness.simulate.constants import FITTED
from harness.simulate.track_record import RECORD

FEW_NODES = 8
APART = "aws-efa"  # untuned runs, at an MFU of 1 to 12 %, which the tables of errors show apart
UNSEEN_WIDER = 1.5  # assumed: the range of a kind with no runs, over that of the widest kind
HEADER = (
    "# Written by benchmarks/step_error.py --write, from the runs that docs/accuracy.md credits.\n"
)


def with_named_dispatcher(run):
    """A table with no column for it may name a run's dispatcher in its id."""
    if run.spec and run.id.endswith("-deepep") and not run.spec.states("dispatcher"):
        return replace(run, spec=run.spec.with_train(dispatcher="deepep"))
    return run


def kind_of(estimated):
    scopes = (scope for scope, _, _ in estimated.conditions.shipped)
    return next((scope for scope in scopes if scope.startswith("kind ")), "kind unseen")[5:]


def model_of(estimated):
    """A run's fold by model. Those that differ only in depth, heads or vocabulary count as one."""
    model = estimated.run.spec.model
    return (model.family, model.hidden) if model.family else Path(model.hf_config).name


def source_of(estimated):
    return estimated.run.source


def unknowns(estimated):
    """A kind's range is set from predictions of unseen sources, and not by the fit.

    A run that names no attention kernel may be older than its trainer's default one. Where
    `module_us` has a trainer's own Python, its plain ops take the host what torch's do.
    """
    spec = estimated.run.spec
    is_assumed = spec.train.attention and not spec.states("attention")
    skipped = ("kind ", "kernel ") if is_assumed else ("kind ",)
    return [
        (scope, name, spread)
        for scope, name, spread in estimated.conditions.shipped
        if not scope.startswith(skipped)
        if not (name == "launch_us" and spec.framework.calls_modules)
    ]


def left_out(learner, fold_of):
    """For each run, the factors of a fit that leaves its fold out."""
    folds = defaultdict(set)
    for index, estimated in enumerate(learner.runs):
        folds[fold_of(estimated)].add(index)
    factors = {fold: learner.factors(without=indices) for fold, indices in folds.items()}
    return [factors[fold_of(estimated)] for estimated in learner.runs]


def by_source(pairs):
    """From pairs of a run and a figure."""
    figures = defaultdict(list)
    for estimated, figure in pairs:
        figures[source_of(estimated)].append(figure)
    return dict(sorted(figures.items()))


def mean_of_sources(pairs):
    return fmean(map(fmean, by_source(pairs).values()))


def kind_spreads(timed):
    """The factors that make a range hold nine unseen runs in ten, each source counting alike.

    `timed` are pairs of a run and its prediction. A kind of few sources leans on the rest.
    """

    counts = Counter(source_of(run) for run, _ in timed)

    def holding(pairs):
        weights = [1 / counts[source_of(run)] for run, _ in pairs]
        scores = [
            abs(log(own.step_s / run.run.step_s)) / log(own.step_s_range[1] / own.step_s)
            for run, own in pairs
        ]
        return np.quantile(scores, 0.9, weights=weights, method="inverted_cdf"), sum(weights)

    overall, spreads = holding(timed)[0], {}
    for kind in {kind_of(run) for run, _ in timed}:
        own, sources = holding([pair for pair in timed if kind_of(pair[0]) == kind])
        spreads[kind] = float(overall * (own / overall) ** (sources / (sources + 3)))
    spreads["unseen"] = UNSEEN_WIDER * max(spreads.values())
    return {f"kind {kind}": {"spread": spread} for kind, spread in spreads.items()}


def timed_of(runs, predictions):
    return [pair for pair in zip(runs, predictions, strict=True) if pair[0].run.step_s]


def step_errors(timed):
    return [(run, abs(own.step_s / run.run.step_s - 1)) for run, own in timed]


def show(title, runs, predictions):
    def is_small(prediction):
        return (prediction.run.spec.mesh.nodes or 1) <= FEW_NODES

    table = scores(predictions)
    table[f"all, up to {FEW_NODES} nodes"] = score(list(filter(is_small, predictions)))
    print(f"\n{title}\n{scores_table(table)}\n")
    timed, rows = timed_of(runs, predictions), []
    for kind in sorted({kind_of(run) for run in runs}):
        errors = step_errors(pair for pair in timed if kind_of(pair[0]) == kind)
        peaks = [
            (run, abs(own.peak_gib / run.run.peak_gib - 1))
            for run, own in zip(runs, predictions, strict=True)
            if run.run.peak_gib and kind_of(run) == kind
        ]
        for name, figures in (("step", errors), ("peak", peaks)):
            each = (f"{source} {fmean(own):.1%}" for source, own in by_source(figures).items())
            mean = mean_of_sources(pair for pair in figures if source_of(pair[0]) != APART)
            rows.append((kind, name, f"{mean:.1%}", ", ".join(each)))
    print(tabulate(rows, ("kind", "error", "mean", "by source"), maxcolwidths=[None] * 3 + [72]))
    inside = (
        (run, own.step_s_range[0] <= run.run.step_s <= own.step_s_range[1]) for run, own in timed
    )
    print(f"The 90 % ranges hold {mean_of_sources(inside):.1%}, each source weighing the same.")


def write(factors, timed):
    rounded = {
        scope: {name: float(f"{f:.3g}") for name, f in sorted(own.items()) if abs(f - 1) > 0.005}
        for scope, own in sorted(factors.items())
    }
    FITTED.write_text(f"{HEADER}\n{tomli_w.dumps({s: own for s, own in rounded.items() if own})}")
    records = {}
    for kind in sorted({kind_of(run) for run, _ in timed} - {"unseen"}):
        errors = step_errors(pair for pair in timed if kind_of(pair[0]) == kind)
        records[kind] = {
            "runs": len(errors),
            "sources": len(by_source(errors)),
            "mean_error": round(mean_of_sources(errors), 3),
            "architectures": sorted({shipped()[run.device].architecture for run, _ in errors}),
        }
    RECORD.write_text(f"{HEADER}\n{tomli_w.dumps(records)}")


def cross_validate(runs):
    """The factors, and each run's prediction with its model and with its source left out."""
    learner = Learner(runs, unknowns, {})
    unseen = left_out(learner, source_of)
    timed = timed_of(runs, map(EstimatedRun.predict, runs, unseen))
    # A source's range is set from the other sources' errors.
    sources = {source_of(run) for run in runs}
    spreads = {s: kind_spreads([p for p in timed if source_of(p[0]) != s]) for s in sources}
    by_sources = [
        run.predict(factors | spreads[source_of(run)])
        for run, factors in zip(runs, unseen, strict=True)
    ]
    learner.under = kind_spreads(timed)  # a known cluster's range is then a factor on its kind's
    by_models = list(map(EstimatedRun.predict, runs, left_out(learner, model_of)))
    return learner.factors(), by_models, by_sources


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    rows = [with_named_dispatcher(run) for path in options.tables for run in read_runs(path)]
    with tempfile.TemporaryDirectory() as folder:
        estimates = estimate_runs(rows, CostTable(Path(folder, "empty.sqlite")))
    runs = [estimated for estimated in estimates if isinstance(estimated, EstimatedRun)]
    print(f"{len(runs)} of {len(estimates)} runs are estimated.")
    factors, by_models, by_sources = cross_validate(runs)
    if options.write:
        write(factors, timed_of(runs, by_sources))
    show("With the run's model left out", runs, by_models)
    show("With the run's source left out", runs, by_sources)


if __name__ == "__main__":
    main()
