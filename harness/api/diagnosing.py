"""From a run's own files to where it loses time, and what should change."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from harness.api.planning import File, planning_of
from harness.costs.cost_model import CannotRun
from harness.costs.table import CostTable
from harness.diagnose.diagnosis import Diagnosis
from harness.diagnose.findings import Finding, slower_than_planned, trace_findings, typical
from harness.diagnose.improvements import Setup, better_layout, better_settings
from harness.diagnose.job import Job, job_of
from harness.diagnose.traced import Traces
from harness.errors import HarnessError
from harness.layout.stated import completed, stated_layout, with_whole_micro_batches
from harness.search.search import Planner
from harness.spec.knobs import KNOBS
from harness.spec.schema import PlanSpec, Spec
from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.traces.kineto import is_trace, read_trace
from harness.trainers.readers import reading_of
from harness.trainers.reading import Reading

_KINDS = (
    "Give a Megatron script, YAML or log, a NeMo log, a torchtitan config or log, a DeepSpeed "
    "JSON, a trainer_state.json or a torch profiler trace. A harness spec goes after --spec."
)


def diagnose_run(
    files: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    *,
    spec: File = None,
    device: str | None = None,
    overrides: Sequence[str] = (),
    costs: File = None,
    trust_code: bool = False,
) -> Diagnosis:
    """Read a run's script, config, logs and traces, and find where it loses time.

    `spec`, `device` and `overrides` give what the files don't say, as on the command line.
    """
    table = CostTable(costs)
    traces = Traces(table, device)
    paths = [files] if isinstance(files, str | os.PathLike) else files
    readings = {path: _read(path, traces) for path in dict.fromkeys(map(Path, paths))}
    job = job_of(readings, Path(spec) if spec else None, device, overrides, trust_code)
    own, best, gains, notes = _planned(job, table)
    plan, ranks = own and own.plan, traces.ranks(job)
    losses = trace_findings(ranks, plan) if ranks else []
    if ranks and not job.observed.step_s:  # a log's is better, since profiling slows a step
        job = replace(job, observed=replace(job.observed, step_s=typical(ranks).timeline.step_s))
    if plan and job.observed.step_s:
        losses += slower_than_planned(job.observed.step_s, plan, tuple(losses))
        # A change that is predicted to be slower than the run already is cannot be trusted to gain.
        gains = [gain for gain in gains if plan.step_s - gain.seconds < job.observed.step_s]
    ranked = sorted((*losses, *gains), key=lambda finding: -finding.seconds)
    return Diagnosis(job, ranks, own, best, tuple(ranked), (*job.notes, *notes))


def _read(path: Path, traces: Traces) -> Reading:
    if is_trace(file := SavedFile.read(path)):
        return traces.add(read_trace(file))
    if reading := reading_of(file):
        return reading
    cause = "it is no file of a training run that harness knows"
    raise Refusal(cause if file.data.strip() else "it is empty", _KINDS).at(path)


def _planned(
    job: Job, table: CostTable
) -> tuple[Setup | None, Setup | None, list[Finding], list[str]]:
    """The run's own plan, the search's winner, what they show, and why either is missing."""
    if not (spec := job.spec()):
        return None, None, [], []
    own, best, findings, notes = None, None, list[Finding](), list[str]()
    if job.has_layout:
        try:
            own, planner = _own(spec, table)
            findings += better_settings(own, planner)
            notes += own.sanity_checks(job.observed)
        except CannotRun as reason:
            notes.append(f"The run's layout cannot be estimated: {reason}.")
    try:
        best = _best(spec, table)
    except HarnessError as error:
        if not own:
            raise
        notes.append(f"The search found no layout: {error}")
    return own, best, [*findings, *(better_layout(own, best) if own and best else ())], notes


def _own(spec: Spec, table: CostTable) -> tuple[Setup, Planner]:
    """As it was run, whether or not the search would offer it, and whether or not it fits."""
    layout = stated_layout(spec)
    planning = planning_of(with_whole_micro_batches(spec, layout))
    planner = planning.planner(table.known(planning.cluster.device.name, None, spec.mesh.fabric)[1])
    return Setup(planning, planner.plan(completed(spec, planning.graph, layout))), planner


def _best(spec: Spec, table: CostTable) -> Setup:
    unpinned = PlanSpec(**spec.plan.model_dump(exclude=set(KNOBS), exclude_unset=True))
    spec = spec.with_train(zero_engine="deepspeed") if spec.on_deepspeed else spec
    planning = planning_of(spec.model_copy(update={"plan": unpinned}))
    rows = table.known(planning.cluster.device.name, None, spec.mesh.fabric)[1]
    return Setup(planning, planning.rank(rows, 1).plans[0])
