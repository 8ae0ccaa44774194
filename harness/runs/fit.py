"""Learn the constants' factors from measured runs, by robust least squares on logarithms."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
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

_MOST_ITERATIONS = 16
_DIFFERENCE = 0.02  # of a factor's logarithm, for a slope by finite differences
_LONGEST_MOVE = 0.7  # of a factor's logarithm, in one iteration
_SETTLED = 5e-4  # the mean change of a prediction
_LEAST_NOISE = 0.02  # as one run differs from the next on a quiet cluster
_FULL_WEIGHT_RUNS = 30  # more from one source share its software, and so count as so many
_MOST_SIMULATED = 200  # more runs move so little when a fold is left out that their slopes will do
_WIRE_RATE, _WIRE_SPREAD = log(0.9), 0.03  # a price is about nine tenths of the wires' rate
_PRIOR_RUNS = 6  # what the usual width of an interval counts for
_ABSORBED_RUNS = 2  # the factors can follow so many exactly, which shows nothing of their error
# These constants are usually too small to show, and so have no slope to follow. They start where
# they show: so many of their priors' spreads up.
_STARTS = {"launch_us": 1.5, "stall_us": 1.5, "held_gathers": 1.5, "zero_buffers": 1.5}


class _Target(NamedTuple):
    """A measured quantity to fit: the step time or the peak memory."""

    names: Collection[str]  # of the constants that bear on it
    measured: Callable[[EstimatedRun], float | None]
    exact: Model
    rough: Model  # which gives the slopes
    tails: float  # the degrees of freedom of its errors, which follow Student's t


_STEP = _Target(
    TIME,
    lambda estimated: estimated.run.step_s,
    lambda estimated, constants: Step(estimated.work, constants).total_us / 1e6,
    lambda estimated, constants: Step(estimated.work, constants).bound_us / 1e6,
    tails=4,
)


def _peak_gib(estimated: EstimatedRun, constants: Constants) -> float:
    return estimated.peak_gib(constants, estimated.run.peak_kind)


_PEAK = _Target(MEMORY, lambda estimated: estimated.run.peak_gib, _peak_gib, _peak_gib, tails=1)


class Learner:
    """Learns factors from all the runs, or from some of them for cross-validation."""

    def __init__(self, runs: Sequence[EstimatedRun], unknowns: Unknowns, under: Factors) -> None:
        """`under` are the factors that stay as they are."""
        self.runs, self.unknowns, self.under = runs, unknowns, under
        self._fits = [_TargetFit(runs, target, unknowns, under) for target in (_STEP, _PEAK)]

    def factors(self, without: Collection[int] = ()) -> Factors:
        """The factors learnt from all the runs but those at these indices."""
        (steps, errors), (peaks, _) = (fit.factors(without) for fit in self._fits)
        by_scope: dict[str, dict[float, float]] = defaultdict(dict)
        for index, error in errors.items():
            step_us, uncertainty = self._steps[index]
            estimated = self.runs[index]
            width = Z90 * uncertainty * estimated.conditions.constants(self.under)["spread"]
            for scope, name, _ in self.unknowns(estimated):
                if name == "spread":  # repeats of one run count once, as their worst
                    scores = by_scope[scope]
                    scores[step_us] = max(abs(error) / width, scores.get(step_us, 0))
        widths = {scope: {"spread": _width([*own.values()])} for scope, own in by_scope.items()}
        return _merged(self.under, steps, peaks, widths)

    @cached_property
    def _steps(self) -> dict[int, tuple[float, float]]:
        """Each timed run's step and its uncertainty, under the fit to all the runs."""
        factors = _merged(self.under, self._fits[0].factors(())[0])
        steps = {
            index: Step(estimated.work, estimated.conditions.constants(factors))
            for index, estimated in enumerate(self.runs)
            if estimated.run.step_s
        }
        return {index: (step.total_us, step.uncertainty) for index, step in steps.items()}


def _width(scores: list[float]) -> float:
    """The factor that makes intervals hold nine runs in ten. A few runs narrow them little."""
    held = max(float(np.quantile(scores, 0.9)), 0.1)
    count = max(len(scores) - _ABSORBED_RUNS, 0) if held < 1 else len(scores)
    return float(held ** (count / (count + _PRIOR_RUNS)))


def _merged(*factors: Factors) -> Factors:
    merged: dict[str, dict[str, float]] = defaultdict(dict)
    for scope, by_name in (pair for layer in factors for pair in layer.items()):
        merged[scope].update(by_name)
    return dict(merged)


class _TargetFit:
    """The factors for one target, by Gauss-Newton with a Student's t loss.

    A fit to some of the runs starts from the fit to all, and keeps its slopes.

    Each source's noise is estimated anew within every iteration, on the linearised errors, which
    costs no simulation. `scipy.optimize.least_squares` needs a fixed loss: with the noise fixed it
    is less accurate, and in a loop that updates the noise it is slower and no more accurate.
    """

    def __init__(
        self, runs: Sequence[EstimatedRun], target: _Target, unknowns: Unknowns, under: Factors
    ) -> None:
        self.target, self.under = target, under
        self.indices = np.array(
            [index for index, estimated in enumerate(runs) if target.measured(estimated)], int
        )
        self.runs = [runs[index] for index in self.indices]
        self.run_keys = [
            [key for key in unknowns(estimated) if key[1] in target.names]
            for estimated in self.runs
        ]
        self.keys = sorted({key for keys in self.run_keys for key in keys})
        self.spreads = np.array([spread for _, _, spread in self.keys], float)
        self.measured = np.log([target.measured(estimated) or 0 for estimated in self.runs])
        source_names = [estimated.run.source for estimated in self.runs]
        _, self.sources = np.unique(source_names, return_inverse=True)
        self.slopes = np.zeros((len(self.runs), len(self.keys)))
        # For each published fabric, the factors whose product is its network's time over its price.
        self.networks = np.array(
            [
                [other == name and of in ("all", scope) for of, other, _ in self.keys]
                for scope, name, _ in self.keys
                if scope.startswith("fabric") and name.endswith("network")
            ],
            float,
        ).reshape(-1, max(len(self.keys), 1))
        self.logs = self._solve(everything := np.arange(len(self.runs)), self._start(), fresh=True)
        self.errors = self._errors(everything, self._constants(everything, self.logs))

    def _start(self) -> Array:
        """The factors' first logarithms.

        A pace starts at its runs' median error, or runs that agree would pass for outliers.
        """
        logs: Array = np.array([_STARTS.get(name, 0) for _, name, _ in self.keys]) * self.spreads
        factors = _merged(self.under, self._factors(logs))
        for column, key in enumerate(self.keys):
            if key[1] == "pace":
                errors = [
                    measured - log(self.target.exact(run, run.conditions.constants(factors)))
                    for run, run_keys, measured in zip(
                        self.runs, self.run_keys, self.measured, strict=True
                    )
                    if key in run_keys
                ]
                logs[column] = min(median_low(errors), median_high(errors), key=abs)
        return logs

    def factors(self, without: Collection[int]) -> tuple[Factors, dict[int, float]]:
        """Also the error that is left in the logarithm of each run that they are fitted to."""
        kept = np.flatnonzero(~np.isin(self.indices, list(without)))
        logs = self.logs * self.slopes[kept].any(0)  # what no run bears on is the prior's
        if len(kept) == len(self.runs):
            logs, errors = self.logs, self.errors
        elif len(kept) > _MOST_SIMULATED:
            logs = logs + self._move(kept, self._linearised(kept, logs), logs)
            errors = self._linearised(kept, logs)
        else:
            logs = self._solve(kept, logs, fresh=False)
            errors = self._errors(kept, self._constants(kept, logs))
        return self._factors(logs), dict(zip(self.indices[kept].tolist(), errors, strict=True))

    def _constants(self, rows: NDArray[np.intp], logs: Array) -> list[dict[str, float]]:
        factors = _merged(self.under, self._factors(logs))
        return [self.runs[row].conditions.constants(factors) for row in rows]

    def _errors(self, rows: NDArray[np.intp], constants: list[dict[str, float]]) -> Array:
        predicted = list(map(self.target.exact, (self.runs[row] for row in rows), constants))
        return np.log(predicted) - self.measured[rows]

    def _linearised(self, rows: NDArray[np.intp], logs: Array) -> Array:
        return self.errors[rows] + self.slopes[rows] @ (logs - self.logs)

    def _solve(self, rows: NDArray[np.intp], logs: Array, fresh: bool) -> Array:
        """The factors' logarithms for these rows. Only if `fresh` are the slopes found again."""
        for iteration in range(_MOST_ITERATIONS if len(rows) and self.keys else 0):
            constants = self._constants(rows, logs)
            if fresh and iteration.bit_count() <= 1:  # they change less and less
                self._find_slopes(constants)
            move = self._move(rows, self._errors(rows, constants), logs)
            logs = logs + np.clip(move, -_LONGEST_MOVE, _LONGEST_MOVE)
            if np.abs(self.slopes[rows] @ move).mean() < _SETTLED and np.abs(move).max() < 0.1:
                break
        return logs

    def _move(self, rows: NDArray[np.intp], errors: Array, logs: Array) -> Array:
        """One update of the logarithms, by reweighted least squares. Each source has its noise."""
        slopes, sources, move = self.slopes[rows], self.sources[rows], np.zeros_like(logs)
        weights = np.minimum(1, _FULL_WEIGHT_RUNS / np.bincount(sources)[sources])
        tails, is_held = self.target.tails, np.zeros(len(self.networks), bool)
        for _ in range(16):
            remaining, noise = errors + slopes @ move, np.zeros(len(rows))
            for source in np.unique(sources):
                of_source = sources == source
                noise[of_source] = np.hypot(
                    np.quantile(np.abs(remaining[of_source]), tails / (tails + 2)), _LEAST_NOISE
                )
            weighted = slopes.T * (weights * (tails + 1) / (tails * noise**2 + remaining**2))
            normal = weighted @ slopes + np.diag(self.spreads**-2)
            gradient = weighted @ errors + logs / self.spreads**2
            # A fabric that would have to beat its wires is held at them, and its runs are missed.
            is_held |= self.networks @ (logs + move) < _WIRE_RATE
            held = self.networks[is_held] / _WIRE_SPREAD
            normal += held.T @ held
            gradient += held.T @ (held @ logs - _WIRE_RATE / _WIRE_SPREAD)
            move = -np.linalg.solve(normal, gradient)
        return move

    def _find_slopes(self, constants: list[dict[str, float]]) -> None:
        columns, rough = {key: column for column, key in enumerate(self.keys)}, self.target.rough
        for run, run_keys, values, slopes in zip(
            self.runs, self.run_keys, constants, self.slopes, strict=True
        ):
            base = rough(run, values)
            by_name = {
                name: log(rough(run, values | {name: values[name] * np.exp(_DIFFERENCE)}) / base)
                / _DIFFERENCE
                for name in {name for _, name, _ in run_keys}
            }
            slopes[[columns[key] for key in run_keys]] = [by_name[name] for _, name, _ in run_keys]

    def _factors(self, logs: Array) -> Factors:
        pairs = zip(self.keys, np.exp(logs).tolist(), strict=True)
        return _merged(*({scope: {name: factor}} for (scope, name, _), factor in pairs))
