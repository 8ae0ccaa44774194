"""Matmuls whose weight gradient is computed in a later pass, as in a zero-bubble schedule.

`program/deferral.py` says which matmuls those are. Each runs with its weight detached, so autograd
gives only the other gradients, and `weight_gradient` computes the weight's later.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.ops.call import Call
from harness.ops.kinds.base import Factors
from harness.ops.recipes import fp8_matmul


class DeferredMatmul(NamedTuple):
    """One run of a matmul whose weight gradient is deferred."""

    call: Call
    factors: Factors
    weight: Tensor  # with its autograd history
    offsets: Tensor | None  # of a grouped matmul's groups


class PendingGradient(NamedTuple):
    """All that a weight's gradient needs, and so all that outlives the backward pass."""

    matmul: DeferredMatmul
    input: Tensor
    output_grad: Tensor

    def accumulate(self) -> None:
        self.matmul.weight.backward(weight_gradient(*self))


def run_deferring(
    run: Callable[[list[Tensor]], Tensor],
    call: Call,
    factors: Factors,
    operands: list[Tensor],
    anchor: Tensor,
    pending: list[PendingGradient],
) -> Tensor:
    """Run a matmul whose backward adds to `pending` in place of computing the weight's gradient.

    `anchor` is any tensor that requires a gradient, so that backward comes here even if only the
    weight needs one.
    """
    named = dict(zip(call.operand_names, operands, strict=True))
    matmul = DeferredMatmul(call, factors, operands[factors.weight], named.get("offs"))
    detached = list(operands)
    detached[factors.weight] = matmul.weight.detach()
    return _Defer.apply(run(detached), operands[factors.input].detach(), anchor, matmul, pending)


class _Defer(torch.autograd.Function):
    """The identity on a matmul's output. Backward records a `PendingGradient`."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        input: Tensor,
        anchor: Tensor,
        matmul: DeferredMatmul,
        pending: list[PendingGradient],
    ) -> Tensor:
        ctx.matmul, ctx.pending = matmul, pending
        ctx.save_for_backward(input)
        return output.detach()  # not a view, which a later op could not overwrite

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.pending.append(PendingGradient(ctx.matmul, ctx.saved_tensors[0], output_grad))
        return output_grad, None, None, None, None


def weight_gradient(matmul: DeferredMatmul, input: Tensor, output_grad: Tensor) -> Tensor:
    """The weight's gradient. It does not read the weight, which ZeRO-3 has freed by now."""
    call, shape = matmul.call, matmul.weight.shape
    if call.op.category == "conv":
        return _conv_weight_gradient(call, input, output_grad, shape)
    if call.op.rule == "grouped_mm":
        return F.grouped_mm(input.mT, output_grad, offs=matmul.offsets)
    if matmul.factors.weight < matmul.factors.input:  # weight @ input
        gradient = output_grad @ input.mT
    else:
        if call.op.rule != "matmul" or len(shape) == 2:  # all rows share one matrix, or an expert's
            input, output_grad = (t.flatten(len(shape) - 2, -2) for t in (input, output_grad))
        is_fp8 = call.op.name == "recipe.fp8_matmul"
        # `F.linear` stores its weight as [outputs, inputs], and a plain matmul the other way round.
        outputs_first = call.op.rule == "linear" or (is_fp8 and not call.get("transposed"))
        left, right = (output_grad.mT, input) if outputs_first else (input.mT, output_grad)
        gradient = fp8_matmul(left, right, transposed=True) if is_fp8 else left @ right
    gradient, alpha = gradient.sum_to_size(shape), call.get("alpha", 1)
    return gradient if alpha == 1 else gradient * alpha


def _conv_weight_gradient(
    call: Call, input: Tensor, output_grad: Tensor, shape: torch.Size
) -> Tensor:
    kernel = shape[2:]

    def per_dim(value: int | tuple[int, ...]) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(kernel) // len(values))

    if input.ndim < len(shape):  # no batch dimension
        input, output_grad = input[None], output_grad[None]
    padding, dilation = call.get("padding", 0), per_dim(call.get("dilation", 1))
    if padding == "same":  # an odd total leaves its extra element at the end, as in torch
        totals = [spacing * (size - 1) for spacing, size in zip(dilation, kernel, strict=True)]
        padding = tuple(total // 2 for total in totals)
        if any(total % 2 for total in totals):
            input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
    return torch.ops.aten.convolution_backward(
        output_grad,
        input,
        input.new_empty(1).expand(shape),  # only the weight's shape is read
        None,
        per_dim(call.get("stride", 1)),
        per_dim(0 if padding == "valid" else padding),
        dilation,
        call.op.rule == "conv_transpose",
        per_dim(call.get("output_padding", 0)),
        call.get("groups", 1),
        [False, True, False],
    )[1]
