"""The two forms that `costs export` writes: a table, and a CSV with every field of one."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.costs.database import FORMAT, check_sound, transaction
from harness.costs.export import COLUMNS, NUMBERS, unquoted
from harness.costs.importing.documents import moment, versions
from harness.costs.rows import from_data
from harness.costs.table import CostTable, Entry
from harness.tabular.figures import Figures
from harness.tabular.files import Refusal
from harness.tabular.sheet import Cells, Sheet

_MAY_BE_EMPTY = ("time_us", "spread", "launch_us", "peak_bytes", "clock_mhz")


def is_table(path: Path) -> bool:
    try:
        if not path.is_file():  # a look would use up a pipe
            return False
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError:
        return False


def read_table(path: Path) -> list[Entry]:
    with transaction(path) as database:
        check_sound(path, database)
    return CostTable(path.absolute()).entries()


def is_export(sheet: Sheet) -> bool:
    return len(sheet.columns) > len(COLUMNS) // 2


def read_csv(sheet: Sheet) -> list[Entry]:
    if missing := [name for name in COLUMNS if name not in sheet.columns]:
        cause = f"the header lacks {', '.join(missing)}, which an exported table has"
        raise Refusal(cause, "Export it again.").at(sheet.path, sheet.line)
    figures = sheet.figures((), NUMBERS)
    return sheet.read(lambda cells: _entry(cells, figures))


def _entry(cells: Cells, figures: Figures) -> Entry:
    data: dict[str, Any] = {}
    for name, cell in cells.items():
        if name not in NUMBERS:
            data[name] = unquoted(cell)
        elif cell.strip() or name not in _MAY_BE_EMPTY:
            data[name] = figures.plain(name, cell)
    if float(version := data["format"]) > FORMAT:
        cause = f"it has format {version}, and this harness reads up to {FORMAT}"
        raise Refusal(cause, "Upgrade harness.")
    if not data["device"]:
        raise Refusal("device is empty")
    try:
        row = from_data(data | {"sizes": data["sizes"].split()})
    except ValueError as error:
        raise Refusal(str(error)) from None
    taken, updated = (moment(name, data[name]) for name in ("taken", "updated"))
    software = _software(data["software"])
    return Entry(data["device"], software, row, data["tag"], taken, updated)


@lru_cache(maxsize=256)
def _software(text: str) -> dict[str, str]:
    try:
        return versions(json.loads(text))
    except (ValueError, RecursionError):
        return versions(None)
