"""A spec's planning problem: its cluster, its space of layouts, and what it left to defaults."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import isclose
from typing import Any

from harness.costs.cost_model import CannotRun, CostModel
from harness.costs.device import Device
from harness.costs.roofline import Cluster
from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.layout.pins import layout_space
from harness.measure.job import Job, jobs_of
from harness.measure.record import DIFFERS, CostKey, Measurement
from harness.measure.replay import recipe_of
from harness.ops.registry import FUSED
from harness.program.program import Programs
from harness.search.per_op.meshes import wanted
from harness.search.per_op.search import solve_per_op
from harness.search.recipes import check_recipes
from harness.search.search import Layouts, Planner, rank
from harness.search.shortfall import no_plan
from harness.shard.sharded import Compute
from harness.simulate.plan import Plan, Ranking, Solved
from harness.spec.schema import Spec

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
    ),
    "mesh": ("device",),
    "plan": ("headroom",),
}


class Planning:
    def __init__(self, spec: Spec, graph: Graph, device: Device, profile: bool = True) -> None:
        self.spec, self.graph, self.profile = spec, graph, profile
        self.cluster = Cluster.of(spec.mesh, device)
        if spec.train.attention == "flash3" and device.architecture not in ("hopper", ""):
            cause = f"flash3 runs only on Hopper GPUs, and the plan is for {device.name}."
            raise spec.error(("train", "attention"), cause, 'Use "flash2" or "cudnn".')
        check_recipes(spec, device)
        self.programs = Programs(spec, graph, device.gpu)
        if spec.kernels == "triton" and not device.gpu:
            cause = f"Triton kernels need a GPU, and the plan is for {device.name}."
            raise spec.error(("train", "kernels"), cause, 'Use "eager", or plan for a GPU.')
        offered = ["triton"] * device.gpu + ["compile"] * ("compile" in spec.impls)
        self.impls = [
            each for each in ([spec.kernels] if spec.kernels else offered) if each != "eager"
        ]
        self.refused: set[tuple[str, str]] = set()
        self.as_timed = False  # see `CostModel`
        self.per_op = wanted(spec, graph)
        self.settled = False  # the solver's last answer has been measured, and is to be kept
        self.leader: Layout | None = None  # that answer, if it beat the named layouts
        self.solve_s = 0.0
        self._solved: tuple[Planner, Solved] | None = None
        self._last: Planner | None = None  # which remembers much of its search
        self._jobs: dict[Layout, list[tuple[float, Job]]] = {}

    @cached_property
    def space(self) -> Layouts:
        """The named layouts. Per-op sharding can do without a batch that the devices divide."""
        graph, pins = self.graph, self.spec.plan
        named = graph.placed or graph.tp_divides or pins.dp or pins.tp or pins.micro_batch
        if self.per_op and not named and graph.batch % self.cluster.devices:
            return []
        return layout_space(self.spec, graph, self.cluster)

    def planner(self, rows: Mapping[CostKey, Measurement]) -> Planner:
        wrong = (row for row in rows.values() if row.note.startswith(DIFFERS))
        refused = self.refused | {(row.op.removeprefix(FUSED), row.key.impl) for row in wrong}
        if not self._last or (self._last.prices.rows, self._last.refused) != (rows, refused):
            prices = CostModel(self.cluster, rows, self.profile, self.as_timed)
            self._last = Planner(self.programs, prices, self.impls, refused)
        return self._last

    def rank(self, rows: Mapping[CostKey, Measurement], top: int) -> Ranking:
        """The fastest layouts that fit, or an error that says why none does."""
        planner = self.planner(rows)
        ranking = planner.search(self.space, top)
        if solved := self.solved(planner, ranking.plans[:1]):
            ranking = self._with(ranking, solved, planner, top)
        if ranking.plans:
            return ranking
        if not self.space and not (solved and solved.smallest):
            layout_space(self.spec, self.graph, self.cluster)  # which says why it has none
            cause = f"per-op sharding gave no plan: {solved.reason if solved else 'it is off'}."
            remedy = "Raise per_op_time_s, or leave more of [plan] open."
            raise self.spec.error(("plan", "per_op"), cause, remedy)
        smallest = [solved.smallest.layout] if solved and solved.smallest else []
        raise no_plan(planner, self.space or smallest)

    def solved(self, planner: Planner, named: Sequence[Plan]) -> Solved | None:
        """The per-op sharding at this planner's prices. `named` holds the best layout, if any."""
        if not self.per_op:
            return None
        if self._solved and self._solved[0] is planner:
            return self._solved[1]
        if self._solved and self.settled and (plan := self._solved[1].plan):
            with suppress(CannotRun):
                if planner.fits(plan.layout):
                    return replace(self._solved[1], plan=planner.plan(plan.layout))
        solved = solve_per_op(planner, next(iter(named), None))
        self._solved, self.solve_s, self.leader = (planner, solved), solved.seconds, None
        if (plan := solved.plan) and all(plan.step_s < each.step_s for each in named):
            self.leader = plan.layout
        return solved

    def _with(self, ranking: Ranking, solved: Solved, planner: Planner, top: int) -> Ranking:
        """A sharding that is no different from a named layout is not listed a second time."""
        ranking, plan = replace(ranking, solved=solved), solved.plan
        if not plan or any(isclose(plan.step_s, e.step_s, rel_tol=5e-4) for e in ranking.plans):
            return ranking
        plans = tuple(sorted([*ranking.plans, plan], key=rank)[:top])
        if plans[0] is plan and self.spec.kernels != "eager":
            ranking = replace(ranking, fusions=planner.fusions(plan.layout))
        return replace(ranking, plans=plans, searched=ranking.searched + 1)

    def regions(self, layout: Layout) -> list[Compute]:
        if self.spec.kernels == "eager":
            return []
        return [step for step in self.programs.sharded(layout, None).computes if step.node.replaces]

    def counted_jobs(self, layout: Layout) -> list[tuple[float, Job]]:
        """All that decides this layout's time: its eager ops, and the kernels that rival them."""
        if layout.local not in self._jobs:
            program = self.programs.get(layout)
            self._jobs[layout.local] = found = list(program.counted_jobs())
            eager = {node.name: node for node in program.graph.nodes}
            for step in self.regions(layout) if self.impls else ():
                recipe = recipe_of(step, eager)
                jobs = (
                    job for impl in ("eager", *self.impls) for job in jobs_of(step.instance, impl)
                )
                found += ((step.node.count, replace(job, recipe=recipe)) for job in jobs)
        return self._jobs[layout.local]

    def jobs(self, layout: Layout) -> list[Job]:
        return [job for _, job in self.counted_jobs(layout)]

    @property
    def assumed(self) -> dict[str, Any]:
        found = dict(self.graph.assumed)
        for name, keys in _DEFAULTED.items():
            table = getattr(self.spec, name)
            for key in keys:
                if key not in table.model_fields_set and getattr(table, key) is not None:
                    found[f"{name}.{key}"] = getattr(table, key)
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
        if mesh.devices > mesh.node_size and not mesh.inter_node_gbps:
            found["mesh.inter_node_gbps"] = self.cluster.inter_node_gbps
        return found
