"""What a whole training run takes, in days and in money."""

from typing import NamedTuple

from harness.graph.graph import Graph
from harness.simulate.plan import Plan
from harness.spec.schema import Spec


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


def training_cost(spec: Spec, graph: Graph, plan: Plan) -> TrainingCost:
    """The run's days and dollars. A figure is None if the spec lacks its `tokens` or price."""

    def scaled(per_step_s: float) -> Interval | None:
        figures = (per_step_s * step_s for step_s in (plan.step_s, *plan.step_s_range))
        return Interval(*figures) if per_step_s else None

    steps, device_hours_per_s = spec.train.steps(graph.batch * graph.seq), spec.mesh.devices / 3600
    step_count, usd_per_s = steps or 0, device_hours_per_s * (spec.mesh.usd_per_device_hour or 0)
    steps_per_billion = 1e9 / (graph.batch * graph.seq)
    return TrainingCost(
        steps,
        days=scaled(step_count / 86400),
        device_hours=scaled(step_count * device_hours_per_s),
        usd=scaled(step_count * usd_per_s),
        usd_per_billion_tokens=scaled(steps_per_billion * usd_per_s),
    )
