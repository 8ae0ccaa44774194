"""Measure a spec on this machine, and plan with the result."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from harness.costs.calibration import Calibration, Progress
from harness.costs.device import LOCAL, device_of
from harness.costs.table import CostTable
from harness.graph.fusion import check_calls_interpreted
from harness.graph.sweeps import Point
from harness.measure.job import Job, jobs_of
from harness.measure.machine import machines
from harness.measure.own_kernels import own_kernels
from harness.measure.record import Machine
from harness.pipeline.planning import File, log, planned_from, planning_of, points_of
from harness.plan.deciding import measure_deciding
from harness.plan.planning import Planning
from harness.report.result import Result
from harness.spec.load import load_spec
from harness.spec.schema import Spec
from harness_kernels.check import Check, available

SURVEY = Path(__file__).parents[1] / "measure" / "survey.toml"


def calibrate(
    spec: Spec | None = None,
    *,
    costs: File = None,
    device: str | None = None,
    devices: str | None = None,
    tag: str = "",
    every_layout: bool = False,
    profile: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Measure what decides the spec's plan or, without a spec, survey this machine's device."""
    spec = spec or load_spec(SURVEY)
    planning = planning_of(spec, device, profile) if spec.model else None
    return _measured(spec, planning, CostTable(costs), devices, progress, tag, every_layout)


def run(
    spec: Spec,
    *,
    costs: File = None,
    device: str | None = None,
    devices: str | None = None,
    top: int = 5,
    profile: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Measure on this machine, then plan. `devices` shares the measuring out, as --devices does."""
    table, planning = CostTable(costs), planning_of(spec, device, profile) if spec.model else None
    result = _measured(spec, planning, table, devices, progress)
    return replace(result, planned=planned_from(planning, table, top)) if planning else result


def benchmark_jobs(spec: Spec) -> list[Job]:
    """The sweeps' ops, and the winner's without a table: the same whatever a table holds."""
    jobs = list(_point_jobs(spec, points_of(spec)))
    if spec.model:
        planning = planning_of(spec)
        jobs += planning.jobs(planning.rank({}, 1).plans[0].layout)
    return jobs


def _point_jobs(spec: Spec, points: Iterable[Point]) -> Iterator[Job]:
    own = [list(own_kernels(spec, index)) for index in range(len(spec.sweeps))]
    for point in points:
        for impl, load in [("eager", None), ("compile", None), *own[point.sweep]]:
            yield from jobs_of(point.node.instance, impl, load)


def _measured(
    spec: Spec,
    planning: Planning | None,
    table: CostTable,
    devices: str | None,
    progress: Progress | None,
    tag: str = "",
    every_layout: bool = False,
) -> Result:
    points, here = points_of(spec), machines(devices)
    jobs, checks = list(_point_jobs(spec, points)), list[Check]()
    target = planning.cluster.device.name if planning else None
    local = target == device_of(here[0]).name
    known = table.known(target, None, spec.mesh.fabric)[1] if target else {}
    if planning:  # before any time is spent: it raises if nothing fits
        first = planning.rank({} if local else known, 1).plans[0].layout
    notes = list(_notes(spec, here[0], target))
    for each in notes:
        log.info(each)
    if planning and "triton" in spec.impls and available() and not here[0].gpu:
        calls = {step.node.op: step.instance.call for step in planning.regions(first)}
        checks = check_calls_interpreted(calls.values())
        planning.refused |= {(each.kernel, "triton") for each in checks if not each.passed}

    with Calibration(spec, table, here, tag, progress) as calibration:
        if planning or spec.source.path == SURVEY:
            calibration.ensure_sustained()
        if planning and local:
            calibration.ensure(jobs, share=0.5)
            # Ops from its own set, even if another was newer. Collectives have sets of their own.
            links = {key: row for key, row in known.items() if row.shape.kind == "collective"}
            measure_deciding(planning, calibration, links)
        else:
            calibration.ensure(jobs + (planning.jobs(first) if planning else []))
        if planning and every_layout:
            layouts = dict.fromkeys(
                each.local for each in planning.planner({}).fitting(planning.space)
            )
            calibration.ensure(job for layout in layouts for job in planning.jobs(layout))
        measured = calibration.summary()
    notes += planning.graph.warnings if planning else ()
    return Result(spec, table.path, None, measured, tuple(points), tuple(checks), tuple(notes))


def _notes(spec: Spec, machine: Machine, target: str | None) -> Iterator[str]:
    device = device_of(machine).name
    if not machine.gpu:
        yield f"No GPU was found, so ops are measured on the CPU ({machine.name})."
    if machine.conditions:
        yield f"This is not a healthy {machine.name}, so its times are filed under {device}."
    if target not in (None, device):
        yield (
            f"The plan is for {target} and uses no time from {device}: the winner's ops are "
            f"measured here and shown apart. --device {LOCAL} plans for {device}."
        )
    if not machine.gpu and spec.impls == ["triton"]:
        yield "calibrate.impls asks for Triton alone, which cannot be timed without a GPU."
    if target and "triton" in spec.impls and not available():
        yield "Triton is not installed, so the fused kernels were neither checked nor timed."
