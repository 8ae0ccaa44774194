"""The arithmetic and the memory traffic of a call, forward and backward."""

from math import prod
from typing import NamedTuple

from harness.ops import composite
from harness.ops.call import TensorType
from harness.ops.instance import Instance
from harness.ops.spans import Span

_LOOK_UPS = ("embedding", "gather", "index_select", "getitem")


class Work(NamedTuple):
    flops: float
    bytes: float


def flops(instance: Instance) -> int:
    """Forward FLOPs as torch's counter and MFU count them: products only, attention unmasked."""
    call = instance.call
    if call.op.count_flops:
        return call.op.count_flops(call)
    if call.op.composite:
        return composite.flops(call)
    if call.op.category == "linear":
        left, right = call.operands[-2:] if call.op.rule == "matmul" else call.operands[:2]
        if call.op.rule == "grouped_mm" and left.ndim == right.ndim == 2:
            return 2 * left.numel * right.shape[-1]  # the groups divide the inner dimension
        return 2 * instance.outputs[0].numel * left.shape[-1]
    if call.op.category == "conv":
        slid_over = call.operands[0] if call.op.rule == "conv_transpose" else instance.outputs[0]
        return 2 * slid_over.numel * prod(call.get("weight").shape[1:])
    if call.op.category == "attention":
        key, out = call.operands[1], instance.outputs[0]
        return 2 * prod(out.shape[:-1]) * key.shape[-2] * (key.shape[-1] + out.shape[-1])
    return 0


def work(instance: Instance, backward: bool) -> Work:
    """What a good GPU kernel executes and moves."""
    call, executed = instance.call, float(flops(instance))
    if call.op.composite:
        parts = composite.parts(call, backward)
        return Work(sum(p.runs * p.flops for p in parts), sum(p.runs * p.bytes for p in parts))
    if call.op.category == "attention":
        # Flash kernels skip masked blocks. Backward has five products to forward's two.
        seq = max(call.operands[0].shape[-2], 1)
        executed *= Span.of(call).scores(seq) / seq**2 * (2.5 if backward else 1)
    elif backward and executed:
        named = zip(call.operand_names, call.operands, strict=True)
        executed *= sum(each.requires_grad for name, each in named if name != "bias")
    return Work(executed, _backward_bytes(instance) if backward else _forward_bytes(instance))


def footprint_bytes(instance: Instance, gpu: bool) -> int:
    """The memory that running it forward and backward takes."""
    call = instance.call
    held = sum(each.extent * each.dtype.itemsize for each in call.operands) + instance.new_bytes
    gradients = sum(each.nbytes for each in instance.tensors if each.requires_grad)
    return held + gradients + instance.buffer_bytes(gpu) + scratch_bytes(instance)


def scratch_bytes(instance: Instance) -> int:
    call = instance.call
    if call.op.composite:
        return composite.scratch(call)
    return call.op.scratch and call.op.scratch * call.operands[0].nbytes


def _touched(tensor: TensorType) -> int:
    return min(tensor.numel, tensor.extent) * tensor.dtype.itemsize


def _forward_bytes(instance: Instance) -> float:
    if instance.is_view:
        return 0
    op, written = instance.call.op, sum(output.nbytes for output in instance.outputs)
    read = [
        _touched(operand)
        for index, operand in enumerate(instance.call.operands)
        if index not in instance.labels.unread
    ]
    if op.rule in _LOOK_UPS:  # only the rows that are asked for are read
        read = [min(each, written) for each in read]
    return op.traffic * (sum(read) + written + instance.buffer_bytes(gpu=True))


def _backward_bytes(instance: Instance) -> float:
    op, outputs = instance.call.op, instance.outputs
    needed = [each for each in instance.call.operands if each.requires_grad]
    if op.passes_gradient or (instance.is_view and op.category != "reshape"):
        summed = [
            each for each in needed if op.rule == "broadcast" and each.numel < outputs[0].numel
        ]
        return sum(outputs[0].nbytes + each.nbytes for each in summed)
    gradients = sum(each.nbytes for each in (*needed, *outputs) if each.requires_grad)
    gradients -= sum(instance.call.operands[index].nbytes for index in instance.handed_on)
    saved = sum(_touched(instance.tensors[index]) for index in instance.saved_on_gpu.tensors)
    return gradients + saved + instance.buffer_bytes(gpu=True) + 2 * scratch_bytes(instance)
