"""Sort more values than should be held in memory."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from harness.errors import InputError

T = TypeVar("T")


class SortedOnDisk(Generic[T]):
    """Values in the order of their keys. SQLite keeps 2 MB in memory, and the rest in a file.

    That file has no name, so nothing else can read it, and nothing is left behind.
    """

    def __init__(self, keyed: Iterable[tuple[str | int, T]]) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        with _needing_space():
            self._database.execute("CREATE TABLE items (key, value)")
            self._database.execute("CREATE INDEX by_key ON items (key)")
            pickled = ((key, pickle.dumps(value)) for key, value in keyed)
            self._database.executemany("INSERT INTO items VALUES (?, ?)", pickled)

    def __iter__(self) -> Iterator[T]:
        with _needing_space():
            for [value] in self._database.execute("SELECT value FROM items ORDER BY key, rowid"):
                yield pickle.loads(value)


@contextmanager
def _needing_space() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        remedy = "Set TMPDIR to a folder that has space."
        raise InputError(f"cannot write a temporary file: {error}.\n  {remedy}") from None
