"""One thing to time, and how to set it up on real tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from harness.measure.record import CostKey, Measurement, Shape, Status
from harness.measure.timers import Trial
from harness.ops.call import TensorType, leaves
from harness.ops.instance import Instance
from harness.ops.kinds import Workload, kind_of, workload
from harness.ops.samples import UNREAD, sample, sample_operands

Function = Callable[..., Any]


class NoBackward(Exception):
    """The implementation gives results that autograd cannot follow."""


@dataclass(frozen=True, eq=False)
class Job:
    """One pass of one op, in one implementation."""

    instance: Instance
    backward: bool = False
    impl: str = "eager"  # or "triton", "compile", or a user's own kernel as NAME@HASH
    load: Callable[[], Any] | None = None  # gives the user's kernel
    known_us: float | None = None  # if it is known to take about this long, it is timed whole
    recipe: str = ""  # of a fused region: see replay.py
    is_swept: bool = False  # a sweep asks for it, whether or not a plan does

    @cached_property
    def key(self) -> CostKey:
        direction = "backward" if self.backward else "forward"
        return CostKey(self.instance.call.signature, direction, self.impl)

    @cached_property
    def work(self) -> Workload:
        return workload(self.instance, self.backward)

    @cached_property
    def dtype(self) -> str:
        return kind_of(self.instance).cost_dtype(self.instance)

    @property
    def touches_data(self) -> bool:
        """False for a view, which takes no longer at any size and needs no values drawn."""
        return self.impl != "eager" or not self.instance.is_view or self.work.bytes > 0

    def compiles(self, gpu: bool) -> bool:
        return self.impl != "eager" or (gpu and self.instance.call.op.compiles)

    def record(self, status: Status = "skipped", **fields: Any) -> Measurement:
        """The job's row. With no arguments it has no time, and serves as a cost model query."""
        call, shape = self.instance.call, Shape(*kind_of(self.instance).cost_shape(self.instance))
        about = call.op.name, str(call), call.op.category, self.dtype, shape
        return Measurement(self.key, *about, *self.work, status, recipe=self.recipe, **fields)

    def function(self) -> Function:
        op = self.instance.call.op
        if self.load:
            return self.load()
        if self.impl == "compile":
            return compiled(op.function)
        return op.kernel() if self.impl == "triton" and op.kernel else op.function

    def trial(self, device: str, function: Function | None = None) -> Trial:
        """Make the job's operands on the device, and return the call to time."""
        call, function = self.instance.call, function or self.function()
        source = "cpu" if call.op.name == "Tensor.cuda" else device
        if self.touches_data:
            operands = sample_operands(call, source)
        else:
            operands = [
                sample(operand, torch.Generator(source), UNREAD) for operand in call.operands
            ]
        args, kwargs = call.fill(operands)
        if call.op.factory:
            kwargs["device"] = device
        forward = Trial(partial(function, *args, **kwargs))
        if call.in_place or call.op.overwrites:
            forward = _on_copies(function, self.instance, operands)
        if not self.backward:
            return forward

        outputs: list[torch.Tensor] = []

        def redo() -> None:
            outputs[:] = [
                tensor for tensor in leaves(forward.once(), torch.Tensor) if tensor.requires_grad
            ]

        redo()
        if not outputs:
            raise NoBackward
        generator = torch.Generator(outputs[0].device).manual_seed(1)
        # A gradient usually arrives laid out as its tensor is, but never as a slice of more.
        tensor_types = [
            TensorType.of(torch.empty_like(output, device="meta")) for output in outputs
        ]
        gradients = [
            sample(tensor_type, generator, None if self.touches_data else UNREAD)
            for tensor_type in tensor_types
        ]
        needed = [operand for operand in operands if operand.requires_grad]
        grad = partial(torch.autograd.grad, outputs, needed, gradients, allow_unused=True)
        if self.impl == "eager":
            return Trial(partial(grad, retain_graph=True))
        return Trial(grad, redo)  # a kernel's backward may use up what forward saved


def compiled(function: Function) -> Function:
    """torch.compile as one graph, or an error: never eager ops under its name."""
    # Regions share their code object, and dynamo compiles only eight versions of one.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _on_copies(function: Function, instance: Instance, operands: list[torch.Tensor]) -> Trial:
    """A trial that copies its first operand for each run, or repeats would drive it to 0 or inf."""
    bound: list[Function] = []

    def reset() -> None:
        args, kwargs = instance.call.fill([operands[0].clone(), *operands[1:]])
        bound[:] = [partial(function, *args, **kwargs)]

    return Trial(lambda: bound[0](), reset)


@lru_cache(maxsize=2**16)  # a job's key and work take a while to find
def jobs_of(
    instance: Instance, impl: str = "eager", load: Callable[[], Any] | None = None
) -> tuple[Job, ...]:
    directions = (False, True) if instance.has_backward else (False,)
    return tuple(Job(instance, backward, impl, load) for backward in directions)
