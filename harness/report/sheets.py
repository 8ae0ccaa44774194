"""Results as CSV, for spreadsheets. The columns are the JSON's keys."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from io import StringIO
from typing import Any

from harness.costs.export import quoted


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    rows = [dict(_cells(record)) for record in records]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = StringIO()
    csv.writer(text).writerows(
        [columns, *([row.get(column) for column in columns] for row in rows)]
    )
    return text.getvalue()


def _cells(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A record's columns and cells. Nested keys are joined by dots; a range takes two columns."""
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _cells(value, f"{prefix}{key}.")
        elif key.endswith("_range") and not prefix:
            yield from zip(
                (key.replace("range", end) for end in ("low", "high")), value, strict=True
            )
        else:
            cell = " ".join(map(str, value)) if isinstance(value, list | tuple) else value
            yield prefix + key, quoted(cell) if isinstance(cell, str) else cell
