"""From a run's own files to where it loses time, and what should change."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.api.planning import File, planning_of
from harness.costs.cost_model import CannotRun
from harness.costs.table import CostTable
from harness.diagnose import sanity_checks
from harness.diagnose.diagnosis import Diagnosis
from harness.diagnose.findings import Finding, slower_than_planned, trace_findings, typical
from harness.diagnose.improvements import Setup, better_layout, better_settings
from harness.diagnose.job import Job, job_of
from harness.diagnose.traced import Traces
from harness.errors import HarnessError, InputError
from harness.layout.stated import completed, stated_layout, with_whole_micro_batches
from harness.search.search import Planner
from harness.spec.knobs import KNOBS
from harness.spec.schema import PlanSpec, Spec
from harness.spec.source import SpecError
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
    spec: File | Mapping[str, Any] = None,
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
    if not (readings := {path: _read(path, traces) for path in dict.fromkeys(map(Path, paths))}):
        raise InputError(f"no file to diagnose.\n  {_KINDS}")
    job = job_of(readings, spec, device, overrides, trust_code)
    own, best, gains, warnings = _planned(job, table)
    ranks = traces.ranks(job)
    losses = trace_findings(ranks, own and own.plan) if ranks else []
    if ranks and not job.observed.step_s:  # a log's is better, since profiling slows a step
        job = replace(job, observed=replace(job.observed, step_s=typical(ranks).timeline.step_s))
    warnings += (*sanity_checks.of_files(readings), *sanity_checks.of_traces(ranks))
    warnings += sanity_checks.of_plan(own, job.observed) if own else ()
    if own and (step_s := job.observed.step_s):
        if own.plan.memory.allocated <= own.planning.cluster.device.memory_bytes:  # so it could run
            losses += slower_than_planned(step_s, own.plan, tuple(losses))
        # A change that is predicted to be slower than the run already is cannot be trusted to gain.
        gains = [gain for gain in gains if own.plan.step_s - gain.seconds < step_s]
    ranked = sorted((*losses, *gains), key=lambda finding: -finding.seconds)
    return Diagnosis(job, ranks, own, best, tuple(ranked), tuple(warnings))


def _read(path: Path, traces: Traces) -> Reading:
    if path.is_dir():
        raise Refusal("it is a folder", f"Name its files, as in {path / '*'}.").at(path)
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
    own, best, gains, warnings = None, None, list[Finding](), list[str]()
    if job.has_layout:
        try:
            own, planner = _own(spec, table)
            gains += better_settings(own := own._replace(is_fork=job.is_fork), planner)
        except CannotRun as reason:
            warnings.append(f"The run's layout cannot be estimated: {reason}.")
        except SpecError as error:
            if any(problem.key in job.source.overrides for problem in error.problems):
                raise
            warnings += (
                f"As it was read, the layout cannot run on {job.devices} GPUs: {problem.cause} If "
                "the job has more, give --set mesh.nodes=N."
                for problem in error.problems
                if problem.key[0] == "plan"
            )
            if not warnings:
                raise
    try:
        best = _best(spec, table)._replace(is_fork=job.is_fork)
    except HarnessError as error:
        if isinstance(error, InputError) and not (own or warnings):
            raise
        warnings.append(f"The search found no layout: {' '.join(str(error).split())}")
    return own, best, [*gains, *(better_layout(own, best) if own and best else ())], warnings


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
