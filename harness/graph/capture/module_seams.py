"""Small modules that spell out one of torch's ops, such as each model's own RMSNorm.

Trainers run them as that op. Which one a module equals is found by running both.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.graph.capture.tracer import Tracer
from harness.graph.capture.weights import Relaid


class _Equal(NamedTuple):
    """A function of an input and a weight, and what is added to the module's weight for it."""

    function: Callable[[Tensor, Tensor | None], Tensor]
    offset: float = 0.0


_known: dict[object, _Equal | None] = {}


def plain_forward(tracer: Tracer, module: Any) -> Callable[..., Any] | None:
    """A `forward` to run in place of the module's own, if it may equal one of torch's ops."""
    name = type(module).__name__
    if name == "Conv1D":  # GPT-2's linear, whose weight is [inputs, outputs]
        weight = partial(tracer.relaid, module, "weight", Relaid("weight", transposed=True))
        return lambda input: F.linear(input, weight(), module.bias)
    is_leaf = not (
        module._modules or module._buffers or type(module).__module__.startswith("torch.")
    )
    weights = {key for key, value in module._parameters.items() if value is not None}
    if is_leaf and weights <= {"weight"} and ("Norm" in name or "GELU" in name):
        return partial(_forward, tracer, module)
    return None


def _forward(tracer: Tracer, module: Any, *args: Any, **kwargs: Any) -> Any:
    weight, equal = getattr(module, "weight", None), None
    if len(args) == 1 and not kwargs and (weight is None or _fits(weight, args[0])):
        settings = [item for item in vars(module).items() if isinstance(item[1], int | float | str)]
        if (key := (type(module), args[0].shape[-1], weight is None, *settings)) not in _known:
            with tracer.paused():
                _known[key] = _equal_of(module, args[0].shape[-1])
        equal = _known[key]
    if not equal:
        return type(module).forward(module, *args, **kwargs)
    if equal.offset:
        weight = tracer.relaid(module, "weight", Relaid("weight", offset=equal.offset))
    return equal.function(args[0], weight)


def _fits(weight: Tensor, input: Tensor) -> bool:
    return weight.shape == input.shape[-1:] and weight.dtype == input.dtype


def _equal_of(module: Any, width: int) -> _Equal | None:
    generator = torch.Generator().manual_seed(0)
    input, weight = torch.randn(3, 2, width, generator=generator).split([2, 1])
    input = input * torch.tensor([1, 1e-3]).view(2, 1, 1)  # small values show epsilon's part
    stand_in, weight = copy.copy(module), weight[0, 0]
    is_weighted = getattr(module, "weight", None) is not None
    if is_weighted:
        vars(stand_in)["_parameters"] = module._parameters | {"weight": weight}
    try:
        expected = type(module).forward(stand_in, input)
    except (RuntimeError, TypeError, ValueError, IndexError):  # it wants another shape
        return None
    for equal in _candidates(module, is_weighted):
        result = equal.function(input, weight + equal.offset if is_weighted else None)
        if isinstance(expected, Tensor) and result.shape == expected.shape:
            if torch.allclose(result, expected.float(), rtol=1e-4, atol=1e-5):
                return equal
    return None


def _candidates(module: Any, is_weighted: bool) -> Iterator[_Equal]:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if isinstance(eps, float):
        for offset in (0.0, 1.0) if is_weighted else (0.0,):
            yield _Equal(lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, eps), offset)
            yield _Equal(lambda x, weight: F.layer_norm(x, x.shape[-1:], weight, None, eps), offset)
    elif not is_weighted:
        yield _Equal(lambda x, _: F.gelu(x))
        yield _Equal(lambda x, _: F.gelu(x, approximate="tanh"))
