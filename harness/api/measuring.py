"""Measure a spec on this machine, and plan with the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.api.deciding import measure_deciding
from harness.api.grids import Grids, point_jobs
from harness.api.meshes import over_meshes
from harness.api.planning import (
    File,
    check_top,
    log,
    planned_from,
    planning_of,
    sweeps_of,
    with_sweeps,
)
from harness.costs.calibration import Calibration, Progress
from harness.costs.device import LOCAL, device_of
from harness.costs.table import CostTable
from harness.graph.fusion import check_calls_interpreted
from harness.graph.sweeps import in_order, sweep_points
from harness.layout.layout import Layout
from harness.measure.job import Job
from harness.measure.machine import machines
from harness.measure.own_kernels import own_kernels
from harness.measure.record import Machine
from harness.report.result import Result
from harness.search.answers import Questions
from harness.search.planning import Planning
from harness.simulate.plan import Solved
from harness.spec.load import SpecLike, as_spec
from harness.spec.schema import Spec
from harness_kernels.check import Check, available, unusable

SURVEY = Path(__file__).parents[1] / "measure" / "survey.toml"


def calibrate(
    spec: SpecLike | None = None,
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
    spec = as_spec(SURVEY if spec is None else spec)
    table, local_machines = CostTable(costs), machines(devices)
    if not spec.model:
        return _measure_sweeps(spec, table, local_machines, progress, tag)
    planning = with_sweeps(planning_of(spec, device, profile, local_machines[0]))
    return _measure_model(planning, table, local_machines, progress, tag, every_layout)[0]


def run(
    spec: SpecLike,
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
    check_top(top)
    spec = as_spec(spec)
    table, questions, local_machines = CostTable(costs), Questions(export, why), machines(devices)
    budget = spec.calibrate.budget_s if "budget_s" in spec.calibrate.model_fields_set else None
    if not spec.model:
        if export or why:
            cause = "the spec has only sweeps, so there is no plan to export or explain."
            raise spec.error((), cause, "Add a [model], or leave the option out.")
        return _measure_sweeps(spec, table, local_machines, progress).with_options(budget=budget)

    def run_mesh(spec: Spec) -> Result:
        planning = with_sweeps(planning_of(spec, device, profile, machine := local_machines[0]))
        questions.check(planning)
        if machine.fault:
            note = (
                f"Nothing was measured, since torch cannot run on this {machine.name}: "
                f"{machine.fault}. The plan is from what was known."
            )
            result = Result(spec, table.path, notes=_logged([note]) + planning.graph.warnings)
            settled = None
        else:
            result, settled = _measure_model(planning, table, local_machines, progress)
        planning = _without_failed(planning, result.interpreted)
        return replace(result, planned=planned_from(planning, table, top, None, questions, settled))

    shared = spec.with_budget(spec.calibrate.budget_s / len(spec.meshes))
    result = over_meshes(shared, table.path, run_mesh)
    return result.with_options(top, profile, device=device, budget=budget, export=export, why=why)


def benchmark_jobs(spec: Spec) -> list[Job]:
    """The ops for `pytest --harness`: the sweeps', and those of the winning layout.

    The winner is planned without a cost table, so the list does not depend on what a table holds.
    """
    planning = with_sweeps(planning_of(spec)) if spec.model else None
    swept = planning.swept if planning else sweeps_of(spec)
    jobs = list(point_jobs(spec, sweep_points(spec, swept), list(own_kernels(spec, swept))))
    return jobs + (planning.jobs(planning.rank({}, 1).plans[0].layout) if planning else [])


def _measure_sweeps(
    spec: Spec,
    table: CostTable,
    local_machines: list[Machine],
    progress: Progress | None,
    tag: str = "",
) -> Result:
    swept = sweeps_of(spec)
    grids = Grids(spec, swept, list(own_kernels(spec, swept)))
    notes = _logged(_notes(spec, local_machines[0], None))
    with Calibration(spec, table, local_machines, tag, progress) as calibration:
        if spec.source.path == SURVEY:
            calibration.ensure_sustained()
        grids.measure(calibration, 1.0)
        measured = calibration.summary()
    points = tuple(in_order(grids.points))
    return Result(spec, table.path, None, measured, points, notes=notes + _logged(grids.notes()))


def _measure_model(
    planning: Planning,
    table: CostTable,
    local_machines: list[Machine],
    progress: Progress | None,
    tag: str = "",
    every_layout: bool = False,
) -> tuple[Result, Solved | None]:
    """Measure the spec's sweeps, then the ops that decide its plan.

    If the plan is for another device, only the winner's ops are measured. Also returns the per-op
    sharding that was measured, if any.
    """
    spec, target = planning.spec, planning.cluster.device.name
    is_local = target == device_of(local_machines[0]).name
    grids = Grids(spec, planning.swept, planning.own_kernels)
    _, known = table.known(target, None, spec.mesh.fabric)
    # Before any time is spent: this raises if nothing fits.
    ranking = planning.rank({} if is_local else known, 1)
    leader, settled = ranking.plans[0].layout, None
    notes = _logged(_notes(spec, local_machines[0], target))
    checks = [] if local_machines[0].gpu else _check_kernels(planning, leader)
    planning, layouts = _without_failed(planning, checks), [leader]

    with Calibration(spec, table, local_machines, tag, progress) as calibration:
        calibration.ensure_sustained()
        if is_local:
            grids.measure(calibration, 0.5, (job for _, job in planning.swept_jobs(leader)))
            # Ops come from this calibration's set, even if another is newer. Collectives have
            # sets of their own, so the known ones are passed in.
            collectives = {key: row for key, row in known.items() if row.shape.kind == "collective"}
            settled = measure_deciding(planning, calibration, collectives, ranking)
            if any(swept.at_model_shapes for swept in planning.swept):
                winner = planning.rank({**collectives, **calibration.rows}, 1, settled).plans[0]
                layouts.insert(0, winner.layout)
        else:
            grids.measure(calibration, 1.0, planning.jobs(leader))
        if every_layout:
            calibration.ensure(_jobs_of_every_layout(planning))
        measured = calibration.summary()
    notes += _logged(grids.notes()) + planning.graph.warnings
    of_model = (point for layout in layouts for point in planning.swept_points(layout))
    distinct = {(point.sweep, point.node.instance.call): point for point in of_model}
    points = tuple(in_order([*grids.points, *distinct.values()]))
    return Result(spec, table.path, None, measured, points, tuple(checks), notes), settled


def _check_kernels(planning: Planning, layout: Layout) -> list[Check]:
    """Check the layout's fused kernels against torch, in Triton's interpreter."""
    if "triton" not in planning.spec.impls or not available():
        return []
    calls = {region.node.op: region.instance.call for region in planning.regions(layout)}
    return check_calls_interpreted(calls.values())


def _without_failed(planning: Planning, checks: Iterable[Check]) -> Planning:
    failed = frozenset((check.kernel, "triton") for check in checks if not check.passed)
    return replace(planning, refused=failed) if failed else planning


def _jobs_of_every_layout(planning: Planning) -> Iterator[Job]:
    fitting = planning.planner({}).fitting(planning.space)
    for layout in {grid.local_key: grid for grid in fitting}.values():
        yield from planning.jobs(layout)


def _logged(notes: Iterable[str]) -> tuple[str, ...]:
    notes = tuple(notes)
    for note in notes:
        log.info(note)
    return notes


def _notes(spec: Spec, machine: Machine, target: str | None) -> Iterator[str]:
    """What a user should know about measuring on this machine for the device `target`."""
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
