"""A CPU as a training step meets it: ranks on cores of their own, and caches full of other work."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch


class Eviction:
    """Evicts the CPU's caches, as the work between two calls of one op does in training."""

    # Even a small layer touches this much, forward and backward. A cache that holds more keeps it
    # in training too, and an op that is larger evicts its own data.
    BYTES = 2**25

    def __init__(self) -> None:
        self._other = torch.zeros(self.BYTES // 4)
        self._one = torch.ones(1, requires_grad=True)

    def __call__(self) -> None:
        self._other.neg_()
        with torch.enable_grad():  # all ops share Python, the dispatcher and autograd's engine
            torch.autograd.grad(self._one * self._one, self._one)


def cores() -> list[int]:
    """The cores that this process may use. The hardware threads of one core come together."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(psutil.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=_siblings)


@contextmanager
def own_cores(rank: int, ranks: int) -> Iterator[None]:
    """Keep this process on its share of the cores, if they suffice for every rank's threads.

    Otherwise gloo's threads wake on a peer's core, and queue there for a scheduler tick.
    """
    allowed = cores()
    share = len(allowed) // ranks
    if ranks == 1 or share < torch.get_num_threads() or not hasattr(os, "sched_setaffinity"):
        yield
        return
    _confine(allowed[rank * share : (rank + 1) * share])
    try:
        yield
    finally:
        _confine(allowed)


def _confine(allowed: list[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(OSError):  # it may have ended
            os.sched_setaffinity(thread.id, allowed)


def _siblings(core: int) -> tuple[str, int]:
    with suppress(OSError):
        path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return path.read_text().replace("-", ",").split(",")[0].strip().zfill(8), core
    return "", core
