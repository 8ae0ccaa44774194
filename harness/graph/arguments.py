"""Convert an op's arguments from how TOML writes them to what torch takes."""

import json
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from harness.errors import OpError, first_line, suggest
from harness.ops import dynamo
from harness.ops.call import Call, TensorType, bind, leaves, map_leaves
from harness.ops.registry import Module, Op
from harness.spec.fields import DTYPES, dtype_name

_TEXT_ARGS = {"approximate", "dtype", "memory_format", "mode", "padding", "reduction"}
_REFUSED_ARGS = {
    "device": "Use Tensor.cpu or Tensor.cuda for a transfer.",
    "out": "Use the op's in-place form.",
    **dict.fromkeys(("generator", "layout", "pin_memory", "requires_grad"), "Remove it."),
}
_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")


@dataclass(frozen=True)
class Ref:
    """A tensor among an op's arguments."""

    name: str
    type: TensorType


def torch_dtype(name: Any) -> torch.dtype:
    short = dtype_name(name)
    if not isinstance(short, str) or short not in DTYPES:
        raise OpError(f"unknown dtype {name!r}.", suggest(str(name), DTYPES))
    return getattr(torch, DTYPES[short])


def may_name_tensor(key: str) -> bool:
    return key not in _TEXT_ARGS


def positional(values: list[Any], resolve: Callable[[str], Any]) -> tuple[Any, ...]:
    """Convert positional arguments. Text names a tensor, except "None", which TOML lacks."""
    _check_plain(values)
    return tuple(map_leaves(values, str, lambda name: None if name == "None" else resolve(name)))


def keywords(op: Op, args: dict[str, Any], find: Callable[[str], Any]) -> dict[str, Any]:
    """Convert keyword arguments.

    Text names a tensor if `find` knows it, and otherwise stays text.
    """
    _check_plain(list(args.values()))

    def word(text: str) -> Any:
        tensor = find(text)
        return tensor if tensor is not None else None if text == "None" else text

    converted = {}
    for key, value in args.items():
        if key in _REFUSED_ARGS:
            raise OpError(f"the argument {key!r} cannot be set.", _REFUSED_ARGS[key])
        if isinstance(value, str) and value.lower() in ("true", "false") and find(value) is None:
            raise OpError(
                f"{key} is the text {value!r}.", f"Write {value.lower()}, with no quotes."
            )
        if key.endswith("dtype"):
            value = torch_dtype(value)
        elif key == "memory_format" and value in _FORMATS:
            value = getattr(torch, value)
        elif op.rule == "getitem" and isinstance(value, str) and find(value) is None:
            value = _index(value)
        elif may_name_tensor(key):
            value = map_leaves(value, str, word)
        converted[key] = tuple(value) if isinstance(value, list) else value
    return converted


def constant(name: str, args: tuple[Any, ...], written: dict[str, Any]) -> Any:
    """Evaluate arithmetic on sizes, or a pick from several results. None for an op on tensors."""
    values = (*args, *written.values())
    if len(values) != 2 or not name.startswith("operator."):
        return None
    first, second = values
    function = name.removeprefix("operator.")
    try:
        if function == "getitem" and isinstance(first, tuple) and not isinstance(second, Ref):
            [index] = _index(str(second))
            return first[index]
        if function in ("add", "sub", "mul", "floordiv", "mod") and {*map(type, values)} == {int}:
            return (
                getattr(operator, function)(first, second)
                if max(map(abs, values)) < 2**63
                else None
            )
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise OpError(f"{name}: {error}.") from None
    return None


def make_call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[Ref]]:
    """The call, and the tensor that stands for each of its operands."""
    bound = bind(op, args, kwargs)
    targets = [*leaves(bound, torch.dtype), *leaves(bound, torch.memory_format)]
    if op.name.endswith((".to", ".type")) and len([*targets, *leaves(bound, Ref)]) < 2:
        raise OpError(f"{op.name} needs a dtype.", 'Add args = { dtype = "bf16" }.')
    return Call(op, *map_leaves(bound, Ref, lambda ref: ref.type)), list(leaves(bound, Ref))


def construct(
    module: Module, args: dict[str, Any], operands: tuple[Any, ...], dtype: torch.dtype
) -> dict[str, Any]:
    """What the module passes to its function: settings, and meta tensors for its weights."""
    if not operands or not all(isinstance(operand, Ref) for operand in operands):
        raise OpError(f"{module.name} takes only tensors as inputs.", "Put its settings in args.")
    first = operands[0].type
    if args.get("padding_mode", "zeros") != "zeros":
        raise OpError("only zero padding is part of a convolution.", "Pad first, with F.pad.")
    _check_plain(list(args.values()))
    dtype = first.dtype if first.dtype.is_floating_point else dtype
    try:
        layer = _construct(module.name, module.constructor, json.dumps(args), module.op, dtype)
        if hasattr(layer, "_check_input_dim"):  # the function takes any rank; the module does not
            layer._check_input_dim(torch.empty(first.shape, device="meta"))
    except OpError:
        raise
    except Exception as error:
        raise OpError(f"{module.name} on {first}: {first_line(error).rstrip('.')}.") from None
    values = {name: getattr(layer, name) for name in module.attributes}
    # None is every function's default, except that batch norm has to be told.
    return {k: v for k, v in values.items() if v is not None or k.startswith("running_")}


@lru_cache(maxsize=4096)
def _construct(name: str, constructor: Any, args: str, op: Op, dtype: torch.dtype) -> Any:
    settings = keywords(op, json.loads(args), lambda _: None)
    with torch.device("meta"), dynamo.unloaded():
        return constructor(**settings).to(settings.get("dtype", dtype))


def _check_plain(values: list[Any], depth: int = 0) -> None:
    for value in values:
        if isinstance(value, list) and depth < 3:
            _check_plain(value, depth + 1)
        elif not isinstance(value, bool | int | float | str):
            raise OpError(
                f"a {type(value).__name__} cannot be an argument.",
                "Use numbers, text, true, false and lists of them.",
            )


def _index(text: str) -> tuple[Any, ...]:
    """Parse Python's subscript syntax, such as `:, 1:3`, without evaluating anything."""
    subscripts: list[Any] = []
    for part in "".join(text.split()).removesuffix(",").split(","):
        if part in ("...", "None"):
            subscripts.append(... if part == "..." else None)
        elif part and re.fullmatch(r"(-?\d{1,18})?(:(-?\d{1,18})?){0,2}", part):
            bounds = [int(bound) if bound else None for bound in part.split(":")]
            subscripts.append(slice(*bounds) if ":" in part else bounds[0])
        else:
            raise OpError(
                f"cannot read {part!r} in the index {text!r}.",
                'Write whole numbers, slices, None and ..., as in ":, 1:3".',
            )
    return tuple(subscripts)
