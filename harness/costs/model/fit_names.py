"""Which fit a row belongs to. Ops of one kind are fitted apart where they run on other kernels.

A fit's name is the kind, then a word for the kernels if they are not the kind's usual ones.
"""

from math import isclose

from harness.costs.rows import FP8_TYPES, LATENT_WIDTHS
from harness.measure.record import Measurement
from harness.ops.composite_parts import FP8_CAST, FP8_SCALE


def fit_name(row: Measurement, gpu: bool) -> str:
    kind, name, _ = row.shape
    if kind == "dispatch":
        return f"{kind} {name}"
    if not gpu:
        return plain_name(kind)
    if row.dtype in FP8_TYPES and kind in ("gemm", "grouped_gemm", "expert_block"):
        return f"{kind} {row.dtype}"
    if kind == "pointwise" and name in (FP8_CAST, FP8_SCALE):
        return "pointwise fp8"
    return "attention latent" if kind == "attention" and _is_latent(row) else kind


def plain_name(name: str) -> str:
    """The fit that stands in for this one where it is lacking: `gemm`, for any GEMM."""
    return name.split()[0].removeprefix("grouped_")


def _is_latent(row: Measurement) -> bool:
    """Whether attention's values are as narrow as latent attention's, which only its FLOPs say."""
    batch, heads, _, seq, head_dim, causal = row.shape.sizes
    passes = 2.5 if row.key.direction == "backward" else 1
    flops = 2 * batch * heads * seq**2 * sum(LATENT_WIDTHS) * (1 - causal / 2) * passes
    return head_dim == LATENT_WIDTHS[0] and isclose(row.flops, flops, rel_tol=0.05)
