"""Measurements that belong to no torch call, and any measurement as plain data."""

import dataclasses
from functools import cache
from math import isclose
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from harness.measure.record import CostKey, Measurement, Shape

BOTH = "both"  # the direction of a row that timed forward and backward together
DIRECTIONS = ("forward", "backward", BOTH)
CASE = "case"  # the kind of a row that is known only by its name, and so is in no estimate
CORRECTION = "correction"  # the kind of a factor that was learnt from training runs
TRACED = "timed in a training run"  # the note of a row from a profiler trace
_FIELDS = dataclasses.fields(Measurement)
VALUES = tuple(field.name for field in _FIELDS if field.compare and field.name != "key")
FIELDS = (*CostKey._fields, *Shape._fields, *(name for name in VALUES if name != "shape"))
NUMBER_FIELDS = tuple(
    field.name for field in _FIELDS if field.type in (int, float, int | None, float | None)
)
SIZE_COUNTS = {"gemm": 4, "attention": 6, "scan": 6, "pointwise": 2, "collective": 3}
SIZE_COUNTS |= {"grouped_gemm": 4, "expert_block": 6, "dispatch": 6}
FP8_TYPES = ("fp8", "fp8_block")  # with a scale for each tensor, or for each block
WITH_CAST = "cast_matmul"  # the name of an FP8 matmul that was timed with its activation's cast
LATENT_WIDTHS = 192, 128  # of latent attention's heads: for queries and keys, and for values
ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "tf32": 4, "fp64": 8, "int8": 1}
ITEM_BYTES |= dict.fromkeys(FP8_TYPES, 1)

_LEAST_LOAD_US = 100  # assumed: a run with no longer matmul is bound by its host, not by power
_LARGEST = 2**62  # SQLite's integers have 64 bits


def collective_row(
    kind: str, ranks: int, ranks_per_node: int, size: float, **fields: Any
) -> Measurement:
    """A row for a collective. With a `time_us`, its status defaults to measured.

    `size` is the whole buffer in bytes.
    """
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


class Dispatch(NamedTuple):
    """The sizes of one dispatch or combine."""

    ranks: int
    ranks_per_domain: int  # that share an NVLink domain
    tokens: int  # of each rank
    hidden: int
    top_k: int
    sms: int  # 0 if the kernel may take them all


def dispatch_row(
    dispatcher: str, phase: str, dtype: str, sizes: Dispatch, experts: int = 0, **fields: Any
) -> Measurement:
    """A row for a `phase`, "dispatch" or "combine". Combine returns 16 bits, whatever was sent."""
    named = sizes._asdict() | ({"experts": experts} if experts else {})
    call = f"{phase}({dtype}, {', '.join(f'{name}={size}' for name, size in named.items())})"
    moved = sizes.tokens * sizes.hidden * max(ITEM_BYTES[dtype], 2 if phase == "combine" else 1)
    key, shape = CostKey(call, "forward", dispatcher), Shape("dispatch", dispatcher, tuple(sizes))
    return Measurement(key, phase, call, "collective", dtype, shape, 0.0, float(moved), **fields)


def correction_row(scope: str, constant: str, factor: float) -> Measurement:
    call, shape = f"{constant} of {scope}", Shape(CORRECTION, constant, ())
    key = CostKey(call, "forward", "eager")
    return Measurement(
        key, CORRECTION, call, CORRECTION, "", shape, 0, 0, "measured", scale=factor, note=scope
    )


def spans_nodes(shape: Shape) -> bool:
    return shape.kind in ("collective", "dispatch") and shape.sizes[0] > shape.sizes[1]


def is_latent(row: Measurement) -> bool:
    """Whether the row is latent attention. Only its FLOPs say how narrow its values are."""
    if row.shape.kind != "attention":
        return False
    batch, heads, _, seq, head_dim, causal = row.shape.sizes
    passes = {"backward": 2.5, BOTH: 3.5}.get(row.key.direction, 1)
    flops = 2 * batch * heads * seq**2 * sum(LATENT_WIDTHS) * (1 - causal / 2) * passes
    return head_dim == LATENT_WIDTHS[0] and isclose(row.flops, flops, rel_tol=0.05)


def split_passes(rows: dict[CostKey, Measurement]) -> dict[CostKey, Measurement]:
    """Drop the rows that time both passes together, deriving backward's time where it is absent."""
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


def is_brief_traced_call(row: Measurement) -> bool:
    """Its time is mostly a cold start, which says nothing of the large calls that fill a step."""
    return row.note == TRACED and (row.time_us or 0) < _LEAST_LOAD_US


def with_traced_load(rows: dict[CostKey, Measurement]) -> dict[CostKey, Measurement]:
    """Where the matmuls are a trace's, their times hold the slowdown under load: none is added."""
    matmuls = (row for row in rows.values() if row.shape.kind == "gemm" and row.note == TRACED)
    if all(map(is_brief_traced_call, matmuls)):
        return rows
    key, shape = CostKey('["sustained"]', "forward", "eager"), Shape("sustained", "matmul", ())
    about = "sustained", "the traced matmuls", "linear", "", shape
    return rows | {key: Measurement(key, *about, 0, 0, "measured", scale=1.0, note=TRACED)}


def to_data(row: Measurement) -> dict[str, Any]:
    """The row as a dict that is fit for JSON, and flat but for the list of sizes."""
    values = {name: getattr(row, name) for name in VALUES if name != "shape"}
    kind, name, sizes = row.shape
    return row.key._asdict() | {"kind": kind, "name": name, "sizes": list(sizes)} | values


def from_data(data: Any) -> Measurement:
    """The inverse of `to_data`. A ValueError names the field that is wrong."""
    if not isinstance(data, dict):
        raise ValueError("a measurement must be an object with its fields")
    try:
        key, shape = ([data[name] for name in part._fields] for part in (CostKey, Shape))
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
    """Raise a ValueError if a row from outside breaks a rule that its types do not state."""
    if row.key.direction not in DIRECTIONS:
        raise ValueError(f"direction must be one of {', '.join(DIRECTIONS)}")
    if row.status == "dry":
        raise ValueError("it ran on the dry GPU, which measures nothing")
    kind, _, sizes = row.shape
    counted = len(sizes) == SIZE_COUNTS.get(kind, len(sizes))
    if not counted or not all(0 <= size < _LARGEST for size in sizes):
        raise ValueError(f"sizes {list(sizes)} are not those of a {kind}")
    for name in NUMBER_FIELDS:
        value = getattr(row, name)
        if value is not None and not 0 <= value < (_LARGEST if type(value) is int else 1e100):
            raise ValueError(f"{name} is {value}, and must be finite and not negative")
    if (is_factor := kind in ("sustained", CORRECTION)) and not row.scale:
        raise ValueError("scale is zero, and must be positive")
    if row.time_us is None and row.status in ("measured", "fitted") and not is_factor:
        raise ValueError(f"time_us is missing from a row that is {row.status}")
    if row.time_us is not None and row.time_us < 1e-9 and (row.time_us or row.flops or row.bytes):
        raise ValueError("time_us is zero, and must be positive")


@cache
def _adapter() -> TypeAdapter[Measurement]:
    return TypeAdapter(Measurement)
