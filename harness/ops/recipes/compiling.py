"""Pointwise steps that the libraries behind a recipe run as one kernel."""

from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any

import torch


def fused_on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled if its first argument is on a GPU. Eager ops would move several times the bytes."""
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def run(first: torch.Tensor, *rest: Any) -> Any:
        return (compiled() if first.is_cuda and find_spec("triton") else function)(first, *rest)

    return run
