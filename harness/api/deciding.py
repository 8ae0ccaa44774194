"""Measure only the ops that decide: plan, measure the leaders' least certain ops, plan again."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import exp, hypot
from typing import NamedTuple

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
NEGLIGIBLE = 0.002  # nor is an op whose uncertainty is no more than this share of a step
_MOST_UNCERTAIN = 12  # alternatives with uncertain ops that one search puts forward
_SLOWEST = 1.5  # times the winner's step: no slower layout is an alternative
_STALE = 1.5  # search again once measuring has changed the best step by this factor
_PREFERENCE = 4  # how steeply likelier winners go first
_HURRY = 0.4  # with this share of the budget left, only the winner is measured
_FIRST_ROUND = 0.5  # of the budget, for a per-op sharding that leads before anything is measured
_LAST_ROUND = 0.7  # of the time left; the rest is for a layout that the new times bring forward

Rows = Mapping[CostKey, Measurement]
Lacks = Callable[[Job], bool]  # whether an op is still to be measured


class UnmeasuredOp(NamedTuple):
    job: Job
    uncertainty_s: float  # of its estimated time in one step, over all its calls


def measure_deciding(
    planning: Planning, calibration: Calibration, collectives: Rows, unmeasured: Ranking
) -> Solved | None:
    """Measure until the winner is fully measured and nothing could overtake it, or time is up.

    `unmeasured` is the ranking before any measuring. Returns the last per-op sharding that was
    found, which is the one to keep.
    """
    solved, leader = unmeasured.solved, unmeasured.plans[0].layout
    if leader.sharded:
        calibration.ensure(planning.jobs(leader), _FIRST_ROUND if planning.space else 1.0)
    _measure_named(planning, calibration, collectives)
    while solved and calibration.left_s > solved.seconds:
        planner = planning.planner({**collectives, **calibration.rows})
        named = planner.best(planning.space, 1)
        if not ((solved := planning.solved(planner, named)) and solved.plan):
            break
        jobs = planning.jobs(solved.plan.layout)
        hopeless = named and solved.plan.step_s_range[0] > named[0].step_s
        if hopeless or not any(map(calibration.lacks, jobs)):
            break
        calibration.ensure(jobs)
        _measure_named(planning, calibration, collectives)
    return solved


def _measure_named(planning: Planning, calibration: Calibration, collectives: Rows) -> None:
    """Measure the ops that decide among the named layouts, in rounds.

    A search takes seconds, so the rounds between two searches rank only the contenders that the
    earlier one found.
    """
    same_ops = len({layout.local_key for layout in grids_of(planning.space)}) == 1
    no_choice, lacks = same_ops and not planning.per_op, calibration.lacks

    def current_planner() -> Planner:
        return planning.planner({**collectives, **calibration.rows})

    def hurried() -> bool:
        return no_choice or calibration.left_s < calibration.spec.calibrate.budget_s * _HURRY

    def measure_round(winner: Plan, contenders: list[Layout]) -> bool:
        """Measure one round. Returns whether there was anything to measure."""
        winner_jobs = _distinct(planning.jobs(winner.layout))
        lacking = list(filter(lacks, winner_jobs))
        if not hurried() and (
            urgent := _urgent(planning, current_planner(), winner, contenders, lacks)
        ):
            # The round shares the time with what may follow: the winner's remaining ops, and as
            # many ops as the winner has for one alternative.
            ahead = _shares(lacking) + _shares(winner_jobs)
            calibration.measure(urgent, _shares(urgent) / (_shares(urgent) + ahead))
            return True
        calibration.ensure(winner_jobs, 1.0 if no_choice else _LAST_ROUND)
        return bool(lacking)

    while plans := current_planner().best(planning.space, 1):
        [first], rounds = plans, 0
        contenders = [
            first.layout,
            *(() if hurried() else _alternatives(planning, current_planner(), first, lacks)),
        ]
        while plans and 1 / _STALE < plans[0].step_s / first.step_s < _STALE:
            measured = measure_round(plans[0], contenders)
            if calibration.left_s <= 0 or not (measured or rounds):
                return
            plans, rounds = current_planner().best(contenders, 1) if measured else [], rounds + 1


def _alternatives(planning: Planning, planner: Planner, winner: Plan, lacks: Lacks) -> list[Layout]:
    """Layouts that might overtake the winner, best first, and one for each set of ops.

    The search stops after `_MOST_UNCERTAIN` layouts whose ops are still uncertain.
    """
    seen, alternatives, uncertain = {winner.layout.local_key}, [], 0

    def beaten(bound_s: float) -> bool:
        return uncertain == _MOST_UNCERTAIN or bound_s > _SLOWEST * winner.step_s

    for bound_s, layout in planner.candidates(
        planning.space, beaten, lambda layout: layout.local_key not in seen
    ):
        seen.add(layout.local_key)
        alternatives.append(layout)
        unmeasured = _unmeasured_ops(planning, planner, layout, lacks)
        if any(op.uncertainty_s > NEGLIGIBLE * bound_s for op in unmeasured):
            uncertain += 1
    return alternatives


def _urgent(
    planning: Planning,
    planner: Planner,
    winner: Plan,
    contenders: list[Layout],
    lacks: Lacks,
) -> list[Job]:
    """The most uncertain ops of the winner, and of the layouts that could still overtake it."""
    urgency: dict[CostKey, float] = {}
    jobs: dict[CostKey, Job] = {}
    for step_s, layout in planner.candidates(contenders):
        unmeasured = _unmeasured_ops(planning, planner, layout, lacks)
        if layout == winner.layout:
            step_s = winner.step_s
        elif step_s - _possible_gain_s(planner.ops_s(layout), unmeasured) >= winner.step_s * (
            1 - TIE
        ):
            continue
        for job, uncertainty_s in unmeasured:
            weight = uncertainty_s / step_s * (winner.step_s / step_s) ** _PREFERENCE
            if uncertainty_s > NEGLIGIBLE * step_s and weight > urgency.get(job.key, 0):
                urgency[job.key], jobs[job.key] = weight, job
    return sorted(jobs.values(), key=lambda job: -urgency[job.key])[:ROUND]


def _possible_gain_s(ops_s: float, unmeasured: list[UnmeasuredOp]) -> float:
    """How much faster ops that are estimated at `ops_s` may prove, once all are measured.

    Estimates from one model also err together, so this takes the mean of the errors' sum and their
    sum in quadrature.
    """
    shares = [op.uncertainty_s / ops_s for op in unmeasured]
    return ops_s * (1 - exp(-Z90 * (hypot(*shares) + sum(shares)) / 2))


def _unmeasured_ops(
    planning: Planning, planner: Planner, layout: Layout, lacks: Lacks
) -> list[UnmeasuredOp]:
    """The layout's distinct ops that are still to be measured."""
    runs = layout.micro_batches(planning.graph) / layout.pp
    lacking = [(calls, job) for calls, job in planning.counted_jobs(layout) if lacks(job)]
    planner.cost_model.prefetch(job for _, job in lacking)
    ops: dict[CostKey, UnmeasuredOp] = {}
    for calls, job in lacking:
        with suppress(CannotRun):  # an optional fused kernel, which the layout does without
            estimate = planner.cost_model.op(job)
            uncertainty_s = calls * runs * estimate.time_us * estimate.uncertainty / 1e6
            if job.key in ops:
                uncertainty_s += ops[job.key].uncertainty_s
            ops[job.key] = UnmeasuredOp(job, uncertainty_s)
    return list(ops.values())


def _distinct(jobs: Iterable[Job]) -> list[Job]:
    return list({job.key: job for job in jobs}.values())


def _shares(jobs: Iterable[Job]) -> int:
    return sum(map(budget_shares, jobs))
