"""One thing to time, and how to set it up on real tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

import harness_kernels
from harness.measure.record import CostKey, Measurement, Status
from harness.measure.shapes import shape_of
from harness.measure.timers import Trial
from harness.ops.call import TensorType, leaves, short_dtype
from harness.ops.instance import Instance
from harness.ops.samples import sample, sample_operands
from harness.ops.work import Work, work


@dataclass(frozen=True, eq=False)
class Job:
    instance: Instance
    backward: bool = False

    @cached_property
    def key(self) -> CostKey:
        direction = "backward" if self.backward else "forward"
        return CostKey(
            self.instance.call.signature, direction, "triton" if self.kernel else "eager"
        )

    @cached_property
    def work(self) -> Work:
        return work(self.instance, self.backward)

    @property
    def kernel(self) -> str | None:
        """The name of the Triton kernel, if this is a fused op."""
        space, _, name = self.instance.call.op.name.rpartition(".")
        return name if space == "fused" else None

    @cached_property
    def dtype(self) -> str:
        tensors = self.instance.tensors
        return short_dtype(
            next((t for t in tensors if t.dtype.is_floating_point), tensors[0]).dtype
        )

    def record(self, status: Status = "skipped", **fields: Any) -> Measurement:
        call = self.instance.call
        about = call.op.name, str(call), call.op.category, self.dtype, shape_of(self.instance)
        return Measurement(self.key, *about, *self.work, status, **fields)

    def trial(self, device: str) -> Trial:
        call = self.instance.call
        operands = sample_operands(call, "cpu" if call.op.name == "Tensor.cuda" else device)
        function = getattr(harness_kernels, self.kernel) if self.kernel else call.op.function
        filled, kwargs = call.fill(operands)
        args = list(filled)
        if call.op.factory:
            kwargs["device"] = device

        def reset() -> None:
            if call.in_place:  # or repeats would drive the values to zero or infinity
                args[0] = operands[0].clone()

        forward = Trial(lambda: function(*args, **kwargs), reset)
        if not self.backward:
            return forward
        reset()
        outputs = [each for each in leaves(forward.run(), torch.Tensor) if each.requires_grad]
        generator = torch.Generator(outputs[0].device).manual_seed(1)
        # A gradient usually arrives laid out as its tensor is, but never as a slice of more.
        kinds = [TensorType.of(torch.empty_like(each, device="meta")) for each in outputs]
        gradients = [sample(kind, generator) for kind in kinds]
        needed = [each for each in operands if each.requires_grad]
        grad = partial(torch.autograd.grad, retain_graph=True, allow_unused=True)
        return Trial(partial(grad, outputs, needed, gradients))


def jobs_of(instance: Instance) -> Iterator[Job]:
    yield (forward := Job(instance))
    if instance.has_backward:
        yield replace(forward, backward=True)
