"""Measurements that belong to no torch call, and any measurement as plain data."""

import dataclasses
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from harness.measure.record import CostKey, Measurement, Shape

BOTH = "both"  # the direction of a row that timed forward and backward together
DIRECTIONS = ("forward", "backward", BOTH)
CASE = "case"  # the kind of a row that is known only by its name, and so prices nothing
CORRECTION = "correction"  # the kind of a factor that was learnt from training runs
_FIELDS = dataclasses.fields(Measurement)
VALUES = tuple(each.name for each in _FIELDS if each.compare and each.name != "key")
FIELDS = (*CostKey._fields, *Shape._fields, *(name for name in VALUES if name != "shape"))
NUMBER_FIELDS = tuple(
    each.name for each in _FIELDS if each.type in (int, float, int | None, float | None)
)
SIZE_COUNTS = {"gemm": 4, "attention": 6, "pointwise": 2, "collective": 3}
ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "tf32": 4, "fp64": 8, "fp8": 1, "int8": 1}

_LARGEST = 2**62  # SQLite's integers have 64 bits


def collective_row(
    kind: str, ranks: int, ranks_per_node: int, size: float, **fields: Any
) -> Measurement:
    """`size` is the whole buffer in bytes. With a `time_us`, the status defaults to measured."""
    sizes = ranks, min(ranks_per_node, ranks), round(size)
    call = "{}(ranks={}, ranks_per_node={}, bytes={})".format(kind, *sizes)
    status = "skipped" if fields.get("time_us") is None else "measured"
    fields = {"dtype": "uint8", "status": status} | fields
    return Measurement(
        CostKey(call, "forward", "eager"),
        kind,
        call,
        "collective",
        shape=Shape("collective", kind, sizes),
        flops=0.0,
        bytes=float(sizes[2]),
        **fields,
    )


def correction_row(scope: str, constant: str, factor: float) -> Measurement:
    call, shape = f"{constant} of {scope}", Shape(CORRECTION, constant, ())
    key = CostKey(call, "forward", "eager")
    return Measurement(
        key, CORRECTION, call, CORRECTION, "", shape, 0, 0, "measured", scale=factor, note=scope
    )


def spans_nodes(shape: Shape) -> bool:
    return shape.kind == "collective" and shape.sizes[0] > shape.sizes[1]


def split_passes(rows: dict[CostKey, Measurement]) -> dict[CostKey, Measurement]:
    """Without the rows of both passes. Where only backward's time is lacking, they give it."""
    single = {key: row for key, row in rows.items() if key.direction != BOTH}
    for both in (row for key, row in rows.items() if key.direction == BOTH):
        key = both.key._replace(direction="backward")
        forward = rows.get(key._replace(direction="forward"))
        if key in rows or not (forward and forward.time_us and both.time_us):
            continue
        if both.time_us > forward.time_us:
            single[key] = dataclasses.replace(
                both,
                key=key,
                status="fitted",
                time_us=both.time_us - forward.time_us,
                flops=both.flops - forward.flops,
                bytes=both.bytes - forward.bytes,
                note="the time of both passes, less forward's",
            )
    return single


def to_data(row: Measurement) -> dict[str, Any]:
    """Flat, but for the list of sizes, and fit for JSON."""
    values = {name: getattr(row, name) for name in VALUES if name != "shape"}
    kind, name, sizes = row.shape
    return row.key._asdict() | {"kind": kind, "name": name, "sizes": list(sizes)} | values


def from_data(data: Any) -> Measurement:
    """The inverse of `to_data`. A ValueError names the field that is wrong."""
    if not isinstance(data, dict):
        raise ValueError("a measurement must be an object with its fields")
    try:
        key, shape = ([data[name] for name in each._fields] for each in (CostKey, Shape))
        values = {name: data[name] for name in VALUES if name in data}
        row = _adapter().validate_python(values | {"key": key, "shape": shape})
    except KeyError as error:
        raise ValueError(f"{error.args[0]} is missing") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]}: {first['msg'].lower()}") from None
    check(row)
    return row


def check(row: Measurement) -> None:
    """What the types alone do not say of a row from outside."""
    if row.key.direction not in DIRECTIONS:
        raise ValueError(f"direction must be one of {', '.join(DIRECTIONS)}")
    if row.status == "dry":
        raise ValueError("it ran on the dry GPU, which measures nothing")
    kind, _, sizes = row.shape
    counted = len(sizes) == SIZE_COUNTS.get(kind, len(sizes))
    if not counted or not all(0 <= each < _LARGEST for each in sizes):
        raise ValueError(f"sizes {list(sizes)} are not those of a {kind}")
    for name in NUMBER_FIELDS:
        value = getattr(row, name)
        if value is not None and not 0 <= value < (_LARGEST if type(value) is int else 1e100):
            raise ValueError(f"{name} is {value}, and must be finite and not negative")
    if (factor := kind in ("sustained", CORRECTION)) and not row.scale:
        raise ValueError("scale is zero, and must be positive")
    if row.time_us is None and row.status in ("measured", "fitted") and not factor:
        raise ValueError(f"time_us is missing from a row that is {row.status}")
    if row.time_us is not None and row.time_us < 1e-9 and (row.time_us or row.flops or row.bytes):
        raise ValueError("time_us is zero, and must be positive")


@cache
def _adapter() -> TypeAdapter[Measurement]:
    return TypeAdapter(Measurement)
