"""Whether another implementation of an op computes what torch does."""

from collections.abc import Iterator
from typing import Any

import torch

from harness.measure.job import Function
from harness.ops.call import Call, TensorType, leaves, map_leaves
from harness.ops.samples import sample_operands

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # by position and by name

# Rounding in another order may cost a few times what torch's own does, or a few ulps.
_ERROR_RATIO, _ULPS = 4, 4
_FP32_PRECISION = 1e-5  # an approximate exp, or a long sum in another order, costs this much


def disagreement(call: Call, function: Function, device: str, backward: bool) -> str | None:
    """How `function` differs from torch on valid random inputs of the call, or None."""
    inputs, op = call.fill(sample_operands(call, device)), call.op
    how = {"random": op.random, "in_place": call.in_place, "drop_in": not op.overwrites}
    return disagreement_on(inputs, function, op.function, backward, **how)


def disagreement_on(
    inputs: Inputs,
    function: Function,
    reference: Function,
    backward: bool,
    *,
    random: bool = False,
    in_place: bool = False,
    drop_in: bool = True,
) -> str | None:
    """How `function` differs from `reference` on these inputs, or None.

    The tolerance follows the reference's own error against a wider dtype. A function that is no
    `drop_in` may overwrite its inputs and choose its results' dtypes.
    """
    results, eager = (
        _results(implementation, inputs, backward, drop_in)
        for implementation in (function, reference)
    )
    exact = _results(reference, map_leaves(inputs, torch.Tensor, _widened), backward, drop_in)
    for name, expected in eager.items():
        if (got := results.get(name)) is None:
            if name.startswith("gradient") and not any(
                key.startswith("gradient") for key in results
            ):
                continue  # it has no backward at all, which is said where that is timed
            return f"it gives no {name}"
        if got.shape != expected.shape or (drop_in and got.dtype != expected.dtype):
            wanted = f"{expected.dtype} {list(expected.shape)}"
            return f"{name} is {got.dtype} {list(got.shape)}, not {wanted}"
        if not got.numel():
            continue
        if random and (in_place or not name.startswith("input")):
            if not _alike(got, expected):
                return f"{name} has another distribution of values"
            continue
        if not got.is_floating_point():
            if not torch.equal(got, expected):
                return f"{name} has other values"
            continue
        truth = exact[name].to(_widened(expected).dtype)
        size = truth.nan_to_num(0, 0, 0).abs()
        precision = max(_ULPS * torch.finfo(got.dtype).eps, _FP32_PRECISION)
        allowed = (
            precision * (size + size.mean())
            + _ERROR_RATIO * _errors(expected, truth).nan_to_num(0, 0).max()
        )
        if not ((errors := _errors(got, truth)) <= allowed)[got != expected].all():
            return f"{name} is off by up to {errors.max():.3g} in values of about {size.mean():.3g}"
    return None


def fresh(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy with the same strides, which autograd follows. Like an activation, it is no leaf."""
    copy = tensor.to(dtype or tensor.dtype, copy=True)
    if copy.stride() == tensor.stride():
        return copy
    offset = int(tensor.storage_offset())
    storage = tensor.as_strided([offset + TensorType.of(tensor).extent], [1], 0)
    return storage.to(copy.dtype, copy=True).as_strided(tensor.shape, tensor.stride(), offset)


def _alike(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two random draws agree in their mean, their mean size and their share of zeros."""
    for statistic in (torch.positive, torch.abs, lambda values: (values == 0).float()):
        ours, theirs = (statistic(tensor.float()) for tensor in (got, expected))
        # Channel dropout draws once for many elements, so few draws are assumed.
        draws = min(got.numel(), got.shape[:2].numel())
        allowed = 6 * (2 * theirs.var(correction=0) / draws).sqrt() + 0.01 * theirs.abs().mean()
        if not (ours.mean() - theirs.mean()).abs() <= allowed:
            return draws < 32 and bool(got.isfinite().all())
    return True


def _errors(got: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return (got - truth).abs().masked_fill((got == truth) | (got.isnan() & truth.isnan()), 0)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    dtype = torch.float32 if tensor.dtype.itemsize < 4 else torch.float64
    return fresh(tensor.detach(), dtype).detach().requires_grad_(tensor.requires_grad)


def _results(
    function: Function, inputs: Inputs, backward: bool, with_inputs: bool
) -> dict[str, torch.Tensor]:
    """The function's outputs, its inputs afterwards and its gradients, named for messages."""
    operands = list(leaves(inputs, torch.Tensor))
    args, kwargs = copies = map_leaves(inputs, torch.Tensor, fresh)
    outputs = list(leaves(function(*args, **kwargs), torch.Tensor))
    results = {f"output {index}": output.detach().clone() for index, output in enumerate(outputs)}
    for index, tensor in enumerate(leaves(copies, torch.Tensor) if with_inputs else ()):
        results[f"input {index}, afterwards,"] = tensor.detach().clone()
    trained = [output for output in outputs if output.requires_grad]
    if backward and trained:
        needed = {
            f"gradient {i}": operand for i, operand in enumerate(operands) if operand.requires_grad
        }
        upstream = list(_upstream(trained))
        gradients = torch.autograd.grad(
            trained, [*needed.values()], upstream, materialize_grads=True
        )
        results |= dict(zip(needed, gradients, strict=True))
    return results


def _upstream(outputs: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Gradients for the outputs, the same in any dtype: eighths are exact in all of them."""
    for output in outputs:
        generator = torch.Generator(output.device).manual_seed(1)
        eighths = torch.randint(1, 16, output.shape, generator=generator, device=output.device)
        yield ((eighths - 7.0 * (output.ndim > 0)) / 8).to(output.dtype)
