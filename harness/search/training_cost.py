"""What a whole training run takes, in days and in money."""

from typing import Literal, NamedTuple, Protocol

from harness.graph.graph import Graph
from harness.simulate.throughput import days_and_usd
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

    def scaled(figure: float | None) -> Interval | None:
        """A figure that is in proportion to the step's time, with its interval."""
        low, high = (step_s / plan.step_s for step_s in plan.step_s_range)
        return Interval(figure, figure * low, figure * high) if figure else None

    tokens, device_hours = graph.batch * graph.seq, spec.mesh.devices * plan.step_s / 3600
    steps, deadline_days = spec.train.steps(tokens), spec.train.deadline_days
    days, usd = map(scaled, days_and_usd(spec, graph, plan.step_s))
    step_usd = device_hours * (spec.mesh.usd_per_device_hour or 0)
    return TrainingCost(
        steps,
        days=days,
        device_hours=scaled((steps or 0) * device_hours),
        usd=usd,
        usd_per_billion_tokens=scaled(step_usd * 1e9 / tokens),
        in_time=_in_time(days, deadline_days) if days and deadline_days else None,
    )


def _in_time(days: Interval, deadline_days: float) -> InTime:
    if days.value <= deadline_days:
        return "yes" if days.high <= deadline_days else "probably"
    return "unlikely" if days.low <= deadline_days else "no"
