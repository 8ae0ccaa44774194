"""Refusals that meta tensors miss, or word too poorly to act on."""

import re
from math import prod

import torch

from harness.errors import OpError
from harness.ops.call import Call
from harness.ops.instance import Instance
from harness.ops.samples import sample_operands
from harness.ops.work import flops, footprint_bytes

_TRIAL_BYTES = 2**25
_TRIAL_FLOPS = 10**8
_CPU_ONLY_GAP = re.compile(r"not implemented for '(Half|BFloat16)'")


def check_view(call: Call) -> None:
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
    if call.op.name == "Tensor.view" and call.operands[0].strides is not None:
        return "The input is not contiguous: use torch.reshape, which copies it."
    return "Check the op's inputs and args against torch's documentation."


def try_for_real(instance: Instance) -> None:
    """Run a small shard of the call on the CPU, whose kernels check more than meta's do."""
    whole = instance.labels.whole
    units = {label: min(count, 2) for label, count in instance.units.items() if label not in whole}
    # Grouped products need rows of 16 bytes, so their shards cannot be that small.
    small = instance if instance.call.op.rule == "grouped_mm" else instance.resized(units)
    call = small.call
    if call.op.category == "transfer":
        return
    if footprint_bytes(small, gpu=False) > _TRIAL_BYTES or flops(small) > _TRIAL_FLOPS:
        return
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            call.run(sample_operands(call, "cpu"))
    except RuntimeError as error:
        if not _CPU_ONLY_GAP.search(str(error)):
            raise
