"""FP8's kernels as ops of their own: the GEMM without its casts, the cast and the amax pass."""

from harness.ops.composite_parts import FP8_CAST, FP8_SCALE, gemm_kind
from harness.ops.instance import Instance
from harness.ops.kinds.base import CostShape, OpKind


class ScaledMatmul(OpKind):
    role = "matmul"

    def matmul_flops(self, instance: Instance) -> int:
        return 2 * instance.outputs[0].numel * instance.call.operands[0].shape[-1]

    def cost_shape(self, instance: Instance) -> CostShape:
        (groups, m, k), (_, n, _) = (tensor.shape for tensor in instance.call.operands)
        return gemm_kind(groups), "matmul", (groups, m, n, k)

    def cost_dtype(self, instance: Instance) -> str:
        return "fp8_block" if instance.call.get("scaling") == "block" else "fp8"


class Fp8Cast(OpKind):
    def cost_shape(self, instance: Instance) -> CostShape:
        kind, name, sizes = super().cost_shape(instance)
        return kind, FP8_CAST if name == "fp8_cast" else FP8_SCALE, sizes
