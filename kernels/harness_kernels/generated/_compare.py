"""How far a generated kernel is from its own function in float64, forward and backward."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compare import TOLERANCES
from ._kernel import draw_seed
from ._lower import name_of
from ._random import drawn, uniform
from ._templates import templates
from ._trace import Generated

# A value within a rounding error of a jump, such as floor's or that of ReLU's slope, may rightly
# fall on its other side. So one worst element in this many is ignored.
OUTLIER_EVERY = 2**14
# Torch refuses to differentiate these staircases. The kernels give them floor's slope of 0.
_FLAT = ("floor_divide", "floordiv", "rfloordiv", "heaviside")


def errors(generated: Generated, *args: Any) -> Iterator[tuple[str, float]]:
    """Yield (what was compared, its error as a share of the tolerance).

    The arguments, their `.grad` and the global random state are left as they were.
    """
    device = next(arg.device for arg in args if isinstance(arg, Tensor))
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        seed = int(draw_seed(device))
    with torch.random.fork_rng(devices), torch.enable_grad():
        got = _results(generated, _leaves(args), [])
        with _Casts() as casts:
            eager = _results(generated.function, _leaves(args), [], backward=False)
        region, references = generated.kernel(*args).region, []
        for dtype in (torch.float64, torch.float32):
            shapes = enumerate(region.meta(op_id).shape for op_id in region.draws)
            draws = (uniform(seed, stream, shape, device).to(dtype) for stream, shape in shapes)
            function = _Widened(dtype, iter(casts.dtypes), draws).around(generated.function)
            references.append(_results(function, _leaves(args, dtype), [*eager.values()]))
    exact, single = references
    for what in got | exact:
        like = eager[what] if what in eager else args[int(what.rpartition(" ")[2])]
        actual = got.get(what, torch.zeros_like(like))
        if (actual.shape, actual.dtype) != (like.shape, like.dtype):
            raise ValueError(f"{what} is {actual.dtype} {list(actual.shape)}, not as torch's")
        tolerance = max(
            TOLERANCES.get(rounded_to, 0)
            for rounded_to in (like.dtype, torch.float32, *casts.dtypes)
        )
        zero = torch.zeros((), device=device)
        yield what, _error(actual, exact.get(what, zero), single.get(what, zero), tolerance)


def _leaves(args: Sequence[Any], dtype: torch.dtype | None = None) -> list[Any]:
    """The arguments with each tensor as a new leaf, and floats cast to `dtype` if it is given."""

    def leaf(tensor: Tensor) -> Tensor:
        detached = tensor.detach()
        if dtype and tensor.is_floating_point():  # with its strides, which a view may depend on
            whole = detached.as_strided(
                (detached.untyped_storage().nbytes() // detached.itemsize,), (1,), 0
            )
            detached = whole.to(dtype).as_strided(
                detached.shape, detached.stride(), detached.storage_offset()
            )
        return detached.detach().requires_grad_(tensor.requires_grad)

    return [leaf(arg) if isinstance(arg, Tensor) else arg for arg in args]


def _results(
    function: Callable[..., Any], args: list[Any], likes: list[Tensor], backward: bool = True
) -> dict[str, Tensor]:
    """The outputs, and the gradients of their weighted sum. The weights have `likes`' dtypes."""
    result = function(*args)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    results = {f"output {number}": output.detach() for number, output in enumerate(outputs)}
    generator, losses = torch.Generator(outputs[0].device).manual_seed(0), []
    for output, like in zip(outputs, likes or outputs, strict=True):
        if backward and output.requires_grad:
            weight = torch.randn(output.shape, generator=generator, device=output.device)
            losses.append((output * weight.to(like.dtype).to(output.dtype)).sum())
    trained = {n: arg for n, arg in enumerate(args) if getattr(arg, "requires_grad", False)}
    if losses:
        # Through a scalar, because passing grad_outputs makes torch import SymPy.
        total = sum(losses[1:], losses[0])
        grads = torch.autograd.grad(total, [*trained.values()], allow_unused=True)
        pairs = zip(trained, grads, strict=True)
        results |= {f"gradient of argument {n}": grad for n, grad in pairs if grad is not None}
    return results


def _error(got: Tensor, exact: Tensor, single: Tensor, tolerance: float) -> float:
    """The worst error as a share of the tolerance, as for the hand-written kernels.

    Any chain of ops can be ill-conditioned, so the bound also allows a few times the error that
    torch itself makes in fp32.
    """
    if not got.numel():
        return 0.0
    if got.is_floating_point():
        size = exact.double().nan_to_num(0.0, 0.0, 0.0).abs()
        typical = size.square().mean().sqrt() + torch.finfo(got.dtype).tiny
        slack = 4 * (single - exact).nan_to_num(0.0, 0.0, 0.0).abs()
        share = (got - exact).abs() / (tolerance * (size + typical) + slack)
        for want in (exact, single):  # fp32 overflows sooner
            same = (got == want.to(got.dtype)) | got.isnan() & want.isnan()
            share = share.masked_fill(same & ~got.isfinite(), 0.0)
    else:
        share = torch.where((got == exact) | (got == single), 0.0, math.inf)
    worst = share.nan_to_num(math.inf, math.inf).flatten().topk(1 + got.numel() // OUTLIER_EVERY)
    return worst.values[-1].item()


def _is_cast(function: Any) -> bool:
    return any(template.name == "copy" for template in templates().get(name_of(function), ()))


class _Casts(TorchFunctionMode):
    """Notes what each cast rounds to, which a wider run of `type_as` would not show."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: list[Any] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if _is_cast(function):
            self.dtypes.append(result.dtype if result.dtype != args[0].dtype else None)
        return result


class _Widened(TorchFunctionMode):
    """Keeps every float in `dtype`, rounds only at casts, and draws what the kernel drew."""

    def __init__(self, dtype: torch.dtype, casts: Iterator[Any], draws: Iterator[Tensor]) -> None:
        super().__init__()
        self.dtype, self.casts, self.draws = dtype, casts, draws

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def widened(*args: Any) -> Any:
            with self:
                return function(*args)

        return widened

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = drawn(name_of(function), self.draws, *args, **kwargs or {})
        if result is None:
            result = function(*args, **kwargs or {})
        target = next(self.casts) if _is_cast(function) else ...
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
        if name_of(function) in _FLAT:
            result = result.detach().requires_grad_(result.requires_grad)
        if target is not ... and (target or result.dtype != self.dtype):
            # A cast rounds the value, but not its gradient.
            wide = args[0].to(self.dtype)
            rounding = (
                (wide.to(target or self.dtype) - wide).detach().nan_to_num(0.0, math.inf, -math.inf)
            )
            return wide + rounding
        return result.to(self.dtype)
