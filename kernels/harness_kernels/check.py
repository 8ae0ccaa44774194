"""Check the kernels against `reference`, on a GPU or in Triton's interpreter.

Importing this module imports neither torch nor Triton: `check_interpreted` needs them only in its
subprocess.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import harness_kernels

from ._interpreter import run_interpreted
from ._requirements import missing_build_tool, unsupported_card

if TYPE_CHECKING:
    import torch

__all__ = ["Check", "available", "check", "check_all", "check_interpreted", "unusable"]

# Each kernel's small cases, as the shapes of its tensors and its options. The sizes are odd so that
# masks matter, and the last case of each takes several tiles.
_SMALL, _TILED = (2, 3, 37), (9, 300)
_CASES: dict[str, list[tuple[list[tuple[int, ...]], dict[str, Any]]]] = {
    "add_layer_norm": [([x, x, x[-1:], x[-1:]], {}) for x in (_SMALL, _TILED)],
    "add_rms_norm": [([x, x, x[-1:]], {}) for x in (_SMALL, _TILED)],
    "bias_gelu": [([_SMALL, (37,)], {}), ([(5, 300), (300,)], {"approximate": "tanh"})],
    "cross_entropy": [([(6, 37)], {"reduction": "none"}), ([_TILED], {})],
    "rope": [([(2, 3, 30), (3, 10), (3, 10)], {}), ([(2, 5, 3, 66), *[(2, 5, 66)] * 2], {})],
    "softmax": [([(2, 37, 3)], {"dim": 1}), ([_TILED], {})],
    "swiglu": [([x, x], {}) for x in (_SMALL, (5, 300))],
}
_TRAINED_ARGUMENTS = {"rope": 1}  # how many leading arguments get a gradient, if not all


@dataclass(frozen=True)
class Check:
    """The outcome of comparing one kernel with its reference."""

    kernel: str
    passed: bool
    error: float  # the worst, as a share of the tolerance; infinite if the kernel did not run
    detail: str


Pending = tuple[str, partial[Check]]  # a kernel's name, and its check as a function that pickles


def available() -> bool:
    """Whether Triton is installed. Does not import it."""
    return find_spec("triton") is not None


def unusable(device: "str | torch.device") -> str | None:
    """Why Triton kernels cannot run on `device` and what to do about it, or None if they can.

    On the CPU they run in the interpreter, which needs only Triton. Compiles nothing.
    """
    if not available():
        return "Triton is not installed; run `pip install triton` (Linux only)"
    device_type = str(device).partition(":")[0]
    if device_type not in ("cpu", "cuda"):
        return f"Triton kernels do not run on {device}; use a CUDA or ROCm device"
    if device_type == "cpu" or interpreting():
        return None
    return unsupported_card(str(device)) or missing_build_tool()


def interpreting() -> bool:
    """Whether the environment asks for Triton's interpreter, read as Triton reads it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def check(kernel: str, *args: Any, **kwargs: Any) -> Check:
    """Compare `kernel(*args, **kwargs)`, and the gradients that it owes, with float64 torch.

    The arguments, their `.grad` and the global random state are left as they were. A kernel that
    raises gives a failed Check, except that `torch.OutOfMemoryError` is the caller's to handle.
    """
    import torch

    from . import _compare, reference

    def errors() -> Iterator[tuple[str, float]]:
        pair = getattr(harness_kernels, kernel), getattr(reference, kernel)
        for where, error in _compare.errors(*pair, *args, **kwargs):
            first = next(x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
            yield f"{str(first.dtype).removeprefix('torch.')} {list(first.shape)}, {where}", error

    _names([kernel])
    return verdict(kernel, errors)


def verdict(kernel: str, errors: Callable[[], Iterable[tuple[str, float]]]) -> Check:
    """A Check from the worst (what was compared, share of the tolerance), or from an exception."""
    import torch

    try:
        with torch.enable_grad():
            where, error = max(errors(), key=lambda pair: pair[1])
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return Check(kernel, False, math.inf, f"{type(failure).__name__}: {failure}")
    return Check(kernel, error <= 1, error, f"{where}: {error:.2f} of the tolerance")


def check_all(device: str, kernels: Iterable[str] | None = None) -> list[Check]:
    """The worst Check of each of `kernels`, or of all, over small odd shapes in three dtypes."""
    return [run() for _, run in pending_checks(device, kernels)]


def check_interpreted(timeout_s: float = 60, kernels: Iterable[str] | None = None) -> list[Check]:
    """`check_all` in Triton's interpreter."""
    return in_interpreter(pending_checks("cpu", kernels), timeout_s)


def pending_checks(device: str, kernels: Iterable[str] | None = None) -> list[Pending]:
    return [(kernel, partial(_worst_small_check, kernel, device)) for kernel in _names(kernels)]


def in_interpreter(pending: Sequence[Pending], timeout_s: float) -> list[Check]:
    """Run the checks in one fresh process. A crash or a timeout fails those not done by then."""
    done, reason = list[dict[str, Any]](), "Triton is not installed"
    if pending and available():
        done, reason = run_interpreted([run for _, run in pending], timeout_s)
    failed = [Check(kernel, False, math.inf, reason) for kernel, _ in pending[len(done) :]]
    return [Check(**fields) for fields in done] + failed


def _names(kernels: Iterable[str] | None) -> list[str]:
    names = list(dict.fromkeys(harness_kernels.__all__ if kernels is None else kernels))
    for name in names:
        if name not in harness_kernels.__all__:
            raise ValueError(f"no kernel {name!r}; there are {', '.join(harness_kernels.__all__)}")
    return names


def _worst_small_check(kernel: str, device: str) -> Check:
    return max(_small_checks(kernel, device), key=lambda result: result.error)


def _small_checks(kernel: str, device: str) -> Iterator[Check]:
    import torch

    from ._arguments import DTYPES

    generator = torch.Generator().manual_seed(0)
    for dtype in DTYPES:
        for shapes, options in _CASES[kernel]:
            args = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
            for tensor in args[: _TRAINED_ARGUMENTS.get(kernel)]:
                tensor.requires_grad_()
            if kernel == "cross_entropy":
                rows, vocab = shapes[0]
                args.append(torch.randint(vocab, (rows,), generator=generator).to(device))
                args[1][0] = -100
            yield check(kernel, *args, **options)
