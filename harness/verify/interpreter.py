"""Run the steps of a sharded graph on one rank's plain tensors. Autograd gives their backward."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from harness.ops.call import TensorType, leaves
from harness.shard.placement import gradient_of
from harness.shard.sharded import Compute, Move, Sharded, Step
from harness.verify.exchanges import Function, axes_splitting, exchange_for
from harness.verify.links import Links

Action = Callable[[list[Tensor], Links], list[Tensor]]


class Interpreter:
    """`functions` replaces an op's own function, as a fused kernel does."""

    def __init__(
        self,
        sharded: Sharded,
        device: str = "cpu",
        functions: Mapping[Step, Function] | None = None,
    ) -> None:
        self.sharded, self.device, self.functions = sharded, device, functions or {}
        self.actions = {step: self._action(step) for step in sharded.steps}

    def forward(self, inputs: Mapping[str, Any], links: Links) -> dict[str, Tensor]:
        """Every tensor by name. An input that belongs to a block is a list, one for each repeat."""
        values = dict(inputs)
        for segment in self.sharded.segments:
            block = segment.block
            own = [each.name for each in self.sharded.graph.inputs if block and each.block is block]
            for repeat in range(segment.count):
                if block:
                    values[block.carry] = values[segment.output if repeat else segment.input]
                values |= {name: inputs[name][repeat] for name in own}
                for step in segment.steps:
                    outputs = self.actions[step]([values[name] for name in step.inputs], links)
                    values.update(zip(step.outputs, outputs, strict=True))
            if block:
                values[block.name] = values[segment.output]
        return values

    def _action(self, step: Step) -> Action:
        if isinstance(step, Move):
            return partial(self._move, step)
        assert isinstance(step, Compute)
        call, labels = step.instance.call, step.instance.labels
        function = self.functions.get(step, call.op.function)
        if call.op.factory:
            function = partial(function, device=self.device)
        action = partial(exchange_for(step) or _plain, step, function)
        if "squeeze" in call.op.name:  # a shard of size one must stay
            shape = step.instance.outputs[0].shape
            return lambda tensors, links: [action(tensors, links)[0].view(shape)]
        shares = prod(self.sharded.mesh.sizes[a] for a in axes_splitting(step, labels.averaged))
        if shares > 1:
            return lambda tensors, links: [each / shares for each in action(tensors, links)]
        return action

    def _move(self, step: Move, tensors: list[Tensor], links: Links) -> list[Tensor]:
        source, target = (self.sharded.placements[name] for name in (*step.inputs, *step.outputs))
        kind = self.sharded.types[step.outputs[0]]

        def forward(value: Tensor) -> Tensor:
            if source == target:
                return value.detach()
            return laid_out(links.reshard(value, source, target), kind)

        def backward(gradient: Tensor) -> Tensor:
            return links.reshard(gradient, step.gradient, gradient_of(source))

        return [Passage.apply(tensors[0], forward, backward)]


class Passage(torch.autograd.Function):
    """One function forward and another backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Function, backward: Function) -> Any:
        ctx.way_back = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None, None]:
        return ctx.way_back(gradient), None, None


def laid_out(tensor: Tensor, kind: TensorType) -> Tensor:
    """In memory of its own size, in the order that the views after it were checked against."""
    order = sorted(range(kind.ndim), key=lambda dim: -kind.layout[dim])
    dense = tensor.permute(order).contiguous()
    if dense.untyped_storage().nbytes() > dense.nbytes:
        dense = dense.clone()
    return dense.permute([order.index(dim) for dim in range(kind.ndim)]).detach()


def _plain(step: Compute, function: Function, tensors: list[Tensor], _: Links) -> list[Tensor]:
    args, kwargs = step.instance.call.fill(tensors)
    return list(leaves(function(*args, **kwargs), Tensor))
