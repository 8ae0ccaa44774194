"""How long a pipeline takes under the 1F1B schedule, with stages that may differ."""

from collections.abc import Sequence
from itertools import accumulate

_SIMULATED = 256  # micro-batches; by then every further one costs what the slowest stage does


def lower_bound(forward: Sequence[float], backward: Sequence[float], micro_batches: int) -> float:
    """A stage waits for the first forward to reach it, and the last backward has to get back."""
    both = [f + b for f, b in zip(forward, backward, strict=True)]
    waits = accumulate(both, initial=0.0)
    return max(wait + micro_batches * own for wait, own in zip(waits, both, strict=False))


def one_f_one_b(forward: Sequence[float], backward: Sequence[float], micro_batches: int) -> float:
    """Stage s runs forward j, then backward j - (stages - 1 - s), for j = 0, 1, ..."""
    stages, count = len(forward), min(micro_batches, max(_SIMULATED, 4 * len(forward)))
    free = [0.0] * stages  # when each stage has finished all that it was given so far
    returned = [0.0] * (stages + 1)  # when each stage finished its latest backward
    for turn in range(count + stages - 1):
        arrived = 0.0
        for stage in range(stages):
            if turn < count:
                arrived = free[stage] = max(free[stage], arrived) + forward[stage]
            # The stage after this one ran the same backward one turn ago.
            if 0 <= turn - (stages - 1 - stage) < count:
                free[stage] = max(free[stage], returned[stage + 1]) + backward[stage]
                returned[stage] = free[stage]
    slowest = max(f + b for f, b in zip(forward, backward, strict=True))
    return free[0] + (micro_batches - count) * slowest
