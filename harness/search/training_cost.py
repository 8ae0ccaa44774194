"""What a whole training run takes, in days and in money."""

from typing import NamedTuple

from harness.graph.graph import Graph
from harness.simulate.plan import Plan
from harness.spec.schema import Spec


class Interval(NamedTuple):
    """With the 90 % interval of the step that it comes from."""

    value: float
    low: float
    high: float


class TrainingCost(NamedTuple):
    """Steps alone: no start-up, checkpoints, evaluation or failures."""

    steps: int | None
    days: Interval | None
    device_hours: Interval | None
    usd: Interval | None
    usd_per_billion_tokens: Interval | None


def training_cost(spec: Spec, graph: Graph, plan: Plan) -> TrainingCost:
    """Each figure is None unless the spec has the `tokens` or the price that it needs."""

    def scaled(per_step_s: float) -> Interval | None:
        figures = (per_step_s * each for each in (plan.step_s, *plan.step_s_range))
        return Interval(*figures) if per_step_s else None

    steps, hours = spec.train.steps(graph.batch * graph.seq), spec.mesh.devices / 3600
    count, usd = steps or 0, hours * (spec.mesh.usd_per_device_hour or 0)
    billion = 1e9 / (graph.batch * graph.seq)
    return TrainingCost(
        steps, *map(scaled, (count / 86400, count * hours, count * usd, billion * usd))
    )
