"""Checks for invalid calls that meta tensors accept, or refuse with an unhelpful message."""

import re
from dataclasses import replace
from math import prod

import torch

from harness.errors import OpError
from harness.ops.call import Call, leaves
from harness.ops.instance import Instance, Saved
from harness.ops.kinds import flops, footprint_bytes
from harness.ops.samples import sample_operands

_TRIAL_BYTES = 2**25
_TRIAL_FLOPS = 10**8
_NO_DERIVATIVE = re.compile(r"derivative for .* is not implemented|no autograd formula")
_NO_CPU_KERNEL = re.compile(r"Could not run '(?!aten::).*'CPU' backend|no backend implementation")
_NO_16_BITS = re.compile(r"not implemented for '(Half|BFloat16)'")


def check_view(call: Call) -> None:
    """Refuse a view or reshape whose sizes do not fit its input."""
    sizes = call.get("size", call.get("shape"))
    if call.op.rule != "regroup" or not isinstance(sizes, tuple):
        return
    if not all(type(size) is int for size in sizes):
        raise OpError(f"the size {list(sizes)} is not a list of whole numbers.")
    if sizes.count(-1) > 1:
        raise OpError("only one size can be -1.", "Write out all sizes but one.")
    if min(sizes, default=0) < -1:
        raise OpError(f"the size {min(sizes)} is below -1.", "Use a positive size, or -1 to infer.")
    known, numel = prod(size for size in sizes if size != -1), call.operands[0].numel
    if (not known or numel % known) if -1 in sizes else known != numel:
        raise OpError(
            f"the product of the sizes ({known:,}) does not match the input's {numel:,} elements.",
            "Change the sizes so that they multiply to that.",
        )


def remedy_for(call: Call) -> str:
    """Advice to show the user when torch refuses this call."""
    if call.op.name == "Tensor.view" and call.operands[0].strides is not None:
        return "The input is not contiguous: use torch.reshape, which copies it."
    if call.op.category == "attention":
        return (
            "With fewer key heads than query heads, they must divide them, and enable_gqa be true."
        )
    if call.op.name == "Tensor.view":
        return "Give the new shape as `size`."
    return "Check the op's inputs and args against torch's documentation."


def try_for_real(instance: Instance) -> Instance:
    """Run a small shard of the call on the CPU, whose kernels check more than meta's do.

    The result has no backward if torch lacks the op's derivative, which only running it reveals.
    """
    whole, op = instance.labels.whole, instance.call.op
    units = {label: min(count, 2) for label, count in instance.units.items() if label not in whole}
    # Grouped matmuls need rows of 16 bytes, so their shards cannot be that small.
    small = instance if op.rule == "grouped_mm" else instance.resized(units)
    if op.category == "conv":
        call = _cropped(small.call)
    elif footprint_bytes(small, gpu=False) <= _TRIAL_BYTES and flops(small) <= _TRIAL_FLOPS:
        call = small.call
    else:
        return instance
    if op.category == "transfer" or sum(operand.nbytes for operand in call.operands) > _TRIAL_BYTES:
        return instance
    try:
        _run(call, backward=instance.has_backward and op.rule == "broadcast")
    except RuntimeError as error:
        if _NO_CPU_KERNEL.search(str(error)):
            return instance
        if not _NO_DERIVATIVE.search(str(error)):
            raise
        outputs = tuple(replace(output, requires_grad=False) for output in instance.outputs)
        return replace(instance, outputs=outputs, saved_on_cpu=Saved(), saved_on_gpu=Saved())
    return instance


def _cropped(call: Call) -> Call:
    """The convolution, with its image cut to the least size that its kernel and padding need."""
    image, kernel = call.operands[0], call.get("weight").shape[2:]
    dilation, padding = (
        max(leaves(call.get(key), int), default=1) for key in ("dilation", "padding")
    )
    reach = max(kernel) * dilation + 2 * abs(padding) + 1
    spatial = tuple(min(size, reach) for size in image.shape[-len(kernel) :])
    return call.with_args(
        input=replace(image, shape=image.shape[: -len(kernel)] + spatial, strides=None)
    )


def _run(call: Call, backward: bool, widen: bool = False) -> None:
    try:
        with torch.set_grad_enabled(backward), torch.random.fork_rng(devices=[]):
            operands = sample_operands(call, "cpu")
            operands = [t.float() if widen and t.is_floating_point() else t for t in operands]
            if call.in_place:
                operands[0] = operands[0].clone()
            for output in leaves(call.run(operands), torch.Tensor):
                if backward and output.requires_grad:
                    output.sum().real.backward(retain_graph=True)
    except RuntimeError as error:
        if widen or not _NO_16_BITS.search(str(error)):
            raise
        _run(call, backward, widen=True)  # GPUs have 16-bit kernels that the CPU lacks
