"""Launch a kernel: through Triton the first time, and straight to its compiled code after that.

At every launch Triton binds the arguments, derives their specialisation and looks the code up,
which takes the host several times as long as an eager op. A repeat skips that, and the autotuner.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import knobs

from . import _tuning
from ._tiles import Tiling

# Sizes are part of a cache key, and some, such as an expert's tokens, change at every step.
MOST_REMEMBERED = 8192
_ROCM = torch.version.hip is not None


class _Repeat(NamedTuple):
    """A cached launch: all that it needs but its stream and its pointers."""

    tiling: Tiling
    code: Any  # Triton's CompiledKernel
    scalars: tuple[Any, ...]  # the arguments after the pointers, constants included


_repeats: dict[Hashable, _Repeat] = {}


def launch(
    kernel: Any,
    choices: tuple[Tiling, ...],
    tensors: Sequence[Any],
    numbers: tuple[float, ...],
    rehearsal: tuple[float, ...] | None = None,
    **constants: Any,
) -> Tiling:
    """Run `kernel(*tensors, *numbers, **constants)` with the fastest of `choices`; return that one.

    It runs on the device of the first tensor, which need not be the current one; the others may be
    None. Tuning runs it many times, so a kernel that overwrites an input gives harmless numbers as
    `rehearsal`.
    """
    if not tensors[0].is_cuda or torch.compiler.is_compiling() or _instrumented():
        return _through_triton(kernel, choices, tensors, numbers, rehearsal, constants)[0]
    device = tensors[0].get_device()
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, choices, tensors, numbers, rehearsal, **constants)

    # Equal keys get the same tiling from the autotuner and the same code from Triton, which tells
    # pointers apart by dtype, by 16-byte alignment and, on ROCm, by whether 32 bits span them.
    deterministic = torch.are_deterministic_algorithms_enabled()
    traits = [kernel.fn, device, deterministic, choices, numbers, *constants.values()]
    pointers: list[int | None] = []
    for tensor in tensors:
        if tensor is None:
            pointers.append(None)
            traits.append(None)
        else:
            pointers.append(pointer := tensor.data_ptr())
            traits += tensor.dtype, pointer % 16 == 0
            if _ROCM:
                traits.append(tensor.untyped_storage().size() < 2**31)
    key = tuple(traits)

    if repeat := _repeats.get(key):
        tiling, code, scalars = repeat
        stream = torch._C._cuda_getCurrentRawStream(device)
        # The three Nones are the hooks' metadata, and the hooks before and after the launch.
        head = tiling.programs, 1, 1, stream, code.function, code.packed_metadata, None, None, None
        code.run(*head, *pointers, *scalars)
        return tiling

    tiling, code = _through_triton(kernel, choices, tensors, numbers, rehearsal, constants)
    # Nothing is tuned while a graph is captured, and a later call may yet be.
    if isinstance(code, triton.compiler.CompiledKernel) and not _tuning.capturing():
        named = constants | tiling.options()
        rest = kernel.arg_names[len(tensors) + len(numbers) :]
        if len(_repeats) >= MOST_REMEMBERED:
            _repeats.clear()
        _repeats[key] = _Repeat(tiling, code, (*numbers, *(named[name] for name in rest)))
    return tiling


def _instrumented() -> bool:
    """Whether a profiler or a debugger wants to see each launch, or to change its code."""
    runtime = knobs.runtime
    before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
    # A hook is Triton's chain of calls, unless a function or None has been put in its place.
    return bool(
        getattr(before, "calls", before)
        or getattr(after, "calls", after)
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or knobs.compilation.instrumentation_mode
    )


def _through_triton(
    kernel: Any,
    choices: tuple[Tiling, ...],
    tensors: Sequence[Any],
    numbers: tuple[float, ...],
    rehearsal: tuple[float, ...] | None,
    constants: dict[str, Any],
) -> tuple[Tiling, Any]:
    """Tune and launch. Returns the tiling, and the compiled kernel if there is one."""
    require_device(kernel, tensors[0])
    if not choices[0].programs:
        return choices[0], None

    def run(tiling: Tiling, numbers: tuple[float, ...] = rehearsal or numbers) -> Any:
        return kernel[(tiling.programs,)](*tensors, *numbers, **constants, **tiling.options())

    with torch.cuda.device_of(tensors[0]):
        tiling = _tuning.choose(kernel, choices, run, tensors, constants)
        return tiling, run(tiling, numbers)


def require_device(kernel: Any, tensor: Tensor) -> None:
    interpreted = not isinstance(kernel, triton.JITFunction)
    if not (tensor.is_cuda or (interpreted and tensor.is_cpu)):
        raise ValueError(
            f"Triton kernels need tensors on a CUDA or ROCm device, not on {tensor.device}. Use "
            "harness_kernels.reference, or, for the CPU, set TRITON_INTERPRET=1 before Triton is "
            "imported."
        )
