"""The ops that training recipes put in a graph: `recipe.NAME` in `ops.toml`."""

from harness.ops.recipes.fp8 import fp8_matmul
from harness.ops.recipes.fp8_kernels import fp8_cast, fp8_scale, scaled_mm
from harness.ops.recipes.loss import linear_cross_entropy
from harness.ops.recipes.unpacking import unpacking_matmul

__all__ = [
    "fp8_cast",
    "fp8_matmul",
    "fp8_scale",
    "linear_cross_entropy",
    "scaled_mm",
    "unpacking_matmul",
]
