"""A law is an analytical formula for an op's time. Each kind of op has one, in its own file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.costs.model.ops import Array, Ops, Variant

Values = Mapping[str, float]

_USUAL_PROCESSORS = 120
_HEATING_US = 500.0


class Prior(NamedTuple):
    """The log-normal prior of a positive constant."""

    usual: float
    width: float  # the standard deviation of its logarithm


class Level(NamedTuple):
    """A way to group variants: those with one label share factors on fixed and busy time."""

    label: Callable[[Variant], tuple[str, ...]]
    width: float  # of the logarithm of those factors


class Terms(NamedTuple):
    """A law's time for each op, as a fixed part and a part that grows with the work."""

    fixed_us: Array | float
    busy_us: Array
    features: Callable[[], list[Array]]  # what the residual is a function of


@dataclass(frozen=True)
class Law:
    """The formula for one kind of op, with the priors under which it is fitted."""

    terms: Callable[[Values, Ops], Terms]
    priors: Mapping[str, Prior]
    levels: tuple[Level, ...]
    family: Callable[[Variant], str]  # an op is `fitted` only if its family was measured
    lengths: tuple[float, ...]  # how far the residual usually reaches along each feature
    error: float  # of the logarithm of a time, with the usual constants on a known datasheet
    drift: float  # the error added a factor of e beyond what was measured; it grows as the root
    shared: float = 0.5  # the usual correlation of the residual between variants
    anchored: bool = False  # a variant that was not measured is like the one measured most
    # A row that is slower than the law by more than this logarithm says nothing of its neighbours.
    glitch: float = np.inf


def processors(ops: Ops) -> tuple[int, bool]:
    """The device's count of multiprocessors, and whether it is known or assumed."""
    known = ops.cluster.device.processors
    return known or _USUAL_PROCESSORS, known is not None


def waves(blocks: Array, ops: Ops) -> Array:
    """How many waves the blocks run in, one to a processor. A part-full last wave counts whole."""
    count, known = processors(ops)
    return np.ceil(blocks / count) if known else np.maximum(blocks / count + 0.4, 1)


def overlapped(first: Array, second: Array | float, overlap: float) -> Array:
    """Two times combined: their sum when `overlap` is near 0, and the longer when it is large."""
    longer = np.maximum(np.maximum(first, second), 1e-12)
    return longer * (1 + (np.minimum(first, second) / longer) ** (1 + overlap)) ** (
        1 / (1 + overlap)
    )


def throttled(values: Values, arithmetic_us: Array) -> Array:
    """The arithmetic time after throttling: a long matmul meets the power limit and slows."""
    return arithmetic_us * (1 + values["throttle"] * arithmetic_us / (arithmetic_us + _HEATING_US))


def memory_us(values: Values, ops: Ops) -> Array:
    """The time to move the ops' bytes. What fits in the cache moves faster, by `cache_gain`."""
    cached = 1 / (1 + (ops.bytes / (values["cache_mb"] * 1e6)) ** 3)
    ratio = 1 - cached + cached / values["cache_gain"]
    return ops.bytes * ratio / (ops.bytes_per_us * values["memory"])
