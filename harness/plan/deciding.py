"""Measure only what decides: plan, measure what the leaders are least sure of, and plan again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from math import exp

from harness.costs.calibration import Calibration
from harness.costs.prices import CannotRun
from harness.measure.job import Job
from harness.measure.pool import budget_shares
from harness.measure.record import CostKey, Measurement
from harness.plan.layout import Layout
from harness.plan.planning import Planning
from harness.plan.search import Z_90, Planner

ROUND = 16  # measurements between two plans
TIE = 0.005  # a layout that could win by no more than this is not worth measuring
NEGLIGIBLE = 0.002  # nor is an op whose doubt is no more than this share of a step
_LAST_ROUND = 0.7  # of the time left; the rest is for a layout that the new times bring forward

Rows = Mapping[CostKey, Measurement]


def measure_deciding(planning: Planning, calibration: Calibration, links: Rows) -> None:
    """Ends when the winner is measured whole and no rival could overtake it, or out of time."""
    while True:
        planner = planning.planner({**links, **calibration.rows})
        if not (bounds := planner.bounds(planning.space)):
            return
        winner = planner.best(bounds, 1)[0]
        own = planning.jobs(winner.layout)
        lacking = _distinct(filter(calibration.lacks, own))
        rivals: dict[Layout, tuple[float, Layout]] = {}
        for bound_s, layout in bounds:  # the best of those that run the same ops stands for them
            rivals.setdefault(layout.local, (bound_s, layout))

        doubts: dict[CostKey, tuple[float, Job]] = {}
        for bound_s, layout in rivals.values():
            found = _doubts(planning, planner, layout, bound_s, calibration.lacks)
            hope_s = bound_s * exp(-Z_90 * sum(share for share, _ in found.values()))
            if layout.local != winner.layout.local and hope_s > winner.step_s * (1 - TIE):
                continue
            for key, (share, job) in found.items():
                weighted = share * (winner.step_s / bound_s) ** 2  # likelier winners first
                if share > NEGLIGIBLE and weighted > doubts.get(key, (0,))[0]:
                    doubts[key] = weighted, job
        urgent = [job for _, job in sorted(doubts.values(), key=lambda each: -each[0])[:ROUND]]

        # A round gets its jobs' part of the time, were the winner and one rival still to be done.
        ahead = _shares(lacking) + _shares(_distinct(own)) * (len(rivals) > 1) / 2
        slow = calibration.left_s < calibration.spec.calibrate.budget_s / 4
        if urgent and len(rivals) > 1 and not slow:
            calibration.measure(urgent, _shares(urgent) / (_shares(urgent) + ahead))
            continue
        calibration.ensure(own, 1.0 if slow or len(rivals) == 1 else _LAST_ROUND)
        if not lacking or calibration.left_s <= 0:
            return


def _doubts(
    planning: Planning,
    planner: Planner,
    layout: Layout,
    step_s: float,
    lacks: Callable[[Job], bool],
) -> dict[CostKey, tuple[float, Job]]:
    """For each op that is still to be measured, its uncertain time as a share of the step."""
    runs = layout.micro_batches(planning.graph) / layout.pp
    shares: dict[CostKey, float] = defaultdict(float)
    jobs = {}
    for count, job in planning.counted_jobs(layout):
        if lacks(job):
            try:
                price = planner.prices.op(job)
            except CannotRun:  # a rival kernel, which the layout does without
                continue
            jobs[job.key] = job
            shares[job.key] += count * runs * price.time_us * price.uncertainty / 1e6 / step_s
    return {key: (share, jobs[key]) for key, share in shares.items()}


def _distinct(jobs: Iterable[Job]) -> list[Job]:
    return list({job.key: job for job in jobs}.values())


def _shares(jobs: Iterable[Job]) -> int:
    return sum(map(budget_shares, jobs))
