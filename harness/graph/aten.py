"""Translate an ATen call into equivalent calls of the registry's ops."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from harness.graph.arguments import Ref
from harness.graph.aten_ops import EINSUM, as_aten
from harness.ops.call import map_leaves
from harness.ops.registry import Op, Registry

Spelling = tuple[Op, tuple[Any, ...], dict[str, Any]]

# Where ATen's name for an op or an argument is not Python's.
_NAMES = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__iand__": "bitwise_and_",
    "__ior__": "bitwise_or_",
    "__ixor__": "bitwise_xor_",
    "_grouped_mm": "grouped_mm",
    "_log_softmax": "log_softmax",
    "_softmax": "softmax",
    "_unsafe_view": "view",
    "cross_entropy_loss": "cross_entropy",
    "detach_": "detach",
    "lift_fresh_copy": "clone",
    "log_sigmoid": "logsigmoid",
    "nll_loss_nd": "nll_loss",
    "split_with_sizes": "split",
}
_ARGUMENTS = {"self": "input", "train": "training", "split_sizes": "split_size"}
_OWN_ARGUMENTS = {"embedding": {"indices": "input"}, "grouped_mm": {"mat2": "mat_b"}}
_PLACEMENT = ("device", "layout", "pin_memory")
_HINTS = ("cudnn_enable", "cudnn_enabled", "half_to_float", "non_blocking")
_REDUCTIONS = ("none", "mean", "sum")
_PERMUTATIONS = ("mT", "moveaxis", "movedim", "numpy_T", "swapaxes", "swapdims")


def name_of(target: Any) -> str:
    """`add` for `aten.add.Tensor`. Ops from other libraries keep their library's name."""
    name = str(target._schema.name).removeprefix("aten::")
    return _NAMES.get(name, name)


def given_arguments(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, in the schema's order, without defaults or the device."""
    schema = target._schema.arguments
    values = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return {
        "input" if argument.name == "self" else argument.name: values[argument.name]
        for argument in schema
        if argument.name in values and argument.name not in _PLACEMENT
        if not argument.has_default_value()
        or values[argument.name] != map_leaves(argument.default_value, Ref, str)  # lists as tuples
    }


def spellings(registry: Registry, target: Any, given: dict[str, Any]) -> Iterator[Spelling]:
    """Candidate translations of an ATen call, best first. The last is the ATen op itself."""
    name, named = _restated(target, name_of(target), given)
    renamed = _ARGUMENTS | _OWN_ARGUMENTS.get(name, {})
    named = {renamed.get(key, key): value for key, value in named.items() if key not in _HINTS}
    if isinstance(named.get("reduction"), int):
        named["reduction"] = _REDUCTIONS[named["reduction"]]
    if isinstance(named.get("dim"), tuple) and len(named["dim"]) == 1:
        named["dim"] = named["dim"][0]
    if name == "einsum":
        yield EINSUM, (named["equation"], named["tensors"]), {}
    if name == "getitem" and _adjacent(named["index"]):
        yield _spelled(replace(registry.op("operator.getitem"), rule="indexed"), named)
    nested = f"torch.{name.replace('_', '.', 1)}"  # `linalg_inv` is `torch.linalg.inv`
    for written in (f"F.{name}", f"torch.{name}", f"Tensor.{name}", f"operator.{name}", nested):
        if isinstance(op := registry.entries.get(written), Op):
            yield _spelled(op, named)
    if name.endswith("_") and isinstance(op := registry.entries.get(f"F.{name[:-1]}"), Op):
        yield _spelled(op, named | {"inplace": True})
    if name == "view":  # attention's output has other strides in a flash kernel than in export
        yield registry.op("torch.reshape"), tuple(named.values()), {}
    yield as_aten(registry, target, given)


def _spelled(op: Op, named: dict[str, Any]) -> Spelling:
    """The call as a spec writes it: operands by position, and settings by name."""
    named = dict(named)
    if inspect.isfunction(op.function):  # written in Python, so its order may not be ATen's
        for key, parameter in inspect.signature(op.function).parameters.items():
            if key in named and named[key] == parameter.default:
                del named[key]
        return op, (named.pop("input"),) if "input" in named else (), named
    operands = []
    for key, value in list(named.items()):
        scalar = key in ("input", "other", "exponent")
        if not (scalar or key == "tensors" or isinstance(value, Ref)) or key in ("min", "max"):
            break
        operands.append(named.pop(key))
    return op, tuple(operands), named


def _restated(target: Any, name: str, named: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Rename ATen ops for which the registry has one common op, and adapt their arguments."""
    source: Any = named.get("input")
    if name in ("slice", "select"):
        dim = named.get("dim", 0) % source.type.ndim
        subscript = named["index"] if name == "select" else _slice(named, source.type.shape[dim])
        return "getitem", {"input": source, "index": (*[slice(None)] * dim, subscript)}
    if name == "index":
        subscripts = tuple(slice(None) if index is None else index for index in named["indices"])
        return "getitem", {
            "input": source,
            "index": subscripts if subscripts[1:] else subscripts[0],
        }
    if name == "tensor_split":
        dim = named.get("dim", 0)
        how: Any = named.get("indices", named.get("sections"))
        pieces = torch.empty(source.type.shape[dim], device="meta").tensor_split(how)
        return "split", {"input": source, "split_size": tuple(map(len, pieces)), "dim": dim}
    if name == "convolution":
        function = "conv_transpose" if named["transposed"] else "conv"
        dropped = ("transposed",) if named["transposed"] else ("transposed", "output_padding")
        kept = {key: value for key, value in named.items() if key not in dropped}
        return f"{function}{source.type.ndim - 2}d", kept
    if name in ("view_as", "reshape_as"):
        key = "size" if name == "view_as" else "shape"
        return name.removesuffix("_as"), {"input": source, key: named["other"].type.shape}
    if name in _PERMUTATIONS:  # on sizes that are all different, the result shows the order
        probe = torch.empty(tuple(range(source.type.ndim)), device="meta")
        dims = tuple(target(probe, *list(named.values())[1:]).shape)
        return "permute", {"input": source, "dims": dims}
    return name, named


def _adjacent(index: Any) -> bool:
    """Whether an index is full slices and then tensors, with nothing between the tensors."""
    tensors = (
        [isinstance(subscript, Ref) for subscript in index] if isinstance(index, tuple) else []
    )
    return any(tensors) and tensors == sorted(tensors)


def _slice(named: dict[str, Any], size: int) -> slice:
    end = named.get("end")
    stop = None if end is None or end >= size else end
    return slice(named.get("start") or None, stop, named.get("step"))
