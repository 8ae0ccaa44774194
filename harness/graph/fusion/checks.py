"""Compare a fused call's kernel with float64 torch, on a GPU or in Triton's interpreter."""

import json
import math
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace

import torch

import harness_kernels
from harness.graph.fusion.fused_op import FusedOp
from harness.graph.fusion.patterns import own_arguments
from harness.ops.call import Call
from harness.ops.instance import Instance, Saved
from harness.ops.samples import sample_operands
from harness_kernels.check import Check, available, check
from harness_kernels.generated import Generated, errors

# A generated kernel's reference holds every intermediate in float64, 128 MiB each at this size.
MOST_CHECKED_ELEMENTS = 2**24


def check_call(call: Call, device: torch.device | str) -> Check:
    """Forward and backward, on valid random inputs.

    A kernel that raises gives a failed Check. `torch.OutOfMemoryError` is the caller's to handle.
    """
    name = _name(call)
    try:
        if name in harness_kernels.__all__:
            args, kwargs = call.fill(sample_operands(call, device))
            return check(name, *own_arguments(name, *args), **kwargs)
        call = _within(call, MOST_CHECKED_ELEMENTS)
        kernel = call.op.kernel and call.op.kernel()
        if not isinstance(kernel, Generated):
            raise TypeError(f"{call.op.name} has no kernel")
        args, _ = call.fill(sample_operands(call, device))
        where, error = max(errors(kernel, *args), key=lambda found: found[1])
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return Check(name, False, math.inf, f"{type(failure).__name__}: {failure}")
    detail = f"{call.operands[0]}, {where}: {error:.2f} of the tolerance"
    return Check(name, error <= 1, error, detail)


def check_calls_interpreted(calls: Iterable[Call], timeout_s: float = 120) -> list[Check]:
    """One Check for each call, cut down to a small size, from one fresh process.

    Triton chooses between compiling and interpreting on import. A crash or a timeout fails the
    calls that were not checked by then.
    """
    small = [_small(call) for call in calls]
    distinct = sorted(dict.fromkeys(small), key=_elements)
    lines, reason = _run_child(distinct, timeout_s) if distinct else ([], "")
    checks = []
    for line in lines:
        with suppress(TypeError, ValueError):  # a library may print too
            checks.append(Check(**json.loads(line)))
    found = dict(zip(distinct, checks, strict=False))
    return [found.get(call) or Check(_name(call), False, math.inf, reason) for call in small]


def _run_child(calls: list[Call], timeout_s: float) -> tuple[list[bytes], str]:
    """The lines that it printed, and why there are too few, if there are."""
    if not available():
        return [], "Triton is not installed"
    # The child imports what this process would, but nothing else from the working directory.
    paths = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(".")]
    paths.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as checks; checks._serve()"],
            env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(paths)},
            input=pickle.dumps(calls),
            capture_output=True,
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired as late:
        reason = f"the interpreter did not finish in {timeout_s:g} s"
        return (late.stdout or b"").splitlines(), reason
    except OSError as failure:
        return [], f"the interpreter did not start: {failure}"
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "no message"
    reason = f"the interpreter exited with status {child.returncode}: {last_words}"
    return child.stdout.splitlines(), reason


def _serve() -> None:
    for call in pickle.load(sys.stdin.buffer):
        print("\n" + json.dumps(asdict(check_call(call, "cpu"))), flush=True)
    os._exit(0)  # tearing torch down would take longer than the checks did


def _name(call: Call) -> str:
    return call.op.name.removeprefix("fused.")


def _elements(call: Call) -> int:
    return max(each.numel for each in call.operands)


def _resizable(call: Call) -> Instance | None:
    """Just enough of an instance to resize the call, without the meta run that `infer` makes."""
    if not isinstance(call.op, FusedOp):
        return None
    labels = replace(call.op.labels, outputs=())
    return Instance(call, (), (), labels, Saved(), Saved())


def _small(call: Call) -> Call:
    """Odd sizes, so that masks matter, but a last one with whole runs of four random numbers."""
    if (instance := _resizable(call)) is None:
        return call
    last = instance.labels.operands[0][-1:]
    units = {label: min(n, 44 if label in last else 3) for label, n in instance.units.items()}
    return instance.resized(units).call


def _within(call: Call, elements: int) -> Call:
    """Halve the leading dimensions first, which leaves the rows as the kernel will find them."""
    instance = _resizable(call)
    for label in instance.units if instance else ():
        while instance and _elements(instance.call) > elements and instance.units[label] > 3:
            instance = instance.resized({label: instance.units[label] // 2})
    return instance.call if instance else call
