"""The optimizer's update of a rank's share of a bucket, by the op that the plan priced."""

from collections.abc import Callable

import torch

from harness.ops.optimizers import adamw
from harness.plan.optimizer import BUCKET, Optimizer
from harness.verify.buckets import Bucket


def updater(optimizer: Optimizer, bucket: Bucket) -> Callable[[], None]:
    """Makes the optimizer's state, and returns its step."""
    weight = bucket.own
    state = [torch.zeros_like(weight, dtype=torch.float32) for _ in range(2)]
    state += [weight.float()] if weight.dtype != torch.float32 else []
    calls = list(
        zip(*(each.split(BUCKET) for each in (weight, bucket.gradient, *state)), strict=True)
    )

    def update() -> None:
        for tensors in calls:
            adamw(*tensors)

    return update
