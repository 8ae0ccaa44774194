"""The kernels' random numbers, and the random ops as functions of them, in plain torch.

A kernel keeps no mask. This is how a check recovers it.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor

from ._region import Shape

_WORD = 2**32 - 1
_SELU_SATURATION = 1.7580993408473766


def uniform(seed: int, stream: int, shape: Shape, device: torch.device) -> Tensor:
    """Philox 4x32-10 under the key `seed`. Counter (position // 4, stream) gives four draws."""
    counter = torch.arange(-(-prod(shape) // 4), device=device)
    a, b, c, d = counter & _WORD, counter >> 32, counter * 0 + stream, counter * 0
    low, high = seed & _WORD, seed >> 32
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c  # these wrap, which keeps all 64 bits
        a, c = (second >> 32 & _WORD) ^ b ^ low, (first >> 32 & _WORD) ^ d ^ high
        b, d = second & _WORD, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    bits = torch.stack([a, b, c, d], 1).flatten()[: prod(shape)].view(shape)
    return ((bits >> 9) + 0.5) / 2**23


def drawn(name: str, draws: Iterator[Tensor], /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The op's result from the next of `draws`, or None if this call draws nothing."""
    if name == "bernoulli":
        return (next(draws) < args[0]) + 0 * args[0]
    if name in ("rand_like", "randn_like"):
        return next(draws) if name == "rand_like" else torch.special.ndtri(next(draws))
    if not kwargs.get("training"):  # torch's functions hand their settings on by name
        return None
    input, draw = args[0], next(draws)
    if name == "rrelu":
        slope = kwargs["lower"] + (kwargs["upper"] - kwargs["lower"]) * draw
        return input * torch.where(input <= 0, slope, 1)
    p = kwargs["p"]
    kept = (draw.float() > p).to(input.dtype)
    if p == 1:
        return input * 0
    if name.endswith("alpha_dropout"):
        spread = (_SELU_SATURATION**2 * p + 1) * (1 - p)
        return (input * kept + _SELU_SATURATION * (kept - 1 + p)) / spread**0.5
    return input * kept / (1 - p)
