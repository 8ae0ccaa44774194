"""Times that remember what they were spent on and where their figures came from."""

import numpy as np
from numpy.typing import NDArray

from harness.costs.prices import PROVENANCES, Price

PARTS = (
    "matmuls",
    "attention",
    "other ops",
    "recompute",
    "collectives in ops",
    "pipeline sends",
    "data-parallel traffic",
    "optimizer",
)
_CATEGORY_PARTS = {"linear": "matmuls", "conv": "matmuls", "attention": "attention"}

# Microseconds, a row for each part. The columns are the provenances, then the uncertainty.
# Ledgers add and scale as arrays do.
Ledger = NDArray[np.float64]


def empty() -> Ledger:
    return np.zeros((len(PARTS), len(PROVENANCES) + 1))


def charge(ledger: Ledger, part: str, price: Price, times: float = 1.0) -> None:
    # Errors are added, not added in quadrature: a model that is wrong is wrong for every layer.
    row, time_us = PARTS.index(part), price.time_us * times
    ledger[row, PROVENANCES.index(price.provenance)] += time_us
    ledger[row, -1] += time_us * price.uncertainty


def part_of(category: str) -> str:
    return _CATEGORY_PARTS.get(category, "other ops")


def total_us(ledger: Ledger) -> float:
    return float(ledger[:, :-1].sum())


def parts_us(ledger: Ledger) -> dict[str, float]:
    return dict(zip(PARTS, ledger[:, :-1].sum(axis=1).tolist(), strict=True))


def shares(ledger: Ledger) -> dict[str, float]:
    return dict(zip(PROVENANCES, (ledger[:, :-1].sum(0) / total_us(ledger)).tolist(), strict=True))


def uncertainty(ledger: Ledger) -> float:
    return float(ledger[:, -1].sum()) / total_us(ledger)
