"""The cost table: one SQLite file, in which each measurement is committed as it is taken."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

import platformdirs

from harness.costs.database import (
    COLUMNS,
    check_sound,
    damaged,
    restored,
    software_of,
    stored,
    transaction,
)
from harness.costs.names import stored_names
from harness.costs.rows import CASE, split_passes, with_traced_load
from harness.errors import InputError
from harness.measure.record import CostKey, Measurement

Rows = dict[CostKey, Measurement]
_Kind = tuple[str, bool]  # a shape's kind, and whether it spans nodes

_NAMES = ", ".join(COLUMNS)
_NEW_VALUES = ", ".join(f"excluded.{name}" for name in COLUMNS)
# A newer row replaces an older one, unless it says less: a time beats an estimate.
_ADD = f"""INSERT INTO measurements (set_id, {_NAMES}, taken) VALUES (?, {"?, " * len(COLUMNS)}?)
    ON CONFLICT (set_id, signature, direction, impl) DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in (*COLUMNS[3:], "taken"))}
    WHERE (excluded.status IN ('measured', 'failed') OR time_us IS NULL
        OR (excluded.status = 'fitted' AND status = 'fitted'))"""
# An imported row may be the same, or older. An older one wins only as a time over an estimate.
_MERGE = f"""{_ADD} AND ({_NAMES}) IS NOT ({_NEW_VALUES})
    AND (excluded.taken >= taken
        OR (excluded.status = 'measured' AND status IN ('fitted', 'skipped')))"""


@dataclass(frozen=True)
class MeasurementSet:
    """Times from one device under one set of software versions. Sets are never mixed."""

    id: int
    device: str
    software: Mapping[str, str]
    tag: str
    updated: str


class Entry(NamedTuple):
    """A row on its way between tables and files. An empty time means the time of its import."""

    device: str
    software: Mapping[str, str]
    row: Measurement
    tag: str = ""
    taken: str = ""
    updated: str = ""  # of its set


class Merged(NamedTuple):
    """What an import did to one set."""

    device: str
    software: Mapping[str, str]
    tag: str
    new: int
    replaced: int
    unchanged: int


class CostTable:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        default = platformdirs.user_data_path("harness", appauthor=False) / "costs.sqlite"
        self.path = Path(path or os.environ.get("HARNESS_COSTS") or default).expanduser()
        self._cache: dict[tuple[int, _Kind | None], tuple[int, Rows]] = {}

    def sets(self, device: str | None = None) -> list[MeasurementSet]:
        """The sets that hold any rows, newest first."""
        with self._reading() as database:
            return _sets(database, device)

    def measurements(self, set_id: int) -> Rows:
        with self._reading() as database:
            return dict(self._rows(database, set_id))

    def counts(self) -> dict[int, dict[tuple[str, str], int]]:
        """For each set, how many rows it has of each kind and status."""
        query = """SELECT set_id, kind, status, count(*) FROM measurements
            GROUP BY set_id, kind, status"""
        counts: dict[int, dict[tuple[str, str], int]] = defaultdict(dict)
        with self._reading() as database:
            for set_id, kind, status, count in database.execute(query):
                counts[set_id][kind, status] = count
        return counts

    def known(
        self,
        device: str,
        tag: str | None = None,
        fabric: str | None = None,
        source: str | None = None,
    ) -> tuple[list[MeasurementSet], Rows]:
        """The sets that a plan draws on, newest first, and the rows that it uses.

        Each kind of op comes from the newest set that has any; of sets imported together, from
        the one with most. Collectives across nodes are a kind of their own, and need the fabric.
        Sets of the given `source` come before all others.
        """
        query = """SELECT kind, spans_nodes, sum(status != 'skipped') FROM measurements
            WHERE set_id = ? AND kind != ? GROUP BY kind, spans_nodes"""
        offers = defaultdict(list)
        with self._reading() as database:
            sets = tagged(_sets(database, device), tag, f"{self.path} has no set of {device}")
            for stored_set in sets:
                of_source = bool(source) and stored_set.software.get("source") == source
                for kind, spans, count in database.execute(query, (stored_set.id, CASE)):
                    if not spans or stored_set.software.get("fabric") == fabric:
                        priority = count > 0, of_source, stored_set.updated, count
                        offers[kind, spans].append((priority, stored_set.id))
            rows, used = {}, set()
            for kind, offered in sorted(offers.items()):
                _, set_id = max(offered, key=lambda offer: offer[0])
                rows.update(self._rows(database, set_id, kind))
                used.add(set_id)
        return [stored_set for stored_set in sets if stored_set.id in used], with_traced_load(rows)

    def entries(self, device: str | None = None, tag: str | None = None) -> list[Entry]:
        """The rows as they stood at one moment, oldest set first."""
        query = f"SELECT taken, {_NAMES} FROM measurements WHERE set_id = ? ORDER BY rowid"
        with self._reading() as database:
            of_device = f" of {device}" if device else ""
            sets = tagged(_sets(database, device), tag, f"{self.path} has no set{of_device}")
            fetched = [
                (stored_set, database.execute(query, (stored_set.id,)).fetchall())
                for stored_set in sets
            ]
        with self._decoding():  # after the lock is gone, since writers wait for it
            return [
                Entry(set_.device, set_.software, restored(values), set_.tag, taken, set_.updated)
                for set_, rows in reversed(fetched)
                for taken, *values in rows
            ]

    def open_set(self, device: str, software: Mapping[str, str], tag: str = "") -> int:
        """Find or make the set, and mark it as the device's newest."""
        with transaction(self.path, write=True) as database:
            check_sound(self.path, database)
            set_id = _set_id(database, device, software, tag)
            database.execute("UPDATE sets SET updated = ? WHERE id = ?", (_now(), set_id))
            return set_id

    def add(self, set_id: int, measurement: Measurement) -> None:
        with transaction(self.path, write=True) as database:
            database.execute(_ADD, (set_id, *stored(measurement), _now()))
            database.execute("UPDATE sets SET revision = random() WHERE id = ?", (set_id,))

    def merge(self, entries: Iterable[Entry]) -> list[Merged]:
        """Add all of the entries or none. A set that gains nothing is left as it was."""
        groups = defaultdict(list)
        for entry in entries:
            groups[set_key(entry)].append(entry)
        with transaction(self.path, write=True) as database:
            check_sound(self.path, database)
            now = _now()
            return [_merge(database, groups[key], now) for key in sorted(groups)]

    def _rows(self, database: Connection, set_id: int, kind: _Kind | None = None) -> Rows:
        """A set's rows, of one kind if given. They are decoded again only when the set changes."""
        result = database.execute("SELECT revision FROM sets WHERE id = ?", (set_id,)).fetchone()
        if not result:
            return {}
        [revision] = result
        cached_revision, _ = self._cache.get((set_id, kind), (None, None))
        if cached_revision != revision:
            only = "AND kind = ? AND spans_nodes = ?" if kind else ""
            query = f"SELECT {_NAMES} FROM measurements WHERE set_id = ? {only} ORDER BY rowid"
            fetched = map(restored, database.execute(query, (set_id, *(kind or ()))))
            rows = {row.key: row for row in fetched}
            self._cache[set_id, kind] = revision, split_passes(rows) if kind else rows
        return self._cache[set_id, kind][1]

    @contextmanager
    def _reading(self) -> Iterator[Connection]:
        with transaction(self.path) as database, self._decoding():
            yield database

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, AttributeError):
            raise damaged(self.path) from None


def set_key(entry: Entry) -> tuple[str, tuple[tuple[str, str], ...], str]:
    return entry.device, tuple(sorted(entry.software.items())), entry.tag


def timestamp(moment: datetime) -> str:
    """The moment as text that sorts in time order."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds")


def tagged(sets: list[MeasurementSet], tag: str | None, lack: str) -> list[MeasurementSet]:
    """The sets with this tag, or all without one. `lack` begins the error if none has it."""
    if tag is None:
        return sets
    if matching := [stored_set for stored_set in sets if stored_set.tag == tag]:
        return matching
    tags = ", ".join(map(repr, sorted({stored_set.tag for stored_set in sets} - {""})))
    remedy = f"The known tags are {tags}." if tags else "None has a tag: give one with --tag."
    raise InputError(f"{lack} with the tag {tag!r}.\n  {remedy}")


def _sets(database: Connection, device: str | None) -> list[MeasurementSet]:
    query = """SELECT id, device, software, tag, updated FROM sets
        WHERE EXISTS (SELECT 1 FROM measurements WHERE set_id = sets.id)
        ORDER BY updated DESC, device, software, tag"""
    records = database.execute(query)
    return [
        MeasurementSet(set_id, name, software_of(soft), *rest)
        for set_id, name, soft, *rest in records
        if device is None or name in stored_names(device)
    ]


def _set_id(database: Connection, device: str, software: Mapping[str, str], tag: str) -> int:
    identity = device, json.dumps(dict(software), sort_keys=True), tag
    insert = "INSERT OR IGNORE INTO sets (device, software, tag, updated) VALUES (?, ?, ?, '')"
    database.execute(insert, identity)
    query = "SELECT id FROM sets WHERE device = ? AND software = ? AND tag = ?"
    return int(database.execute(query, identity).fetchone()[0])


def _merge(database: Connection, entries: Sequence[Entry], now: str) -> Merged:
    identity = entries[0].device, entries[0].software, entries[0].tag
    set_id = _set_id(database, *identity)
    count = "SELECT count(*) FROM measurements WHERE set_id = ?"
    [before] = database.execute(count, (set_id,)).fetchone()
    values = ((set_id, *stored(entry.row), entry.taken or now) for entry in entries)
    if changed := database.executemany(_MERGE, values).rowcount:
        update = "UPDATE sets SET updated = max(updated, ?), revision = random() WHERE id = ?"
        database.execute(update, (max(entry.updated or now for entry in entries), set_id))
    new = database.execute(count, (set_id,)).fetchone()[0] - before
    return Merged(*identity, new, changed - new, len(entries) - changed)


def _now() -> str:
    return timestamp(datetime.now(UTC))
