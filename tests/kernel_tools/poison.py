from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def poisoned_outputs(on: bool = True) -> Iterator[None]:
    """In deterministic mode torch fills new tensors with NaN, so a missed store shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(on)  # the public switch takes seconds of imports
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)
