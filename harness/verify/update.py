"""The optimizer's update of a rank's share of a bucket, by the ops that the plan priced."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from harness.graph.graph import Input
from harness.ops import optimizers
from harness.program.optimizer import BUCKET, Optimizer
from harness.verify.buckets import Bucket


def updater(optimizer: Optimizer, bucket: Bucket, weights: Sequence[Input]) -> Callable[[], None]:
    """Makes the optimizer's state, and returns its step."""
    calls = []
    for name, weight, gradient in _pieces(optimizer, bucket, weights):
        state = optimizers.new_state(name, weight, optimizer.on_host)
        if optimizer.on_host:
            calls.append(partial(optimizers.offloaded, weight, gradient, name, state))
        else:
            calls.append(partial(getattr(optimizers, name), weight, gradient, *state))

    def update() -> None:
        for call in calls:
            call()

    return update


def _pieces(
    optimizer: Optimizer, bucket: Bucket, weights: Sequence[Input]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """What each call updates. Of a matrix that ZeRO cuts, Muon takes the rows that are here."""
    names = [optimizer.name_for(optimizer.held(each.name, each.type)) for each in weights]
    spans = [slice(None)]
    if "muon" in names:
        spans = [bucket.own_part(index)[0] for index in range(len(weights))]
    for name, span, kind in zip(names, spans, bucket.kinds, strict=False):
        size = kind.shape[-2] * kind.shape[-1] if name == "muon" else BUCKET
        both = (each[span].split(size) for each in (bucket.own, bucket.gradient))
        for weight, gradient in zip(*both, strict=True):
            if name == "muon":
                width = kind.shape[-1] if len(weight) % kind.shape[-1] == 0 else len(weight)
                weight, gradient = (
                    each.view(len(each) // width, width) for each in (weight, gradient)
                )
            if weight.numel():
                yield name, weight, gradient
