"""Argument checks. A kernel trusts its pointers, so whatever would mislead it is refused here."""

from collections.abc import Sequence

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# With eps=None, F.rms_norm takes the epsilon of the type it computes in: fp32 for all of DTYPES.
DEFAULT_NORM_EPS = torch.finfo(torch.float32).eps


def require_alike(kernel: str, **tensors: Tensor) -> None:
    """Refuse tensors that do not share one supported dtype and one device."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{kernel}: {name} must be a tensor, not {type(tensor).__name__}")
    (first_name, first), *others = tensors.items()
    if first.dtype not in DTYPES:
        raise TypeError(
            f"{kernel}: {first_name} is {first.dtype}; use float32, bfloat16 or float16"
        )
    for name, tensor in others:
        if tensor.dtype != first.dtype:
            raise TypeError(
                f"{kernel}: {name} is {tensor.dtype} but {first_name} is {first.dtype}; "
                "they must match"
            )
        if tensor.device != first.device:
            raise ValueError(
                f"{kernel}: {name} is on {tensor.device} but {first_name} is on {first.device}"
            )


def require_shape(kernel: str, name: str, tensor: Tensor, shape: Sequence[int], rule: str) -> None:
    """Refuse a tensor of another shape; `rule` says where `shape` comes from."""
    if tensor.shape != tuple(shape):
        raise ValueError(
            f"{kernel}: {name} has shape {list(tensor.shape)} but must have {list(shape)}, {rule}"
        )


def require_indices(kernel: str, name: str, tensor: Tensor, device: torch.device) -> None:
    """Refuse anything but an int64 tensor on `device`."""
    actual = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
    if actual != torch.int64:
        raise TypeError(f"{kernel}: {name} must be a tensor of int64 indices, not {actual}")
    if tensor.device != device:
        raise ValueError(f"{kernel}: {name} is on {tensor.device} but input is on {device}")


def require_one_of(kernel: str, name: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"{kernel}: {name} is {value!r} but must be one of {choices}")
