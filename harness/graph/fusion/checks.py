"""Compare a fused call's kernel with float64 torch, on a GPU or in Triton's interpreter."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

import harness_kernels
from harness.graph.fusion.fused_op import FusedOp
from harness.graph.fusion.patterns import kernel_arguments
from harness.ops.call import Call
from harness.ops.instance import Instance, Saved
from harness.ops.samples import sample_operands
from harness_kernels.check import Check, Pending, check, in_interpreter, verdict
from harness_kernels.generated import Generated, errors

# A generated kernel's reference holds every intermediate in float64, 128 MiB each at this size.
MOST_CHECKED_ELEMENTS = 2**24


def check_call(call: Call, device: torch.device | str) -> Check:
    """Check a fused call's kernel forward and backward, on valid random inputs.

    A kernel that raises gives a failed Check. `torch.OutOfMemoryError` is the caller's to handle.
    """
    name = call.op.kernel_name
    if name in harness_kernels.__all__:
        args, kwargs = call.fill(sample_operands(call, device))
        return check(name, *kernel_arguments(name, *args), **kwargs)
    return verdict(name, partial(_generated_errors, call, device))


def check_calls_interpreted(
    calls: Iterable[Call], timeout_s: float = 120, before: Sequence[Pending] = ()
) -> list[Check]:
    """One Check for each of `before` and then each call, cut down in size, from one process."""
    small = [_small(call) for call in calls]
    distinct = sorted(dict.fromkeys(small), key=_elements)
    pending = [(call.op.kernel_name, partial(check_call, call, "cpu")) for call in distinct]
    checks = in_interpreter([*before, *pending], timeout_s)
    by_call = dict(zip(distinct, checks[len(before) :], strict=True))
    return checks[: len(before)] + [by_call[call] for call in small]


def _generated_errors(call: Call, device: torch.device | str) -> Iterator[tuple[str, float]]:
    call = _within(call, MOST_CHECKED_ELEMENTS)
    kernel = call.op.kernel and call.op.kernel()
    if not isinstance(kernel, Generated):
        raise TypeError(f"{call.op.name} has no kernel")
    args, _ = call.fill(sample_operands(call, device))
    for where, error in errors(kernel, *args):
        yield f"{call.operands[0]}, {where}", error


def _elements(call: Call) -> int:
    return max(operand.numel for operand in call.operands)


def _resizable(call: Call) -> Instance | None:
    """Just enough of an instance to resize the call, without the meta run that `infer` makes."""
    if not isinstance(call.op, FusedOp):
        return None
    labels = replace(call.op.labels, outputs=())
    return Instance(call, (), (), labels, Saved(), Saved())


def _small(call: Call) -> Call:
    """Shrink a call to odd sizes, so that masks matter.

    The last size is a multiple of 4 instead, for whole runs of four random numbers.
    """
    if (instance := _resizable(call)) is None:
        return call
    last = instance.labels.operands[0][-1:]
    units = {label: min(n, 44 if label in last else 3) for label, n in instance.units.items()}
    return instance.resized(units).call


def _within(call: Call, elements: int) -> Call:
    """Shrink a call to `elements`, leading dimensions first, so that rows keep their size."""
    instance = _resizable(call)
    for label in instance.units if instance else ():
        while instance and _elements(instance.call) > elements and instance.units[label] > 3:
            instance = instance.resized({label: instance.units[label] // 2})
    return instance.call if instance else call
