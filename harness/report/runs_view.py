"""Predicted runs, for the terminal and as JSON."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from textwrap import indent
from typing import Any

from harness.report.sheets import flat_rows
from harness.report.text import days, duration, percent, plain_table, printable
from harness.runs.estimated import RunPrediction
from harness.runs.score import Score
from harness.runs.table import Run
from harness.search.training_cost import TrainingCost
from harness.simulate.constants import Factors

_MOST_LINES = 40
_NOTABLE = 0.03  # a fitted factor is shown if it differs from 1 by more
_SCORES = {
    "step_mean": "step, mean",
    "step_median": "median",
    "step_worst": "worst",
    "in_range": "in range",
    "pick_median": "pick, median",
    "pick_mean": "mean",
    "peak_mean": "peak, mean",
    "peak_median": "median",
    "oom_called": "OOM called",
    "oom_false": "falsely",
}


@dataclass(frozen=True)
class Fitted:
    """What `predict --fit` learnt, and the scores that show whether it helped."""

    costs: Path
    factors: Mapping[str, Factors]  # by device
    before: Mapping[str, Score]
    unseen: Mapping[str, Score]  # of each run under a fit that left it out


@dataclass(frozen=True)
class Predicted:
    """What `predict_runs` returns. A row that cannot be estimated is a `Run` with its `error`."""

    rows: Iterable[RunPrediction | Run]  # from `predict_runs`, a tuple
    scores: Mapping[str, Score]  # by source, and of all the runs under ""
    fitted: Fitted | None = None

    def run_rows(self) -> list[dict[str, Any]]:
        """A flat row for each run, as `pandas.DataFrame` takes them."""
        return flat_rows(map(_row_data, self.rows))

    def __repr__(self) -> str:
        runs = Counter(isinstance(row, RunPrediction) for row in self.rows)
        error = self.scores.get("", {}).get("step_mean")
        score = "" if error is None else f"; steps are {percent(error)} off on average"
        return f"<Predicted: {runs[True]:,} of {runs.total():,} runs{score}>"


def runs_json(predicted: Predicted) -> Iterator[str]:
    """The JSON, a row at a time."""
    before, after = json.dumps({"rows": [None]} | _summary_data(predicted), indent=2).split(
        "    null", 1
    )
    yield before
    for index, row in enumerate(predicted.rows):
        yield (",\n" if index else "") + indent(json.dumps(_row_data(row), indent=2), "    ")
    yield after + "\n"


def _summary_data(predicted: Predicted) -> dict[str, Any]:
    data: dict[str, Any] = {}
    if predicted.scores:
        data["score"] = _scores_data(predicted.scores)
    if fitted := predicted.fitted:
        data["fit"] = {
            "costs": str(fitted.costs),
            "factors": fitted.factors,
            "before": _scores_data(fitted.before),
            "cross_validated": _scores_data(fitted.unseen),
        }
    return data


def _row_data(row: RunPrediction | Run) -> dict[str, Any]:
    if isinstance(row, Run):
        return {"id": row.id, "error": row.error}
    keys = ("step_s", "step_s_range", "peak_gib", "peak_gib_range", "fits", "provenance")
    measured = {f"measured_{key}": getattr(row.run, key) for key in ("step_s", "peak_gib")}
    measured = {key: value for key, value in measured.items() if value}
    data = {"id": row.run.id, **{key: getattr(row, key) for key in keys}, **measured}
    data |= row.throughput._asdict() if row.throughput else {}
    if (training := row.training) and training.days:
        data |= {"days": training.days.value, "in_time": training.in_time}
    return data


def _scores_data(scores: Mapping[str, Score]) -> dict[str, Any]:
    return {
        **scores.get("", {}),
        "sources": {name: score for name, score in scores.items() if name},
    }


def runs_text(predicted: Predicted) -> str:
    rows = (row for row in predicted.rows if isinstance(row, RunPrediction))
    shown = list(islice(rows, _MOST_LINES))
    blocks = [_runs_table(shown)] if shown else []
    if more := sum(1 for _ in rows):
        blocks.append(f"{more:,} more rows are in --json.")
    if fitted := predicted.fitted:
        scores = {
            "before": fitted.before,
            "cross-validated": fitted.unseen,
            "fitted": predicted.scores,
        }
        blocks += [
            scores_table({name: by_source[""] for name, by_source in scores.items()}),
            *_learnt(fitted),
        ]
    elif predicted.scores:
        blocks.append(scores_table(predicted.scores))
    return "\n\n".join(blocks)


def _runs_table(rows: list[RunPrediction]) -> str:
    headers = "run", "step", "90 % range", "measured", "GiB", "measured", "fits"
    if not any(row.training for row in rows):
        return plain_table(headers, map(_row, rows))
    cells = ((*_row(row), *_training_cells(row.training)) for row in rows)
    return plain_table((*headers, "time", "in time"), cells)


def _training_cells(training: TrainingCost | None) -> tuple[str, str]:
    if not (training and training.days):
        return "", ""
    return days(training.days.value), training.in_time or ""


def _row(row: RunPrediction) -> tuple[str, ...]:
    run = row.run
    measured_peak = f"{run.peak_gib:,.1f}" if run.peak_gib else ""
    return (
        run.id,
        duration(row.step_s),
        " to ".join(map(duration, row.step_s_range)),
        duration(run.step_s) if run.step_s else "",
        f"{row.peak_gib:,.1f}",
        "OOM" if run.oom else measured_peak,
        "yes" if row.fits else "no",
    )


def scores_table(scores: Mapping[str, Score]) -> str:
    keys = [key for key in _SCORES if any(key in score for score in scores.values())]
    rows = (
        [
            name or "all",
            score.get("step_count", ""),
            *(percent(score[key]) if key in score else "" for key in keys),
        ]
        for name, score in scores.items()
    )
    return plain_table(("error", "timed", *(_SCORES[key] for key in keys)), rows)


def _learnt(fitted: Fitted) -> Iterator[str]:
    for device, scopes in fitted.factors.items():
        for scope, factors in scopes.items():
            moved = (
                f"{name} × {factor:.2f}"
                for name, factor in factors.items()
                if abs(factor - 1) > _NOTABLE
            )
            yield printable(f"{device}, {scope}: {', '.join(moved) or 'no change'}")
    yield f"Stored in {printable(fitted.costs)}. Plans for the same device and mesh.fabric use it."
