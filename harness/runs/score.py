"""How far predictions lie from what was measured. Errors are shares of the measured value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from harness.runs.estimated import RunPrediction

LEAST_GROUP = 4  # runs, for a pick among them to say something
Score = dict[str, float]


def scores(predictions: Sequence[RunPrediction]) -> dict[str, Score]:
    """Of all the runs under "", and of each source's if there are several."""
    sources = defaultdict(list)
    for each in predictions:
        sources[each.run.source].append(each)
    parts = {name: own for name, own in sorted(sources.items()) if name and len(sources) > 1}
    found = {name: score(own) for name, own in ({"": predictions} | parts).items()}
    return {name: each for name, each in found.items() if each}


def score(predictions: Sequence[RunPrediction]) -> Score:
    """It has a figure only where some run has the measurement for it."""
    timed = [(each, each.run.step_s) for each in predictions if each.run.step_s]
    peaks = [(each.peak_gib, each.run.peak_gib) for each in predictions if each.run.peak_gib]
    found = _errors("step", [abs(each.step_s / step_s - 1) for each, step_s in timed])
    found |= _errors("peak", [abs(predicted / measured - 1) for predicted, measured in peaks])
    found |= _errors("pick", list(_regrets(predictions)))
    shares = {
        "in_range": [
            each.step_s_range[0] <= step_s <= each.step_s_range[1] for each, step_s in timed
        ],
        "oom_called": [not each.fits for each in predictions if each.run.oom],
        "oom_false": [not each.fits for each in predictions if each.run.oom is False],
    }
    return found | {name: fmean(each) for name, each in shares.items() if each}


def _errors(name: str, errors: list[float]) -> Score:
    figures = {"count": len, "mean": fmean, "median": median, "worst": max}
    return {f"{name}_{key}": figure(errors) for key, figure in figures.items() if errors}  # type: ignore[operator]


def _regrets(predictions: Sequence[RunPrediction]) -> Iterator[float]:
    """In each group, how much slower than the fastest run the one is that was predicted to be."""
    groups = defaultdict(list)
    for each in predictions:
        if each.run.group and each.run.step_s:
            groups[each.run.source, each.run.group].append(
                (not each.fits, each.step_s, each.run.step_s)
            )
    for runs in groups.values():
        if len(runs) >= LEAST_GROUP:
            # Runs of one layout are predicted alike. The pick takes as long as they do on average.
            pick = fmean(step_s for *key, step_s in runs if tuple(key) == min(runs)[:2])
            yield pick / min(step_s for *_, step_s in runs) - 1
