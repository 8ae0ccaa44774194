"""Merge several times for one key into one row."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import median

from harness.costs.table import Entry, set_key
from harness.measure.record import spread_of


def merge_repeats(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each set and key, in the order of each key's first row."""
    groups = defaultdict(list)
    for entry in entries:
        groups[set_key(entry), entry.row.key].append(entry)
    return [group[0] if len(group) == 1 else _merged(group) for group in groups.values()]


def _merged(group: list[Entry]) -> Entry:
    """One entry with the median of the measured times. Of dated rows, only the latest count."""
    timed = [entry for entry in group if entry.row.status == "measured"]
    newest = max(timed or group, key=lambda entry: entry.taken)
    timed = [entry for entry in timed if entry.taken == newest.taken]
    if len({entry.row for entry in timed}) < 2:
        return newest
    samples = sum(max(entry.row.samples, 1) for entry in timed)
    times = [entry.row.time_us or 0.0 for entry in timed]
    row = replace(
        newest.row,
        time_us=median(times),
        spread=max(spread_of(times), median(entry.row.spread or 0.0 for entry in timed)),
        samples=min(samples, 2**31) if samples > 2 else newest.row.samples,
    )
    return newest._replace(row=row)
