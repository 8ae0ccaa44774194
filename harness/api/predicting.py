"""Predict a table of training runs, score the predictions, and learn from the runs."""

import heapq
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from harness.api.planning import File, target_of
from harness.costs.cost_model import CannotRun
from harness.costs.rows import correction_row
from harness.costs.table import CostTable, Entry
from harness.errors import HarnessError, InputError
from harness.graph.build import build_graph
from harness.layout.layout import Layout
from harness.layout.pins import layout_space
from harness.layout.stated import completed, stated_layout, with_whole_micro_batches
from harness.report.runs_view import Fitted, Predicted
from harness.runs.estimated import EstimatedRun, RunPrediction
from harness.runs.fit import Learner
from harness.runs.on_disk import SortedOnDisk
from harness.runs.score import scores
from harness.runs.table import Run, RunsTable
from harness.search.planning import Planning, planning_for
from harness.search.search import Planner
from harness.simulate.constants import (
    FIT_NUMBER,
    FIT_NUMBER_KEY,
    Factors,
    conditions_of,
    shipped_factors,
)
from harness.spec.schema import Spec

log = logging.getLogger("harness")
MOST_FOLDS = 10
MOST_FITTED = 5000  # runs, all of which a fit holds in memory
BATCH = 500  # the runs that share graphs and estimates, and so are in memory together
# Of a measurement over its prediction. No matmul runs at twice its usual rate.
_PLAUSIBLE = {"step_s": (0.5, 3), "peak_gib": (0.5, 2)}
SOFTWARE = {"source": "training runs"}  # of the set that holds a device's corrections


def predict_runs(
    path: str | os.PathLike[str],
    *,
    costs: File = None,
    fit: bool = False,
    profile: bool = True,
    trust_code: bool = False,
) -> Predicted:
    """Predict each run of a CSV. `fit` learns a correction from them, which later plans use."""
    rows, fitted = _predict(RunsTable(Path(path), trust_code), CostTable(costs), fit, profile)
    return _scored(tuple(sorted(rows, key=_line)), fitted)


def predict_on_disk(
    path: Path, costs: File, fit: bool, profile: bool, trust_code: bool
) -> Predicted:
    """As `predict_runs`, but the rows wait in a temporary file, and have no `spec`."""
    rows, fitted = _predict(RunsTable(path, trust_code), CostTable(costs), fit, profile)
    return _scored(SortedOnDisk((_line(row), _without_spec(row)) for row in rows), fitted)


def _predict(
    runs: RunsTable, table: CostTable, fit: bool, profile: bool
) -> tuple[Iterator[RunPrediction | Run], Fitted | None]:
    """Each run's prediction, made when it is asked for and in no particular order."""
    sample = estimate_runs(_sample_to_fit(runs), table, profile) if fit else []
    learnt, fitted = _fit(runs.path, sample, table) if fit else ({}, None)
    others = runs.by_model(without=set(map(_line, sample)))
    batches = iter(lambda: list(islice(others, BATCH)), [])
    rows = (
        row.predict(learnt.get(row.device)) if isinstance(row, EstimatedRun) else row
        for row in chain(sample, _estimate_batches(batches, table, profile))
    )
    return rows, fitted


def _scored(rows: Iterable[RunPrediction | Run], fitted: Fitted | None) -> Predicted:
    return Predicted(rows, scores(row for row in rows if isinstance(row, RunPrediction)), fitted)


def _line(row: EstimatedRun | RunPrediction | Run) -> int:
    return row.line if isinstance(row, Run) else row.run.line


def _without_spec(row: RunPrediction | Run) -> RunPrediction | Run:
    if isinstance(row, Run):
        return replace(row, spec=None)
    return replace(row, run=replace(row.run, spec=None))


def _sample_to_fit(runs: RunsTable) -> list[Run]:
    """All the runs or, of too many, a fixed random sample in which the measured come first."""

    def priority(run: Run) -> tuple[bool, int]:
        return not (run.spec and (run.step_s or run.peak_gib)), zlib.crc32(b"%d" % run.line)

    sample = heapq.nsmallest(MOST_FITTED + 1, runs, key=priority)
    if len(sample) > MOST_FITTED and not priority(sample.pop())[0]:
        log.info("The fit takes a random %s of the measured runs.", f"{MOST_FITTED:,}")
    return sorted(sample, key=_line)


def _fit(
    path: File, estimates: list[EstimatedRun | Run], table: CostTable
) -> tuple[dict[str, Factors], Fitted]:
    """The factors learnt for each device that has measured runs, and the report of the fit."""
    usable = [estimated for estimated in estimates if isinstance(estimated, EstimatedRun)]
    devices = {
        estimated.device for estimated in usable if estimated.run.step_s or estimated.run.peak_gib
    }
    if not devices:
        errors = (run.error for run in estimates if isinstance(run, Run))
        cause = "--fit needs measured runs, and no row that can be estimated has any"
        raise InputError(f"{path}: {cause}.\n  {next(errors, 'Fill in step_s or peak_gib.')}")
    for estimated in usable:
        _warn_if_implausible(path, estimated)
    learnt, corrections, unseen = {}, {}, []
    for device in sorted(devices):
        learnt[device], held_out = _learn(
            [run for run in usable if run.device == device], device, table
        )
        corrections[device] = {
            scope: by_name
            for scope, by_name in learnt[device].items()
            if scope not in shipped_factors()
        }
        unseen += held_out
    before = [estimated.predict() for estimated in usable if estimated.device in devices]
    return learnt, Fitted(table.path, corrections, scores(before), scores(unseen))


def _warn_if_implausible(path: File, estimated: EstimatedRun) -> None:
    """A fit would follow such a run with factors that no cluster has."""
    run, expected = estimated.run, estimated.predict(shipped_factors())
    pairs = ("step_s", run.step_s, expected.step_s), ("peak_gib", run.peak_gib, expected.peak_gib)
    for name, measured, predicted in pairs:
        least, most = _PLAUSIBLE[name]
        if measured and not least <= measured / predicted <= most:
            log.warning(
                "warning: %s:%d: %s is %.3g, which is %.2g times the %.3g that is expected. "
                "No cluster explains that. Check its units, batch and layout, or leave it out.",
                *(path, run.line, name, measured, measured / predicted, predicted),
            )


def _learn(
    runs: list[EstimatedRun], device: str, table: CostTable
) -> tuple[Factors, list[RunPrediction]]:
    """Learn a device's factors, and store them in place of any earlier ones.

    Also gives each run's cross-validated prediction.
    """
    learner = Learner(runs, lambda estimated: estimated.conditions.own, shipped_factors())
    factors, unseen = learner.factors(), list[RunPrediction]()
    for fold in range(min(MOST_FOLDS, len(runs))):
        indices = range(fold, len(runs), MOST_FOLDS)
        without = learner.factors(without=indices)
        unseen += (runs[index].predict(without) for index in indices)
    unknowns = {(scope, name) for estimated in runs for scope, name, _ in estimated.conditions.own}
    rows = (
        correction_row(scope, name, factors.get(scope, {}).get(name, 1.0))
        for scope, name in sorted(unknowns)
    )
    number = correction_row(*FIT_NUMBER_KEY, FIT_NUMBER)
    table.merge(Entry(device, SOFTWARE, row) for row in (*rows, number))
    return factors, unseen


def estimate_runs(
    runs: Sequence[Run], table: CostTable, profile: bool = True
) -> list[EstimatedRun | Run]:
    """Estimate each run, in order. One that cannot be estimated comes back with its `error`."""
    return list(_estimate_batches([runs], table, profile))


def _estimate_batches(
    batches: Iterable[Sequence[Run]], table: CostTable, profile: bool
) -> Iterator[EstimatedRun | Run]:
    rounded, example = 0, None
    for runs in batches:
        for run, estimated in zip(runs, _estimate_batch(runs, table, profile), strict=True):
            used = estimated.run.spec if isinstance(estimated, EstimatedRun) else None
            if (
                used
                and run.spec
                and run.spec.train.global_batch not in (None, used.train.global_batch)
            ):
                rounded, example = rounded + 1, example or (run.id, used.train.global_batch)
            yield estimated
    if example:
        log.warning(
            "warning: in %d of the runs, dp × micro_batch does not divide global_batch. Each is "
            "estimated at the next batch that it does divide: run %r at %d.",
            *(rounded, *example),
        )


def _estimate_batch(
    runs: Sequence[Run], table: CostTable, profile: bool
) -> list[EstimatedRun | Run]:
    results: list[EstimatedRun | Run] = list(runs)
    models = defaultdict(list)
    for index, run in enumerate(runs):
        if run.spec:
            try:
                layout = stated_layout(run.spec)
            except HarnessError as error:
                results[index] = replace(run, error=str(error))
                continue
            spec = with_whole_micro_batches(run.spec, layout)
            model = spec.model_dump_json(exclude={"mesh", "plan"}), spec.on_deepspeed
            models[spec.source.path, model, spec.mesh.device].append((index, spec, layout))
    for same_model in models.values():
        plannings: dict[str, tuple[Planning, Planner]] = {}
        for index, spec, layout in same_model:
            try:
                results[index] = _estimate_run(runs[index], spec, layout, plannings, table, profile)
            except HarnessError as error:
                results[index] = replace(runs[index], error=str(error))
            except CannotRun as error:
                results[index] = replace(
                    runs[index], error=str(spec.error((), f"{error}.", "Change the run."))
                )
    return results


def _estimate_run(
    run: Run,
    spec: Spec,
    layout: Layout,
    plannings: dict[str, tuple[Planning, Planner]],
    table: CostTable,
    profile: bool,
) -> EstimatedRun:
    """Estimate one run. `plannings` caches its model's by mesh, so that they share graphs."""
    if (key := spec.mesh.model_dump_json()) not in plannings:
        other = next((planning for planning, _ in plannings.values()), None)
        graph = other.graph if other else build_graph(spec)
        programs = other.programs if other and not graph.placed else None
        planning = planning_for(spec, graph, target_of(spec), profile, programs)
        _, rows = table.known(planning.cluster.device.name, None, spec.mesh.fabric)
        plannings[key] = planning, planning.planner(rows)
    planning, planner = plannings[key]
    graph, device, cost_model = planning.graph, planning.cluster.device, planner.cost_model
    if spec.plan.per_op and spec.mesh.devices > 1:  # no columns can state it, so it is solved again
        solved = planning_for(spec, graph, device, profile).rank(cost_model.rows, 1).solved
        if not (solved and solved.plan):
            raise CannotRun("no per-op sharding fits")
        layout = solved.plan.layout
    elif graph.placed:
        layout = layout_space(spec, graph, planning.cluster)[0]
    else:
        layout = completed(spec, graph, layout)
    return EstimatedRun(
        replace(run, spec=spec),
        conditions_of(spec, graph, cost_model, run.source),
        planner.step_work(layout),
        planner.footprint(layout),
        graph,
        planning.cluster,
        cost_model.peak_tflops(spec.train.dtype),
    )
