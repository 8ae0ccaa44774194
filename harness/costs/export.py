"""Write a snapshot of a table: another table, or a CSV with every field."""

import csv
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.costs.database import FORMAT, read_only
from harness.costs.rows import FIELDS, NUMBER_FIELDS, to_data
from harness.costs.table import CostTable, Entry
from harness.errors import InputError

COLUMNS = ("format", "device", "software", "tag", "updated", "taken", *FIELDS)
NUMBERS = ("format", *NUMBER_FIELDS)


def export(
    table: CostTable, path: Path, device: str | None = None, tag: str | None = None
) -> list[Entry]:
    """Write the table's rows to `path` and return them. The file appears whole or not at all."""
    target = Path(os.path.realpath(path))
    try:
        _check_target(table, path, target)
        if not (entries := table.entries(device, tag)):
            of_device = f" of {device}" if device else ""
            raise InputError(
                f"{table.path} has no measurements{of_device}.\n  See `harness costs list`."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".harness-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            if path.suffix.lower() == ".csv":
                _write_csv(draft, entries)
            else:
                CostTable(draft).merge(entries)
            draft.replace(target)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    return entries


def quoted(text: str) -> str:
    """A CSV cell, with a leading apostrophe if a spreadsheet would run the text or trim it."""
    return f"'{text}" if text != text.strip() or text.startswith(tuple("=+-@'")) else text


def unquoted(cell: str) -> str:
    return cell[1:] if cell.startswith("'") else cell.strip()


def _check_target(table: CostTable, path: Path, target: Path) -> None:
    table_path = os.path.realpath(table.path)
    linked = target.exists() and table.path.exists() and target.samefile(table.path)
    if linked or str(target) in (table_path, f"{table_path}-journal"):
        raise _unwritable(path, "it is the table itself")
    if target.exists() and not target.is_file():
        raise _unwritable(path, "it is not a plain file")
    if target.exists() and not _is_export(target):
        raise _unwritable(path, "it exists, and is not an earlier export")
    if path.suffix.lower() in (".json", ".toml"):
        raise _unwritable(path, "an export is SQLite, or CSV under a name that ends in .csv")
    if read_only(target) or read_only(target.parent):
        raise _unwritable(path, "it or its folder is read-only")


def _is_export(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    if not start or start.startswith(",".join(COLUMNS[:3]).encode()):
        return True
    try:
        CostTable(path).sets()
    except InputError:
        return False
    return True


def _unwritable(path: Path, cause: str | None) -> InputError:
    return InputError(f"{path}: cannot export to it: {cause}.\n  Name another file.")


def _write_csv(path: Path, entries: list[Entry]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        writer.writerows(map(_cells, entries))
        file.flush()
        os.fsync(file.fileno())


def _cells(entry: Entry) -> list[Any]:
    data = entry._asdict() | to_data(entry.row) | {"format": FORMAT}
    sizes = " ".join(map(str, entry.row.shape.sizes))
    data.update(software=json.dumps(entry.software), sizes=sizes)
    return [quoted(cell) if isinstance(cell := data[name], str) else cell for name in COLUMNS]
