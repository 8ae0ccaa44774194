"""Which trainer's file this is, and what it says.

A trainer's `read.py` has `read`, which gives a `Reading` of a `SavedFile`. It gives None for a file
that is not its own, and raises `InputError` for one that is but cannot be read.
"""

from importlib import import_module

from harness.tabular.saved import SavedFile
from harness.trainers import TRAINERS
from harness.trainers.reading import Reading


def reading_of(file: SavedFile) -> Reading | None:
    readers = (import_module(f"harness.trainers.{name}.read") for name in TRAINERS)
    return next(filter(None, (reader.read(file) for reader in readers)), None)
