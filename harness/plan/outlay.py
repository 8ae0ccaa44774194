"""What a whole training run takes, in days and in money."""

from math import ceil
from typing import NamedTuple

from harness.graph.graph import Graph
from harness.plan.plan import Plan
from harness.spec.schema import Spec


class Estimate(NamedTuple):
    """With the 90 % interval of the step that it comes from."""

    value: float
    low: float
    high: float


class Outlay(NamedTuple):
    """Steps alone: no start-up, checkpoints, evaluation or failures."""

    steps: int | None
    days: Estimate | None
    device_hours: Estimate | None
    usd: Estimate | None
    usd_per_billion_tokens: Estimate | None


def steps_of(spec: Spec, graph: Graph) -> int | None:
    return ceil(spec.train.tokens / (graph.batch * graph.seq)) if spec.train.tokens else None


def outlay(spec: Spec, graph: Graph, plan: Plan) -> Outlay:
    """Each figure is None unless the spec has the `tokens` or the price that it needs."""

    def scaled(per_step_s: float) -> Estimate | None:
        figures = (per_step_s * each for each in (plan.step_s, *plan.step_s_range))
        return Estimate(*figures) if per_step_s else None

    steps, hours = steps_of(spec, graph), spec.mesh.devices / 3600
    count, usd = steps or 0, hours * (spec.mesh.usd_per_device_hour or 0)
    billion = 1e9 / (graph.batch * graph.seq)
    return Outlay(steps, *map(scaled, (count / 86400, count * hours, count * usd, billion * usd)))
