"""The cost table's file: its format, and the transactions that keep it whole."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

from harness.costs.rows import VALUES, spans_nodes
from harness.errors import InputError
from harness.measure.record import CostKey, Measurement, Shape

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"hrns")
_SCHEMA = (
    """CREATE TABLE sets (
        id INTEGER PRIMARY KEY,
        device TEXT NOT NULL,
        software TEXT NOT NULL,  -- JSON: the versions and settings that change a time
        tag TEXT NOT NULL DEFAULT '',
        updated TEXT NOT NULL,
        revision INTEGER NOT NULL DEFAULT 0,  -- another random number whenever its rows change
        UNIQUE (device, software, tag)
    )""",
    """CREATE TABLE measurements (
        set_id INTEGER NOT NULL REFERENCES sets (id),
        signature TEXT NOT NULL,
        direction TEXT NOT NULL CHECK (direction IN ('forward', 'backward', 'both')),
        impl TEXT NOT NULL,
        op TEXT NOT NULL,
        call TEXT NOT NULL,
        category TEXT NOT NULL,
        dtype TEXT NOT NULL,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        sizes TEXT NOT NULL,  -- integers, with a space between
        spans_nodes INTEGER NOT NULL,
        flops REAL NOT NULL,
        bytes REAL NOT NULL,
        status TEXT NOT NULL CHECK (status IN ('measured', 'fitted', 'skipped', 'failed')),
        time_us REAL CHECK (time_us IS NULL OR (typeof(time_us) = 'real' AND time_us >= 0)),
        spread REAL,
        samples INTEGER NOT NULL,
        launch_us REAL,
        peak_bytes INTEGER,
        clock_mhz INTEGER,
        flags TEXT NOT NULL,
        scale REAL NOT NULL,
        budget_s REAL NOT NULL,
        note TEXT NOT NULL,
        recipe TEXT NOT NULL,
        taken TEXT NOT NULL,
        PRIMARY KEY (set_id, signature, direction, impl)
    )""",
    "CREATE INDEX kinds ON measurements (set_id, kind, spans_nodes, status)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_SHAPE_AT = VALUES.index("shape")
_PLAIN = (*VALUES[:_SHAPE_AT], *VALUES[_SHAPE_AT + 1 :])
_plain_values = attrgetter(*_PLAIN)
COLUMNS = (*CostKey._fields, *Shape._fields, "spans_nodes", *_PLAIN)


def stored(row: Measurement) -> tuple[Any, ...]:
    """The row's values, in the order of COLUMNS."""
    kind, name, sizes = row.shape
    text = " ".join(map(str, sizes))
    return (*row.key, kind, name, text, spans_nodes(row.shape), *_plain_values(row))


def restored(values: Sequence[Any]) -> Measurement:
    kind, name, sizes, _, *plain = values[3:]
    plain.insert(_SHAPE_AT, Shape(kind, name, tuple(map(int, sizes.split()))))
    return Measurement(CostKey(*values[:3]), *plain)


def software_of(text: str) -> dict[str, str]:
    software = json.loads(text)
    if not isinstance(software, dict):
        raise ValueError("software must be a JSON object of names and versions")
    return software


@contextmanager
def transaction(path: Path, write: bool = False) -> Iterator[sqlite3.Connection]:
    """One transaction on a connection of its own, which does not outlive it.

    The journal is SQLite's default, because WAL corrupts on NFS.
    """
    try:
        if write:
            _check_writable(path)
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not os.path.lexists(path):
            yield from _blank()
            return
        with closing(sqlite3.connect(path.absolute(), 60, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                _check_format(path, database)
            elif path.stat().st_size == 1:  # which SQLite takes for an empty database
                raise _unusable(path, "it is not a database")
            elif write:
                _create(database)
            else:
                yield from _blank()
                return
            yield database
            database.execute("COMMIT")
    except (sqlite3.Error, OSError, UnicodeError) as error:
        raise _unusable(path, f"cannot {'write' if write else 'read'} it: {error}") from None


def check_sound(path: Path, database: sqlite3.Connection) -> None:
    """Refuse a damaged file, which SQLite would write to so long as it did not meet the damage."""
    if database.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
        raise damaged(path)


def read_only(path: Path) -> bool:
    """Whether the path is read-only, by its permission bits too, as root may write to anything."""
    return path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def damaged(path: Path) -> InputError:
    remedy = "Restore it from an export, or name another table with --costs."
    return _unusable(path, "it is corrupt", remedy)


def _blank() -> Iterator[sqlite3.Connection]:
    """An empty database in memory, which is how a table that was never written reads."""
    with closing(sqlite3.connect(":memory:")) as database:
        _create(database)
        yield database


def _create(database: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        database.execute(statement)


def _check_writable(path: Path) -> None:
    """Check the table, and also its folder, where the journal is written."""
    for place, what in ((path, "it"), (Path(os.path.realpath(path)).parent, "its folder")):
        if read_only(place):
            remedy = "Make it writable, or name another table with --costs."
            raise _unusable(path, f"cannot write it: {what} is read-only", remedy)


def _check_format(path: Path, database: sqlite3.Connection) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise _unusable(path, "it is another program's database")
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        cause = f"it has format {version}, and this harness reads up to {FORMAT}"
        raise _unusable(path, cause, "Upgrade harness, or name another table with --costs.")


def _unusable(
    path: Path, cause: str, remedy: str = "Name another table with --costs."
) -> InputError:
    return InputError(f"{path}: not a usable cost table: {cause}.\n  {remedy}")
