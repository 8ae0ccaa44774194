"""How far predictions lie from what was measured. Errors are shares of the measured value."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from statistics import fmean, median

from harness.runs.estimated import RunPrediction

LEAST_GROUP = 4  # runs, for a pick among them to say something
Score = dict[str, float]


def scores(predictions: Iterable[RunPrediction]) -> dict[str, Score]:
    """The score of all the runs under "", and of each source's if there are several."""
    whole, sources = _Tally(), defaultdict[str, _Tally](_Tally)
    for prediction in predictions:
        whole.add(prediction)
        sources[prediction.run.source].add(prediction)
    parts = {name: sources[name] for name in sorted(sources) if name and len(sources) > 1}
    by_source = {name: tally.score() for name, tally in ({"": whole} | parts).items()}
    return {name: figures for name, figures in by_source.items() if figures}


def score(predictions: Iterable[RunPrediction]) -> Score:
    """The error figures of these predictions, each only if some run has its measurement."""
    return scores(predictions).get("", {})


@dataclass(slots=True)
class _Pick:
    """The run of a group that is predicted to be fastest, beside the one that was."""

    runs: int = 0
    fastest_s: float = inf
    predicted: tuple[bool, float] = (True, inf)  # whether it does not fit, and its step
    # Runs of one layout are predicted alike. The pick takes as long as they do on average.
    repeats: int = 0
    total_s: float = 0.0

    def add(self, prediction: RunPrediction, step_s: float) -> None:
        self.runs, self.fastest_s = self.runs + 1, min(self.fastest_s, step_s)
        if (predicted := (not prediction.fits, prediction.step_s)) < self.predicted:
            self.predicted, self.repeats, self.total_s = predicted, 0, 0.0
        if predicted == self.predicted:
            self.repeats, self.total_s = self.repeats + 1, self.total_s + step_s

    @property
    def regret(self) -> float:
        return self.total_s / self.repeats / self.fastest_s - 1


class _Tally:
    """The few numbers that a score needs of each run, so that no run need be kept."""

    def __init__(self) -> None:
        self._errors = {name: array("d") for name in ("step", "peak")}
        self._flags = {name: bytearray() for name in ("in_range", "oom_called", "oom_false")}
        self._picks = defaultdict[tuple[str, str], _Pick](_Pick)

    def add(self, prediction: RunPrediction) -> None:
        run, (low, high) = prediction.run, prediction.step_s_range
        if run.step_s:
            self._errors["step"].append(abs(prediction.step_s / run.step_s - 1))
            self._flags["in_range"].append(bool(low <= run.step_s <= high))
            if run.group:
                self._picks[run.source, run.group].add(prediction, run.step_s)
        if run.peak_gib:
            self._errors["peak"].append(abs(prediction.peak_gib / run.peak_gib - 1))
        if run.oom is not None:
            self._flags["oom_called" if run.oom else "oom_false"].append(not prediction.fits)

    def score(self) -> Score:
        regrets = (pick.regret for pick in self._picks.values() if pick.runs >= LEAST_GROUP)
        figures: Score = {}
        for name, errors in (self._errors | {"pick": array("d", regrets)}).items():
            if errors:
                figures |= {f"{name}_count": len(errors), f"{name}_mean": fmean(errors)}
                figures |= {f"{name}_median": median(errors), f"{name}_worst": max(errors)}
        return figures | {name: fmean(flags) for name, flags in self._flags.items() if flags}
