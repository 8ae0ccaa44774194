"""Smaller versions of an op, to learn what it costs before running it whole."""

from collections.abc import Callable
from dataclasses import replace

from harness.measure.job import Job
from harness.ops.instance import Instance
from harness.ops.kinds import footprint_bytes


def ladder(job: Job, small_enough: Callable[[Job], bool]) -> list[Job]:
    """Versions of the job from one that is small enough up to itself, doubling one label a rung.

    The largest label is halved first, which keeps a matmul's arithmetic intensity. Labels that a
    shard needs whole, such as causal attention's sequence, go last: they change how it runs.
    """
    instance = job.instance
    units, rungs = dict(instance.units), [job]
    while not small_enough(rungs[-1]):
        # Batch norm needs two values a channel, and no kernel is itself at size one.
        labels = [label for label, count in units.items() if count > _least(instance, label)]
        if not labels:
            break
        label = max(labels, key=lambda name: (name not in instance.labels.whole, units[name]))
        half = units[label] // 2
        # Stay aligned if the op was: kernels are much slower on odd sizes.
        units[label] = max(half - half % 8 if half > 16 else half, _least(instance, label))
        rungs.append(replace(job, instance=instance.resized(units)))
    return rungs[::-1]


def growth(small: Job, large: Job, gpu: bool) -> float:
    """At most how many times longer the large job takes, setting up included."""
    large_bytes, small_bytes = (
        max(footprint_bytes(job.instance, gpu), 1) for job in (large, small)
    )
    return max(scale(small, large), large_bytes / small_bytes)


def scale(small: Job, large: Job) -> float:
    """How many times more work the large job does. A view does none at any size."""
    if small.work.flops:
        return large.work.flops / small.work.flops
    return large.work.bytes / small.work.bytes if small.work.bytes else 1.0


def _least(instance: Instance, label: str) -> int:
    return 8 if instance.call.op.category == "linear" or label in instance.labels.whole else 2
