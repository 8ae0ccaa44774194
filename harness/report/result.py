"""All that a command found out, for the reports to show."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.costs.calibration import Measured
from harness.costs.prices import Prices
from harness.costs.table import MeasurementSet
from harness.graph.graph import Graph
from harness.graph.sweeps import Point
from harness.plan.plan import Plan, Ranking
from harness.spec.schema import Spec
from harness_kernels.check import Check


@dataclass(frozen=True)
class Planned:
    graph: Graph
    ranking: Ranking
    prices: Prices
    sets: tuple[MeasurementSet, ...]  # those of the planned device that it used
    assumed: Mapping[str, Any]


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

    @property
    def plans(self) -> tuple[Plan, ...]:
        """Fastest first."""
        return self.planned.ranking.plans if self.planned else ()

    @property
    def failed_checks(self) -> list[str]:
        rows = self.measured.rows if self.measured else ()
        return [f"{each.kernel}: {each.detail}" for each in self.interpreted if not each.passed] + [
            f"{row.call}, {row.key.impl}, {row.key.direction}: {row.note}"
            for row in rows
            if row.status == "failed" and row.key.impl != "eager"
        ]
