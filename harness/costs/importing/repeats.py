"""Several times for one key become one row."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import median

from harness.costs.table import Entry, set_key
from harness.measure.record import spread_of


def merge_repeats(entries: Iterable[Entry]) -> list[Entry]:
    """In the order of each key's first row."""
    groups = defaultdict(list)
    for entry in entries:
        groups[set_key(entry), entry.row.key].append(entry)
    return [group[0] if len(group) == 1 else _merged(group) for group in groups.values()]


def _merged(group: list[Entry]) -> Entry:
    """The median of those that were measured. Of rows that carry dates, only the latest count."""
    timed = [each for each in group if each.row.status == "measured"]
    newest = max(timed or group, key=lambda each: each.taken)
    timed = [each for each in timed if each.taken == newest.taken]
    if len({each.row for each in timed}) < 2:
        return newest
    samples = sum(max(each.row.samples, 1) for each in timed)
    times = [each.row.time_us or 0.0 for each in timed]
    row = replace(
        newest.row,
        time_us=median(times),
        spread=max(spread_of(times), median(each.row.spread or 0.0 for each in timed)),
        samples=min(samples, 2**31) if samples > 2 else newest.row.samples,
    )
    return newest._replace(row=row)
