"""A matmul whose weight gets its gradient in a later pass, as a zero-bubble schedule has it."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.shard.sharded import Compute, Instruction


class Owed(NamedTuple):
    """All that has to outlast backward: the product's input, and the gradient of its result."""

    weight: Tensor
    given: Tensor
    gradient: Tensor

    def pay(self) -> None:
        if self.weight.ndim == 2:
            rows, given = (each.reshape(-1, each.shape[-1]) for each in self[:0:-1])
            self.weight.backward(rows.mT @ given)
        else:
            self.weight.backward(self.given.mT @ self.gradient)


def can_wait(instruction: Instruction, trained: Collection[str]) -> bool:
    """Whether it is a linear layer, or one for each expert, with a weight among `trained`."""
    if not isinstance(instruction, Compute) or not instruction.node.inputs[1:]:
        return False
    call = instruction.instance.call
    known = (call.op.name, call.operands[1].ndim) in (("F.linear", 2), ("torch.bmm", 3))
    return known and instruction.node.inputs[1] in trained


def put_off(owed: list[Owed], given: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Product.apply(given, weight, bias, owed)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor, bias: Any, owed: list[Owed]) -> Tensor:
        ctx.owed, ctx.weight, ctx.bias = owed, weight, bias
        ctx.save_for_backward(given)
        product = F.linear(given, weight, bias) if weight.ndim == 2 else torch.bmm(given, weight)
        return product.detach()  # not a view, which a later op could not overwrite

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, needs = ctx.weight, ctx.needs_input_grad
        ctx.owed.append(Owed(weight, ctx.saved_tensors[0].detach(), gradient))
        of_given = gradient @ (weight if weight.ndim == 2 else weight.mT) if needs[0] else None
        return of_given, None, gradient.sum_to_size(ctx.bias.shape) if needs[2] else None, None
