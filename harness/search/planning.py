"""A spec's planning problem: its cluster, its space of layouts, and what it left to defaults."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isclose
from typing import Any
from weakref import WeakKeyDictionary

from harness.costs.cost_model import CannotRun, CostModel
from harness.costs.device import Device
from harness.costs.roofline import Cluster
from harness.graph.graph import Graph
from harness.graph.sweeps import Point
from harness.graph.swept_ops import SweptOp
from harness.layout.applying import is_applied_as_planned
from harness.layout.layout import Layout
from harness.measure.job import Job, jobs_of
from harness.measure.own_kernels import OwnKernel, sweep_jobs
from harness.measure.record import DIFFERS, CostKey, Measurement
from harness.measure.replay import recipe_of
from harness.ops.registry import FUSED
from harness.program.programs import Programs
from harness.search.per_op.meshes import wanted
from harness.search.per_op.search import solve_per_op
from harness.search.recipes import check_recipes
from harness.search.search import Layouts, Planner, time_then_memory
from harness.search.shortfall import no_plan
from harness.search.ties import Tie, tie_of
from harness.search.trainer_limits import trainer_space, with_trainer_warning
from harness.search.training_cost import training_cost
from harness.shard.sharded import Compute
from harness.simulate.own_kernels import places_of
from harness.simulate.plan import Plan, Ranking, Solved
from harness.spec.schema import Spec

_CLEARLY_SLOWER = 1.05  # about the error of a step's time on a cluster that has been measured
_LESS_MEASURED = 0.1  # of a step
_DEFAULTED = {
    "train": (
        "dtype",
        "optimizer",
        "overlap",
        "framework",
        "grad_dtype",
        "attention",
        "loss",
        "offload",
        "optimizer_state",
        "fused_optimizer",
    ),
    "mesh": ("device",),
    "plan": ("headroom",),
}


def planning_for(
    spec: Spec, graph: Graph, device: Device, profile: bool = True, programs: Programs | None = None
) -> "Planning":
    """Raises if the device cannot run the spec. `programs` may be those of another mesh."""
    if spec.train.attention == "flash3" and device.architecture not in ("hopper", ""):
        cause = f"flash3 runs only on Hopper GPUs, and the plan is for {device.name}."
        raise spec.error(("train", "attention"), cause, 'Use "flash2" or "cudnn".')
    check_recipes(spec, device)
    if spec.kernels == "triton" and not device.gpu:
        cause = f"Triton kernels need a GPU, and the plan is for {device.name}."
        raise spec.error(("train", "kernels"), cause, 'Use "eager", or plan for a GPU.')
    offered = {"triton": device.gpu, "compile": "compile" in spec.impls}
    impls = [spec.kernels] if spec.kernels else [impl for impl, can in offered.items() if can]
    programs = programs or Programs(spec, graph, device.gpu)
    fused = tuple(impl for impl in impls if impl != "eager")
    cluster = Cluster.of(spec.mesh, device)
    graph = with_trainer_warning(spec, graph)
    return Planning(spec, graph, cluster, programs, profile, fused)


@dataclass(frozen=True, eq=False)
class Planning:
    spec: Spec
    graph: Graph
    cluster: Cluster
    programs: Programs
    profile: bool  # whether the device's shipped profile is used
    impls: tuple[str, ...]  # that a fused kernel may run as
    refused: frozenset[tuple[str, str]] = frozenset()  # kernels and impls that failed a check
    as_timed: bool = False  # see `CostModel`
    swept: tuple[SweptOp, ...] = ()  # the op of each of the spec's sweeps
    own_kernels: tuple[OwnKernel, ...] = ()  # those sweeps' kernels, which may stand in
    # Only caches follow. A planner remembers much of its search, so the last one is kept.
    _planners: list[Planner] = field(default_factory=list, init=False, repr=False)
    _solved: WeakKeyDictionary[Planner, Solved] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )
    _jobs: dict[object, list[tuple[float, Job]]] = field(
        default_factory=dict, init=False, repr=False
    )

    @cached_property
    def per_op(self) -> bool:
        return wanted(self.spec, self.graph)

    @cached_property
    def space(self) -> Layouts:
        """The named layouts. Per-op sharding can do without a batch that the devices divide."""
        graph, pins = self.graph, self.spec.plan
        named = graph.placed or graph.has_layouts or pins.dp or pins.tp or pins.micro_batch
        if self.per_op and not named and graph.batch % self.cluster.devices:
            return []
        return trainer_space(self.spec, graph, self.cluster)

    def planner(self, rows: Mapping[CostKey, Measurement]) -> Planner:
        wrong = (row for row in rows.values() if row.note.startswith(DIFFERS))
        refused = self.refused | {(row.op.removeprefix(FUSED), row.key.impl) for row in wrong}
        if not any((p.cost_model.rows, p.refused) == (rows, refused) for p in self._planners):
            cost_model = CostModel(self.cluster, rows, self.profile, self.as_timed)
            kernels = self.impls, refused, self.own_kernels
            self._planners[:] = [Planner(self.programs, cost_model, *kernels)]
        return self._planners[0]

    def rank(
        self, rows: Mapping[CostKey, Measurement], top: int, settled: Solved | None = None
    ) -> Ranking:
        """The fastest layouts that fit, or an error that says why none does.

        A per-op sharding that has been measured is `settled`: if it fits, no other is sought.
        """
        planner = self.planner(rows)
        ranking = planner.search(self.space, top)
        if solved := self.solved(planner, ranking.plans[:1], settled):
            ranking = self._with(ranking, solved, planner, top)
        if ranking.plans:
            return self._applicable_first(ranking, planner, top)
        if not self.space and not (solved and solved.smallest):
            trainer_space(self.spec, self.graph, self.cluster)  # which says why it has none
            cause = f"per-op sharding gave no plan: {solved.reason if solved else 'it is off'}."
            remedy = "Raise per_op_time_s, or leave more of [plan] open."
            raise self.spec.error(("plan", "per_op"), cause, remedy)
        smallest = [solved.smallest.layout] if solved and solved.smallest else []
        raise no_plan(planner, self.space or smallest)

    def solved(
        self, planner: Planner, named: Sequence[Plan], settled: Solved | None = None
    ) -> Solved | None:
        """The per-op sharding at this planner's times. `named` holds the best layout, if any."""
        if not self.per_op:
            return None
        if planner not in self._solved:
            with suppress(CannotRun):
                if settled and settled.plan and planner.fits(layout := settled.plan.layout):
                    return replace(settled, plan=planner.plan(layout))
            self._solved[planner] = solve_per_op(planner, next(iter(named), None))
        return self._solved[planner]

    def _with(self, ranking: Ranking, solved: Solved, planner: Planner, top: int) -> Ranking:
        """A sharding that is no different from a named layout is not listed a second time."""
        ranking, plan = replace(ranking, solved=solved), solved.plan
        if not plan or any(isclose(plan.step_s, p.step_s, rel_tol=5e-4) for p in ranking.plans):
            return ranking
        plans = tuple(sorted([*ranking.plans, plan], key=time_then_memory)[:top])
        if plans[0] is plan and self.spec.kernels != "eager":
            ranking = replace(ranking, fusions=planner.fusions(plan.layout))
        return replace(ranking, plans=plans, searched=ranking.searched + 1)

    def _applicable_first(self, ranking: Ranking, planner: Planner, top: int) -> Ranking:
        """For a module, lead with a plan that `parallelize` runs, unless that is clearly slower."""
        best, applicable = ranking.plans[0], self._is_applicable
        if applicable(best.layout):
            return ranking
        if not (plan := planner.fastest(self.space, best.step_s * _CLEARLY_SLOWER, applicable)):
            return ranking
        kind = planner.kind(plan.layout)
        others = (other for other in ranking.plans if planner.kind(other.layout) != kind)
        fusions = planner.fusions(plan.layout) if self.spec.kernels != "eager" else ()
        return replace(ranking, plans=(plan, *others)[:top], fusions=fusions)

    def _is_applicable(self, layout: Layout) -> bool:
        """False only for a layout of a module, with no trainer, that `parallelize` cannot apply."""
        model = self.spec.model
        if not (model and model.module) or self.spec.train.framework != "other":
            return True
        return is_applied_as_planned(self.graph, bool(self.impls), layout)

    def tie(self, ranking: Ranking) -> Tie:
        """The ranked plans that tie with the first, and the one to recommend."""
        first = ranking.plans[0]
        in_time = training_cost(self.spec, self.graph, first).in_time

        def loses_nothing(plan: Plan) -> bool:
            """No deadline, measurement or use of `parallelize` is given up for simplicity."""
            return (
                training_cost(self.spec, self.graph, plan).in_time == in_time
                and plan.provenance["measured"] >= first.provenance["measured"] - _LESS_MEASURED
                and self._is_applicable(plan.layout) >= self._is_applicable(first.layout)
            )

        cluster = self.cluster
        return tie_of(ranking.plans, cluster.node_size, cluster.device.memory_bytes, loses_nothing)

    def regions(self, layout: Layout) -> list[Compute]:
        if self.spec.kernels == "eager":
            return []
        instructions = self.programs.all_fused(layout).sharded.computes
        return [instruction for instruction in instructions if instruction.node.replaces]

    def counted_jobs(self, layout: Layout) -> list[tuple[float, Job]]:
        """The layout's eager ops and the kernels that may replace them, each with its calls."""
        if layout.local_key not in self._jobs:
            eager = self.programs.get(layout)
            self._jobs[layout.local_key] = found = list(eager.counted_jobs())
            for instruction in self.regions(layout) if self.impls else ():
                recipe = recipe_of(instruction, eager.graph.nodes_by_name)
                jobs = (
                    job
                    for impl in ("eager", *self.impls)
                    for job in jobs_of(instruction.instance, impl)
                )
                found += ((instruction.node.count, replace(job, recipe=recipe)) for job in jobs)
            found += self.swept_jobs(layout)
        return self._jobs[layout.local_key]

    def swept_points(self, layout: Layout) -> Iterator[Point]:
        """The layout's calls of the ops that are swept at the model's shapes."""
        for swept in self.swept:
            name, is_region = swept.op.name, swept.region is not None
            places = swept.at_model_shapes and places_of(self.programs, layout, name, is_region)
            for place in places or ():
                for compute, instance in place.ops.instances():
                    values = {"dtype": self.spec.train.dtype}
                    node = replace(compute.node, op=swept.name, instance=instance)
                    yield Point(swept.sweep, values, node)

    def swept_jobs(self, layout: Layout) -> Iterator[tuple[float, Job]]:
        """Those calls in every implementation, each with its count."""
        for point in self.swept_points(layout):
            node, recipe = point.node, ""
            if node.replaces:
                computes = self.programs.all_fused(layout).sharded.computes
                region = next(compute for compute in computes if compute.node.name == node.name)
                recipe = recipe_of(region, self.programs.get(layout).graph.nodes_by_name)
            for job in sweep_jobs(self.spec, point.sweep, node.instance, self.own_kernels):
                if job.load or job.impl in ("eager", *self.spec.impls):
                    yield node.count, replace(job, recipe=recipe, is_swept=True)

    def jobs(self, layout: Layout) -> list[Job]:
        return [job for _, job in self.counted_jobs(layout)]

    @property
    def settings(self) -> dict[str, Any]:
        """How FP8, experts and launches run: those keys of `[train]` that bear on this job."""
        keys = ["fp8_recipe"] if self.spec.train.matmul_dtype else []
        keys += ("dispatcher", "ep_overlap", "routing") if self.graph.experts else ()
        if self.cluster.device.gpu and len(self.spec.framework.cuda_graphs) > 1:
            keys.append("cuda_graphs")
        return {key: getattr(self.spec.train, key) for key in keys}

    @property
    def assumed(self) -> dict[str, Any]:
        found = dict(self.graph.assumed)
        for name, keys in _DEFAULTED.items():
            table = getattr(self.spec, name)
            for key in keys:
                if key not in table.model_fields_set and getattr(table, key) is not None:
                    found[f"{name}.{key}"] = getattr(table, key)
        stated = self.spec.train.model_fields_set
        found |= {
            f"train.{key}": value for key, value in self.settings.items() if key not in stated
        }
        if not self.spec.train.kernels:
            fastest = "the fastest in each region" if self.impls else "eager"
            if self.impls and self.spec.framework.fuses is not None:
                fastest = f"as {self.spec.framework.name} fuses them"
            found["train.kernels"] = self.spec.kernels or fastest
        mesh = self.spec.mesh
        if mesh.devices > 1 and not mesh.devices_per_node:
            found["mesh.devices_per_node"] = mesh.node_size
        if mesh.topology in ("mesh2d", "torus2d") and not mesh.grid:
            found["mesh.grid"] = list(self.cluster.grid)
        if self.per_op and self.spec.plan.per_op is None:
            found["plan.per_op"] = True
        device = self.cluster.device
        if device.nvlink_domain and not mesh.nvlink_domain:
            found["mesh.nvlink_domain"] = device.nvlink_domain
        if mesh.devices > self.cluster.node_size and not mesh.inter_node_gbps:
            found["mesh.inter_node_gbps"] = mesh.network_gbps(device.nic_gbps)
        return found
