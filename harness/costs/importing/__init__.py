"""Read measurements from other tools' files, and from other tables."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from harness.costs.importing.given import Given
from harness.costs.importing.reading import read_files, read_queries
from harness.measure.record import Measurement

__all__ = ["Given", "Imported", "read_files", "read_measurements", "read_queries"]


class Imported(NamedTuple):
    device: str
    software: Mapping[str, str]
    row: Measurement


def read_measurements(path: str | os.PathLike[str]) -> list[Imported]:
    """The measurements in a file of any importable form, in its order, with repeats merged."""
    entries = read_files([Path(path)], Given())
    return [Imported(entry.device, entry.software, entry.row) for entry in entries]
