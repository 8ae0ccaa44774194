"""A projection whose frozen weight is stored in another type, and is unpacked for each use."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.ops.recipes.compiling import fused_on_gpu

# For each 4-bit format, the values that share a scale, and the scale's type.
BLOCKS = {"nf4": (64, torch.float32), "mxfp4": (32, torch.uint8)}
QUANTISED_SCALE = torch.int8  # of double-quantised NF4. Its scales' own scales are too few to count


def unpacking_matmul(
    input: Tensor,
    weight: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """`F.linear`, or `input @ weight + bias` if `transposed`. A third dimension counts experts.

    With `scales`, each byte of the weight holds two values of its last dimension: NF4's, or
    MXFP4's if a scale is a uint8. A weight of bytes with no scales stands for int8 or FP8, whose
    scales are too few to count.
    """
    result = _Unpacking.apply(input, weight, scales, transposed)
    return result if bias is None else result + bias


class _Unpacking(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, weight, scales, ctx.transposed = arguments
        ctx.save_for_backward(weight, scales)
        values = unpack(weight, scales, input.dtype)
        return weight_matmul(input, values if ctx.transposed else values.mT)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales = ctx.saved_tensors
        values = unpack(weight, scales, grads[0].dtype)
        return weight_matmul(grads[0], values.mT if ctx.transposed else values), None, None, None


def weight_matmul(input: Tensor, weight: Tensor) -> Tensor:
    """[..., k] @ [k, n], or [experts, ..., k] @ [experts, k, n]."""
    if weight.ndim == 2:
        return input @ weight
    return torch.bmm(input.flatten(1, -2), weight).view(*input.shape[:-1], -1)


def unpack(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scales is None:
        return weight.to(dtype) if weight.is_floating_point() else _centred(weight, dtype)
    is_nf4 = scales.dtype != torch.uint8
    return _looked_up(weight, scales, _pairs(weight.device, dtype, is_nf4))


@fused_on_gpu
def _centred(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype).sub_(128).div_(1024)


@fused_on_gpu
def _looked_up(weight: Tensor, scales: Tensor, pairs: Tensor) -> Tensor:
    blocks = F.embedding(weight.int(), pairs).view(*scales.shape, -1)
    if not scales.is_floating_point():
        scales = (-4.0 - scales).exp2() if scales.dtype == torch.uint8 else (scales + 1.0) / 128
    return blocks.mul_(scales[..., None]).flatten(-2)


@cache
def _pairs(device: torch.device, dtype: torch.dtype, is_nf4: bool = True) -> Tensor:
    """The two values of each byte. NF4's levels are normal quantiles, around an exact zero."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    low, high = (torch.special.ndtri(torch.linspace(outermost, 0.5, n)) for n in (8, 9))
    levels = torch.cat([-low[:-1], high.flip(0)]) / high[0]
    if not is_nf4:  # a sign, two bits of exponent and one of mantissa
        levels = torch.outer(
            torch.tensor([1.0, -1]), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        ).flatten()
    return torch.cartesian_prod(levels, levels).to(device, dtype)
