"""AdamW's update, whose bytes depend on which of its tensors have to be cast."""

from harness.ops.instance import Instance
from harness.ops.kinds.base import OpKind, Workload


class AdamW(OpKind):
    def workload(self, instance: Instance, backward: bool) -> Workload:
        """The fused kernel reads four tensors of one dtype, and writes all but the gradient."""
        weight, gradient, *state = instance.call.operands
        updated = state[2] if len(state) > 2 else weight  # the master, if there is one
        copies = [(weight, 1), (gradient, 1), *((moment, 2) for moment in state[:2])]
        cast = sum(
            count * (tensor.nbytes + updated.nbytes)
            for tensor, count in copies
            if tensor.dtype != updated.dtype
        )
        return Workload(0, 7 * updated.nbytes + cast)
