"""Rows for ops that are known only by their sizes. The work is counted as `ops.kinds` counts it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from harness.costs.rows import FP8_TYPES, ITEM_BYTES, LATENT_WIDTHS, WITH_CAST, is_latent
from harness.measure.record import CostKey, Measurement, Shape
from harness.ops.composite_parts import FP8_CAST, FP8_SCALE

_STAT_BYTES = 4  # attention and the norms keep fp32 statistics for each row

# The category, then how many [rows, cols] tensors forward and backward read or write.
_POINTWISE: dict[str, tuple[str, float, float]] = {
    "add": ("broadcast", 3, 0),
    "mul": ("broadcast", 3, 5),
    "swiglu": ("elementwise", 3, 5),
    "geglu": ("elementwise", 3, 5),
    "rope": ("elementwise", 2, 2),
    "softmax": ("softmax", 2, 3),
    "log_softmax": ("softmax", 2, 3),
    "layer_norm": ("layernorm", 2, 3),
    "rms_norm": ("layernorm", 2, 3),
    "add_rms_norm": ("layernorm", 4, 5),
    "cross_entropy": ("loss", 2, 4),
    FP8_CAST: ("elementwise", 1.5, 1.5),
    FP8_SCALE: ("reduction", 1, 1),
}
_ACTIVATION = "elementwise", 2, 3

Passes = tuple[float, float]  # forward, backward


def gemm_row(
    sizes: tuple[int, ...], dtype: str, direction: str, impl: str, cast: bool = True, **fields: Any
) -> Measurement:
    """A row for a matmul. `cast` says that a forward one in FP8 also casts its activation."""
    batch, m, n, k = sizes
    may_cast = dtype in FP8_TYPES and direction == "forward"
    alone = ", cast=0" if may_cast and not cast else ""
    call = f"matmul({dtype}, batch={batch}, m={m}, n={n}, k={k}{alone})"
    flops, item_bytes = 2.0 * batch * m * n * k, ITEM_BYTES[dtype]
    operands = batch * (m * k + k * n) * item_bytes
    out = batch * m * n * (2 if dtype in FP8_TYPES else item_bytes)
    return _row(
        CostKey(call, direction, impl),
        (
            "matmul",
            "linear",
            dtype,
            Shape("gemm", WITH_CAST if may_cast and cast else "matmul", sizes),
        ),
        (flops, 2 * flops),
        (operands + out, 2 * operands + out),
        fields,
    )


def attention_row(
    sizes: tuple[int, ...], dtype: str, direction: str, impl: str, value_dim: int = 0, **fields: Any
) -> Measurement:
    """A row for attention. The back end is the key's `impl`, so it is no part of the signature.

    `value_dim` is the width of the values' heads, if it is not that of the keys'.
    """
    batch, heads, kv_heads, seq, head_dim, causal = sizes
    widths = head_dim + (value_dim or head_dim)
    narrower = f", value_dim={value_dim}" if value_dim else ""
    call = (
        f"attention({dtype}, batch={batch}, heads={heads}, kv_heads={kv_heads}, seq={seq}, "
        f"head_dim={head_dim}{narrower}, causal={causal})"
    )
    flops = 2.0 * batch * heads * seq * seq * widths * (0.5 if causal else 1)
    tensors = batch * (heads + kv_heads) * seq * widths * ITEM_BYTES[dtype]
    stats = batch * heads * seq * _STAT_BYTES
    return _row(
        CostKey(call, direction, impl),
        ("attention", "attention", dtype, Shape("attention", impl, sizes)),
        (flops, 2.5 * flops),
        (tensors + stats, 2 * tensors + stats),
        fields,
    )


def pointwise_row(
    op: str, sizes: tuple[int, ...], dtype: str, direction: str, impl: str, **fields: Any
) -> Measurement:
    rows, cols = sizes
    category, forward, backward = _POINTWISE.get(op, _ACTIVATION)
    tensor = rows * cols * ITEM_BYTES[dtype]
    weights = stats = 0
    if category == "layernorm":
        count = 2 if op == "layer_norm" else 1  # it has a bias and a mean too
        weights, stats = count * cols * ITEM_BYTES[dtype], count * rows * _STAT_BYTES
    return _row(
        CostKey(f"{op}({dtype}, rows={rows}, cols={cols})", direction, impl),
        (op, category, dtype, Shape("pointwise", op, sizes)),
        (0.0, 0.0),
        (forward * tensor + weights + stats, backward * tensor + 2 * weights + stats),
        fields,
    )


def passes_of(row: Measurement) -> list[Measurement]:
    """The untimed forward and backward rows of a matmul, attention or pointwise row."""
    kind, name, sizes = row.shape
    attention = partial(attention_row, value_dim=LATENT_WIDTHS[1] if is_latent(row) else 0)
    builders: dict[str, Callable[..., Measurement]] = {"gemm": gemm_row, "attention": attention}
    build = builders.get(kind, partial(pointwise_row, name))
    return [
        build(sizes, row.dtype, direction, row.key.impl) for direction in ("forward", "backward")
    ]


def _row(
    key: CostKey,
    about: tuple[str, str, str, Shape],
    flops: Passes,
    moved: Passes,
    fields: dict[str, Any],
) -> Measurement:
    def in_direction(forward: float, backward: float) -> float:
        passes = {"forward": forward, "backward": backward}
        return float(passes.get(key.direction, forward + backward))

    op, category, dtype, shape = about
    return Measurement(
        key,
        op,
        key.signature,
        category,
        dtype,
        shape,
        in_direction(*flops),
        in_direction(*moved),
        **fields,
    )
