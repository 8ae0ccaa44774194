from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from harness_kernels import _tuning


def tuned_to(index: int) -> AbstractContextManager[Any]:
    """Try every configuration of each launch, as the autotuner does, then use the `index`-th."""

    def choose(kernel, choices, rehearse, args, constants):
        for choice in choices:
            rehearse(choice)
        return choices[index % len(choices)]

    return mock.patch.object(_tuning, "choose", choose)
