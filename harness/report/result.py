"""All that a command found out, for the reports to show."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.costs.calibration import Measured
from harness.costs.cost_model import CostModel
from harness.costs.device import is_local, named_device
from harness.costs.table import MeasurementSet
from harness.graph.fusion.names import shown_name
from harness.graph.graph import Graph
from harness.graph.sweeps import Point
from harness.ops.registry import FUSED
from harness.search.answers import Answers
from harness.search.answers.alternatives import Alternative
from harness.search.answers.batch import BetterBatch
from harness.search.answers.export import Export
from harness.search.common_trainers import Support
from harness.search.kernel_gains import KernelGains
from harness.search.ties import Tie
from harness.search.training_cost import TrainingCost, training_cost
from harness.simulate.plan import Plan, Ranking
from harness.spec.schema import Spec
from harness_kernels.check import Check


@dataclass(frozen=True)
class Explanation:
    """Why the winner wins, and what else could be run. `harness.api.reporting` searches for it."""

    alternatives: tuple[Alternative, ...]  # the runner-up, and the layouts most people try first
    frontier: tuple[Plan, ...]  # step time against memory, least memory first
    better_batches: tuple[BetterBatch, ...]
    launch: Export | None  # the trainer's config that a report shows


@dataclass(frozen=True)
class Planned:
    """The ranked plans for one mesh, and what they were estimated from."""

    graph: Graph
    ranking: Ranking
    cost_model: CostModel
    sets: tuple[MeasurementSet, ...]  # the planned device's measurements that were used
    assumed: Mapping[str, Any]
    # For Python callers. Reading an answer starts a search, so the views read `explanation`.
    answers: Answers = field(repr=False, compare=False)
    export: Export | None = None
    asked: tuple[Alternative, ...] = ()  # the layouts that the user named with --why
    explanation: Explanation | None = None  # None unless a report or --explain needs it
    support: Support | None = None  # None unless the job is on one node, with no framework
    own_kernels: KernelGains | None = None  # None unless a sweep has kernels of the user's
    tie: Tie = field(kw_only=True, repr=False)
    settings: Mapping[str, Any] = field(kw_only=True)  # see `Planning.settings`

    @property
    def best(self) -> Plan:
        """The recommended plan: the first, unless a simpler or roomier one ties with it."""
        return self.tie.recommended

    @property
    def tied(self) -> tuple[Plan, ...]:
        """The first plan and those that tie with it. Empty if none does."""
        return self.tie.plans if len(self.tie.plans) > 1 else ()

    def place(self, plan: Plan) -> int:
        """Its index in the ranking."""
        return [ranked.layout for ranked in self.ranking.plans].index(plan.layout)

    @property
    def lacks_trainer(self) -> bool:
        """Whether the winner is known to be a layout that no shipped trainer runs."""
        return bool(self.support and self.support.fastest is not self.best)


@dataclass(frozen=True)
class Result:
    """What `plan`, `calibrate` and `run` return."""

    spec: Spec
    costs: Path
    planned: Planned | None = None
    measured: Measured | None = None
    points: tuple[Point, ...] = field(default=(), repr=False)
    interpreted: tuple[Check, ...] = ()  # the kernels' checks in Triton's interpreter
    notes: tuple[str, ...] = ()
    meshes: tuple["Result", ...] = ()  # a result for each, if the spec has several meshes
    options: tuple[str, ...] = ()  # the command-line options that shaped it, besides --set
    failure: str | None = None  # why one of several meshes has no plan
    out_of_memory: bool = False  # whether that is because nothing fits
    # The keys of [train] without which this one of several meshes does not fit. `spec` has them.
    needs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def plans(self) -> tuple[Plan, ...]:
        """The leading plans, fastest first."""
        return self.planned.ranking.plans if self.planned else ()

    @property
    def recommended(self) -> Plan | None:
        """The one of `plans` that reports and exports follow."""
        return self.planned.best if self.planned else None

    @property
    def tied(self) -> tuple[Plan, ...]:
        """Those of `plans` that the estimate cannot tell apart. Empty if there is no tie."""
        return self.planned.tied if self.planned else ()

    @property
    def device(self) -> str:
        """The device that was planned for or, without a plan, measured."""
        if self.planned:
            return self.planned.cost_model.cluster.device.name
        if self.measured:
            return self.measured.device
        name = self.spec.mesh.device
        return name if is_local(name) else named_device(self.spec, name).name

    def plan_rows(self) -> list[dict[str, Any]]:
        """A flat row for each plan of each mesh, as `pandas.DataFrame` takes them."""
        from harness.report.data import plan_rows

        return plan_rows(self)

    def sweep_rows(self) -> list[dict[str, Any]]:
        """A flat row for each measured sweep point, pass and implementation."""
        from harness.report.data import sweep_rows

        return sweep_rows(self)

    def __repr__(self) -> str:
        mesh, facts = self.spec.mesh, []
        if self.meshes:
            planned = sum(bool(mesh.plans) for mesh in self.meshes)
            return f"<Result of {self.spec.name!r} on {len(self.meshes)} meshes, {planned} planned>"
        if self.measured:
            facts.append(f"{len(self.measured.rows):,} measurements on {self.measured.device}")
        if self.planned or self.failure:
            where = f"on {mesh.devices:,} × {self.device}"
            facts.append(
                f"recommends {self.recommended!r} {where}" if self.plans else f"no plan {where}"
            )
        return f"<Result of {self.spec.name!r}: {'; '.join(facts)}>"

    def with_options(self, top: int = 5, profile: bool = True, **others: object) -> "Result":
        """The result with the options that shaped it, as they are typed. A list is repeated."""
        given = {"top": None if top == 5 else top, "no_profile": not profile} | others
        flags = []
        for name, values in given.items():
            flag = f"--{name.replace('_', '-')}"
            for value in filter(None, values if isinstance(values, list | tuple) else [values]):
                flags.append(flag if value is True else f"{flag}={value}")
        return replace(self, options=tuple(flags))

    def shown(self, op: str) -> str:
        """An op's or a kernel's name as people know it, which for a fused region has no hash."""
        prefix = FUSED if op.startswith(FUSED) else ""
        return prefix + shown_name(op, self.planned.graph if self.planned else None)

    def training_cost(self, plan: Plan) -> TrainingCost:
        return training_cost(self.spec, plan.program.graph, plan)

    @property
    def failed_checks(self) -> list[str]:
        if self.meshes:
            return list(
                dict.fromkeys(check for mesh in self.meshes for check in mesh.failed_checks)
            )
        rows = self.measured.rows if self.measured else ()
        return [
            f"{self.shown(check.kernel)}: {check.detail}"
            for check in self.interpreted
            if not check.passed
        ] + [
            f"{row.shown_call}, {row.key.impl_name}, {row.key.direction}: {row.note}"
            for row in rows
            if row.status == "failed" and row.key.impl != "eager" and not row.falls_back
        ]
