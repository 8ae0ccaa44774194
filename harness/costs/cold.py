"""What a call on a CPU loses to cold caches, which its time in a loop leaves out."""

from collections import defaultdict
from collections.abc import Iterable
from math import log1p
from statistics import median

import numpy as np

from harness.measure.record import Measurement


class ColdStarts:
    """For calls that were not timed: by size between like rows, or else the usual figure."""

    def __init__(self, rows: Iterable[Measurement]) -> None:
        points: dict[tuple[str, ...], list[tuple[float, float]]] = defaultdict(list)
        kinds: dict[bool, list[float]] = defaultdict(list)
        for row in rows:
            if row.launch_us is not None and row.status == "measured":
                points[_likeness(row)].append((log1p(row.bytes), row.launch_us))
                kinds[row.shape.kind == "collective"].append(row.launch_us)
        self._curves = {key: np.array(sorted(each)).T for key, each in points.items()}
        self._usual_us = {key: median(each) for key, each in kinds.items()}

    def time_us(self, query: Measurement) -> float:
        if (curve := self._curves.get(_likeness(query))) is not None:
            return float(np.interp(log1p(query.bytes), *curve))
        return self._usual_us.get(query.shape.kind == "collective", 0.0)


def _likeness(row: Measurement) -> tuple[str, ...]:
    return row.op, row.key.direction, row.key.impl
