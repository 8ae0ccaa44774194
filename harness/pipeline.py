"""The stages in order, for the command line, the pytest plugin and Python alike."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from harness.costs.calibration import Calibration, Progress
from harness.costs.device import LOCAL, Device, device_of, is_local, named_device
from harness.costs.table import CostTable
from harness.errors import suggest
from harness.graph.build import build_graph, padded_graph
from harness.graph.fusion import check_calls_interpreted
from harness.graph.graph import Graph
from harness.graph.sweeps import Point, sweep_points
from harness.measure.job import Job, jobs_of
from harness.measure.machine import machines, this_machine
from harness.measure.own_kernels import own_kernels
from harness.measure.record import CostKey, Measurement
from harness.ops.registry import builtin
from harness.plan.deciding import measure_deciding
from harness.plan.layout import Layout, layout_space
from harness.plan.planning import Planning
from harness.plan.program import shard
from harness.report.result import Planned, Result
from harness.shard.sharded import Sharded
from harness.spec.load import load_spec
from harness.spec.schema import Spec
from harness_kernels.check import Check, available

File = str | os.PathLike[str] | None
log = logging.getLogger("harness")
SURVEY = Path(__file__).with_name("measure") / "survey.toml"


def plan_layouts(
    spec: Spec,
    *,
    costs: File = None,
    device: str | None = None,
    top: int = 5,
    profile: bool = True,
    use: str | None = None,
) -> Result:
    """Plan from what is known. `device` replaces the mesh's, and `use` names a set's tag."""
    table, planning = CostTable(costs), planning_of(spec, device, profile)
    planned = _planned(planning, table, top, use)
    return Result(spec, table.path, planned, notes=planning.graph.warnings)


def calibrate(
    spec: Spec | None = None,
    *,
    costs: File = None,
    device: str | None = None,
    devices: str | None = None,
    tag: str = "",
    every_layout: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Measure what decides the spec's plan or, without a spec, survey this machine's device."""
    spec = spec or load_spec(SURVEY)
    planning = planning_of(spec, device) if spec.model else None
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
    return replace(result, planned=_planned(planning, table, top)) if planning else result


def validate(spec: Spec) -> tuple[Sharded | None, list[Point], Device]:
    """The graph as it is placed or, if `[plan]` narrows the layouts, under the first of them."""
    device, sharded = _target(spec, None), None
    if spec.model:
        graph = _graph(spec)
        layout = Layout(micro_batch=graph.batch)
        if spec.plan.model_fields_set & {"dp", "tp", "pp", "sp", "micro_batch"}:
            layout = layout_space(spec, graph)[0]
        sharded = shard(spec, padded_graph(spec, layout.tp) if layout.tp > 1 else graph, layout)
    return sharded, _points(spec), device


def benchmark_jobs(spec: Spec) -> list[Job]:
    """The sweeps' ops, and the winner's without a table: the same whatever a table holds."""
    jobs = list(_point_jobs(spec, _points(spec)))
    if spec.model:
        planning = planning_of(spec)
        jobs += planning.jobs(planning.rank({}, 1).plans[0].layout)
    return jobs


def planning_of(spec: Spec, device: str | None = None, profile: bool = True) -> Planning:
    target = _target(spec, device)
    return Planning(spec, _graph(spec), target, profile)


def _graph(spec: Spec) -> Graph:
    graph = build_graph(spec)
    for warning in graph.warnings:
        log.warning("warning: %s", warning)
    return graph


def _points(spec: Spec) -> list[Point]:
    known = [*builtin().rules, *spec.categories]
    for name in spec.calibrate.categories or ():
        if name not in known:
            cause = f"no category {name!r}."
            raise spec.error(("calibrate", "categories"), cause, suggest(name, known))
    return sweep_points(spec)


def _point_jobs(spec: Spec, points: Iterable[Point]) -> Iterator[Job]:
    own = [list(own_kernels(spec, index)) for index in range(len(spec.sweeps))]
    for point in points:
        instance = point.node.instance
        impls = ["eager", "compile", *["triton"] * bool(instance.call.op.kernel)]
        for impl, load in [*((each, None) for each in impls), *own[point.sweep]]:
            yield from jobs_of(instance, impl, load)


def _target(spec: Spec, name: str | None) -> Device:
    """This machine's device keeps the links of the mesh's."""
    own = None if is_local(spec.mesh.device) else named_device(spec, spec.mesh.device)
    if not is_local(name or spec.mesh.device):
        return named_device(spec, name or spec.mesh.device, typed=name is not None)
    here = device_of(this_machine())
    links = ("link_gb_per_s", "link_latency_us", "nic_gbps")
    return replace(here, **{key: getattr(own or here, key) for key in links})


def _planned(planning: Planning, table: CostTable, top: int, tag: str | None = None) -> Planned:
    sets, rows = table.known(planning.cluster.device.name, tag, planning.spec.mesh.fabric)
    ranking = planning.rank(rows, top)
    return Planned(
        planning.graph, ranking, planning.planner(rows).prices, tuple(sets), planning.assumed
    )


def _measured(
    spec: Spec,
    planning: Planning | None,
    table: CostTable,
    devices: str | None,
    progress: Progress | None,
    tag: str = "",
    every_layout: bool = False,
) -> Result:
    points, here, notes = _points(spec), machines(devices), list[str]()
    jobs, checks = list(_point_jobs(spec, points)), list[Check]()
    device = device_of(here[0]).name

    def note(text: str) -> None:
        notes.append(text)
        log.info(text)

    def known() -> dict[CostKey, Measurement]:
        assert planning
        return table.known(planning.cluster.device.name, None, spec.mesh.fabric)[1]

    if planning:  # before any time is spent: it raises if nothing fits
        elsewhere = planning.cluster.device.name != device
        first = planning.rank(known() if elsewhere else {}, 1).plans[0].layout
    if not here[0].gpu:
        note(f"No GPU was found, so ops are measured on the CPU ({here[0].name}).")
    if here[0].conditions:
        note(f"This is not a healthy {here[0].name}, so its times are filed under {device}.")
    if planning and elsewhere:
        note(
            f"The plan is for {planning.cluster.device.name} and uses no time from {device}: the "
            f"winner's ops are measured here and shown apart. --device {LOCAL} plans for {device}."
        )
    if planning and "triton" in spec.impls and (regions := planning.regions(first)):
        if not available():
            note("Triton is not installed, so the fused kernels were neither checked nor timed.")
        elif not here[0].gpu:
            calls = {step.node.op: step.instance.call for step in regions}
            checks = check_calls_interpreted(list(calls.values()))
            planning.refused |= {(each.kernel, "triton") for each in checks if not each.passed}

    with Calibration(spec, table, here, tag, progress) as calibration:
        if planning or spec.source.path == SURVEY:
            calibration.ensure_sustained()
        if planning is None or elsewhere:
            calibration.ensure(jobs + (planning.jobs(first) if planning else []))
        else:
            calibration.ensure(jobs, 0.5)
            # Its own set's times, even if another was newer, and that other's collectives.
            links = {key: row for key, row in known().items() if row.shape.kind == "collective"}
            measure_deciding(planning, calibration, lambda: links | calibration.rows)
        if planning and every_layout:
            fitting = planning.planner(known()).bounds(planning.space)
            layouts = dict.fromkeys(layout.local for _, layout in fitting)
            calibration.ensure(job for layout in layouts for job in planning.jobs(layout))
        measured = calibration.summary()
    notes += planning.graph.warnings if planning else ()
    return Result(spec, table.path, None, measured, tuple(points), tuple(checks), tuple(notes))
