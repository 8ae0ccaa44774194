"""Predict a table of training runs, score the predictions, and learn from the runs."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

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
from harness.runs.score import scores
from harness.runs.table import Run, read_runs
from harness.search.planning import Planning, planning_for
from harness.simulate.constants import Factors, conditions_of, shipped_factors
from harness.spec.schema import Spec

log = logging.getLogger("harness")
MOST_FOLDS = 10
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
    table = CostTable(costs)
    priced = estimate_runs(read_runs(path, trust_code=trust_code), table, profile)
    learnt, fitted = _fit(path, priced, table) if fit else ({}, None)
    rows = tuple(
        each.predict(learnt.get(each.device)) if isinstance(each, EstimatedRun) else each
        for each in priced
    )
    return Predicted(
        rows, scores([each for each in rows if isinstance(each, RunPrediction)]), fitted
    )


def _fit(
    path: File, priced: list[EstimatedRun | Run], table: CostTable
) -> tuple[dict[str, Factors], Fitted]:
    """The factors for each device that has measured runs."""
    usable = [each for each in priced if isinstance(each, EstimatedRun)]
    devices = {each.device for each in usable if each.run.step_s or each.run.peak_gib}
    if not devices:
        errors = (each.error for each in priced if isinstance(each, Run))
        cause = "--fit needs measured runs, and no row that can be priced has any"
        raise InputError(f"{path}: {cause}.\n  {next(errors, 'Fill in step_s or peak_gib.')}")
    learnt, own, unseen = {}, {}, []
    for device in sorted(devices):
        learnt[device], held_out = _learn([e for e in usable if e.device == device], device, table)
        own[device] = {s: f for s, f in learnt[device].items() if s not in shipped_factors()}
        unseen += held_out
    before = [each.predict() for each in usable if each.device in devices]
    return learnt, Fitted(table.path, own, scores(before), scores(unseen))


def _learn(
    runs: list[EstimatedRun], device: str, table: CostTable
) -> tuple[Factors, list[RunPrediction]]:
    """Store the correction, in place of any earlier one. Each run is also predicted unseen."""
    learner = Learner(runs, lambda each: each.conditions.own, shipped_factors())
    factors, unseen = learner.factors(), list[RunPrediction]()
    for fold in range(min(MOST_FOLDS, len(runs))):
        places = range(fold, len(runs), MOST_FOLDS)
        without = learner.factors(without=places)
        unseen += (runs[at].predict(without) for at in places)
    unknowns = {(scope, name) for each in runs for scope, name, _ in each.conditions.own}
    rows = (
        correction_row(scope, name, factors.get(scope, {}).get(name, 1.0))
        for scope, name in sorted(unknowns)
    )
    table.merge(Entry(device, SOFTWARE, row) for row in rows)
    return factors, unseen


def estimate_runs(
    runs: Sequence[Run], table: CostTable, profile: bool = True
) -> list[EstimatedRun | Run]:
    """In their order. A run that cannot be priced comes back with its `error`."""
    found: list[EstimatedRun | Run] = list(runs)
    models, rounded = defaultdict(list), []
    for at, run in enumerate(runs):
        if run.spec:
            try:
                layout = stated_layout(run.spec)
            except HarnessError as error:
                found[at] = replace(run, error=str(error))
                continue
            spec = with_whole_micro_batches(run.spec, layout)
            if run.spec.train.global_batch not in (None, spec.train.global_batch):
                rounded.append((run, spec.train.global_batch))
            model = spec.model_dump_json(exclude={"mesh", "plan"})
            models[spec.source.path, model, spec.mesh.device].append((at, spec, layout))
    if rounded:
        log.warning(
            "warning: in %d of the runs, dp × micro_batch does not divide global_batch. Each is "
            "priced at the next batch that it does divide: run %r at %d.",
            len(rounded),
            rounded[0][0].id,
            rounded[0][1],
        )
    for alike in models.values():
        plannings: dict[str, Planning] = {}
        for at, spec, layout in alike:
            try:
                found[at] = _priced(runs[at], spec, layout, plannings, table, profile)
            except HarnessError as error:
                found[at] = replace(runs[at], error=str(error))
            except CannotRun as error:
                found[at] = replace(
                    runs[at], error=str(spec.error((), f"{error}.", "Change the run."))
                )
    return found


def _priced(
    run: Run,
    spec: Spec,
    layout: Layout,
    plannings: dict[str, Planning],
    table: CostTable,
    profile: bool,
) -> EstimatedRun:
    """`plannings` are those of the same model so far, by their meshes. They share its graphs."""
    if (key := spec.mesh.model_dump_json()) not in plannings:
        other = next(iter(plannings.values()), None)
        graph = other.graph if other else build_graph(spec)
        programs = other.programs if other and not graph.placed else None
        plannings[key] = planning_for(spec, graph, target_of(spec), profile, programs)
    planning = plannings[key]
    graph, device = planning.graph, planning.cluster.device
    planner = planning.planner(rows := table.known(device.name, None, spec.mesh.fabric)[1])
    if spec.plan.per_op and spec.mesh.devices > 1:  # no columns can state it, so it is solved again
        solved = planning_for(spec, graph, device, profile).rank(rows, 1).solved
        if not (solved and solved.plan):
            raise CannotRun("no per-op sharding fits")
        layout = solved.plan.layout
    elif graph.placed:
        layout = layout_space(spec, graph, planning.cluster)[0]
    else:
        layout = completed(spec, graph, layout)
    return EstimatedRun(
        replace(run, spec=spec),
        conditions_of(spec, planner.cost_model, run.source),
        planner.step_work(layout),
        planner.footprint(layout),
        device.name,
        device.memory_bytes,
    )
