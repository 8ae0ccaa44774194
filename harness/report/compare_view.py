"""What `costs compare` shows, as data for JSON and as text."""

from collections import defaultdict
from typing import Any

from harness.costs.compare import Change, Comparison
from harness.costs.table import Entry, set_key
from harness.report.costs_view import percent_change, set_title, tally
from harness.report.text import micros, percent, plain_table

_MOST_LINES = 20  # for each verdict, unless --all is given


def comparison_data(comparison: Comparison) -> dict[str, Any]:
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
    mean = comparison.mean_ratio
    overall = (
        f"Geometric mean change: {percent_change(mean)}." if mean else "No op is measured in both."
    )
    outcome = "Passed" if comparison.passed else "Failed"
    parts += ["", f"{tally(comparison.counts)}. {overall}"]
    return "\n".join([*parts, f"{outcome} at a threshold of {percent(comparison.threshold)}."])


def _change_cells(change: Change, with_device: bool) -> tuple[str, ...]:
    sides, entry = (change.base, change.new), _base_or_new(change)
    impls = " to ".join(dict.fromkeys(side.row.key.impl for side in sides if side))
    call = f"{entry.device} {entry.row.call}" if with_device else entry.row.call
    why = change.new.row.note if change.new and change.verdict in ("failing", "missing") else ""
    return (
        change.verdict,
        *map(_time_cell, sides),
        percent_change(change.ratio) if change.ratio else "",
        percent(change.noise) if change.noise else "",
        entry.row.key.direction,
        impls,
        f"{call}: {why}" if why else call,
    )


def _time_cell(entry: Entry | None) -> str:
    if not entry:
        return ""
    return micros(entry.row.time_us) if entry.row.status == "measured" else entry.row.status


def _base_or_new(change: Change) -> Entry:
    entry = change.base or change.new
    assert entry
    return entry
