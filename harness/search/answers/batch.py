"""Global batches near the spec's that divide better between the devices."""

from math import gcd
from typing import NamedTuple

from harness.errors import InputError
from harness.graph.graph import Graph
from harness.layout.space import divisors
from harness.search.planning import Planning
from harness.search.replanning import with_train_settings
from harness.search.search import Planner
from harness.simulate.plan import Plan

NEAR = 0.125  # how far another batch may be from the spec's, as a share of it
MUCH_BETTER = 1.1  # times the winner's tokens a second
_MOST_TRIED = 3


class BetterBatch(NamedTuple):
    batch: int
    plan: Plan


def nearby_batches(graph: Graph, devices: int) -> list[int]:
    """Global batches near the graph's that allow a larger dp than any nearer one, nearest first."""
    batch = graph.batch
    if not (
        graph.family or graph.sizes.get("any_batch")
    ):  # the batch is a size of the user's own tensors
        return []
    multiples = {dp * (batch // dp + up) for dp in divisors(devices) for up in (0, 1)}
    batches = [batch]
    for candidate in sorted(multiples, key=lambda candidate: (abs(candidate - batch), candidate)):
        if abs(candidate - batch) <= NEAR * batch and gcd(candidate, devices) > gcd(
            batches[-1], devices
        ):
            batches.append(candidate)
    return batches[1:]


def better_batches(planning: Planning, planner: Planner, best: Plan) -> tuple[BetterBatch, ...]:
    """Up to two global batches that train much faster than the spec's.

    The first is the nearest such batch. The second is the most divisible, if it is faster still.
    """

    def planned(batch: int) -> BetterBatch | None:
        most_s = batch * planning.graph.seq / (best.tokens_per_s * MUCH_BETTER)
        try:
            other_planning, other_planner = with_train_settings(
                planning, planner, global_batch=batch
            )
            plan = other_planner.fastest(other_planning.space, most_s)
        except InputError:  # the pinned degrees do not divide this batch
            return None
        return BetterBatch(batch, plan) if plan else None

    *nearer, furthest = nearby_batches(planning.graph, planning.cluster.devices) or [0]
    if not (last := furthest and planned(furthest)):
        return ()
    tried = map(planned, nearer[:_MOST_TRIED])
    if not (first := next(filter(None, tried), None)):
        return (last,)
    return (first, last) if last.plan.tokens_per_s > 1.02 * first.plan.tokens_per_s else (first,)
