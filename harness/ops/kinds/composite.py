"""Ops that launch several kernels, such as an FP8 matmul. `composite_parts.py` lists those."""

from math import prod

from harness.ops.call import Call, short_dtype
from harness.ops.composite_parts import MatmulSizes, UpdateSizes, chunk_rows, parts_of
from harness.ops.instance import Instance
from harness.ops.kinds.base import CostShape, Factors, OpKind, Workload
from harness.ops.optimizers import state_of


class Composite(OpKind):
    role = "matmul"

    def matmul_flops(self, instance: Instance) -> int:
        """The FLOPs of the one matmul that the op stands for. An optimizer update has none."""
        sizes = _sizes(instance.call)
        if isinstance(sizes, UpdateSizes):
            return 0
        return 2 * sizes.batch * sizes.m * sizes.n * sizes.k

    def workload(self, instance: Instance, backward: bool) -> Workload:
        call = instance.call
        parts = parts_of(_name(call), _sizes(call), short_dtype(call.operands[0].dtype), backward)
        flops = sum(part.runs * part.flops for part in parts)
        return Workload(flops, sum(part.runs * part.bytes for part in parts))

    def scratch_bytes(self, instance: Instance) -> int:
        call = instance.call
        sizes, item_bytes = _sizes(call), call.operands[0].dtype.itemsize
        if isinstance(sizes, UpdateSizes):
            if _name(call) != "muon":
                return 0
            # The gradient and the update in fp32, two iterates and two Gram matrices in bf16.
            fp32_bytes = 4 if sizes.grad_bytes == 4 else 8  # an fp32 gradient needs no copy
            return ((fp32_bytes + 4) * sizes.long + 4 * sizes.short) * sizes.short
        m, n, k = sizes.m, sizes.n, sizes.k
        if call.op.category == "loss":  # a chunk's logits and their fp32 copy are gone by backward
            gradients = sum(tensor.nbytes for tensor in call.operands if tensor.requires_grad)
            return max(chunk_rows(m) * n * (item_bytes + 4) - gradients, 0)
        if _name(call) == "fp8_matmul":  # the operands of one matmul
            return m * n + max(n * sizes.input_grad, m * sizes.weight_grad) * k
        return sizes.batch * n * k * item_bytes

    def cost_shape(self, instance: Instance) -> CostShape:
        return "composite", _name(instance.call), tuple(_sizes(instance.call))

    def separable_factors(self, instance: Instance) -> tuple[Factors, ...]:
        """Only an FP8 matmul's weight gradient can be computed separately.

        The fused loss computes its weight's gradient in forward, and a packed weight is frozen.
        """
        return (Factors(0, 1),) if _name(instance.call) == "fp8_matmul" else ()


def _name(call: Call) -> str:
    return call.op.name.rpartition(".")[2]


def _sizes(call: Call) -> MatmulSizes | UpdateSizes:
    return _update_sizes(call) if call.op.category == "optimizer" else _matmul_sizes(call)


def _matmul_sizes(call: Call) -> MatmulSizes:
    input, weight = call.operands[:2]
    packed = 1 if call.get("scales") is None else 2  # values in each of the weight's elements
    batch, k = prod(weight.shape[:-2]), input.shape[-1]
    n, bits = weight.numel * packed // (batch * k), 8 * weight.dtype.itemsize // packed
    grads = int(input.requires_grad), int(weight.requires_grad)
    return MatmulSizes(batch, input.numel // (batch * k), n, k, bits, *grads)


def _update_sizes(call: Call) -> UpdateSizes:
    weight, grad = call.operands[:2]
    state = state_of(call.get("optimizer", _name(call)), (1,), mastered=False)
    moments = sum(dtype.itemsize for _, dtype in state[:2])  # any scales follow them
    short, long = sorted((1, *weight.shape)[-2:])
    return UpdateSizes(short, long, grad.dtype.itemsize, moments)
