"""What a call on a CPU loses to cold caches, which its time in a loop leaves out."""

from collections import defaultdict
from collections.abc import Iterable
from math import log1p
from statistics import median

import numpy as np

from harness.measure.record import Measurement


class ColdStarts:
    """Cold-cache penalties for calls that were not timed.

    A penalty is interpolated by size between rows of the same op, or else is the table's median.
    """

    def __init__(self, rows: Iterable[Measurement]) -> None:
        points: dict[tuple[str, ...], list[tuple[float, float]]] = defaultdict(list)
        by_is_collective: dict[bool, list[float]] = defaultdict(list)
        for row in rows:
            if row.launch_us is not None and row.status == "measured":
                points[_curve_key(row)].append((log1p(row.bytes), row.launch_us))
                by_is_collective[row.shape.kind == "collective"].append(row.launch_us)
        self._curves = {key: np.array(sorted(curve)).T for key, curve in points.items()}
        self._median_us = {key: median(times) for key, times in by_is_collective.items()}

    def time_us(self, query: Measurement) -> float:
        if (curve := self._curves.get(_curve_key(query))) is not None:
            return float(np.interp(log1p(query.bytes), *curve))
        return self._median_us.get(query.shape.kind == "collective", 0.0)


def _curve_key(row: Measurement) -> tuple[str, ...]:
    return row.op, row.key.direction, row.key.impl
