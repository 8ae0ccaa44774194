"""Which fit a row belongs to. Ops of one kind are fitted apart where they run on other kernels.

A fit's name is the kind, then a word for the kernels if they are not the kind's usual ones.
"""

from harness.costs.rows import FP8_TYPES, is_latent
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
    return "attention latent" if is_latent(row) else kind


def plain_name(name: str) -> str:
    """The fit that stands in for this one where it is lacking: `gemm`, for any GEMM."""
    return name.split()[0].removeprefix("grouped_")
