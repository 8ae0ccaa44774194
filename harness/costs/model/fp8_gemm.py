"""The law for FP8 matmuls, which libraries time together with casting their activation.

The cast's time grows with m × k and the GEMM's with m × n × k, so a fit tells them apart. A plan
asks for the GEMM alone.
"""

from dataclasses import replace

from harness.costs.model.gemm import GEMM
from harness.costs.model.law import Level, Prior, Terms, Values, overlapped
from harness.costs.model.ops import Array, Ops
from harness.costs.rows import WITH_CAST

_CAST_BYTES = 3  # a value is read in 16 bits, and written in 8


def cast_us(values: Values, ops: Ops) -> Array:
    """The time of the cast in each op that has one, with any pass that finds its scale."""
    batch, m, _, k = ops.sizes
    streaming_us = values["cast_passes"] * _CAST_BYTES * batch * m * k / ops.bytes_per_us
    has_cast = ops.by_op([variant.name == WITH_CAST for variant in ops.variants])
    return has_cast * overlapped(streaming_us, values["cast_us"], values["cast_overlap"])


def _terms(values: Values, ops: Ops) -> Terms:
    gemm = GEMM.terms(values, ops)
    return gemm._replace(busy_us=gemm.busy_us + cast_us(values, ops))


FP8_GEMM = replace(
    GEMM,
    terms=_terms,
    priors={
        **GEMM.priors,
        "launch_us": Prior(3.0, 0.1),  # no row can tell it from the cast's
        "arithmetic": Prior(0.8, 0.2),
        "cast_us": Prior(5.0, 0.8),
        "cast_passes": Prior(2.0, 0.7),
        "cast_overlap": Prior(0.3, 0.7),
    },
    levels=(Level(lambda variant: (variant.group,), 0.06),),
)
