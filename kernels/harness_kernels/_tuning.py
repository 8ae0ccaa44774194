"""Pick the fastest of a launch's few configurations, once for each kind of call.

`triton.autotune` does not fit: it takes a fixed list where these depend on the width, it protects
a tensor that is written in place by cloning it, and it raises in the interpreter.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

Choice = TypeVar("Choice", bound=tuple)

# Under this, a kernel takes a few microseconds whatever its tiles, which is less than its launch.
LEAST_TUNED_ELEMENTS = 2**20

_fastest: dict[Hashable, int] = {}


def choose(
    kernel: Any,
    choices: Sequence[Choice],
    rehearse: Callable[[Choice], None],
    args: Sequence[Any],
    constants: Mapping[str, Any],
) -> Choice:
    """The choice that `rehearse` runs fastest, or the first where timing is useless or unsafe.

    A choice's first field is its number of programs. Calls within a factor of two in size share
    a result, so that a varying sequence length is not tuned for again and again.
    """
    # Sums are added in an order that depends on the tiles, and timings differ from run to run.
    if (
        len(choices) == 1
        or not _on_gpu(kernel, args)
        or torch.are_deterministic_algorithms_enabled()
    ):
        return choices[0]
    tensors = [x for x in args if isinstance(x, Tensor)]
    elements = max(x.numel() for x in tensors)
    if elements < LEAST_TUNED_ELEMENTS:
        return choices[0]
    key = (
        *(id(kernel), tensors[0].device, elements.bit_length()),
        *(x.dtype for x in tensors),
        *(choice[1:] for choice in choices),
        *constants.items(),
    )
    if key not in _fastest:
        if capturing():
            return choices[0]
        try:
            times = [_time_ms(partial(rehearse, choice)) for choice in choices]
        except torch.OutOfMemoryError:  # for the buffer that flushes the cache
            times = [0.0]
        _fastest[key] = times.index(min(times))
    return choices[_fastest[key]]


def _on_gpu(kernel: Any, args: Sequence[Any]) -> bool:
    return isinstance(kernel, triton.JITFunction) and args[0].is_cuda


def capturing() -> bool:
    """Whether a CUDA graph is being recorded, which would keep the trials and cannot time them."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _time_ms(run: Callable[[], None]) -> float:
    """The median time from a cold cache, which is how a training step finds its activations."""
    try:
        return triton.testing.do_bench(run, warmup=5, rep=20, return_mode="median")
    except triton.OutOfResources:
        return math.inf
