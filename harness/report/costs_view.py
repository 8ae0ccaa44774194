"""What the `costs` commands show, as data for JSON and as text."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from harness.costs.rows import to_data
from harness.costs.table import CostTable, Entry, MeasurementSet, Merged, set_key
from harness.report.text import micros, percent, plain_table, printable

if TYPE_CHECKING:
    from harness.costs.compare import Change, Comparison
    from harness.costs.predict import Prediction, Score

_SET = ("device", "tag", "software")
_MOST_LINES = 20  # of one verdict, unless all are asked for


def sets_data(table: CostTable, sets: Sequence[MeasurementSet]) -> dict[str, Any]:
    def rows(each: MeasurementSet) -> list[dict[str, Any]]:
        found = table.measurements(each.id).values()
        return [{"pass": row.key.direction} | to_data(row) for row in found]

    return {"sets": [asdict(each) | {"rows": rows(each)} for each in sets]}


def sets_text(table: CostTable, sets: Sequence[MeasurementSet]) -> str:
    counts, lines = table.counts(), []
    for each in sets:
        held = Counter[str]()
        for (kind, status), count in counts[each.id].items():
            held[kind if status in ("measured", "fitted") else status] += count
        lines.append((*_set_cells(each), _updated(each), _tally(held)))
    return plain_table((*_SET, "updated (UTC)", "rows"), lines)


def rows_text(table: CostTable, sets: Sequence[MeasurementSet]) -> str:
    parts = []
    for each in sets:
        lines = (
            (
                micros(row.time_us),
                f"{row.status} {row.flags}",
                *row.key[1:],
                f"{row.call}: {row.note}" if row.note else row.call,
            )
            for row in table.measurements(each.id).values()
        )
        parts.append(f"{_title(each)}, updated {_updated(each)} UTC")
        parts.append(plain_table(("time", "source", "pass", "impl", "call"), lines))
    return "\n\n".join(parts)


def import_data(merged: Sequence[Merged]) -> dict[str, Any]:
    totals = {name: sum(getattr(each, name) for each in merged) for name in Merged._fields[3:]}
    return totals | {"sets": [each._asdict() for each in merged]}


def import_text(merged: Sequence[Merged]) -> str:
    lines = ((*_set_cells(each), *(f"{count:,}" for count in each[3:])) for each in merged)
    return plain_table((*_SET, *Merged._fields[3:]), lines)


def predictions_data(predictions: Sequence["Prediction"], score: "Score | None") -> dict[str, Any]:
    rows = [
        {
            "time_us": each.price.time_us,
            "provenance": each.price.provenance,
            "time_us_range": each.range_us,
        }
        if each.price
        else {"error": each.error}
        for each in predictions
    ]
    return {"rows": rows} | ({"score": score._asdict()} if score else {})


def predictions_text(predictions: Sequence["Prediction"], score: "Score | None") -> str:
    lines = []
    for query, price, error in predictions:
        row = query.row
        off = _change(price.time_us / row.time_us) if price and row.time_us else ""
        lines.append(
            (micros(price.time_us if price else None), price.provenance if price else "none")
            + ((micros(row.time_us), off) if score else ())
            + (query.device, *row.key[1:], f"{row.call}: {error}" if error else row.call)
        )
    scored = ("in file", "error") if score else ()
    text = plain_table(("predicted", "source", *scored, "device", "pass", "impl", "call"), lines)
    if not score:
        return text
    sources = Counter(each.price.provenance for each in predictions if each.price)
    return (
        f"{text}\n\nError over {score.rows:,} rows: mean {percent(score.mean_error)}, median "
        f"{percent(score.median_error)}, 90th percentile {percent(score.p90_error)}.\n"
        f"{percent(score.in_range)} are inside their 90 % intervals. CostModel: {_tally(sources)}."
    )


def comparison_data(comparison: "Comparison") -> dict[str, Any]:
    def side(entry: Entry | None) -> dict[str, Any] | None:
        if entry is None:
            return None
        shown = {n: getattr(entry.row, n) for n in ("status", "time_us", "error", "flags", "note")}
        return {"device": entry.device, "impl": entry.row.key.impl} | shown

    rows = [
        {"call": _either(each).row.call, "pass": _either(each).row.key.direction}
        | each._asdict()
        | {"base": side(each.base), "new": side(each.new)}
        for each in comparison.changes
    ]
    summary = {n: getattr(comparison, n) for n in ("passed", "threshold", "mean_ratio", "counts")}
    return summary | {"rows": rows}


def comparison_text(comparison: "Comparison", everything: bool) -> str:
    by_verdict, parts = defaultdict(list), []
    for each in comparison.changes:
        by_verdict[each.verdict].append(each)
    for side in ("base", "new"):
        entries = filter(None, (getattr(each, side) for each in comparison.changes))
        sets = {set_key(each): each for each in entries}
        parts += [f"{side}: {_title(sets[key])}" for key in sorted(sets)]
    shown = [
        c for group in by_verdict.values() for c in group[: None if everything else _MOST_LINES]
    ]
    devices = len({each.base.device for each in comparison.changes if each.base}) > 1
    headers = ("verdict", "base", "new", "change", "noise", "pass", "impl", "call")
    parts += ["", plain_table(headers, (_change_cells(each, devices) for each in shown))]
    if hidden := len(comparison.changes) - len(shown):
        parts.append(f"and {hidden:,} more, which --all lists")
    mean = comparison.mean_ratio
    overall = f"Geometric mean change: {_change(mean)}." if mean else "No op is measured in both."
    outcome = "Passed" if comparison.passed else "Failed"
    parts += ["", f"{_tally(comparison.counts)}. {overall}"]
    return "\n".join([*parts, f"{outcome} at a threshold of {percent(comparison.threshold)}."])


def _change_cells(change: "Change", with_device: bool) -> tuple[str, ...]:
    sides, entry = (change.base, change.new), _either(change)
    times = (
        "" if not e else micros(e.row.time_us) if e.row.status == "measured" else e.row.status
        for e in sides
    )
    impls = " to ".join(dict.fromkeys(each.row.key.impl for each in sides if each))
    call = f"{entry.device} {entry.row.call}" if with_device else entry.row.call
    why = change.new.row.note if change.new and change.verdict in ("failing", "missing") else ""
    return (
        change.verdict,
        *times,
        _change(change.ratio) if change.ratio else "",
        percent(change.noise) if change.noise else "",
        entry.row.key.direction,
        impls,
        f"{call}: {why}" if why else call,
    )


def _either(change: "Change") -> Entry:
    entry = change.base or change.new
    assert entry
    return entry


def _set_cells(each: MeasurementSet | Merged | Entry) -> tuple[str, str, str]:
    return each.device, each.tag, ", ".join(f"{name} {v}" for name, v in each.software.items())


def _title(each: MeasurementSet | Entry) -> str:
    device, tag, software = _set_cells(each)
    return printable(f"{device} ({software})" + (f", tag {tag}" if tag else ""))


def _updated(each: MeasurementSet) -> str:
    return printable(each.updated[:19].replace("T", " "))


def _tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _change(ratio: float) -> str:
    return f"{(ratio - 1) * 100:+.1f} %"
