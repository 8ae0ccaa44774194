"""Results as flat rows, for DataFrames and spreadsheets. The columns are the JSON's keys."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import StringIO
from typing import Any

from harness.costs.export import quoted

Row = dict[str, Any]


def flat_rows(records: Iterable[Mapping[str, Any]]) -> list[Row]:
    """Rows that all have the same columns. A cell is a number, a bool, text or None."""
    rows = [dict(_cells(record)) for record in records]
    empty = dict.fromkeys(column for row in rows for column in row)
    return [empty | row for row in rows]


def as_csv(rows: Sequence[Row]) -> str:
    """Rows from `flat_rows`, of which there is at least one."""
    cells = (
        [quoted(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows
    )
    text = StringIO()
    csv.writer(text).writerows([rows[0], *cells])
    return text.getvalue()


def _cells(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A record's columns and cells. Nested keys are joined by dots; a range takes two columns."""
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _cells(value, f"{prefix}{key}.")
        elif key.endswith("_range") and not prefix:
            ends = (key.replace("range", end) for end in ("low", "high"))
            yield from zip(ends, value or (None, None), strict=True)
        else:
            is_list = isinstance(value, list | tuple)
            yield prefix + key, " ".join(map(str, value)) if is_list else value
