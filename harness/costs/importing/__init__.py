"""Read measurements from other tools' files, and from other tables."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from harness.costs.importing import op_tables
from harness.costs.importing.files import Given, Refusal, decoded, read_bytes
from harness.costs.importing.repeats import merge_repeats
from harness.costs.importing.sheet import Sheet
from harness.measure.record import Measurement


class Imported(NamedTuple):
    device: str
    software: Mapping[str, str]
    row: Measurement


def read_measurements(path: str | os.PathLike[str]) -> list[Imported]:
    """In the file's order, with the repeats of a key merged."""
    try:
        sheet = Sheet(Path(path), decoded(read_bytes(Path(path))), op_tables.COLUMNS)
    except Refusal as refusal:
        raise refusal.at(Path(path)) from None
    entries = merge_repeats(op_tables.OpTable(sheet, Given()).entries())
    return [Imported(*each[:3]) for each in entries]
