"""What `costs compare` shows, as data for JSON and as text."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from harness.costs.compare import FAULTS, Change, Comparison
from harness.costs.table import Entry, set_key
from harness.measure.record import Measurement
from harness.report.costs_view import percent_change, set_title, tally
from harness.report.text import micros, percent, plain_table, printable

_MOST_LINES = 20  # for each verdict, unless --all is given


def comparison_data(comparison: Comparison) -> dict[str, Any]:
    def row_data(row: Measurement) -> dict[str, Any]:
        return {
            name: getattr(row, name) for name in ("status", "time_us", "error", "flags", "note")
        }

    def side(entry: Entry | None) -> dict[str, Any] | None:
        return entry and {"device": entry.device, "impl": entry.row.key.impl} | row_data(entry.row)

    rows = [
        {"call": _base_or_new(change).row.call, "pass": _base_or_new(change).row.key.direction}
        | change._asdict()
        | {"base": side(change.base), "new": side(change.new)}
        | {"retakes": [*map(row_data, change.retakes)]}
        | {"first": change.first and row_data(change.first)}
        for change in comparison.changes
    ]
    summary = {
        name: getattr(comparison, name) for name in ("passed", "threshold", "mean_ratio", "counts")
    }
    return summary | {"rows": rows}


def comparison_text(comparison: Comparison, everything: bool) -> str:
    by_verdict, parts = defaultdict(list), []
    for change in comparison.changes:
        by_verdict[change.verdict].append(change)
    for side in ("base", "new"):
        entries = filter(None, (getattr(change, side) for change in comparison.changes))
        sets = {set_key(entry): entry for entry in entries}
        parts += [f"{side}: {set_title(sets[key])}" for key in sorted(sets)]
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
    parts += _retake_lines(comparison, most)
    mean = comparison.mean_ratio
    overall = (
        f"Geometric mean change: {percent_change(mean)}." if mean else "No op is measured in both."
    )
    outcome = "Passed" if comparison.passed else "Failed"
    parts += ["", f"{tally(comparison.counts)}. {overall}"]
    return "\n".join([*parts, f"{outcome} at a threshold of {percent(comparison.threshold)}."])


def _retake_lines(comparison: Comparison, most: int | None) -> Iterator[str]:
    retaken = [change for change in comparison.changes if change.retakes]
    if retaken:
        headers = ("now", "base", "new", "measured again", "pass", "impl", "call")
        yield from ("", plain_table(headers, map(_retake_cells, retaken[:most])))
        cleared = sum(change.verdict not in FAULTS for change in retaken)
        yield f"Measured again: {len(retaken):,}, which cleared {cleared:,}."
    obstacles = Counter(change.not_retaken for change in comparison.changes if change.not_retaken)
    yield from (printable(f"Not measured again: {n:,}; {why}.") for why, n in obstacles.items())


def _retake_cells(change: Change) -> tuple[str, ...]:
    assert change.base
    assert change.new
    row = change.first or change.new.row
    times = _time_cell(change.base.row), _time_cell(row), ", ".join(map(_time_cell, change.retakes))
    return change.verdict, *times, row.key.direction, row.key.impl_name, row.shown_call


def _change_cells(change: Change, with_device: bool) -> tuple[str, ...]:
    sides, entry = (change.base, change.new), _base_or_new(change)
    impls = " to ".join(dict.fromkeys(side.row.key.impl_name for side in sides if side))
    call = f"{entry.device} {entry.row.shown_call}" if with_device else entry.row.shown_call
    why = change.new.row.note if change.new and change.verdict in ("failing", "missing") else ""
    return (
        change.verdict,
        *(_time_cell(side.row) if side else "" for side in sides),
        percent_change(change.ratio) if change.ratio else "",
        percent(change.noise) if change.noise else "",
        entry.row.key.direction,
        impls,
        f"{call}: {why}" if why else call,
    )


def _time_cell(row: Measurement) -> str:
    return micros(row.time_us) if row.status == "measured" else row.status


def _base_or_new(change: Change) -> Entry:
    entry = change.base or change.new
    assert entry
    return entry
