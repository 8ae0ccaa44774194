"""Lower torch calls to the ops of a region."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ._region import (
    ApplyOp,
    CatOp,
    ConstantOp,
    Declined,
    DrawOp,
    InputOp,
    Region,
    RegionOp,
    Shape,
    TensorMeta,
    ViewOp,
    row_major,
)
from ._templates import candidates, templates

DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8}
DTYPES |= {torch.int64, torch.int32, torch.int16, torch.int8}

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_WINDOWS = {"permute", "transpose", "t", "expand", "getitem", "narrow", "select"}
_WINDOWS |= {"split", "chunk", "unbind"}
_JOINS = {"cat", "concat", "stack"}
_FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None}
_REFLECTED = {"radd", "rsub", "rmul", "rdiv", "rtruediv", "rfloordiv", "rmod", "rpow"}
_REFLECTED |= {"rand", "ror", "rxor"}
_SCALED = {"add", "sub", "addcmul", "addcdiv"}
# These arguments show in the result's metadata.
_SETTLED = {"dtype", "memory_format"}
# The ops that draw once for each channel, and the rank up to which their input has no batch.
_UNBATCHED = {"dropout1d": 2, "dropout2d": 0, "dropout3d": 4, "feature_alpha_dropout": 0}


@dataclass(frozen=True)
class Value:
    """Stands for a tensor among a call's arguments."""

    op_id: int


def name_of(function: Callable[..., Any]) -> str:
    """The name of a function's templates. An in-place form keeps its underscore, and has none."""
    name = getattr(function, "__name__", "")
    return name.strip("_") if name.startswith("_") or name in ("and_", "or_") else name


def covers(function: Callable[..., Any]) -> bool:
    """Whether some call of `function` can be part of a region."""
    tables = templates(), _RESHAPES, _WINDOWS, _JOINS, _FILLS, _REFLECTED
    return any(name_of(function) in table for table in tables)


class Builder:
    """Builds a region call by call. It runs nothing, so it must be given each result's metadata."""

    def __init__(self) -> None:
        self._ops: list[RegionOp] = []

    def input(self, meta: TensorMeta) -> Value:
        return self._add(InputOp(meta))

    def call(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        results: Sequence[TensorMeta],
    ) -> list[Value]:
        """Add a torch call, and return its results. Raises `Declined` if no template covers it."""
        name = name_of(function)
        kwargs = {key: value for key, value in kwargs.items() if key not in _SETTLED}
        if not (args and results):
            raise Declined(f"{name} must take its tensor by position, and give a tensor")
        if name in _WINDOWS:
            return self._windows(function, args, kwargs, results)
        result = results[0]
        if name in _RESHAPES:
            if self._meta(args[0]).dtype != result.dtype:
                raise Declined("a view as another dtype is not index arithmetic")
            return [self._view(args[0], result, row_major(result.shape))]
        if name in _JOINS:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            return [self._join(args[0], dim % len(result.shape), result)]
        if name in _FILLS:
            fill: Any = args[1] if len(args) > 1 else kwargs.get("fill_value", _FILLS[name])
            return [self._constant(torch.full((), fill, dtype=result.dtype).item(), result)]
        if name in _REFLECTED:
            name, args = name[1:], args[::-1]
        elif function is torch.Tensor.where:
            args = (*args[1:2], args[0], *args[2:])
        return [self._apply(name, args, kwargs, result)]

    def region(self, outputs: Iterable[Value]) -> Region:
        return Region(tuple(self._ops), tuple(value.op_id for value in outputs))

    def _add(self, op: RegionOp) -> Value:
        if op.meta.dtype not in DTYPES:
            raise Declined(f"{op.meta.dtype} is not supported")
        self._ops.append(op)
        return Value(len(self._ops) - 1)

    def _meta(self, value: Value) -> TensorMeta:
        return self._ops[value.op_id].meta

    def _view(self, source: Value, meta: TensorMeta, strides: Shape, offset: int = 0) -> Value:
        return self._add(ViewOp(meta, (source.op_id,), strides, offset))

    def _reshape(self, source: Value, shape: Shape) -> Value:
        meta = self._meta(source)._replace(shape=shape, strides=row_major(shape))
        return self._view(source, meta, meta.strides)

    def _broadcast(self, source: Value, shape: Shape) -> Value:
        meta = self._meta(source)
        if meta.shape == shape:
            return source
        padded = (1,) * (len(shape) - len(meta.shape)) + meta.shape
        dims = zip(padded, row_major(padded), strict=True)
        strides = tuple(stride if size != 1 else 0 for size, stride in dims)
        return self._view(source, meta._replace(shape=shape, strides=strides), strides)

    def _constant(self, value: Any, meta: TensorMeta) -> Value:
        if not isinstance(value, int | float):
            raise Declined(f"a {type(value).__name__} cannot be a constant")
        if value == 0 and math.copysign(1, value) < 0:
            raise Declined("Triton has no constant for a negative zero")
        return self._add(ConstantOp(meta, (), value))

    def _windows(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        results: Sequence[TensorMeta],
    ) -> list[Value]:
        """Lower a slice, split or permutation. Torch says where each lies in a row-major source."""
        source, *settings = args
        for setting in (*settings, *kwargs.values()):
            subscripts = setting if isinstance(setting, tuple | list) else [setting]
            if any(isinstance(subscript, Value) for subscript in subscripts):
                raise Declined("indexing with a tensor is not index arithmetic")
        whole = torch.empty(self._meta(source).shape, device="meta")
        result = function(whole, *settings, **kwargs)
        windows = result if isinstance(result, tuple | list) else [result]
        if any(window is not whole and window._base is not whole for window in windows):
            raise Declined("indexing with a list is not index arithmetic")
        return [
            self._view(source, meta, window.stride(), int(window.storage_offset()))
            for meta, window in zip(results, windows, strict=True)
        ]

    def _join(self, pieces: Sequence[Value], dim: int, result: TensorMeta) -> Value:
        if any(self._meta(piece).dtype != result.dtype for piece in pieces):
            raise Declined("the pieces of a cat must have one dtype")
        pieces = [piece for piece in pieces if self._meta(piece).numel]
        if pieces and len(self._meta(pieces[0]).shape) < len(result.shape):  # a stack
            shape = (*result.shape[:dim], 1, *result.shape[dim + 1 :])
            pieces = [self._reshape(piece, shape) for piece in pieces]
        return self._add(CatOp(result, tuple(piece.op_id for piece in pieces), dim))

    def _apply(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: TensorMeta
    ) -> Value:
        """Lower an elementwise call with the first template that fits its arguments."""
        matching = candidates(name, result.dtype)
        if kwargs.pop("inplace", False):
            raise Declined(f"{name} works in place")
        if name in _SCALED and args[2:] and isinstance(args[1], int | float):
            raise Declined(f"{name} has its factor second, in torch's deprecated order")
        if matching and matching[0].name == "copy":
            args, kwargs = args[:1], {}
        elif name == "prelu" and len(args) == 2:  # its weight lines up with dimension 1
            shape = (self._meta(args[1]).numel, *(1,) * len(result.shape))[: len(result.shape)]
            args = args[0], self._reshape(args[1], shape[:-1] if len(shape) > 1 else ())
        elif name == "nan_to_num" and matching and result.dtype.is_floating_point:
            limit = torch.finfo(result.dtype).max
            defaults = {"nan": 0.0, "posinf": limit, "neginf": -limit}
            given = dict(zip(defaults, args[1:], strict=False)) | kwargs
            args, kwargs = args[:1], defaults | {k: v for k, v in given.items() if v is not None}
        for template in matching:
            if (bound := template.bind(args, kwargs)) is None:
                continue
            if "u" in template.operands:
                bound["u"] = self._draw(name, result.shape)
            operands = tuple(self._operand(value, result.shape) for value in bound.values())
            return self._add(ApplyOp(result, operands, template=template))
        raise Declined(f"no template covers {name} with these arguments and {result.dtype}")

    def _operand(self, value: Any, shape: Shape) -> int:
        if isinstance(value, Value):
            return self._broadcast(value, shape).op_id
        dtype = torch.float32 if isinstance(value, float) else torch.int64
        return self._constant(value, TensorMeta((), dtype, ())).op_id

    def _draw(self, name: str, shape: Shape) -> Value:
        if name in _UNBATCHED:
            leading = 1 if len(shape) <= _UNBATCHED[name] else 2
            shape = tuple(size if dim < leading else 1 for dim, size in enumerate(shape))
        return self._add(DrawOp(TensorMeta(shape, torch.float32, row_major(shape))))
