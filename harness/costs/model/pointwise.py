"""The law for ops that stream through memory, for scans, and for every op on a CPU."""

from dataclasses import replace

import numpy as np

from harness.costs.model.law import Law, Level, Prior, Terms, Values, memory_us
from harness.costs.model.ops import Array, Ops


def _terms(values: Values, ops: Ops) -> Terms:
    busy = memory_us(values, ops) + ops.flops / (ops.flops_per_us * values["arithmetic"])

    def features() -> list[Array]:
        return [np.log(busy + values["launch_us"]), *np.log(ops.sizes)]

    return Terms(values["launch_us"], busy, features)


POINTWISE = Law(
    _terms,
    {
        "launch_us": Prior(2.5, 0.3),
        "arithmetic": Prior(0.7, 0.3),
        "memory": Prior(0.85, 0.03),
        "cache_mb": Prior(25.0, 0.3),
        "cache_gain": Prior(1.1, 0.08),
    },
    (
        Level(lambda variant: (variant.name, variant.fused), 0.25),
        Level(lambda variant: (variant.group,), 0.2),
    ),
    family=lambda variant: variant.place or variant.fused,
    lengths=(5, 12, 8),
    error=0.35,
    drift=0.08,
    shared=0.02,
)

# No profile has a scan, so these are assumed: about five kernels, whose matmuls are a chunk wide
# and have exponentials between them.
SCAN = replace(
    POINTWISE,
    priors={
        **POINTWISE.priors,
        "launch_us": Prior(25.0, 0.5),
        "arithmetic": Prior(0.3, 0.5),
        "memory": Prior(0.7, 0.2),
    },
    family=lambda variant: variant.name,
    lengths=(5, *[8] * 6),
    error=0.6,
)


def on_cpu(law: Law, sizes: int) -> Law:
    """The law for a CPU: no tiles to model, but dtypes and passes differ up to a hundredfold."""
    return replace(
        law,
        terms=_terms,
        priors={
            "launch_us": Prior(5.0, 1.0),
            "arithmetic": Prior(1.0, 0.3),
            "memory": Prior(1.0, 0.3),
            "cache_mb": Prior(8.0, 1.0),
            "cache_gain": Prior(2.0, 0.7),
        },
        levels=(
            Level(lambda variant: (variant.direction, variant.dtype), 0.7),
            Level(lambda variant: (variant.group,), 0.9),
        ),
        lengths=(4, *[8] * sizes),
        drift=0.2,
        shared=0.2,
        anchored=False,
    )
