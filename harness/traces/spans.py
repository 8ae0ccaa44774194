"""Sets of time, as arrays with a row of start and end for each span."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Spans = NDArray[np.float64]


def spans_of(pairs: Iterable[tuple[float, float]]) -> Spans:
    return np.array(list(pairs), float).reshape(-1, 2)


def gaps(window: tuple[float, float], *sets: Spans) -> Spans:
    """The parts of the window that none of the sets covers, in order."""
    spans = np.clip(np.concatenate(sets), *window)
    spans = spans[np.argsort(spans[:, 0])]
    starts = np.concatenate([window[:1], np.maximum.accumulate(spans[:, 1])])
    ends = np.concatenate([spans[:, 0], window[1:]])
    return np.stack([starts, ends], 1)[ends > starts]


def lengths(spans: Spans) -> NDArray[np.float64]:
    return spans[:, 1] - spans[:, 0]


def uncovered(window: tuple[float, float], *sets: Spans) -> float:
    return float(lengths(gaps(window, *sets)).sum())
