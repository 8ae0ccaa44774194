"""The cost table: one SQLite file, in which each measurement is committed as it is taken."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import platformdirs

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
        UNIQUE (device, software, tag)
    )""",
    """CREATE TABLE measurements (
        set_id INTEGER NOT NULL REFERENCES sets (id),
        signature TEXT NOT NULL,
        direction TEXT NOT NULL CHECK (direction IN ('forward', 'backward')),
        impl TEXT NOT NULL,
        op TEXT NOT NULL,
        call TEXT NOT NULL,
        category TEXT NOT NULL,
        dtype TEXT NOT NULL,
        shape TEXT NOT NULL,  -- JSON: kind, name and sizes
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
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_VALUES = [each.name for each in fields(Measurement) if each.name not in ("key", "samples_us")]
_COLUMNS = [*CostKey._fields, *_VALUES]


@dataclass(frozen=True)
class MeasurementSet:
    """Times from one device under one set of software versions. Sets are never mixed."""

    id: int
    device: str
    software: Mapping[str, str]
    tag: str
    updated: str


class CostTable:
    """No connection is held open, and the journal is SQLite's default: WAL corrupts on NFS."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        default = platformdirs.user_data_path("harness", appauthor=False) / "costs.sqlite"
        self.path = Path(path or os.environ.get("HARNESS_COSTS") or default).expanduser()

    def sets(self, device: str | None = None) -> list[MeasurementSet]:
        """Those that hold anything, newest first."""
        query = """SELECT id, device, software, tag, updated FROM sets
            WHERE device = coalesce(?, device) AND id IN (SELECT set_id FROM measurements)
            ORDER BY updated DESC"""
        rows = self._read(query, device)
        return [MeasurementSet(i, name, json.loads(soft), *rest) for i, name, soft, *rest in rows]

    def measurements(self, set_id: int) -> dict[CostKey, Measurement]:
        query = f"SELECT {', '.join(_COLUMNS)} FROM measurements WHERE set_id = ? ORDER BY rowid"
        found = map(_measurement, self._read(query, set_id))
        return {each.key: each for each in found}

    def open_set(self, device: str, software: Mapping[str, str], tag: str = "") -> int:
        """Find or make the set, and mark it as the device's newest."""
        identity = device, json.dumps(dict(software), sort_keys=True), tag
        with self._transaction(write=True) as database:
            database.execute(
                """INSERT INTO sets (device, software, tag, updated) VALUES (?, ?, ?, ?)
                ON CONFLICT (device, software, tag) DO UPDATE SET updated = excluded.updated""",
                (*identity, _now()),
            )
            query = "SELECT id FROM sets WHERE device = ? AND software = ? AND tag = ?"
            return int(database.execute(query, identity).fetchone()[0])

    def add(self, set_id: int, measurement: Measurement) -> None:
        """A newer row replaces an older one, unless it says less: a time beats an estimate."""
        updates = ", ".join(f"{name} = excluded.{name}" for name in (*_VALUES, "taken"))
        with self._transaction(write=True) as database:
            database.execute(
                f"""INSERT INTO measurements (set_id, {", ".join(_COLUMNS)}, taken)
                VALUES (?, {"?, " * len(_COLUMNS)}?)
                ON CONFLICT (set_id, signature, direction, impl) DO UPDATE SET {updates}
                WHERE excluded.status IN ('measured', 'failed') OR time_us IS NULL
                    OR (excluded.status = 'fitted' AND status = 'fitted')""",
                (set_id, *_stored(measurement), _now()),
            )

    def _read(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        if not os.path.lexists(self.path):
            return []
        with self._transaction(write=False) as database:
            return [] if _is_empty(database) else database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[sqlite3.Connection]:
        try:
            if write:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as database:
                database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                if not _is_empty(database):
                    self._check_format(database)
                elif write:
                    for statement in _SCHEMA:
                        database.execute(statement)
                yield database
                database.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            raise self._error(f"cannot {'write' if write else 'read'} it: {error}") from None

    def _check_format(self, database: sqlite3.Connection) -> None:
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise self._error("it is another program's database")
        if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            cause = f"it has format {found}, and this harness reads up to {FORMAT}"
            raise self._error(cause, "Upgrade harness, or name another table with --costs.")

    def _error(self, cause: str, remedy: str = "Name another table with --costs.") -> InputError:
        return InputError(f"{self.path}: not a usable cost table: {cause}.\n  {remedy}")


def _stored(row: Measurement) -> list[Any]:
    return [
        *row.key,
        *(json.dumps(row.shape) if n == "shape" else getattr(row, n) for n in _VALUES),
    ]


def _measurement(stored: tuple[Any, ...]) -> Measurement:
    values = dict(zip(_VALUES, stored[3:], strict=True))
    kind, name, sizes = json.loads(values.pop("shape"))
    return Measurement(CostKey(*stored[:3]), shape=Shape(kind, name, tuple(sizes)), **values)


def _is_empty(database: sqlite3.Connection) -> bool:
    return not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
