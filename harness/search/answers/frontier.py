"""Time against memory: the fastest layout under each of several limits."""

from harness.search.search import Layouts, Planner
from harness.simulate.plan import Plan

MOST_POINTS = 4  # with less memory than the winner
_SHRINK = 0.8  # each limit is this share of the last plan's peak
_TOO_SLOW = 1.3  # times the winner's step
_LARGER_DEVICE = 2  # times the memory limit


def frontier(planner: Planner, space: Layouts, best: Plan) -> tuple[Plan, ...]:
    """Plans that no layout beats in both time and memory, least memory first.

    If more memory would buy a faster step, the last is that plan, which does not fit.
    """
    plans = [best]
    while len(plans) <= MOST_POINTS:
        smaller = _SHRINK * plans[0].memory.total
        if not (plan := planner.fastest(space, _TOO_SLOW * best.step_s, limit_bytes=smaller)):
            break
        plans.insert(0, plan)
    larger = _LARGER_DEVICE * planner.limit_bytes
    faster = planner.fastest(space, 0.99 * best.step_s, limit_bytes=larger)
    return (*plans, faster) if faster else tuple(plans)
