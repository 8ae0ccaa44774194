"""Measure only what decides: plan, measure what the leaders are least sure of, and plan again."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import exp, hypot

from harness.costs.calibration import Calibration
from harness.costs.cost_model import CannotRun
from harness.costs.model.fit import Z90
from harness.layout.layout import Layout
from harness.measure.job import Job
from harness.measure.pool import budget_shares
from harness.measure.record import CostKey, Measurement
from harness.search.planning import Planning
from harness.search.search import Planner, grids_of
from harness.simulate.plan import Plan, Ranking, Solved

ROUND = 16  # measurements between two plans
TIE = 0.005  # a layout that could win by no more than this is not worth measuring
NEGLIGIBLE = 0.002  # nor is an op whose doubt is no more than this share of a step
_RIVALS = 12  # in doubt, that one search puts forward
_FURTHEST = 1.5  # times the winner's step: no slower layout is a rival
_STALE = 1.5  # once measuring has changed the best step by this factor, the rivals are sought again
_PREFERENCE = 4  # how steeply likelier winners go first
_HURRY = 0.4  # with this share of the budget left, only the winner is measured
_FIRST_ROUND = 0.5  # of the budget, for a per-op sharding that leads before anything is measured
_LAST_ROUND = 0.7  # of the time left; the rest is for a layout that the new times bring forward

Rows = Mapping[CostKey, Measurement]
Lacks = Callable[[Job], bool]
Doubts = dict[CostKey, tuple[float, Job]]  # ops still to be measured, with their uncertain seconds


def measure_deciding(
    planning: Planning, calibration: Calibration, links: Rows, unmeasured: Ranking
) -> Solved | None:
    """Ends when the winner is measured whole and no other could overtake it, or out of time.

    Gives the last per-op sharding that was found, which is the one to keep.
    """
    solved, first = unmeasured.solved, unmeasured.plans[0].layout
    if first.sharded:
        calibration.ensure(planning.jobs(first), _FIRST_ROUND if planning.space else 1.0)
    _measure_named(planning, calibration, links)
    while solved and calibration.left_s > solved.seconds:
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
    return solved


def _measure_named(planning: Planning, calibration: Calibration, links: Rows) -> None:
    """A search takes seconds, so between two the rounds price only the contenders of the first."""
    alone = len({layout.local_key for layout in grids_of(planning.space)}) == 1
    alone, lacks = alone and not planning.per_op, calibration.lacks

    def now() -> Planner:
        return planning.planner({**links, **calibration.rows})

    def hurried() -> bool:
        return alone or calibration.left_s < calibration.spec.calibrate.budget_s * _HURRY

    def measure_round(winner: Plan, contenders: list[Layout]) -> bool:
        """Whether there was anything to measure."""
        own = _distinct(planning.jobs(winner.layout))
        lacking = list(filter(lacks, own))
        if not hurried() and (urgent := _urgent(planning, now(), winner, contenders, lacks)):
            # A round gets its jobs' part of the time, were the winner and one rival still to do.
            ahead = _shares(lacking) + _shares(own)
            calibration.measure(urgent, _shares(urgent) / (_shares(urgent) + ahead))
            return True
        calibration.ensure(own, 1.0 if alone else _LAST_ROUND)
        return bool(lacking)

    while plans := now().best(planning.space, 1):
        [first], rounds = plans, 0
        contenders = [first.layout, *(() if hurried() else _rivals(planning, now(), first, lacks))]
        while plans and 1 / _STALE < plans[0].step_s / first.step_s < _STALE:
            measured = measure_round(plans[0], contenders)
            if calibration.left_s <= 0 or not (measured or rounds):
                return
            plans, rounds = now().best(contenders, 1) if measured else [], rounds + 1


def _rivals(planning: Planning, planner: Planner, winner: Plan, lacks: Lacks) -> list[Layout]:
    """Best first, one for each set of ops. Of those in doubt, only the first few are looked at."""
    seen, found, doubtful = {winner.layout.local_key}, [], 0

    def beaten(bound_s: float) -> bool:
        return doubtful == _RIVALS or bound_s > _FURTHEST * winner.step_s

    for bound_s, layout in planner.candidates(
        planning.space, beaten, lambda each: each.local_key not in seen
    ):
        seen.add(layout.local_key)
        found.append(layout)
        doubts = _doubts(planning, planner, layout, lacks)
        doubtful += any(doubt_s > NEGLIGIBLE * bound_s for doubt_s, _ in doubts.values())
    return found


def _urgent(
    planning: Planning,
    planner: Planner,
    winner: Plan,
    contenders: list[Layout],
    lacks: Lacks,
) -> list[Job]:
    """The most doubtful ops of the winner, and of the layouts that could still overtake it."""
    weights: dict[CostKey, tuple[float, Job]] = {}
    for step_s, layout in planner.candidates(contenders):
        doubts = _doubts(planning, planner, layout, lacks)
        if layout == winner.layout:
            step_s = winner.step_s
        elif step_s - _luck_s(planner.ops_s(layout), doubts) >= winner.step_s * (1 - TIE):
            continue
        for key, (doubt_s, job) in doubts.items():
            weight = doubt_s / step_s * (winner.step_s / step_s) ** _PREFERENCE
            if doubt_s > NEGLIGIBLE * step_s and weight > weights.get(key, (0,))[0]:
                weights[key] = weight, job
    return [job for _, job in sorted(weights.values(), key=lambda each: -each[0])[:ROUND]]


def _luck_s(floor_s: float, doubts: Doubts) -> float:
    """What ops that take `floor_s` may prove faster by. Those of one model also err together."""
    shares = [doubt_s / floor_s for doubt_s, _ in doubts.values()]
    return floor_s * (1 - exp(-Z90 * (hypot(*shares) + sum(shares)) / 2))


def _doubts(planning: Planning, planner: Planner, layout: Layout, lacks: Lacks) -> Doubts:
    runs = layout.micro_batches(planning.graph) / layout.pp
    lacking = [(times, job) for times, job in planning.counted_jobs(layout) if lacks(job)]
    planner.cost_model.prefetch(job for _, job in lacking)
    found: Doubts = {}
    for times, job in lacking:
        with suppress(CannotRun):  # a rival kernel, which the layout does without
            price = planner.cost_model.op(job)
            doubt_s = times * runs * price.time_us * price.uncertainty / 1e6
            found[job.key] = found.get(job.key, (0,))[0] + doubt_s, job
    return found


def _distinct(jobs: Iterable[Job]) -> list[Job]:
    return list({job.key: job for job in jobs}.values())


def _shares(jobs: Iterable[Job]) -> int:
    return sum(map(budget_shares, jobs))
