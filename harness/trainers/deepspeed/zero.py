"""The ZeRO stage that DeepSpeed needs for a job's recipe."""

from typing import NamedTuple

from harness.layout.layout import Layout
from harness.spec.schema import TrainSpec


class LeastStage(NamedTuple):
    """The lowest ZeRO stage that has the job's recipe."""

    stage: int
    reason: str


def zero_stage(train: TrainSpec, layout: Layout) -> int:
    """The layout's stage or, on one rank, where none shards anything, one that has the recipe."""
    if train.offload == "optimizer" and layout.zero == 0:
        return 2  # which offloads the gradients too
    return max(layout.zero, least_stage(train).stage)


def least_stage(train: TrainSpec) -> LeastStage:
    if train.offload == "weights":
        return LeastStage(3, "offloads weights only under ZeRO-3")
    if train.offload != "none":
        return LeastStage(1, "offloads only under ZeRO")
    if train.grad_dtype not in (None, train.dtype):
        return LeastStage(1, f"keeps {train.grad_dtype} gradients only under ZeRO")
    if train.optimizer_state == "bf16":
        return LeastStage(1, "keeps a bf16 optimizer state only under ZeRO")
    return LeastStage(0, "")
