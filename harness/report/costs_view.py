"""What the `costs` commands show, as data for JSON and as text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from harness.costs.rows import to_data
from harness.costs.table import CostTable, Entry, MeasurementSet, Merged
from harness.report.text import micros, percent, plain_table, printable, versions

if TYPE_CHECKING:
    from harness.costs.predict import Prediction, Score

_SET_HEADERS = ("device", "tag", "software")
_IMPORT_COUNTS = ("new", "replaced", "unchanged")  # fields of `Merged`


def sets_data(table: CostTable, sets: Sequence[MeasurementSet]) -> dict[str, Any]:
    def rows(measurement_set: MeasurementSet) -> list[dict[str, Any]]:
        measurements = table.measurements(measurement_set.id).values()
        return [{"pass": row.key.direction} | to_data(row) for row in measurements]

    return {
        "sets": [
            asdict(measurement_set) | {"rows": rows(measurement_set)} for measurement_set in sets
        ]
    }


def sets_text(table: CostTable, sets: Sequence[MeasurementSet]) -> str:
    counts, lines = table.counts(), []
    for measurement_set in sets:
        row_counts = Counter[str]()
        for (kind, status), count in counts[measurement_set.id].items():
            row_counts[kind if status in ("measured", "fitted") else status] += count
        lines.append((*_set_cells(measurement_set), _updated(measurement_set), tally(row_counts)))
    return plain_table((*_SET_HEADERS, "updated (UTC)", "rows"), lines)


def rows_text(table: CostTable, sets: Sequence[MeasurementSet]) -> str:
    parts = []
    for measurement_set in sets:
        lines = (
            (
                micros(row.time_us),
                f"{row.status} {row.flags}",
                row.key.direction,
                row.key.impl,
                f"{row.call}: {row.note}" if row.note else row.call,
            )
            for row in table.measurements(measurement_set.id).values()
        )
        parts.append(f"{set_title(measurement_set)}, updated {_updated(measurement_set)} UTC")
        parts.append(plain_table(("time", "source", "pass", "impl", "call"), lines))
    return "\n\n".join(parts)


def import_data(merged: Sequence[Merged]) -> dict[str, Any]:
    totals = {name: sum(getattr(merge, name) for merge in merged) for name in _IMPORT_COUNTS}
    return totals | {"sets": [merge._asdict() for merge in merged]}


def import_text(merged: Sequence[Merged]) -> str:
    lines = (
        (*_set_cells(merge), *(f"{getattr(merge, name):,}" for name in _IMPORT_COUNTS))
        for merge in merged
    )
    return plain_table((*_SET_HEADERS, *_IMPORT_COUNTS), lines)


def predictions_data(predictions: Sequence["Prediction"], score: "Score | None") -> dict[str, Any]:
    rows = [
        {
            "time_us": prediction.estimate.time_us,
            "provenance": prediction.estimate.provenance,
            "time_us_range": prediction.range_us,
        }
        if prediction.estimate
        else {"error": prediction.error}
        for prediction in predictions
    ]
    return {"rows": rows} | ({"score": score._asdict()} if score else {})


def predictions_text(predictions: Sequence["Prediction"], score: "Score | None") -> str:
    lines = []
    for query, estimate, error in predictions:
        row = query.row
        deviation = (
            percent_change(estimate.time_us / row.time_us) if estimate and row.time_us else ""
        )
        lines.append(
            (
                micros(estimate.time_us if estimate else None),
                estimate.provenance if estimate else "none",
            )
            + ((micros(row.time_us), deviation) if score else ())
            + (
                query.device,
                row.key.direction,
                row.key.impl,
                f"{row.call}: {error}" if error else row.call,
            )
        )
    score_headers = ("in file", "error") if score else ()
    text = plain_table(
        ("predicted", "source", *score_headers, "device", "pass", "impl", "call"), lines
    )
    if not score:
        return text
    sources = Counter(
        prediction.estimate.provenance for prediction in predictions if prediction.estimate
    )
    return (
        f"{text}\n\nError over {score.rows:,} rows: mean {percent(score.mean_error)}, median "
        f"{percent(score.median_error)}, 90th percentile {percent(score.p90_error)}.\n"
        f"{percent(score.in_range)} are inside their 90 % intervals. Sources: {tally(sources)}."
    )


def _set_cells(source: MeasurementSet | Merged | Entry) -> tuple[str, str, str]:
    """The cells under `_SET_HEADERS`, which identify a set of measurements."""
    return source.device, source.tag, versions(source.software)


def set_title(source: MeasurementSet | Entry) -> str:
    device, tag, software = _set_cells(source)
    return printable(f"{device} ({software})" + (f", tag {tag}" if tag else ""))


def _updated(measurement_set: MeasurementSet) -> str:
    return printable(measurement_set.updated[:19].replace("T", " "))


def tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def percent_change(ratio: float) -> str:
    return f"{(ratio - 1) * 100:+.1f} %"
