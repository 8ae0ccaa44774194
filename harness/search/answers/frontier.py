"""Time against memory: the fastest layout under each of several limits."""

from harness.search.search import Layouts, Planner
from harness.simulate.plan import Plan

MOST_POINTS = 4  # below the winner
_STEP = 0.8  # each limit is this share of the last plan's peak
_TOO_SLOW = 1.3  # times the winner's step
_LARGER_DEVICE = 2  # times the limit


def frontier(planner: Planner, space: Layouts, best: Plan) -> tuple[Plan, ...]:
    """Least memory first. No layout beats any of these in both time and memory.

    The last does not fit, if more memory would buy a faster step.
    """
    plans = [best]
    while len(plans) <= MOST_POINTS:
        smaller = _STEP * plans[0].memory.total
        if not (plan := planner.fastest(space, _TOO_SLOW * best.step_s, limit_bytes=smaller)):
            break
        plans.insert(0, plan)
    larger = _LARGER_DEVICE * planner.limit_bytes
    faster = planner.fastest(space, 0.99 * best.step_s, limit_bytes=larger)
    return (*plans, faster) if faster else tuple(plans)
