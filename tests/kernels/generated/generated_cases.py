"""What the generator is tested on: a call of every template, and a region of every kind."""

import operator
from functools import partial

import torch
import torch.nn.functional as F

_UNARY = """
abs acos acosh angle asin asinh atan atanh ceil cos cosh deg2rad erf erfc erfinv exp exp2
expm1 floor frac i0 isfinite isinf isnan isneginf isposinf lgamma log log10 log1p log2 logical_not
logit neg rad2deg reciprocal round rsqrt sigmoid sign signbit sin sinc sinh sqrt square tan tanh
trunc clone zeros_like ones_like rand_like randn_like
"""
_ACTIVATIONS = """
celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu
silu softplus softshrink softsign tanhshrink rrelu dropout alpha_dropout dropout1d
"""
_BINARY = """
add sub mul div atan2 copysign fmod remainder maximum minimum pow float_power clamp_min clamp_max
eq ne lt le gt ge logical_and logical_or logical_xor
"""


def _of_first(function, *args, **kwargs):
    return lambda x, y: function(x, *args, **kwargs)


# Each takes two float tensors of one shape.
FLOAT_OPS = (
    {name: _of_first(getattr(torch, name)) for name in _UNARY.split()}
    | {name: _of_first(getattr(F, name)) for name in _ACTIVATIONS.split()}
    | {name: getattr(torch, name) for name in _BINARY.split()}
    | {f"pow {power}": _of_first(torch.pow, power) for power in (2, 3, 0.5, -0.5, -1, 1.7, 0)}
    | {
        f"to {name}": _of_first(getattr(torch.Tensor, name))
        for name in ("bfloat16", "half", "float", "double", "bool")
    }
    | {
        # Not at its negative poles, where torch's slope is a rounding error's reciprocal.
        "digamma": lambda x, y: torch.digamma(x.where(x != x.floor(), x.abs())),
        "add alpha": partial(torch.add, alpha=2.5),
        "sub alpha": partial(torch.sub, alpha=2.5),
        "reflected": lambda x, y: (2 - x) * (3 / y) + 2**x,
        "div trunc": partial(torch.div, rounding_mode="trunc"),
        "div floor": partial(torch.div, rounding_mode="floor"),
        "floor_divide": operator.floordiv,
        "heaviside": torch.heaviside,
        "addcmul": lambda x, y: torch.addcmul(x, y, x, value=0.5),
        "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=0.5),
        "lerp": lambda x, y: torch.lerp(x, y, x),
        "lerp scalar": lambda x, y: torch.lerp(x, y, 0.75),
        "clamp": _of_first(torch.clamp, -0.5, 1),
        "clamp min": lambda x, y: torch.clamp(x, min=y),
        "clamp max": lambda x, y: torch.clamp(x, max=y),
        "clamp tensors": lambda x, y: torch.clamp(x, y, y * y),
        "logit eps": _of_first(torch.logit, 0.125),
        "nan_to_num": _of_first(torch.nan_to_num, posinf=7.0, neginf=-7.0),
        "gelu tanh": _of_first(F.gelu, approximate="tanh"),
        "celu alpha": _of_first(F.celu, 0.5),
        "softplus beta": _of_first(F.softplus, 2, 3),
        "threshold": _of_first(F.threshold, 0.5, -2.0),
        "prelu": lambda x, y: F.prelu(x, y[0]),
        "where": lambda x, y: torch.where(x > 0, x, y),
        "where method": lambda x, y: x.where(y > 0, 2.0),
        "masked_fill": lambda x, y: x.masked_fill(y > 0, float("-inf")),
        "full_like": lambda x, y: torch.full_like(x, 1.5) * x,
        "type_as": lambda x, y: (x.float() * 3).type_as(y).float() * 2,
        "bernoulli": lambda x, y: torch.bernoulli(x.nan_to_num().clamp(0, 1)),
        "dropout eval": _of_first(F.dropout, 0.3, False),
        "dropout all": _of_first(F.dropout, 1.0),
        "alpha_dropout training": _of_first(F.alpha_dropout, 0.3, True),
        "feature_alpha_dropout": lambda x, y: F.feature_alpha_dropout(
            x[..., None] * y[:1, :3], 0.3, True
        ),
        "rrelu training": lambda x, y: F.rrelu(x.float(), 0.1, 0.4, True),
    }
)

# Each takes two integer tensors of one shape, the second without zeros.
INTEGER_OPS = {
    name: getattr(operator, name)
    for name in "add sub mul floordiv mod truediv and_ or_ xor lt eq".split()  # noqa: SIM905
} | {
    "unary": lambda x, y: (-x).abs().sign() + (~x).square() + x.relu(),
    "fmod": torch.fmod,
    "div trunc": partial(torch.div, rounding_mode="trunc"),
    "div floor": partial(torch.div, rounding_mode="floor"),
    "order": lambda x, y: torch.maximum(x, y).clamp(1, 5) - torch.minimum(x, y),
    "tests": lambda x, y: x.signbit() ^ x.isfinite() & ~x.isnan() | (x > 0.5),
    "bools": lambda x, y: ((x > 0) + (y > 0)) * (x != y).clone(),
    "casts": lambda x, y: (x * 1.5).char().short() + (y * 30.0).byte().int() + x.long(),
    "to float": lambda x, y: torch.exp(x.sign()) + x.half(),
}


def rope(x, cos, sin):
    heads = x.view(*x.shape[:2], -1, cos.shape[-1]).transpose(1, 2)
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat((-high, low), -1) * sin


def geglu(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


def bias_dropout_add(x, bias, residual):
    return F.dropout(x + bias, 0.1) + residual


def modulate(x, scale, shift):
    return x * (1 + scale) + shift


def sum_and_gate(x, y):
    total = x + y
    return total, torch.sigmoid(total) * total


def transpose_add(x, y):
    return (x.transpose(-2, -1) * 0.5).contiguous() + y


def soft_cap(x):
    return (torch.tanh(x / 30) * 30).float()


# A function, small odd shapes for its arguments, and shapes as in Llama-2-7B.
REGIONS = {
    "geglu": (geglu, [(2, 5, 74)], [(1, 4096, 22016)]),
    "bias_dropout_add": (
        bias_dropout_add,
        [(3, 25, 300), (300,), (3, 25, 300)],
        [(1, 4096, 4096), (4096,), (1, 4096, 4096)],
    ),
    "modulate": (
        modulate,
        [(3, 70, 37), (3, 1, 37), (3, 1, 37)],
        [(2, 4096, 4096), (2, 1, 4096), (2, 1, 4096)],
    ),
    "rope": (
        rope,
        [(3, 5, 70), (5, 10), (5, 10)],
        [(1, 4096, 4096), (4096, 128), (4096, 128)],
    ),
    "sum_and_gate": (sum_and_gate, [(5, 301)] * 2, [(4096, 4096)] * 2),
    "transpose_add": (transpose_add, [(2, 70, 37), (2, 37, 70)], [(2, 4096, 4096)] * 2),
    "soft_cap": (soft_cap, [(7, 311)], [(4096, 32000)]),
}
