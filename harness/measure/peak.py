"""The most memory that one call holds at once, beyond its inputs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch


def peak_bytes(run: Callable[[], Any], device: str) -> int:
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with host_changes(device) as changes:
        run()
    return changes.peak


class Changes(list[int]):
    """Allocations (positive) and frees (negative) in bytes, in order."""

    @property
    def peak(self) -> int:
        return max(accumulate(self, initial=0))


@contextmanager
def host_changes(device: str) -> Iterator[Changes]:
    """Record this thread's allocations, if the device is the CPU. The list fills on exit."""
    changes = Changes()
    # The CPU allocator keeps no statistics, but it tells the profiler, which would log each use.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(device == "cpu", profile_memory=True) as profiler:
        yield changes
    events: list[Any] = profiler.kineto_results.events() if profiler else []
    in_order = sorted(
        (event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"
    )
    changes += (size for _, size in in_order)
