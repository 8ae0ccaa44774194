"""Kinds of op. Each file says all that differs for one: FLOPs, bytes, cost shape, context split.

`base.OpKind` has the defaults, which describe a pointwise op.
"""

from harness.ops.instance import Instance
from harness.ops.kinds.attention import Attention
from harness.ops.kinds.base import OpKind, Workload
from harness.ops.kinds.composite import Composite
from harness.ops.kinds.fp8 import Fp8Cast, ScaledMatmul
from harness.ops.kinds.matmul import Convolution, GroupedMatmul, Matmul
from harness.ops.kinds.optimizer import AdamW
from harness.ops.kinds.scan import Scan

_POINTWISE, _COMPOSITE, _ADAMW = OpKind(), Composite(), AdamW()
_BY_CATEGORY = {"linear": Matmul(), "conv": Convolution(), "attention": Attention(), "scan": Scan()}
_BY_RULE = {
    "expert_matmul": GroupedMatmul(),
    "grouped_mm": GroupedMatmul(),
    "scaled_mm": ScaledMatmul(),
    "fp8_cast": Fp8Cast(),
}


def kind_of(instance: Instance) -> OpKind:
    op = instance.call.op
    if op.composite:
        return _COMPOSITE
    if op.name == "optim.adamw":
        return _ADAMW
    return _BY_RULE.get(op.rule) or _BY_CATEGORY.get(op.category, _POINTWISE)


def flops(instance: Instance) -> int:
    """Forward FLOPs as torch's counter counts them: matmuls only, attention unmasked."""
    return kind_of(instance).flops(instance)


def workload(instance: Instance, backward: bool) -> Workload:
    """The FLOPs that a good GPU kernel executes, and the bytes that it moves, in one pass."""
    return kind_of(instance).workload(instance, backward)


def scratch_bytes(instance: Instance) -> int:
    """The op's temporary memory, beyond its results and gradients."""
    return kind_of(instance).scratch_bytes(instance)


def footprint_bytes(instance: Instance, gpu: bool) -> int:
    """The memory that running the op forward and backward takes."""
    operands = sum(tensor.extent * tensor.dtype.itemsize for tensor in instance.call.operands)
    gradients = sum(tensor.nbytes for tensor in instance.tensors if tensor.requires_grad)
    temporaries = instance.buffer_bytes(gpu) + scratch_bytes(instance)
    return operands + instance.new_bytes + gradients + temporaries
