"""Check the kernels against `reference`, on a GPU or in Triton's interpreter.

Importing this module imports neither torch nor Triton: `check_interpreted` needs them only in its
subprocess.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import harness_kernels

__all__ = ["Check", "available", "check", "check_all", "check_interpreted"]

# Each kernel's small cases, as the shapes of its tensors and its options. The sizes are odd so that
# masks matter, and the last case of each takes several tiles.
_SMALL, _TILED = (2, 3, 37), (9, 300)
_CASES: dict[str, list[tuple[list[tuple[int, ...]], dict[str, Any]]]] = {
    "add_layer_norm": [([x, x, x[-1:], x[-1:]], {}) for x in (_SMALL, _TILED)],
    "add_rms_norm": [([x, x, x[-1:]], {}) for x in (_SMALL, _TILED)],
    "bias_gelu": [([_SMALL, (37,)], {}), ([(5, 300), (300,)], {"approximate": "tanh"})],
    "cross_entropy": [([(6, 37)], {"reduction": "none"}), ([_TILED], {})],
    "rope": [([(2, 3, 30), (3, 10), (3, 10)], {}), ([(2, 5, 3, 66), (5, 66), (5, 66)], {})],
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


def available() -> bool:
    """Whether Triton is installed. Does not import it."""
    return find_spec("triton") is not None


def check(kernel: str, *args: Any, **kwargs: Any) -> Check:
    """Compare `kernel(*args, **kwargs)`, and the gradients that it owes, with float64 torch.

    The arguments, their `.grad` and the global random state are left as they were. A kernel that
    raises gives a failed Check, except that `torch.OutOfMemoryError` is the caller's to handle.
    """
    import torch

    from . import _compare, reference

    _names([kernel])
    try:
        pair = getattr(harness_kernels, kernel), getattr(reference, kernel)
        with torch.enable_grad():
            where, error = max(_compare.errors(*pair, *args, **kwargs), key=lambda found: found[1])
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return Check(kernel, False, math.inf, f"{type(failure).__name__}: {failure}")
    first = next(x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
    case = f"{str(first.dtype).removeprefix('torch.')} {list(first.shape)}"
    return Check(kernel, error <= 1, error, f"{case}, {where}: {error:.2f} of the tolerance")


def check_all(device: str, kernels: Iterable[str] | None = None) -> list[Check]:
    """The worst Check of each of `kernels`, or of all, over small odd shapes in three dtypes."""
    return [
        max(_small_checks(kernel, device), key=lambda result: result.error)
        for kernel in _names(kernels)
    ]


def check_interpreted(timeout_s: float = 60, kernels: Iterable[str] | None = None) -> list[Check]:
    """`check_all` in Triton's interpreter. A crash or a timeout fails every kernel.

    It takes a fresh process, because Triton chooses between compiling and interpreting on import.
    """
    if not (names := _names(kernels)):
        return []
    if not available():
        return _all_failed(names, "Triton is not installed")
    # The child imports what this process would, but nothing from the working directory.
    paths = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(".")]
    paths.append(str(Path(__file__).parents[1]))
    try:
        child = subprocess.run(
            [
                sys.executable,
                "-P",
                "-c",
                f"import {__name__} as check; check._print_checks({names})",
            ],
            env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(paths)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        return _all_failed(names, f"the interpreter did not finish in {timeout_s:g} s")
    except OSError as failure:
        return _all_failed(names, f"the interpreter did not start: {failure}")
    try:
        return [Check(**fields) for fields in json.loads(child.stdout.splitlines()[-1])]
    except (IndexError, TypeError, ValueError):
        last_words = child.stderr.strip().rpartition("\n")[2] or "no message"
        return _all_failed(
            names, f"the interpreter exited with status {child.returncode}: {last_words}"
        )


def _names(kernels: Iterable[str] | None) -> list[str]:
    names = list(dict.fromkeys(harness_kernels.__all__ if kernels is None else kernels))
    for name in names:
        if name not in harness_kernels.__all__:
            raise ValueError(f"no kernel {name!r}; there are {', '.join(harness_kernels.__all__)}")
    return names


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


def _all_failed(names: list[str], detail: str) -> list[Check]:
    return [Check(kernel, False, math.inf, detail) for kernel in names]


def _print_checks(names: list[str]) -> None:
    """The child's side of `check_interpreted`."""
    print("\n" + json.dumps([asdict(result) for result in check_all("cpu", names)]), flush=True)
    os._exit(0)  # tearing torch down would take longer than the checks did
