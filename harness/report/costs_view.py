"""What the `costs` commands show, as data for JSON and as text."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from harness.costs.rows import to_data
from harness.costs.table import CostTable, Entry, MeasurementSet, Merged, set_key
from harness.report.text import micros, percent, plain_table, printable, versions

if TYPE_CHECKING:
    from harness.costs.compare import Change, Comparison
    from harness.costs.predict import Prediction, Score

_SET_HEADERS = ("device", "tag", "software")
_IMPORT_COUNTS = ("new", "replaced", "unchanged")  # fields of `Merged`
_MOST_LINES = 20  # for each verdict of a comparison, unless --all is given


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
        lines.append((*_set_cells(measurement_set), _updated(measurement_set), _tally(row_counts)))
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
        parts.append(f"{_title(measurement_set)}, updated {_updated(measurement_set)} UTC")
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
            _percent_change(estimate.time_us / row.time_us) if estimate and row.time_us else ""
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
        f"{percent(score.in_range)} are inside their 90 % intervals. Sources: {_tally(sources)}."
    )


def comparison_data(comparison: "Comparison") -> dict[str, Any]:
    def side(entry: Entry | None) -> dict[str, Any] | None:
        if entry is None:
            return None
        shown = {
            name: getattr(entry.row, name)
            for name in ("status", "time_us", "error", "flags", "note")
        }
        return {"device": entry.device, "impl": entry.row.key.impl} | shown

    rows = [
        {"call": _base_or_new(change).row.call, "pass": _base_or_new(change).row.key.direction}
        | change._asdict()
        | {"base": side(change.base), "new": side(change.new)}
        for change in comparison.changes
    ]
    summary = {
        name: getattr(comparison, name) for name in ("passed", "threshold", "mean_ratio", "counts")
    }
    return summary | {"rows": rows}


def comparison_text(comparison: "Comparison", everything: bool) -> str:
    by_verdict, parts = defaultdict(list), []
    for change in comparison.changes:
        by_verdict[change.verdict].append(change)
    for side in ("base", "new"):
        entries = filter(None, (getattr(change, side) for change in comparison.changes))
        sets = {set_key(entry): entry for entry in entries}
        parts += [f"{side}: {_title(sets[key])}" for key in sorted(sets)]
    most = None if everything else _MOST_LINES
    shown = [change for group in by_verdict.values() for change in group[:most]]
    several_devices = len({change.base.device for change in comparison.changes if change.base}) > 1
    headers = ("verdict", "base", "new", "change", "noise", "pass", "impl", "call")
    parts += [
        "",
        plain_table(headers, (_change_cells(change, several_devices) for change in shown)),
    ]
    if hidden := len(comparison.changes) - len(shown):
        parts.append(f"and {hidden:,} more, which --all lists")
    mean = comparison.mean_ratio
    overall = (
        f"Geometric mean change: {_percent_change(mean)}." if mean else "No op is measured in both."
    )
    outcome = "Passed" if comparison.passed else "Failed"
    parts += ["", f"{_tally(comparison.counts)}. {overall}"]
    return "\n".join([*parts, f"{outcome} at a threshold of {percent(comparison.threshold)}."])


def _change_cells(change: "Change", with_device: bool) -> tuple[str, ...]:
    sides, entry = (change.base, change.new), _base_or_new(change)
    impls = " to ".join(dict.fromkeys(side.row.key.impl for side in sides if side))
    call = f"{entry.device} {entry.row.call}" if with_device else entry.row.call
    why = change.new.row.note if change.new and change.verdict in ("failing", "missing") else ""
    return (
        change.verdict,
        *map(_time_cell, sides),
        _percent_change(change.ratio) if change.ratio else "",
        percent(change.noise) if change.noise else "",
        entry.row.key.direction,
        impls,
        f"{call}: {why}" if why else call,
    )


def _time_cell(entry: Entry | None) -> str:
    if not entry:
        return ""
    return micros(entry.row.time_us) if entry.row.status == "measured" else entry.row.status


def _base_or_new(change: "Change") -> Entry:
    entry = change.base or change.new
    assert entry
    return entry


def _set_cells(source: MeasurementSet | Merged | Entry) -> tuple[str, str, str]:
    """The cells under `_SET_HEADERS`, which identify a set of measurements."""
    return source.device, source.tag, versions(source.software)


def _title(source: MeasurementSet | Entry) -> str:
    device, tag, software = _set_cells(source)
    return printable(f"{device} ({software})" + (f", tag {tag}" if tag else ""))


def _updated(measurement_set: MeasurementSet) -> str:
    return printable(measurement_set.updated[:19].replace("T", " "))


def _tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _percent_change(ratio: float) -> str:
    return f"{(ratio - 1) * 100:+.1f} %"
