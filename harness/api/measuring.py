"""Measure a spec on this machine, and plan with the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.api.deciding import measure_deciding
from harness.api.meshes import over_meshes
from harness.api.planning import File, log, planned_from, planning_of, points_of
from harness.costs.calibration import Calibration, Progress
from harness.costs.device import LOCAL, device_of
from harness.costs.table import CostTable
from harness.graph.fusion import check_calls_interpreted
from harness.graph.sweeps import Point
from harness.layout.layout import Layout
from harness.measure.job import Job, jobs_of
from harness.measure.machine import machines
from harness.measure.own_kernels import own_kernels
from harness.measure.record import Machine
from harness.report.result import Result
from harness.search.answers import Questions
from harness.search.planning import Planning
from harness.simulate.plan import Solved
from harness.spec.load import load_spec
from harness.spec.schema import Spec
from harness_kernels.check import Check, available, unusable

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
    spec, table, here = spec or load_spec(SURVEY), CostTable(costs), machines(devices)
    if not spec.model:
        return _measure_sweeps(spec, table, here, progress, tag)
    planning = planning_of(spec, device, profile, here[0])
    return _measure_model(planning, table, here, progress, tag, every_layout)[0]


def run(
    spec: Spec,
    *,
    costs: File = None,
    device: str | None = None,
    devices: str | None = None,
    top: int = 5,
    profile: bool = True,
    progress: Progress | None = None,
    export: str | None = None,
    why: Sequence[str] = (),
) -> Result:
    """Measure on this machine, then plan. `devices` shares the measuring out, as --devices does."""
    table, questions, here = CostTable(costs), Questions(export, why), machines(devices)
    if not spec.model:
        if export or why:
            cause = "the spec has only sweeps, so there is no plan to export or explain."
            raise spec.error((), cause, "Add a [model], or leave the option out.")
        return _measure_sweeps(spec, table, here, progress)

    def run_mesh(spec: Spec) -> Result:
        planning = planning_of(spec, device, profile, machine := here[0])
        questions.check(planning)
        if machine.fault:
            note = (
                f"Nothing was measured, since torch cannot run on this {machine.name}: "
                f"{machine.fault}. The plan is from what was known."
            )
            result = Result(spec, table.path, notes=_announced([note]) + planning.graph.warnings)
            settled = None
        else:
            result, settled = _measure_model(planning, table, here, progress)
        planning = _without_failed(planning, result.interpreted)
        return replace(result, planned=planned_from(planning, table, top, None, questions, settled))

    shared = spec.with_budget(spec.calibrate.budget_s / len(spec.meshes))
    return over_meshes(shared, table.path, run_mesh)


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


def _measure_sweeps(
    spec: Spec, table: CostTable, here: list[Machine], progress: Progress | None, tag: str = ""
) -> Result:
    points = points_of(spec)
    jobs, notes = list(_point_jobs(spec, points)), _announced(_notes(spec, here[0], None))
    with Calibration(spec, table, here, tag, progress) as calibration:
        if spec.source.path == SURVEY:
            calibration.ensure_sustained()
        calibration.ensure(jobs)
        measured = calibration.summary()
    return Result(spec, table.path, None, measured, tuple(points), notes=notes)


def _measure_model(
    planning: Planning,
    table: CostTable,
    here: list[Machine],
    progress: Progress | None,
    tag: str = "",
    every_layout: bool = False,
) -> tuple[Result, Solved | None]:
    """The spec's sweeps, and then what decides its plan or, for another device, the winner.

    With the result goes the per-op sharding that was measured, if any.
    """
    spec, target = planning.spec, planning.cluster.device.name
    points, local = points_of(spec), target == device_of(here[0]).name
    jobs = list(_point_jobs(spec, points))
    _, known = table.known(target, None, spec.mesh.fabric)
    # Before any time is spent: this raises if nothing fits.
    ranking = planning.rank({} if local else known, 1)
    first, settled = ranking.plans[0].layout, None
    notes = _announced(_notes(spec, here[0], target))
    checks = [] if here[0].gpu else _check_kernels(planning, first)
    planning = _without_failed(planning, checks)

    with Calibration(spec, table, here, tag, progress) as calibration:
        calibration.ensure_sustained()
        if local:
            calibration.ensure(jobs, share=0.5)
            # Ops from its own set, even if another was newer. Collectives have sets of their own.
            links = {key: row for key, row in known.items() if row.shape.kind == "collective"}
            settled = measure_deciding(planning, calibration, links, ranking)
        else:
            calibration.ensure(jobs + planning.jobs(first))
        if every_layout:
            calibration.ensure(_jobs_of_every_layout(planning))
        measured = calibration.summary()
    notes += planning.graph.warnings
    return Result(spec, table.path, None, measured, tuple(points), tuple(checks), notes), settled


def _check_kernels(planning: Planning, layout: Layout) -> list[Check]:
    """In Triton's interpreter."""
    if "triton" not in planning.spec.impls or not available():
        return []
    calls = {step.node.op: step.instance.call for step in planning.regions(layout)}
    return check_calls_interpreted(calls.values())


def _without_failed(planning: Planning, checks: Iterable[Check]) -> Planning:
    failed = frozenset((check.kernel, "triton") for check in checks if not check.passed)
    return replace(planning, refused=failed) if failed else planning


def _jobs_of_every_layout(planning: Planning) -> Iterator[Job]:
    fitting = planning.planner({}).fitting(planning.space)
    for layout in {grid.local_key: grid for grid in fitting}.values():
        yield from planning.jobs(layout)


def _announced(notes: Iterable[str]) -> tuple[str, ...]:
    notes = tuple(notes)
    for each in notes:
        log.info(each)
    return notes


def _notes(spec: Spec, machine: Machine, target: str | None) -> Iterator[str]:
    device = device_of(machine).name
    if not machine.gpu:
        yield f"No GPU was found, so ops are measured on the CPU ({machine.name})."
    if machine.dry:
        yield "This is the dry GPU: ops run, but none is timed, and nothing is stored."
    if machine.gpu and device_of(machine).nominal:
        yield (
            f"{machine.name} is not a listed device, so its rates are worked out from its "
            "multiprocessors and clocks until its ops are measured."
        )
    if machine.conditions:
        yield f"This is not a healthy {machine.name}, so its times are filed under {device}."
    if target not in (None, device):
        yield (
            f"The plan is for {target} and uses no time from {device}: the winner's ops are "
            f"measured here and shown apart. --device {LOCAL} plans for {device}."
        )
    if not machine.gpu and spec.impls == ["triton"]:
        yield "calibrate.impls asks for Triton alone, which cannot be timed without a GPU."
    if target and "triton" in spec.impls and (cause := unusable(machine.torch_device)):
        yield f"The fused kernels were neither checked nor timed: {cause}."
