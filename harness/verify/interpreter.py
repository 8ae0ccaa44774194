"""Run a sharded graph's instructions on one rank's plain tensors, with autograd for backward."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from harness.ops.call import Call, TensorType, leaves
from harness.shard.sharded import Compute, Instruction, Move, Segment, Sharded
from harness.verify.comm import MeshComm
from harness.verify.exchanges import Function, exchange_for
from harness.verify.gradient_sync import GradientSync

Action = Callable[[list[Tensor], MeshComm], list[Tensor]]


class Interpreter:
    """Turns each instruction into a function of one rank's tensors.

    `prepare` may change an instruction's function or arguments. Without a `gradient_sync`, every
    gradient is summed where backward produces it.
    """

    def __init__(
        self,
        sharded: Sharded,
        device: str = "cpu",
        prepare: Callable[[Compute], Compute] = lambda instruction: instruction,
        gradient_sync: GradientSync | None = None,
    ) -> None:
        self.sharded, self.device, self.prepare = sharded, device, prepare
        self.gradient_sync = gradient_sync or GradientSync(sharded)
        self.actions = {
            instruction: self._action(instruction) for instruction in sharded.instructions
        }

    def forward(self, inputs: Mapping[str, Any], comm: MeshComm) -> dict[str, Tensor]:
        """Run the graph, and return every tensor by name.

        An input that belongs to a block is a list, with a tensor for each repeat.
        """
        values, graph = dict(inputs), self.sharded.graph

        def run(segment: Segment) -> None:
            for instruction in segment.instructions:
                outputs = self.actions[instruction]([values[n] for n in instruction.inputs], comm)
                values.update(zip(instruction.outputs, outputs, strict=True))

        for segment in self.sharded.segments:
            if not segment.block:
                run(segment)
                continue
            carry = values[segment.input]
            for block, repeat in graph.in_place_of[segment.block]:
                values[block.carry] = carry
                values |= {t.name: inputs[t.name][repeat] for t in graph.inputs if t.block is block}
                run(layer := self.sharded.segment_of[block])
                carry = values[layer.output]
            values[segment.block.name] = carry
        return values

    def _action(self, instruction: Instruction) -> Action:
        if isinstance(instruction, Move):
            return self._move(instruction)
        assert isinstance(instruction, Compute)
        action = self._compute(self.prepare(instruction))
        copies = [
            self.gradient_sync.copies(instruction, index)
            for index in range(len(instruction.inputs))
        ]
        if max(copies, default=1) == 1:
            return action
        return lambda tensors, comm: action(list(map(with_gradient_divided, tensors, copies)), comm)

    def _compute(self, instruction: Compute) -> Action:
        call, labels = instruction.instance.call, instruction.instance.labels
        function = call.op.function
        if call.op.factory:
            function = partial(function, device=self.device)
        exchange = exchange_for(instruction)
        action = (
            partial(exchange, instruction, function) if exchange else _local_action(call, function)
        )
        if "squeeze" in call.op.name:  # a shard of size one must stay
            shape = instruction.instance.outputs[0].shape
            return lambda tensors, comm: [action(tensors, comm)[0].view(shape)]
        shards = prod(
            self.sharded.mesh.sizes[axis] for axis in instruction.axes_splitting(labels.averaged)
        )
        if shards > 1:
            return lambda tensors, comm: [output / shards for output in action(tensors, comm)]
        return action

    def _move(self, instruction: Move) -> Action:
        source, target = (
            self.sharded.placements[name] for name in (*instruction.inputs, *instruction.outputs)
        )
        output_type = self.sharded.types[instruction.outputs[0]]
        reshard = self.gradient_sync.gradient_reshard(instruction)
        if source == target and reshard.is_empty:
            return lambda tensors, _: tensors

        def forward(comm: MeshComm, value: Tensor) -> Tensor:
            if source == target:
                return value.detach()
            return laid_out(comm.reshard(value, source, target), output_type)

        def backward(comm: MeshComm, gradient: Tensor) -> Tensor:
            gradient = comm.reshard(gradient, reshard.source, reshard.target)
            for axis in reshard.padded:
                parts = gradient.new_zeros(comm.mesh.sizes[axis], *gradient.shape)
                parts[comm.coordinate[axis]] = gradient
                gradient = comm.joined(parts, axis, reshard.target[axis])
            return gradient / reshard.divisor if reshard.divisor > 1 else gradient

        return lambda tensors, comm: [
            CustomBackward.apply(tensors[0], partial(forward, comm), partial(backward, comm))
        ]


class CustomBackward(torch.autograd.Function):
    """Applies one given function in forward, and another to the gradient in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Function, backward: Function) -> Any:
        ctx.backward_function = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None, None]:
        return ctx.backward_function(gradient), None, None


def laid_out(tensor: Tensor, tensor_type: TensorType) -> Tensor:
    """The tensor in storage of its own size, with the strides that later views rely on."""
    if tensor.stride() == tensor_type.layout and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor.detach()
    order = sorted(range(tensor_type.ndim), key=lambda dim: -tensor_type.layout[dim])
    dense = tensor.permute(order).contiguous()
    if dense.untyped_storage().nbytes() > dense.nbytes:
        dense = dense.clone()
    return dense.permute([order.index(dim) for dim in range(tensor_type.ndim)]).detach()


def with_gradient_divided(tensor: Tensor, copies: int) -> Tensor:
    if copies == 1 or not tensor.requires_grad:
        return tensor
    return CustomBackward.apply(tensor, Tensor.detach, lambda gradient: gradient / copies)


def _local_action(call: Call, function: Function) -> Action:
    """Run a call as it is. Most take their tensors first, and need no search of the arguments."""
    leading, rest = call.args[: len(call.operands)], call.args[len(call.operands) :]
    tensors_first = leading == call.operands

    def run(tensors: list[Tensor], _: MeshComm) -> list[Tensor]:
        args, kwargs = ((*tensors, *rest), call.kwargs) if tensors_first else call.fill(tensors)
        result = function(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else list(leaves(result, Tensor))

    return run
