"""Why a kernel that has to be compiled or installed cannot be timed on this machine."""

import os
import shutil
import sys
from traceback import walk_tb

from harness.errors import first_line
from harness.measure.job import Function, Job
from harness.measure.record import Machine
from harness.ops.scans import PACKAGES, has_kernel
from harness_kernels.check import interpreting, unusable

_INTERPRETED = "Triton's interpreter would run it, which times nothing real"


def missing_kernel(job: Job, machine: Machine) -> str | None:
    """Plain torch would take many times as long as a scan's kernel, so a GPU times only that."""
    space, _, name = job.instance.call.op.name.partition(".")
    if machine.gpu and space == "scans" and not has_kernel(name):
        return f"its kernel is in {PACKAGES[name][0]}, which is not installed"
    return None


def obstacle(job: Job, function: Function, machine: Machine) -> str | None:
    if job.key.impl_name == "eager" and job.load:  # the user's reference
        return None
    if job.load and job.key.impl_name != "compile":  # their kernel, which need not be Triton's
        kernels = _triton_objects(function)
        if any("Interpreted" in type(kernel).__name__ for kernel in kernels):
            return _INTERPRETED
        return unusable(machine.torch_device) if kernels else None
    if job.impl == "triton" and (not machine.gpu or interpreting()):
        return _INTERPRETED
    if machine.gpu:
        return unusable(machine.torch_device)
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if not shutil.which(compiler):
        return f"torch.compile needs a C++ compiler, and {compiler} was not found"
    return None


def refusal(error: Exception, machine: Machine) -> str | None:
    """Why a kernel of the user's is skipped, if the error that it raised is no fault of its own."""
    if isinstance(error, NotImplementedError):
        return f"it declines this call: {first_line(error)}"
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    in_triton = any(name.startswith("triton.") for name in modules)
    return "Triton needs a GPU" if in_triton and not machine.gpu else None


def _triton_objects(function: Function) -> list[object]:
    """The Triton objects in the function's module, and the kernels that autotuners wrap."""
    function = getattr(getattr(function, "__self__", None), "forward", function)  # of an `apply`
    objects = list(filter(_is_tritons, getattr(function, "__globals__", {}).values()))
    return objects + list(
        filter(_is_tritons, (getattr(wrapper, "fn", None) for wrapper in objects))
    )


def _is_tritons(value: object) -> bool:
    return type(value).__module__.startswith("triton.")
