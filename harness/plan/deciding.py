"""Measure only what decides: plan, measure what the leaders are least sure of, and plan again."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import exp, hypot, inf

from harness.costs.calibration import Calibration
from harness.costs.model.fit import Z90
from harness.costs.prices import CannotRun
from harness.measure.job import Job
from harness.measure.pool import budget_shares
from harness.measure.record import CostKey, Measurement
from harness.plan.layout import Layout
from harness.plan.plan import Plan
from harness.plan.planning import Planning
from harness.plan.search import Planner, grids_of

ROUND = 16  # measurements between two plans
TIE = 0.005  # a layout that could win by no more than this is not worth measuring
NEGLIGIBLE = 0.002  # nor is an op whose doubt is no more than this share of a step
_PREFERENCE = 4  # how steeply likelier winners go first
_HURRY = 0.4  # with this share of the budget left, only the winner is measured
_FIRST_ROUND = 0.5  # of the budget, for a per-op sharding that leads before anything is measured
_LAST_ROUND = 0.7  # of the time left; the rest is for a layout that the new times bring forward

Rows = Mapping[CostKey, Measurement]
Lacks = Callable[[Job], bool]


def measure_deciding(planning: Planning, calibration: Calibration, links: Rows) -> None:
    """Ends when the winner is measured whole and no rival could overtake it, or out of time."""
    if planning.leader:
        calibration.ensure(planning.jobs(planning.leader), _FIRST_ROUND if planning.space else 1.0)
    _measure_named(planning, calibration, links)
    while planning.per_op and calibration.left_s > planning.solve_s:
        planner = planning.planner({**links, **calibration.rows})
        named = planner.best(planning.space, 1)
        if not ((solved := planning.solved(planner, named)) and solved.plan):
            break
        own = planning.jobs(solved.plan.layout)
        hopeless = named and solved.plan.step_s_range[0] > named[0].step_s
        if hopeless or not any(map(calibration.lacks, own)):
            break
        calibration.ensure(own)
        _measure_named(planning, calibration, links)
    planning.settled = True


def _measure_named(planning: Planning, calibration: Calibration, links: Rows) -> None:
    alone = len({layout.local for layout in grids_of(planning.space)}) == 1
    alone = alone and not planning.per_op
    while True:
        planner = planning.planner({**links, **calibration.rows})
        if not (plans := planner.best(planning.space, 1)):
            return
        own = planning.jobs(plans[0].layout)
        lacking = _distinct(filter(calibration.lacks, own))
        hurried = alone or calibration.left_s < calibration.spec.calibrate.budget_s * _HURRY
        if not hurried and (urgent := _urgent(planning, planner, plans[0], calibration.lacks)):
            # A round gets its jobs' part of the time, were the winner and one rival still to do.
            ahead = _shares(lacking) + _shares(_distinct(own))
            calibration.measure(urgent, _shares(urgent) / (_shares(urgent) + ahead))
            continue
        calibration.ensure(own, 1.0 if alone else _LAST_ROUND)
        if not lacking or calibration.left_s <= 0:
            return


def _urgent(planning: Planning, planner: Planner, winner: Plan, lacks: Lacks) -> list[Job]:
    """The most doubtful ops of the winner, and of the layouts that could still overtake it."""
    weights: dict[CostKey, tuple[float, Job]] = {}
    for floor_s, alike in planner.floors(planning.space):
        doubts = _doubts(planning, planner, alike[0], floor_s, lacks)
        if not any(share > NEGLIGIBLE for share, _ in doubts.values()):
            continue
        # Ops err apart, but ops that were priced by one model also err together.
        shares = [share for share, _ in doubts.values()]
        luck = exp(-Z90 * (hypot(*shares) + sum(shares)) / 2)
        step_s = winner.step_s
        if alike[0].local != winner.layout.local:
            needed_s = winner.step_s * (1 - TIE)
            rivals = planner.candidates(planning.space, alike) if floor_s * luck < needed_s else ()
            step_s = next((bound_s for bound_s, _ in rivals), inf)
            if step_s - floor_s * (1 - luck) >= needed_s:
                continue
        for key, (share, job) in doubts.items():
            weight = share * floor_s / step_s * (winner.step_s / step_s) ** _PREFERENCE
            if share * floor_s / step_s > NEGLIGIBLE and weight > weights.get(key, (0,))[0]:
                weights[key] = weight, job
    return [job for _, job in sorted(weights.values(), key=lambda each: -each[0])[:ROUND]]


def _doubts(
    planning: Planning, planner: Planner, layout: Layout, floor_s: float, lacks: Lacks
) -> dict[CostKey, tuple[float, Job]]:
    """For each op that is still to be measured, its uncertain time as a share of `floor_s`."""
    runs = layout.micro_batches(planning.graph) / layout.pp
    found: dict[CostKey, tuple[float, Job]] = {}
    for count, job in planning.counted_jobs(layout):
        with suppress(CannotRun):  # a rival kernel, which the layout does without
            if lacks(job) and (price := planner.prices.op(job)):
                share = count * runs * price.time_us * price.uncertainty / 1e6 / floor_s
                found[job.key] = found.get(job.key, (0,))[0] + share, job
    return found


def _distinct(jobs: Iterable[Job]) -> list[Job]:
    return list({job.key: job for job in jobs}.values())


def _shares(jobs: Iterable[Job]) -> int:
    return sum(map(budget_shares, jobs))
