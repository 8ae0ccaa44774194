"""Learn the constants' factors from measured runs, by robust least squares on logarithms."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from math import log
from statistics import median_high, median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.model.fit import Z90
from harness.layout.stages import Array
from harness.runs.estimated import EstimatedRun
from harness.simulate.constants import MEMORY, TIME, Constants, Factors, Unknown
from harness.simulate.step import Step

Unknowns = Callable[[EstimatedRun], Iterable[Unknown]]
Model = Callable[[EstimatedRun, Constants], float]

_ROUNDS = 16
_NUDGE = 0.02
_LONGEST_MOVE = 0.7  # of a factor's logarithm, in one round
_SETTLED = 5e-4  # the mean change of a prediction
_LEAST_NOISE = 0.02  # as one run differs from the next on a quiet cluster
_FULL_SAY = 40  # runs: more from one source share its software, and so say little more
_PRIOR_RUNS = 6  # what the usual width of an interval counts for
# These are usually too small to show, and so have no slope to follow. They start where they show.
_STARTS = {
    "launch_us": 1.5,
    "stall_us": 1.5,
    "held_gathers": 1.5,
    "zero_buffers": 1.5,
}  # in their priors' spreads


class _Target(NamedTuple):
    names: Collection[str]
    measured: Callable[[EstimatedRun], float | None]
    exact: Model
    rough: Model  # which gives the slopes
    tails: float  # the degrees of freedom of its errors, which follow Student's t


_STEP = _Target(
    TIME,
    lambda each: each.run.step_s,
    lambda each, constants: Step(each.work, constants).total_us / 1e6,
    lambda each, constants: Step(each.work, constants).bound_us / 1e6,
    tails=4,
)


def _peak_gib(priced: EstimatedRun, constants: Constants) -> float:
    return priced.peak_gib(constants, priced.run.peak_kind)


_PEAK = _Target(MEMORY, lambda each: each.run.peak_gib, _peak_gib, _peak_gib, tails=1)


class Learner:
    def __init__(self, runs: Sequence[EstimatedRun], unknowns: Unknowns, under: Factors) -> None:
        """`under` are the factors that stay as they are."""
        self.runs, self.unknowns, self.under = runs, unknowns, under
        self._fits = [_Fit(runs, target, unknowns, under) for target in (_STEP, _PEAK)]

    def factors(self, without: Collection[int] = ()) -> Factors:
        """As learnt from all the runs but those at these places."""
        found = _merged(self.under, *(each.factors(without) for each in self._fits))
        errors: dict[str, list[float]] = defaultdict(list)
        for at, each in enumerate(self.runs):
            if each.run.step_s and at not in without:
                step = Step(each.work, each.conditions.constants(found))
                scores = abs(log(step.total_us / 1e6 / each.run.step_s)) / (Z90 * step.uncertainty)
                for scope, name, _ in self.unknowns(each):
                    errors[scope] += [scores] * (name == "spread")
        return _merged(found, {s: {"spread": _width(each)} for s, each in errors.items() if each})


def _width(scores: list[float]) -> float:
    """The factor that makes intervals hold nine runs in ten. A few runs move it only a little."""
    held = max(float(np.quantile(scores, 0.9)), 0.1)
    return float(held ** (len(scores) / (len(scores) + _PRIOR_RUNS)))


def _merged(*factors: Factors) -> Factors:
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for scope, own in (pair for each in factors for pair in each.items()):
        found[scope].update(own)
    return dict(found)


class _Fit:
    """Gauss-Newton. A fit to some of the runs starts from the fit to all, and keeps its slopes."""

    def __init__(
        self, runs: Sequence[EstimatedRun], target: _Target, unknowns: Unknowns, under: Factors
    ) -> None:
        self.target, self.under = target, under
        self.places = np.array([at for at, each in enumerate(runs) if target.measured(each)], int)
        self.runs = [runs[at] for at in self.places]
        self.own = [[u for u in unknowns(each) if u[1] in target.names] for each in self.runs]
        self.keys = sorted({each for own in self.own for each in own})
        self.spreads = np.array([spread for _, _, spread in self.keys])
        self.measured = np.log([target.measured(each) or 0 for each in self.runs])
        self.sources = np.unique([each.run.source for each in self.runs], return_inverse=True)[1]
        self.slopes = np.zeros((len(self.runs), len(self.keys)))
        self.logs = self._solve(np.arange(len(self.runs)), self._start(), fresh=True)

    def _start(self) -> Array:
        """A pace starts at its runs' median error, or runs that agree would pass for outliers."""
        logs: Array = np.array([_STARTS.get(name, 0) for _, name, _ in self.keys]) * self.spreads
        factors = _merged(self.under, self._factors(logs))
        for at, key in enumerate(self.keys):
            if key[1] == "pace":
                errors = [
                    measured - log(self.target.exact(run, run.conditions.constants(factors)))
                    for run, own, measured in zip(self.runs, self.own, self.measured, strict=True)
                    if key in own
                ]
                logs[at] = min(median_low(errors), median_high(errors), key=abs)
        return logs

    def factors(self, without: Collection[int]) -> Factors:
        kept = np.flatnonzero(~np.isin(self.places, list(without)))
        if len(kept) == len(self.runs):
            return self._factors(self.logs)
        logs = self.logs * self.slopes[kept].any(0)  # what no run bears on is the prior's
        return self._factors(self._solve(kept, logs, fresh=False))

    def _solve(self, rows: NDArray[np.intp], logs: Array, fresh: bool) -> Array:
        for _ in range(_ROUNDS if len(rows) and self.keys else 0):
            factors = _merged(self.under, self._factors(logs))
            constants = [self.runs[at].conditions.constants(factors) for at in rows]
            found = list(map(self.target.exact, (self.runs[at] for at in rows), constants))
            if fresh:
                self._find_slopes(constants)
            move = self._move(rows, np.log(found) - self.measured[rows], logs)
            logs = logs + np.clip(move, -_LONGEST_MOVE, _LONGEST_MOVE)
            if np.abs(self.slopes[rows] @ move).mean() < _SETTLED and np.abs(move).max() < 0.1:
                break
        return logs

    def _move(self, rows: NDArray[np.intp], errors: Array, logs: Array) -> Array:
        """Each source has its own noise."""
        slopes, sources, move = self.slopes[rows], self.sources[rows], np.zeros_like(logs)
        say = np.minimum(1, np.sqrt(_FULL_SAY / np.bincount(sources)[sources]))
        tails = self.target.tails
        for _ in range(16):
            left, noise = errors + slopes @ move, np.zeros(len(rows))
            for source in np.unique(sources):
                own = sources == source
                noise[own] = np.hypot(
                    np.quantile(np.abs(left[own]), tails / (tails + 2)), _LEAST_NOISE
                )
            weighted = slopes.T * (say * (tails + 1) / (tails * noise**2 + left**2))
            normal = weighted @ slopes + np.diag(self.spreads**-2)
            move = -np.linalg.solve(normal, weighted @ errors + logs / self.spreads**2)
        return move

    def _find_slopes(self, constants: list[dict[str, float]]) -> None:
        columns, rough = {key: at for at, key in enumerate(self.keys)}, self.target.rough
        for run, own, values, slopes in zip(
            self.runs, self.own, constants, self.slopes, strict=True
        ):
            base = rough(run, values)
            found = {
                name: log(rough(run, values | {name: values[name] * np.exp(_NUDGE)}) / base)
                / _NUDGE
                for name in {name for _, name, _ in own}
            }
            slopes[[columns[key] for key in own]] = [found[name] for _, name, _ in own]

    def _factors(self, logs: Array) -> Factors:
        pairs = zip(self.keys, np.exp(logs).tolist(), strict=True)
        return _merged(*({scope: {name: factor}} for (scope, name, _), factor in pairs))
