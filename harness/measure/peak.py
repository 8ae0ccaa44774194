"""The most memory that one call holds at once, beyond its inputs."""

import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch


def peak_bytes(run: Callable[[], Any], device: str) -> int:
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but it tells the profiler, which would log each use.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    profiler = torch.autograd.profiler.profile(profile_memory=True)
    with profiler:
        run()
    events: list[Any] = profiler.kineto_results.events() if profiler.kineto_results else []
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(max(accumulate((size for _, size in changes), initial=0)))
