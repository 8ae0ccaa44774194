"""One call of one op, with types in place of tensors. Its signature keys the cost table."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from math import prod
from typing import Any

import torch

from harness.ops.registry import Op
from harness.spec.fields import dtype_name

_CONTAINERS = tuple, list, dict  # a union of them would be made anew at each use


@dataclass(frozen=True)
class TensorType:
    """A tensor without its data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # None when contiguous
    requires_grad: bool = False

    def __post_init__(self) -> None:
        if self.strides is not None:
            dims = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
            if all(size == 1 or stride == dense for size, stride, dense in dims):
                object.__setattr__(self, "strides", None)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorType":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.requires_grad)

    def on_meta(self) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.layout, dtype=self.dtype, device="meta")
        return tensor.requires_grad_(self.requires_grad)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def layout(self) -> tuple[int, ...]:
        return self.strides or dense_strides(self.shape)

    @property
    def extent(self) -> int:
        """The elements of storage that the tensor spans: more for a slice, fewer when expanded."""
        if self.strides is None:
            return self.numel
        dims = zip(self.shape, self.layout, strict=True)
        return self.numel and 1 + sum((size - 1) * stride for size, stride in dims)

    def resized(self, shape: tuple[int, ...]) -> "TensorType":
        """This type at another shape, in the same memory order.

        Each stride scales with the sizes of the dimensions inside it.
        """
        if self.strides is None or shape == self.shape:
            return TensorType(shape, self.dtype, self.strides, self.requires_grad)
        dims = list(zip(self.strides, self.shape, shape, strict=True))
        strides = []
        for stride in self.strides:
            inner = [(old, new) for other, old, new in dims if 0 < other < stride and old]
            strides.append(-(-stride * prod(n for _, n in inner) // prod(o for o, _ in inner)))
        return TensorType(shape, self.dtype, tuple(strides), self.requires_grad)

    def __str__(self) -> str:
        return f"{short_dtype(self.dtype)}[{','.join(map(str, self.shape))}]"


@lru_cache(maxsize=2**14)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


@cache
def short_dtype(dtype: torch.dtype) -> str:
    return str(dtype_name(str(dtype))).removeprefix("torch.")


def leaves(value: Any, leaf_type: type) -> Iterator[Any]:
    """The instances of `leaf_type` inside nested arguments, in order."""
    if isinstance(value, leaf_type):
        yield value
    elif isinstance(value, _CONTAINERS):
        for child in value.values() if isinstance(value, dict) else value:
            yield from leaves(child, leaf_type)


def map_leaves(value: Any, leaf_type: type, change: Callable[[Any], Any]) -> Any:
    """Nested arguments with `change` applied to each `leaf_type`. Lists become tuples."""
    if isinstance(value, leaf_type):
        return change(value)
    if isinstance(value, dict):
        return {key: map_leaves(child, leaf_type, change) for key, child in value.items()}
    if isinstance(value, _CONTAINERS):
        return tuple([map_leaves(child, leaf_type, change) for child in value])
    return value


def bind(
    op: Op, args: Iterable[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Normalize a call's arguments: by position as far as possible, then by sorted name."""
    positional, named = list(args), dict(sorted(kwargs.items()))
    if op.variadic:
        last = len(op.params) - 1  # x.view(2, 3) is x.view((2, 3))
        if positional[last:] and all(isinstance(size, int) for size in positional[last:]):
            positional[last:] = [tuple(positional[last:])]
    while len(positional) < len(op.params) and op.params[len(positional)] in named:
        positional.append(named.pop(op.params[len(positional)]))
    return tuple(positional), named


@dataclass(frozen=True, eq=False)
class Call:
    """An op and its arguments, with a `TensorType` in place of each tensor."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def operands(self) -> tuple[TensorType, ...]:
        return tuple(leaves((self.args, self.kwargs), TensorType))

    @cached_property
    def named(self) -> dict[str, Any]:
        """Every argument by name, in the order of `operands`."""
        names = [*self.op.params, *map(str, range(len(self.op.params), len(self.args)))]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        return tuple(name for name, value in self.named.items() for _ in leaves(value, TensorType))

    @property
    def in_place(self) -> bool:
        return self.op.in_place or self.get("inplace") is True

    def get(self, name: str, default: Any = None) -> Any:
        return self.named.get(name, self.op.defaults.get(name, default))

    def with_args(self, **values: Any) -> "Call":
        named = self.named | values
        args = tuple(named.pop(name) for name in list(named)[: len(self.args)])
        return replace(self, args=args, kwargs=named)

    def fill(self, tensors: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's args and kwargs, with `tensors` in place of the operands."""
        remaining = iter(tensors)
        args, kwargs = map_leaves((self.args, self.kwargs), TensorType, lambda _: next(remaining))
        return args, kwargs

    def run(self, tensors: Iterable[torch.Tensor], device: torch.device | str = "cpu") -> Any:
        """Call torch. The device matters only to an op that takes no tensor."""
        args, kwargs = self.fill(tensors)
        return self.op.function(*args, **kwargs, **({"device": device} if self.op.factory else {}))

    @cached_property
    def signature(self) -> str:
        """JSON that holds the whole call. Stored tables depend on every character of it."""
        return _ENCODER.encode([self.op.name, self.args, self.kwargs])

    # Python holds 1, 1.0 and True equal; torch gives each its own dtype.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and (self.signature, self.op) == (other.signature, other.op)

    def __hash__(self) -> int:
        return hash(self.signature)

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        named = (f"{key}={_show(value)}" for key, value in self.kwargs.items())
        return f"{self.op.name}({', '.join([*map(_show, self.args), *named])})"


def _encode(value: Any) -> Any:
    if isinstance(value, TensorType):
        extras = {"strides": value.strides, "grad": value.requires_grad}
        known = {key: extra for key, extra in extras.items() if extra}
        return {"shape": value.shape, "dtype": short_dtype(value.dtype), **known}
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    return {"constant": str(value)}  # a dtype, a memory format, an ellipsis


_ENCODER = json.JSONEncoder(default=_encode, separators=(",", ":"), check_circular=False)


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, slice):
        parts = (value.start, value.stop, *([value.step] if value.step else []))
        return ":".join("" if part is None else str(part) for part in parts)
    return short_dtype(value) if isinstance(value, torch.dtype) else str(value)
