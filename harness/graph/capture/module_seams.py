"""Small modules that spell out one of torch's ops, such as each model's own RMSNorm.

Trainers run them as that op. Which one a module equals is found by running both.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Equal(NamedTuple):
    """A function of an input and a weight, and what is added to the module's weight for it."""

    function: Callable[[Tensor, Tensor | None], Tensor]
    offset: float = 0.0


_known: dict[object, Equal | None] = {}


def equal_op(module: Any) -> Equal | None:
    """The op of torch's that the module computes, if it is a norm or a GELU that does."""
    kind = type(module)
    is_leaf = not (module._modules or module._buffers or kind.__module__.startswith("torch."))
    weights = {name for name, value in module._parameters.items() if value is not None}
    if not (
        is_leaf and weights <= {"weight"} and ("Norm" in kind.__name__ or "GELU" in kind.__name__)
    ):
        return None
    shape = tuple(module.weight.shape) if weights else (8,)
    settings = [item for item in vars(module).items() if isinstance(item[1], int | float | str)]
    if (key := (kind, shape, bool(weights), *settings)) not in _known:
        _known[key] = _tried(module, shape[0]) if len(shape) == 1 else None
    return _known[key]


def forward_as(
    equal: Equal, module: Any, offset_weight: Callable[[], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """The module's result by torch's op, unless it is called otherwise than it was tried."""
    weight = module._parameters.get("weight")
    is_plain = len(args) == 1 and not kwargs
    if not is_plain or (
        weight is not None and (weight.shape, weight.dtype) != (args[0].shape[-1:], args[0].dtype)
    ):
        return type(module).forward(module, *args, **kwargs)
    return equal.function(args[0], offset_weight() if equal.offset else weight)


def _tried(module: Any, width: int) -> Equal | None:
    generator = torch.Generator().manual_seed(0)
    input, weight = torch.randn(3, 2, width, generator=generator, device="cpu").split([2, 1])
    input = input * torch.tensor([1, 1e-3], device="cpu").view(
        2, 1, 1
    )  # small values show epsilon's part
    stand_in, weight = copy.copy(module), weight[0, 0]
    is_weighted = module._parameters.get("weight") is not None
    if is_weighted:
        vars(stand_in)["_parameters"] = module._parameters | {"weight": weight}
    try:
        expected = type(module).forward(stand_in, input)
    except Exception:  # it wants another shape, or a second input
        return None
    for equal in _candidates(module, is_weighted):
        result = equal.function(input, weight + equal.offset if is_weighted else None)
        is_alike = isinstance(expected, Tensor) and result.shape == expected.shape
        if is_alike and torch.allclose(result, expected.float(), rtol=1e-4, atol=1e-5):
            return equal
    return None


def _candidates(module: Any, is_weighted: bool) -> Iterator[Equal]:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if isinstance(eps, float):
        for offset in (0.0, 1.0) if is_weighted else (0.0,):
            yield Equal(lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, eps), offset)
            yield Equal(lambda x, weight: F.layer_norm(x, x.shape[-1:], weight, None, eps), offset)
    elif not is_weighted:
        yield Equal(lambda x, _: F.gelu(x))
        yield Equal(lambda x, _: F.gelu(x, approximate="tanh"))
