"""How far predictions lie from what was measured. Errors are shares of the measured value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from harness.runs.estimated import RunPrediction

LEAST_GROUP = 4  # runs, for a pick among them to say something
Score = dict[str, float]


def scores(predictions: Sequence[RunPrediction]) -> dict[str, Score]:
    """The score of all the runs under "", and of each source's if there are several."""
    sources = defaultdict(list)
    for prediction in predictions:
        sources[prediction.run.source].append(prediction)
    parts = {name: part for name, part in sorted(sources.items()) if name and len(sources) > 1}
    by_source = {name: score(part) for name, part in ({"": predictions} | parts).items()}
    return {name: figures for name, figures in by_source.items() if figures}


def score(predictions: Sequence[RunPrediction]) -> Score:
    """The error figures of these predictions, each only if some run has its measurement."""
    timed = [
        (prediction, prediction.run.step_s) for prediction in predictions if prediction.run.step_s
    ]
    peaks = [
        (prediction.peak_gib, prediction.run.peak_gib)
        for prediction in predictions
        if prediction.run.peak_gib
    ]
    figures = _errors("step", [abs(prediction.step_s / step_s - 1) for prediction, step_s in timed])
    figures |= _errors("peak", [abs(predicted / measured - 1) for predicted, measured in peaks])
    figures |= _errors("pick", list(_regrets(predictions)))
    shares = {
        "in_range": [
            prediction.step_s_range[0] <= step_s <= prediction.step_s_range[1]
            for prediction, step_s in timed
        ],
        "oom_called": [not prediction.fits for prediction in predictions if prediction.run.oom],
        "oom_false": [
            not prediction.fits for prediction in predictions if prediction.run.oom is False
        ],
    }
    return figures | {name: fmean(flags) for name, flags in shares.items() if flags}


def _errors(name: str, errors: list[float]) -> Score:
    figures = {"count": len, "mean": fmean, "median": median, "worst": max}
    return {f"{name}_{key}": figure(errors) for key, figure in figures.items() if errors}  # type: ignore[operator]


def _regrets(predictions: Sequence[RunPrediction]) -> Iterator[float]:
    """For each group, how much slower its predicted-fastest run was than its fastest."""
    groups = defaultdict(list)
    for prediction in predictions:
        if prediction.run.group and prediction.run.step_s:
            groups[prediction.run.source, prediction.run.group].append(
                (not prediction.fits, prediction.step_s, prediction.run.step_s)
            )
    for runs in groups.values():
        if len(runs) >= LEAST_GROUP:
            # Runs of one layout are predicted alike. The pick takes as long as they do on average.
            pick = fmean(step_s for *key, step_s in runs if tuple(key) == min(runs)[:2])
            yield pick / min(step_s for *_, step_s in runs) - 1
