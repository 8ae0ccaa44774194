"""From a spec to its graph and its plans, without measuring."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from harness.api.meshes import over_meshes
from harness.api.sharing import SharedPrograms, graph_on
from harness.costs.device import Device, device_of, is_local, named_device
from harness.costs.roofline import Cluster
from harness.costs.table import CostTable
from harness.errors import InputError, suggest
from harness.graph.build import padded_graph
from harness.graph.family import UNCUT
from harness.graph.graph import Graph
from harness.graph.sweeps import Point, sweep_points
from harness.graph.swept_ops import SweptOp, swept_ops
from harness.layout.layout import Layout
from harness.layout.mesh import cuts_of, shard
from harness.measure.machine import this_machine
from harness.measure.own_kernels import own_kernels
from harness.measure.record import Machine
from harness.ops.registry import builtin
from harness.report.result import Planned, Result
from harness.search.answers import Answers, Questions
from harness.search.common_trainers import trainer_support
from harness.search.kernel_gains import kernel_gains
from harness.search.planning import Planning, planning_for
from harness.search.recipes import check_recipes
from harness.search.trainer_limits import trainer_space
from harness.shard.sharded import Sharded
from harness.simulate.plan import Solved
from harness.spec.knobs import Affects, knobs_affecting
from harness.spec.load import SpecLike, as_spec
from harness.spec.mesh_lists import PRICE
from harness.spec.schema import Spec

File = str | os.PathLike[str] | None
log = logging.getLogger("harness")
_SHAPING_KNOBS = knobs_affecting(Affects.SHARDING | Affects.GROUPS | Affects.MICRO_BATCH)


def plan_layouts(
    spec: SpecLike,
    *,
    costs: File = None,
    device: str | None = None,
    top: int = 5,
    profile: bool = True,
    use: str | None = None,
    export: str | None = None,
    why: Sequence[str] = (),
) -> Result:
    """Rank the spec's layouts from the cost table and the cost model, without measuring.

    `device` replaces the mesh's, and `use` is the tag of the measurements to use. `export` and
    `why` are as on the command line.
    """
    spec, table, questions = as_spec(spec), CostTable(costs), Questions(export, why)
    check_top(top)
    shared = SharedPrograms()

    def plan_mesh(spec: Spec) -> Result:
        planning = planning_of(spec, device, profile, shared=shared)
        if any(sweep.impls for sweep in spec.sweeps):
            planning = with_sweeps(planning, kernels_required=False)
        questions.check(planning)
        planned = planned_from(planning, table, top, use, questions)
        return Result(spec, table.path, planned, notes=planning.graph.warnings)

    result = over_meshes(spec, table.path, plan_mesh)
    return result.with_options(top, profile, device=device, use=use, export=export, why=why)


def check_top(top: int) -> None:
    if top < 1:
        raise InputError(f"top is {top}.\n  Ask for at least one plan.")


def validate(spec: Spec, name: str | None = None) -> tuple[Sharded | None, list[Point], Device]:
    """Check a spec, and return its sharded graph, its sweep points and its device.

    The graph is sharded as it is placed or, if `[plan]` narrows the layouts, by the first of them.
    """
    device, sharded, graph = target_of(spec, name), None, None
    if spec.model:
        spec, graph = graph_on(spec, device)
        if not is_local(name or spec.mesh.device):
            check_recipes(spec, device)
        layout = Layout(micro_batch=graph.batch)
        if spec.plan.model_fields_set.intersection(_SHAPING_KNOBS):
            layout = next(iter(trainer_space(spec, graph, Cluster.of(spec.mesh, device))), layout)
        cuts = cuts_of(graph, layout)
        padded = graph if cuts == UNCUT else padded_graph(spec, cuts, graph.captured)
        sharded = shard(spec, replace(padded, assumed=graph.assumed), layout)
    list(own_kernels(spec, swept := sweeps_of(spec, graph)))
    return sharded, sweep_points(spec, swept), device


def planning_of(
    spec: Spec,
    device: str | None = None,
    profile: bool = True,
    local: Machine | None = None,
    shared: SharedPrograms | None = None,
) -> Planning:
    """The spec's planning problem on its first mesh.

    `local` is the machine that the device "local" stands for, if the caller has already looked.
    `shared` holds the graphs and programs of the spec's other meshes.
    """
    target = target_of(spec, device, local)
    if len(spec.meshes) > 1:
        log.info("Of the spec's meshes, this uses the first, %r.", spec.mesh.name)
    programs = (shared or SharedPrograms()).get(spec, target)
    return planning_for(programs.spec, programs.graph, target, profile, programs)


def with_sweeps(planning: Planning, kernels_required: bool = True) -> Planning:
    """The planning problem with the spec's sweeps, whose kernels may stand in for its ops."""
    swept = tuple(sweeps_of(planning.spec, planning.graph))
    kernels = tuple(own_kernels(planning.spec, swept, kernels_required))
    return replace(planning, swept=swept, own_kernels=kernels)


def points_of(spec: Spec) -> list[Point]:
    """The points of those sweeps that need neither the model nor the user's code."""
    return sweep_points(spec, sweeps_of(spec, loads_code=False))


def sweeps_of(spec: Spec, graph: Graph | None = None, loads_code: bool = True) -> list[SweptOp]:
    """The op of each of the spec's sweeps. Raises if `calibrate.categories` has an unknown name."""
    known = [*builtin().rules, *spec.categories]
    for name in spec.calibrate.categories or ():
        if name not in known:
            cause = f"no category {name!r}."
            raise spec.error(("calibrate", "categories"), cause, suggest(name, known))
    return swept_ops(spec, graph, loads_code)


def target_of(spec: Spec, name: str | None = None, local: Machine | None = None) -> Device:
    """The device to plan for: `name`, or else the mesh's. A local one keeps the mesh's links."""
    if name and not is_local(name) and spec.mesh_origins[0].items.keys() & ("device", PRICE):
        raise InputError(
            f"--device {name}: the spec lists its devices, or gives their prices by name.\n"
            f"  Use --set mesh.device={name}, which also picks that device's price."
        )
    mesh_device = None if is_local(spec.mesh.device) else named_device(spec, spec.mesh.device)
    if not is_local(name or spec.mesh.device):
        return named_device(spec, name or spec.mesh.device, typed=name is not None)
    local_device = device_of(local or this_machine())
    links = ("link_gb_per_s", "link_latency_us", "nic_gbps")
    return replace(
        local_device, **{key: getattr(mesh_device or local_device, key) for key in links}
    )


def planned_from(
    planning: Planning,
    table: CostTable,
    top: int,
    tag: str | None = None,
    questions: Questions | None = None,
    settled: Solved | None = None,
) -> Planned:
    """Rank the layouts with the table's measurements, and answer any `--export` and `--why`.

    `settled` is a per-op sharding that has been measured, and is kept if it fits.
    """
    sets, rows = table.known(planning.cluster.device.name, tag, planning.spec.mesh.fabric)
    ranking, planner = planning.rank(rows, top, settled), planning.planner(rows)
    asked = questions or Questions()
    answers = Answers(planning, planner, ranking)
    if answers.best is not answers.first and planning.spec.kernels != "eager":
        ranking = replace(ranking, fusions=planner.fusions(answers.best.layout))
    corrected = {"correction": "from predict --fit"} if planner.conditions.corrected else {}
    return Planned(
        planning.graph,
        ranking,
        planner.cost_model,
        tuple(sets),
        planning.assumed | corrected,
        answers,
        answers.export(asked.export) if asked.export else None,
        tuple(map(answers.why, asked.why)),
        support=trainer_support(planning, planner, answers.best),
        tie=answers.tie,
        settings=planning.settings,
        own_kernels=kernel_gains(planner, planning.space, answers.best, answers.first),
    )
