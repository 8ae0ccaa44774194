from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from harness_kernels import _launch, _tuning


@contextmanager
def tuned_to(index: int) -> Iterator[None]:
    """Try every configuration of each launch, as the autotuner does, then use the `index`-th."""

    def choose(kernel, choices, rehearse, args, constants):
        for choice in choices:
            rehearse(choice)
        return choices[index % len(choices)]

    with mock.patch.object(_tuning, "choose", choose), mock.patch.object(_launch, "_repeats", {}):
        yield
