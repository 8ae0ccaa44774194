"""Run a sharded graph's instructions on one rank's plain tensors, with autograd for backward."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from harness.ops.call import Call, TensorType, leaves
from harness.shard.sharded import Compute, Instruction, Move, Sharded
from harness.verify.exchanges import Function, exchange_for
from harness.verify.gradient_sync import Summing
from harness.verify.links import Links

Action = Callable[[list[Tensor], Links], list[Tensor]]


class Interpreter:
    """`prepare` may change an instruction's function or arguments. By default, no sum waits."""

    def __init__(
        self,
        sharded: Sharded,
        device: str = "cpu",
        prepare: Callable[[Compute], Compute] = lambda instruction: instruction,
        summing: Summing | None = None,
    ) -> None:
        self.sharded, self.device, self.prepare = sharded, device, prepare
        self.summing = summing or Summing(sharded)
        self.actions = {
            instruction: self._action(instruction) for instruction in sharded.instructions
        }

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
                for instruction in segment.instructions:
                    outputs = self.actions[instruction](
                        [values[name] for name in instruction.inputs], links
                    )
                    values.update(zip(instruction.outputs, outputs, strict=True))
            if block:
                values[block.name] = values[segment.output]
        return values

    def _action(self, instruction: Instruction) -> Action:
        if isinstance(instruction, Move):
            return self._move(instruction)
        assert isinstance(instruction, Compute)
        action = self._compute(self.prepare(instruction))
        copies = [
            self.summing.copies(instruction, index) for index in range(len(instruction.inputs))
        ]
        if max(copies, default=1) == 1:
            return action
        return lambda tensors, links: action(
            list(map(with_gradient_divided, tensors, copies)), links
        )

    def _compute(self, instruction: Compute) -> Action:
        call, labels = instruction.instance.call, instruction.instance.labels
        function = call.op.function
        if call.op.factory:
            function = partial(function, device=self.device)
        exchange = exchange_for(instruction)
        action = partial(exchange, instruction, function) if exchange else _plain(call, function)
        if "squeeze" in call.op.name:  # a shard of size one must stay
            shape = instruction.instance.outputs[0].shape
            return lambda tensors, links: [action(tensors, links)[0].view(shape)]
        shares = prod(
            self.sharded.mesh.sizes[a] for a in instruction.axes_splitting(labels.averaged)
        )
        if shares > 1:
            return lambda tensors, links: [each / shares for each in action(tensors, links)]
        return action

    def _move(self, instruction: Move) -> Action:
        source, target = (
            self.sharded.placements[name] for name in (*instruction.inputs, *instruction.outputs)
        )
        kind, route = self.sharded.types[instruction.outputs[0]], self.summing.route(instruction)
        if source == target and route.is_empty:
            return lambda tensors, _: tensors

        def forward(links: Links, value: Tensor) -> Tensor:
            if source == target:
                return value.detach()
            return laid_out(links.reshard(value, source, target), kind)

        def backward(links: Links, gradient: Tensor) -> Tensor:
            gradient = links.reshard(gradient, route.source, route.target)
            for axis in route.padded:
                parts = gradient.new_zeros(links.mesh.sizes[axis], *gradient.shape)
                parts[links.at[axis]] = gradient
                gradient = links.joined(parts, axis, route.target[axis])
            return gradient / route.divisor if route.divisor > 1 else gradient

        return lambda tensors, links: [
            Passage.apply(tensors[0], partial(forward, links), partial(backward, links))
        ]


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
    if tensor.stride() == kind.layout and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor.detach()
    order = sorted(range(kind.ndim), key=lambda dim: -kind.layout[dim])
    dense = tensor.permute(order).contiguous()
    if dense.untyped_storage().nbytes() > dense.nbytes:
        dense = dense.clone()
    return dense.permute([order.index(dim) for dim in range(kind.ndim)]).detach()


def with_gradient_divided(tensor: Tensor, copies: int) -> Tensor:
    if copies == 1 or not tensor.requires_grad:
        return tensor
    return Passage.apply(tensor, Tensor.detach, lambda gradient: gradient / copies)


def _plain(call: Call, function: Function) -> Action:
    """Most calls take their tensors first, and so need no walk through their arguments."""
    leading, rest = call.args[: len(call.operands)], call.args[len(call.operands) :]
    simple = leading == call.operands

    def run(tensors: list[Tensor], _: Links) -> list[Tensor]:
        args, kwargs = ((*tensors, *rest), call.kwargs) if simple else call.fill(tensors)
        result = function(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else list(leaves(result, Tensor))

    return run
