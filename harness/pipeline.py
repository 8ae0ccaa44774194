"""The stages in order, for the command line, the pytest plugin and Python alike."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from harness.costs.calibration import Calibration, Progress
from harness.costs.device import LOCAL, Device, device_of, is_local, named_device
from harness.costs.table import CostTable, MeasurementSet
from harness.errors import suggest
from harness.graph.build import build_graph, padded_graph
from harness.graph.graph import Graph
from harness.graph.sweeps import Point, sweep_points
from harness.measure.job import Job, jobs_of
from harness.measure.machine import this_machine
from harness.measure.record import CostKey, Measurement
from harness.ops.registry import builtin
from harness.plan.layout import Layout, layout_space
from harness.plan.planning import Planning
from harness.plan.program import shard
from harness.report.result import Planned, Result
from harness.shard.sharded import Sharded
from harness.spec.schema import Spec
from harness_kernels.check import Check, available, check_interpreted

File = str | os.PathLike[str] | None
log = logging.getLogger("harness")
LEADERS = 5
_ROUND_SHARE = 0.7  # of the time left; the rest is for layouts that the new times bring forward


def plan_layouts(
    spec: Spec,
    *,
    costs: File = None,
    device: str | None = None,
    top: int = LEADERS,
    profile: bool = True,
) -> Result:
    """Plan from what is known. `device` replaces the mesh's, and may be "local"."""
    table = CostTable(costs)
    planning = planning_of(spec, device, profile)
    return Result(spec, table.path, _planned(planning, table, top), notes=planning.graph.warnings)


def calibrate(
    spec: Spec, *, costs: File = None, device: str | None = None, progress: Progress | None = None
) -> Result:
    """Measure the spec's ops on this machine, those of the likeliest layouts first."""
    return _measured(spec, CostTable(costs), device, LEADERS, True, progress)[0]


def run(
    spec: Spec,
    *,
    costs: File = None,
    device: str | None = None,
    top: int = LEADERS,
    profile: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Measure on this machine, then plan."""
    table = CostTable(costs)
    result, planning = _measured(spec, table, device, top, profile, progress)
    return replace(result, planned=_planned(planning, table, top) if planning else None)


def validate(spec: Spec) -> tuple[Sharded | None, list[Point], Device]:
    """The graph as it is placed or, if `[plan]` narrows the layouts, under the first of them."""
    device, sharded = _target(spec, None), None
    if spec.model:
        graph = _graph(spec)
        layout = Layout(micro_batch=graph.batch)
        if spec.plan.model_fields_set & {"dp", "tp", "pp", "sp", "micro_batch"}:
            layout = layout_space(spec, graph)[0]
        sharded = shard(spec, padded_graph(spec, layout.tp) if layout.tp > 1 else graph, layout)
    return sharded, sweep_points(spec), device


def benchmark_jobs(spec: Spec) -> list[Job]:
    """The sweeps' ops, and the winner's by the datasheet: the same whatever a table holds."""
    jobs = point_jobs(sweep_points(spec))
    if spec.model:
        planning = planning_of(spec)
        jobs += planning.jobs(planning.rank({}, 1).plans[0].layout)
    return jobs


def planning_of(spec: Spec, device: str | None = None, profile: bool = True) -> Planning:
    target = _target(spec, device)
    return Planning(spec, _graph(spec), target, profile)


def start_calibration(spec: Spec, table: CostTable, progress: Progress | None) -> Calibration:
    known = [*builtin().rules, *spec.categories]
    for name in spec.calibrate.categories or ():
        if name not in known:
            cause = f"no category {name!r}."
            raise spec.error(("calibrate", "categories"), cause, suggest(name, known))
    settings = (
        spec.calibrate if available() else spec.calibrate.model_copy(update={"impls": ["eager"]})
    )
    return Calibration(table, this_machine(), settings, progress)


def point_jobs(points: Iterable[Point]) -> list[Job]:
    return [job for point in points for job in jobs_of(point.node.instance)]


def _graph(spec: Spec) -> Graph:
    graph = build_graph(spec)
    for warning in graph.warnings:
        log.warning("warning: %s", warning)
    return graph


def _target(spec: Spec, name: str | None) -> Device:
    """Another device than the mesh's keeps the mesh's links if it is this machine's."""
    own = None if is_local(spec.mesh.device) else named_device(spec, spec.mesh.device)
    if not is_local(name or spec.mesh.device):
        return named_device(spec, name or spec.mesh.device, typed=name is not None)
    here = device_of(this_machine())
    links = ("link_gb_per_s", "link_latency_us", "nic_gbps")
    return replace(here, **{key: getattr(own or here, key) for key in links})


def _known(
    table: CostTable, device: Device
) -> tuple[MeasurementSet | None, dict[CostKey, Measurement]]:
    newest = next(iter(table.sets(device.name)), None)
    return newest, table.measurements(newest.id) if newest else {}


def _planned(planning: Planning, table: CostTable, top: int) -> Planned:
    newest, rows = _known(table, planning.cluster.device)
    prices = planning.planner(rows).prices
    return Planned(planning.graph, planning.rank(rows, top), prices, newest, planning.assumed)


def _measured(
    spec: Spec,
    table: CostTable,
    device: str | None,
    top: int,
    profile: bool,
    progress: Progress | None,
) -> tuple[Result, Planning | None]:
    planning = planning_of(spec, device, profile) if spec.model else None
    points, notes = sweep_points(spec), []
    if planning:  # before any time is spent: it raises if nothing fits
        planning.rank({}, 1)

    def note(text: str) -> None:
        notes.append(text)
        log.info(text)

    machine, checks = this_machine(), list[Check]()
    here, jobs = device_of(machine).name, point_jobs(points)
    if not machine.gpu:
        note(f"No GPU was found, so ops are measured on the CPU ({machine.name}).")
    if planning and "triton" in spec.calibrate.impls and (used := planning.fusable()):
        if not available():
            note("Triton is not installed, so the fused kernels were neither checked nor timed.")
        elif not machine.gpu:
            checks = [each for each in check_interpreted() if each.kernel in used]
            planning.kernels -= {each.kernel for each in checks if not each.passed}
    if planning and (target := planning.cluster.device).name != here:
        note(
            f"The plan is for {target.name} and uses no time from {here}: the winner's ops are "
            f"measured here and shown apart. --device {LOCAL} plans for this machine."
        )
        jobs += planning.jobs(planning.rank(_known(table, target)[1], 1).plans[0].layout)

    calibration = start_calibration(spec, table, progress)
    if planning and planning.cluster.device.name == here:
        _measure_leaders(planning, calibration, top, jobs)
    else:
        calibration.measure(calibration.lacking(jobs))
    notes += planning.graph.warnings if planning else ()
    found = calibration.summary(), tuple(points), tuple(checks), tuple(notes)
    return Result(spec, table.path, None, *found), planning


def _measure_leaders(
    planning: Planning, calibration: Calibration, top: int, others: list[Job]
) -> None:
    """Plan, measure what the leading layouts lack, and plan again, until they lack nothing."""
    while True:
        plans = planning.planner(calibration.rows).search(planning.space, top).plans
        jobs = calibration.lacking(chain(others, *(planning.jobs(each.layout) for each in plans)))
        if not jobs:
            return
        last = len(planning.space) == 1 or calibration.left_s < calibration.settings.budget_s / 10
        calibration.measure(jobs, 1.0 if last else _ROUND_SHARE)
        if calibration.left_s <= 0:
            return
