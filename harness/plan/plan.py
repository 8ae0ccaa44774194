"""The planner's results."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from harness.plan.kernels import Fusion
from harness.plan.layout import Layout
from harness.plan.memory import Memory
from harness.plan.program import Program


@dataclass(frozen=True)
class Plan:
    """A layout with its predicted step. Its parts add up to its totals."""

    layout: Layout
    step_s: float
    step_s_range: tuple[float, float]  # a 90 % interval
    mfu: float
    tokens_per_s: float
    provenance: Mapping[str, float]  # shares of the time, outside the bubble
    parts_s: Mapping[str, float]  # on the busiest stage
    stage_layers: tuple[int, ...]
    stage_memory: tuple[Memory, ...]
    program: Program = field(repr=False, compare=False)

    @property
    def memory(self) -> Memory:
        """Of the fullest stage."""
        return max(self.stage_memory, key=lambda each: each.total)

    @property
    def peak_gib(self) -> float:
        return self.memory.total / 2**30


@dataclass(frozen=True)
class Ranking:
    plans: tuple[Plan, ...]  # fastest first
    searched: int
    limit_bytes: float
    excluded: tuple[str, ...]  # why some layouts cannot run
    fusions: tuple[Fusion, ...]  # under the first plan
