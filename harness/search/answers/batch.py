"""Global batches near the spec's that divide better between the devices."""

from math import gcd
from typing import NamedTuple

from harness.errors import InputError
from harness.graph.graph import Graph
from harness.layout.space import divisors
from harness.search.planning import Planning
from harness.search.search import Planner
from harness.search.variant import variant
from harness.simulate.plan import Plan

NEAR = 0.125  # as a share of the batch
MUCH_BETTER = 1.1  # times the tokens a second
_MOST_TRIED = 3


class BetterBatch(NamedTuple):
    batch: int
    plan: Plan


def nearby_batches(graph: Graph, devices: int) -> list[int]:
    """Those that allow a larger dp than any nearer one does, nearest first."""
    batch = graph.batch
    if not graph.sizes:  # the batch is a size of the user's own tensors
        return []
    multiples = {dp * (batch // dp + up) for dp in divisors(devices) for up in (0, 1)}
    found = [batch]
    for each in sorted(multiples, key=lambda each: (abs(each - batch), each)):
        if abs(each - batch) <= NEAR * batch and gcd(each, devices) > gcd(found[-1], devices):
            found.append(each)
    return found[1:]


def better_batches(planning: Planning, planner: Planner, best: Plan) -> tuple[BetterBatch, ...]:
    """The nearest that plans much better and then, if it is better still, the most divisible."""

    def planned(batch: int) -> BetterBatch | None:
        most_s = batch * planning.graph.seq / (best.tokens_per_s * MUCH_BETTER)
        try:
            other, its_planner = variant(planning, planner, global_batch=batch)
            plan = its_planner.fastest(other.space, most_s)
        except InputError:  # the pins do not divide it
            return None
        return BetterBatch(batch, plan) if plan else None

    *nearer, furthest = nearby_batches(planning.graph, planning.cluster.devices) or [0]
    if not (last := furthest and planned(furthest)):
        return ()
    tried = map(planned, nearer[:_MOST_TRIED])
    if not (first := next(filter(None, tried), None)):
        return (last,)
    return (first, last) if last.plan.tokens_per_s > 1.02 * first.plan.tokens_per_s else (first,)
