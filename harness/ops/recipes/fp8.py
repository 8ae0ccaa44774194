"""A projection whose three matmuls run in FP8, with one scale a tensor, as torchao's default.

It saves what a plain matmul does, and casts that again in backward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.ops.recipes.compiling import fused_on_gpu
from harness.ops.recipes.unpacking import weight_matmul

ALIGNMENT = 16  # cuBLAS takes FP8 matrices whose sizes are multiples of this


def fp8_matmul(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
) -> Tensor:
    """`F.linear`, or `input @ weight + bias` if `transposed`. A third dimension counts experts."""
    weight = weight.mT if transposed else weight
    if input.is_meta:
        result = weight_matmul(input, weight.mT)
    elif weight.ndim == 2:
        result = _Scaled.apply(input, weight)
    else:  # _scaled_mm takes one matrix
        result = torch.stack([_Scaled.apply(*pair) for pair in zip(input, weight, strict=True)])
    return result if bias is None else result + bias


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        rows, narrow = input.reshape(-1, input.shape[-1]), formats(input)[0]
        scales = scale_of(rows, narrow), scale_of(weight, narrow)
        ctx.scales, ctx.shape = scales, input.shape
        for_input, for_weight = ctx.needs_input_grad
        ctx.save_for_backward(input if for_weight else None, weight if for_input else None)
        return _scaled_matmul(rows, weight, *scales, narrow).unflatten(0, input.shape[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (input, weight), grad = ctx.saved_tensors, grads[0].reshape(-1, grads[0].shape[-1])
        scale = scale_of(grad, wide := formats(grad)[1])
        for_input = for_weight = None
        if weight is not None:
            for_input = _scaled_matmul(grad, weight.t(), scale, ctx.scales[1], wide).reshape(
                ctx.shape
            )
        if input is not None:
            rows = input.reshape(-1, input.shape[-1])
            for_weight = _scaled_matmul(grad.t(), rows.t(), scale, ctx.scales[0], wide)
        return for_input, for_weight


def formats(tensor: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """The FP8 dtype for values, and the wider-range one for gradients. MI300 has its own pair."""
    amd = tensor.is_cuda and torch.version.hip
    if amd and "gfx94" in torch.cuda.get_device_properties(tensor.device).gcnArchName:
        return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    return torch.float8_e4m3fn, torch.float8_e5m2


@fused_on_gpu
def scale_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.abs().amax().float().clamp(min=1e-12) / torch.finfo(dtype).max


def cast(tensor: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (tensor.float() / scale).clamp(-limit, limit).to(dtype)


@fused_on_gpu
def _padded_cast(tensor: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    padding = 0, -tensor.shape[1] % ALIGNMENT, 0, -tensor.shape[0] % ALIGNMENT
    return cast(F.pad(tensor, padding), scale, dtype).contiguous()


def _scaled_matmul(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """`left @ right.T`, with the left in `dtype`. The kernel wants the right column by column."""
    a, b = _padded_cast(left, left_scale, dtype), _padded_cast(right, right_scale, formats(left)[0])
    result = torch._scaled_mm(a, b.t(), left_scale, right_scale, out_dtype=left.dtype)
    return result[: len(left), : len(right)].contiguous()
