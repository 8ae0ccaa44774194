"""Matmuls, and convolutions as the matmuls that implement them."""

from math import prod

from harness.ops.composite_parts import gemm_kind
from harness.ops.instance import Instance
from harness.ops.kinds.base import CostShape, Factors, OpKind


class Matmul(OpKind):
    role = "matmul"

    def matmul_flops(self, instance: Instance) -> int:
        call = instance.call
        left, right = call.operands[-2:] if call.op.rule == "matmul" else call.operands[:2]
        if call.op.rule == "grouped_mm" and left.ndim == right.ndim == 2:
            return 2 * left.numel * right.shape[-1]  # the groups divide the inner dimension
        return 2 * instance.outputs[0].numel * left.shape[-1]

    def cost_shape(self, instance: Instance) -> CostShape:
        call, out = instance.call, instance.outputs[0]
        if not out.numel:
            return super().cost_shape(instance)
        right = call.operands[-1 if call.op.rule == "matmul" else 1]
        batch, n = prod(right.shape[:-2]), out.shape[-1] if right.ndim > 1 else 1
        k = max(self.flops(instance) // (2 * out.numel), 1)
        return "gemm", "matmul", (batch, max(out.numel // (batch * n), 1), n, k)

    def separable_factors(self, instance: Instance) -> tuple[Factors, ...]:
        call = instance.call
        if call.op.rule == "matmul":  # any bias comes first, and either side may be the weight
            left, right = len(call.operands) - 2, len(call.operands) - 1
            return Factors(left, right), Factors(right, left)
        return (Factors(0, 1),) if call.op.rule in ("linear", "expert_matmul", "grouped_mm") else ()


class GroupedMatmul(Matmul):
    """A matmul for each expert, in one kernel. Offsets are taken to make equal groups."""

    def cost_shape(self, instance: Instance) -> CostShape:
        (left, right), offsets = instance.call.operands[:2], instance.call.get("offs")
        if not (left.numel and right.numel):
            return super().cost_shape(instance)
        groups, n, k = offsets.numel if offsets else right.shape[0], right.shape[-1], left.shape[-1]
        if right.ndim == 2:  # the groups divide the inner dimension, or else the columns
            n, k = (n, max(k // groups, 1)) if left.ndim == 2 else (max(n // groups, 1), k)
        m = max(self.flops(instance) // (2 * groups * n * k), 1)
        return gemm_kind(groups), "matmul", (groups, m, n, k)


class Convolution(OpKind):
    role = "matmul"

    def matmul_flops(self, instance: Instance) -> int:
        call = instance.call
        slid_over = call.operands[0] if call.op.rule == "conv_transpose" else instance.outputs[0]
        return 2 * slid_over.numel * prod(call.get("weight").shape[1:])

    def cost_shape(self, instance: Instance) -> CostShape:
        call, out = instance.call, instance.outputs[0]
        if not out.numel:
            return super().cost_shape(instance)
        groups, channels = call.get("groups", 1), out.shape[1 - call.get("weight").ndim]
        k = max(self.flops(instance) // (2 * out.numel), 1)
        return "gemm", "conv", (groups, out.numel // channels, channels // groups, k)

    def separable_factors(self, instance: Instance) -> tuple[Factors, ...]:
        return (Factors(0, 1),)
