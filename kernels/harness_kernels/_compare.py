"""How far a kernel is from its reference in float64, forward and backward."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._arguments import DEFAULT_NORM_EPS

# Relative tolerances. The 16-bit ones are two ulps: the norms round twice, and the interpreter
# truncates to bf16. fp32's allows for a GPU's approximate exp and rsqrt, and for long sums.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2 * 2**-7, torch.float16: 2 * 2**-10}

# The reference runs on slices of about this many elements: 16 MiB for each float64 temporary.
SLICE_ELEMENTS = 2**21


def errors(
    kernel: Callable[..., Any], reference: Callable[..., Any], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, float]]:
    """Yield (what was compared, its error as a share of the tolerance), slice by slice."""
    given = inspect.signature(reference).bind(*args, **kwargs).arguments
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
    leaves = {name: x.detach().requires_grad_(name in trained) for name, x in tensors.items()}
    first = next(iter(tensors.values()))
    is_loss = reference.__name__ == "cross_entropy"

    # The loss overwrites logits that are no leaf, and that is the path that training takes.
    outputs = _as_tuple(
        kernel(**given | leaves | ({"input": leaves["input"].clone()} if is_loss else {}))
    )
    generator = torch.Generator(first.device).manual_seed(0)
    upstream = [x.new_empty(x.shape).normal_(generator=generator) for x in outputs if trained]
    grads = _gradients(outputs, upstream, leaves, trained)

    if given.get("eps", 0) is None:  # in float64, None would mean another number
        given["eps"] = DEFAULT_NORM_EPS
    dims, output_dim = _token_dims(reference.__name__, given, tensors)
    if is_loss and given.get("reduction", "mean") == "mean":
        reference = partial(_part_of_mean, reference, given["target"])
    # What has no token dimension is a sum over the slices: the kernel's, and the exact one so far.
    totals: dict[str, tuple[Tensor, Tensor, torch.dtype]] = {}
    for part in _slices(first, next(iter(dims.values()))):
        exact = {
            name: _exact(_take(x, dims[name], part)).requires_grad_(name in trained)
            for name, x in tensors.items()
        }
        wanted = _as_tuple(reference(**given | exact))
        exact_upstream = [_take(grad, output_dim, part) for grad in upstream]
        pairs = [
            ("forward", got, want.detach(), output_dim, torch.float32 if is_loss else first.dtype)
            for got, want in zip(outputs, wanted, strict=True)
        ] + [
            (f"gradient of {name}", grads[name], want, dims[name], first.dtype)
            for name, want in _gradients(wanted, exact_upstream, exact, trained).items()
        ]
        for what, got, want, dim, dtype in pairs:
            if dim is None and part != slice(None):
                totals[what] = got.detach(), want + totals.get(what, (got, 0.0))[1], dtype
            else:
                yield what, _error(_take(got, dim, part), want, dtype)
    for what, total in totals.items():
        yield what, _error(*total)


def _token_dims(
    kernel: str, given: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, int | None], int | None]:
    """A dimension whose slices are independent: in each argument (None if shared) and output."""
    if kernel == "rope":
        seq = tensors["cos"].ndim - 2
        return {"input": 1, "cos": seq, "sin": seq}, 2
    if kernel == "cross_entropy":
        return {"input": 0, "target": 0}, 0 if given.get("reduction") == "none" else None
    shape = next(iter(tensors.values())).shape
    along = given.get("dim", -1) % max(len(shape), 1)
    others = [dim for dim in range(len(shape)) if dim != along]
    dim = max(others, key=lambda dim: shape[dim], default=None)
    return {name: dim if x.shape == shape else None for name, x in tensors.items()}, dim


def _part_of_mean(loss: Callable[..., Tensor], all_targets: Tensor, **part: Any) -> Tensor:
    """One slice's share of the mean loss over all targets."""
    count = (all_targets != part.get("ignore_index", -100)).sum()
    return loss(**part | {"reduction": "sum"}) / count


def _exact(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _slices(tensor: Tensor, dim: int | None) -> list[slice]:
    if dim is None or not tensor.numel():
        return [slice(None)]
    size = tensor.shape[dim]
    length = max(SLICE_ELEMENTS * size // tensor.numel(), 1)
    # The last slice is open, so that an output that is too long shows as a wrong shape.
    return [
        slice(start, start + length if start + length < size else None)
        for start in range(0, size, length)
    ]


def _take(tensor: Tensor, dim: int | None, part: slice) -> Tensor:
    return tensor.detach() if dim is None else tensor.detach()[(slice(None),) * dim + (part,)]


def _as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _gradients(
    outputs: Sequence[Tensor],
    upstream: Sequence[Tensor],
    leaves: dict[str, Tensor],
    names: list[str],
) -> dict[str, Tensor]:
    if not names:
        return {}
    # Through a scalar, because passing grad_outputs makes torch import SymPy, which takes a second.
    losses = [(output * grad).sum() for output, grad in zip(outputs, upstream, strict=True)]
    grads = torch.autograd.grad(torch.stack(losses).sum(), [leaves[name] for name in names])
    return dict(zip(names, grads, strict=True))


def _error(got: Tensor, want: Tensor, dtype: torch.dtype) -> float:
    """The worst `|got - want|` as a share of `tolerance × (|want| + the RMS of want)`.

    Where terms cancel, rounding error follows the size of the terms, not of the result. The RMS
    stands for that size, and grows with a sum over rows just as its error does.
    """
    if got.shape != want.shape or got.dtype != dtype:
        raise ValueError(f"got {got.dtype} {list(got.shape)}, not {dtype} {list(want.shape)}")
    if not want.numel():
        return 0.0
    size = want.nan_to_num(0.0, 0.0, 0.0).abs()
    typical = size.square().mean().sqrt() + torch.finfo(dtype).tiny
    share = (got - want).abs() / (TOLERANCES[dtype] * (size + typical))
    same = (got == want.to(dtype)) & got.isinf() | got.isnan() & want.isnan()
    return share.masked_fill(same, 0.0).nan_to_num(math.inf, math.inf).max().item()
