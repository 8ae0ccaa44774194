"""What a physical law is. Each kind of op has one, in a file of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.costs.model.ops import Array, Ops, Variant

Values = Mapping[str, float]

_USUAL_PROCESSORS = 120
_HEATING_US = 500.0


class Prior(NamedTuple):
    """A positive constant before any measurement."""

    usual: float
    width: float  # the standard deviation of its logarithm


class Level(NamedTuple):
    """Variants with one label share a factor on their fixed time, and one on their busy time."""

    label: Callable[[Variant], tuple[str, ...]]
    width: float  # of the logarithm of those factors


class Terms(NamedTuple):
    fixed_us: Array | float
    busy_us: Array
    features: Callable[[], list[Array]]  # what the residual is a function of


@dataclass(frozen=True)
class Law:
    terms: Callable[[Values, Ops], Terms]
    priors: Mapping[str, Prior]
    levels: tuple[Level, ...]
    family: Callable[[Variant], str]  # an op is `fitted` only if its family was measured
    lengths: tuple[float, ...]  # how far the residual usually reaches along each feature
    error: float  # of the logarithm of a time, with the usual constants on a known datasheet
    drift: float  # the error added a factor of e beyond what was measured; it grows as the root
    shared: float = 0.5  # the usual correlation of the residual between variants
    anchored: bool = False  # a variant that was not measured is like the one measured most


def processors(ops: Ops) -> tuple[int, bool]:
    """The count, and whether it is known."""
    known = ops.cluster.device.processors
    return known or _USUAL_PROCESSORS, known is not None


def waves(blocks: Array, ops: Ops) -> Array:
    """Blocks run one to a processor, so a last wave that is part full takes as long as any."""
    count, known = processors(ops)
    return np.ceil(blocks / count) if known else np.maximum(blocks / count + 0.4, 1)


def overlapped(first: Array, second: Array, overlap: float) -> Array:
    """Their sum when `overlap` is near 0, and the longer of the two when it is large."""
    longer = np.maximum(np.maximum(first, second), 1e-12)
    return longer * (1 + (np.minimum(first, second) / longer) ** (1 + overlap)) ** (
        1 / (1 + overlap)
    )


def throttled(values: Values, arithmetic_us: Array) -> Array:
    """A product that runs for long meets the power limit, and the clock falls."""
    return arithmetic_us * (1 + values["throttle"] * arithmetic_us / (arithmetic_us + _HEATING_US))


def memory_us(values: Values, ops: Ops) -> Array:
    """What fits in the cache moves faster, by `cache_gain`."""
    cached = 1 / (1 + (ops.bytes / (values["cache_mb"] * 1e6)) ** 3)
    ratio = 1 - cached + cached / values["cache_gain"]
    return ops.bytes * ratio / (ops.bytes_per_us * values["memory"])
