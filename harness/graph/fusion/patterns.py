"""The ops that each hand-written kernel stands for, and the arguments that it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import harness_kernels
from harness.ops.call import Call, TensorType
from harness_kernels import reference

Settings = dict[str, Any] | None  # the kernel's other arguments; None if it does not cover the ops
Calls = dict[str, Call]  # the matched ops, by the first output of their statements

_WIDEST_NORM = 65_536  # a row has to fit in registers


@dataclass(frozen=True)
class Pattern:
    """The ops that one kernel replaces.

    Statements read `outputs = function inputs`, and are matched from the last backwards.
    """

    inputs: str
    outputs: str
    forms: tuple[str, ...]  # statements with ";" between them; the first form that fits is used
    settings: Callable[[Calls, list[TensorType]], Settings]
    category: str
    saves: str  # inputs and outputs
    statistics: int = 0  # fp32 values that it saves for each row


def _norm(calls: Calls, inputs: list[TensorType]) -> Settings:
    x, residual, *vectors = inputs
    norm = calls["normed"]
    covered = x.shape == residual.shape and all(vector.shape == x.shape[-1:] for vector in vectors)
    eps = norm.get("eps", norm.get("4", 1e-5) if len(vectors) == 2 else norm.get("3"))
    return {"eps": eps} if covered and x.shape[-1] <= _WIDEST_NORM else None


def _swiglu(calls: Calls, inputs: list[TensorType]) -> Settings:
    return {} if inputs[0].shape == inputs[1].shape else None


def _bias_gelu(calls: Calls, inputs: list[TensorType]) -> Settings:
    covered = inputs[1].shape == inputs[0].shape[-1:]
    return {"approximate": calls["out"].get("approximate", "none")} if covered else None


def _rope(calls: Calls, inputs: list[TensorType]) -> Settings:
    swap = calls["heads"]
    x, shape = inputs[0], swap.operands[0].shape
    covered = (
        len(shape) == 4
        and x.shape in (shape, (*shape[:2], shape[2] * shape[3]))
        and shape[3] % 2 == 0
        and {swap.get("dim0") % 4, swap.get("dim1") % 4} == {1, 2}
        and calls["low"].get("dim") % 4 == calls["swapped"].get("dim") % 4 == 3
        and all(table.shape == shape[1::2] and not table.requires_grad for table in inputs[1:])
    )
    return {"heads": shape[2]} if covered else None


def _softmax(calls: Calls, inputs: list[TensorType]) -> Settings:
    dim = calls["out"].get("dim")
    return {"dim": dim} if isinstance(dim, int) else None


def _cross_entropy(calls: Calls, inputs: list[TensorType]) -> Settings:
    (logits, target), loss = inputs, calls["loss"]
    defaults = {"ignore_index": -100, "reduction": "mean"}
    others = {name: value for name, value in list(loss.named.items())[2:] if name not in defaults}
    settings = {name: loss.get(name, default) for name, default in defaults.items()}
    covered = (
        loss.operands[0].dtype == torch.float32
        and loss.operands[0].shape == (target.numel, logits.shape[-1])
        and (target.shape, target.dtype) == (logits.shape[:-1], torch.int64)
        and not others.pop("label_smoothing", 0)
        and all(value is None for value in others.values())  # reduce=False, too, is a reduction
        and (target.ndim == 1 or settings["reduction"] != "none")
    )
    return settings if covered else None


_ROTATE = (
    "heads = transpose {}; direct = mul heads cos; low high = chunk heads; negated = neg high;"
    "swapped = cat negated low; crossed = mul swapped sin; out = add direct crossed"
)
_FLAT_LOSS = "targets = view target; loss = cross_entropy rows targets"
PATTERNS = {
    "add_rms_norm": Pattern(
        "input residual weight",
        "normed sum",
        ("sum = add input residual; normed = rms_norm sum weight",),
        _norm,
        "layernorm",
        saves="weight sum",
        statistics=1,
    ),
    "add_layer_norm": Pattern(
        "input residual weight bias",
        "normed sum",
        ("sum = add input residual; normed = layer_norm sum weight bias",),
        _norm,
        "layernorm",
        saves="weight sum",
        statistics=2,
    ),
    "swiglu": Pattern(
        "gate up", "out", ("act = silu gate; out = mul act up",), _swiglu, "elementwise", "gate up"
    ),
    "bias_gelu": Pattern(
        "input bias",
        "out",
        ("sum = add input bias; out = gelu sum",),
        _bias_gelu,
        "elementwise",
        saves="input bias",
    ),
    "rope": Pattern(
        "input cos sin",
        "out",
        (f"split = view input; {_ROTATE.format('split')}", _ROTATE.format("input")),
        _rope,
        "elementwise",
        saves="cos sin",
    ),
    "softmax": Pattern("input", "out", ("out = softmax input",), _softmax, "softmax", saves="out"),
    "cross_entropy": Pattern(
        "input target",
        "loss",
        (
            f"wide = float input; rows = view wide; {_FLAT_LOSS}",
            f"flat = view input; rows = float flat; {_FLAT_LOSS}",
            f"rows = view input; {_FLAT_LOSS}",
            "rows = float input; loss = cross_entropy rows target",
            "loss = cross_entropy input target",
        ),
        _cross_entropy,
        "loss",
        saves="input target",
        statistics=2,
    ),
}


def kernel_arguments(kernel: str, *args: Any) -> tuple[Any, ...]:
    """Convert a fused op's arguments to those of the kernel and of its reference."""
    if kernel == "cross_entropy":
        return args[0].flatten(0, -2), args[1].flatten(), *args[2:]
    return args[:3] if kernel == "rope" else args  # the heads are there only to limit sharding


def reference_of(kernel: str) -> Callable[..., Any]:
    """The plain torch that the kernel equals, taking a fused op's arguments."""
    return _adapted(kernel, getattr(reference, kernel))


def kernel_of(kernel: str) -> Callable[..., Any]:
    """The Triton kernel, taking a fused op's arguments. This needs Triton."""
    return _adapted(kernel, getattr(harness_kernels, kernel))


def _adapted(kernel: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_call, kernel, function) if kernel in ("cross_entropy", "rope") else function


def _call(kernel: str, function: Callable[..., Any], *args: Any) -> Any:
    return function(*kernel_arguments(kernel, *args))
