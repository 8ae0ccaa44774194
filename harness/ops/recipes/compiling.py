"""Compile the pointwise ops that the libraries behind a recipe run as one kernel."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from harness_kernels.check import unusable


def fused_on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` if its first argument is on a GPU.

    Eager ops would move several times the bytes.
    """
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def run(first: torch.Tensor, *rest: Any) -> Any:
        if not _compiles(first):
            return function(first, *rest)
        # Each dtype and layout compiles apart, and past the limit it would run eagerly.
        with torch._dynamo.config.patch(recompile_limit=256):
            return compiled()(first, *rest)

    return run


def _compiles(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and _has_triton(tensor.device)


@cache
def _has_triton(device: torch.device) -> bool:
    return not unusable(device)
