"""The optimizer's update of a rank's share of a bucket, by the ops that the plan timed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from harness.graph.graph import Input
from harness.ops import optimizers
from harness.program.optimizer import BUCKET, Optimizer
from harness.verify.buckets import Bucket


def updater(optimizer: Optimizer, bucket: Bucket, weights: Sequence[Input]) -> Callable[[], None]:
    """Make the optimizer's state, and return the function that updates the bucket."""
    calls = []
    for name, weight, gradient in _update_slices(optimizer, bucket, weights):
        state = optimizers.new_state(
            name, weight, *optimizer.state_types(weight.dtype), optimizer.on_host
        )
        if optimizer.on_host:
            calls.append(partial(optimizers.offloaded, weight, gradient, name, state))
        else:
            calls.append(partial(getattr(optimizers, name), weight, gradient, *state))

    def update() -> None:
        for call in calls:
            call()

    return update


def _update_slices(
    optimizer: Optimizer, bucket: Bucket, weights: Sequence[Input]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each optimizer call's op, weights and gradients.

    Of a matrix that ZeRO cuts, Muon takes the rows that this rank holds.
    """
    names = [optimizer.name_for(optimizer.held(tensor.name, tensor.type)) for tensor in weights]
    spans = [slice(None)]
    if "muon" in names:
        spans = [bucket.shard_overlap(index)[0] for index in range(len(weights))]
    for name, span, weight_type in zip(names, spans, bucket.types, strict=False):
        size = weight_type.shape[-2] * weight_type.shape[-1] if name == "muon" else BUCKET
        both = (flat[span].split(size) for flat in (bucket.shard, bucket.gradient))
        for weight, gradient in zip(*both, strict=True):
            if name == "muon":
                width = (
                    weight_type.shape[-1]
                    if len(weight) % weight_type.shape[-1] == 0
                    else len(weight)
                )
                weight, gradient = (
                    flat.view(len(flat) // width, width) for flat in (weight, gradient)
                )
            if weight.numel():
                yield name, weight, gradient
