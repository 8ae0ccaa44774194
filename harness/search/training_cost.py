"""What a whole training run takes, in days and in money."""

from typing import Literal, NamedTuple, Protocol

from harness.graph.graph import Graph
from harness.spec.schema import Spec

# Whether a run meets its deadline: over its whole 90 % interval, at its estimate, only at the
# interval's short end, or not even there.
InTime = Literal["yes", "probably", "unlikely", "no"]


class Timed(Protocol):
    """A plan, or a run's prediction."""

    @property
    def step_s(self) -> float: ...
    @property
    def step_s_range(self) -> tuple[float, float]: ...


class Interval(NamedTuple):
    """A figure, with the 90 % interval that follows from that of the step time."""

    value: float
    low: float
    high: float


class TrainingCost(NamedTuple):
    """The cost of the training steps alone: no start-up, checkpoints, evaluation or failures."""

    steps: int | None
    days: Interval | None
    device_hours: Interval | None
    usd: Interval | None
    usd_per_billion_tokens: Interval | None
    in_time: InTime | None = None

    @property
    def meets_deadline(self) -> bool:
        """Whether the estimate is within the deadline, which its interval need not be."""
        return self.in_time in ("yes", "probably")


def training_cost(spec: Spec, graph: Graph, plan: Timed) -> TrainingCost:
    """The run's days and dollars. A figure is None if the spec lacks its `tokens` or price."""

    def scaled(per_step_s: float) -> Interval | None:
        figures = (per_step_s * step_s for step_s in (plan.step_s, *plan.step_s_range))
        return Interval(*figures) if per_step_s else None

    steps, device_hours_per_s = spec.train.steps(graph.batch * graph.seq), spec.mesh.devices / 3600
    step_count, usd_per_s = steps or 0, device_hours_per_s * (spec.mesh.usd_per_device_hour or 0)
    steps_per_billion = 1e9 / (graph.batch * graph.seq)
    days, deadline_days = scaled(step_count / 86400), spec.train.deadline_days
    return TrainingCost(
        steps,
        days=days,
        device_hours=scaled(step_count * device_hours_per_s),
        usd=scaled(step_count * usd_per_s),
        usd_per_billion_tokens=scaled(steps_per_billion * usd_per_s),
        in_time=_in_time(days, deadline_days) if days and deadline_days else None,
    )


def _in_time(days: Interval, deadline_days: float) -> InTime:
    if days.value <= deadline_days:
        return "yes" if days.high <= deadline_days else "probably"
    return "unlikely" if days.low <= deadline_days else "no"
