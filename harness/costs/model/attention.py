"""Flash attention: a block takes one tile of queries of one head through the keys."""

import numpy as np

from harness.costs.model.law import (
    Law,
    Level,
    Prior,
    Terms,
    Values,
    memory_us,
    overlapped,
    processors,
    throttled,
    waves,
)
from harness.costs.model.ops import Array, Ops

_TILE, _TALL = 128, 192


def _terms(values: Values, ops: Ops) -> Terms:
    batch, heads, kv_heads, seq, head_dim, _ = ops.sizes
    causal, count = ops.last_size, processors(ops)[0]
    # Narrow heads leave room for a taller tile, which some kernels use. Time both, and blend.
    tile = np.where(head_dim <= 96, [[_TILE], [_TALL]], _TILE)
    blend = np.array([1, values["tall"]]) / (1 + values["tall"])
    tiles = np.ceil(seq / tile)
    # Some kernels pack the heads of a group into one tile, which fills it at short lengths.
    packed = kv_heads * np.ceil(seq * heads / kv_heads / tile) / (heads * tiles)
    blocks = batch * heads * tiles * packed ** (values["packing"] / (1 + values["packing"]))
    # A causal block stops at the diagonal, which it computes whole. Short keys save part of a step.
    short = np.minimum(seq / tile, 1) ** values["short"]
    steps = (tiles - causal * (tiles - 1) / 2) * short
    passes = _passes(values, ops)
    # Each score costs two matmuls over the padded head, and its share of the softmax.
    padded = np.ceil(head_dim / 32) * 32 * _mean_width(ops)
    step_us = 4 * tile**2 * (padded + values["softmax"]) * count
    step_us = step_us * passes / (ops.flops_per_us * values["arithmetic"])
    # Equal blocks finish in waves. Causal ones differ, and end no sooner than the longest.
    even = np.maximum(blocks / count, 1)
    rounds = even + (waves(blocks, ops) - even) * values["waves"] / (1 + values["waves"])
    spread_us = np.where(causal, blocks / count, rounds) * (steps + values["ramp"]) * step_us
    longest_us = causal * (tiles * short + values["ramp"]) * step_us * values["tail"]
    arithmetic = blend @ overlapped(throttled(values, spread_us), longest_us, values["balance"])
    # Heads that do not fill cache lines waste the rest of them.
    memory = memory_us(values, ops) * (1 + values["straddling"] * (head_dim % 64 > 0))
    busy = overlapped(arithmetic, memory, values["overlap"])
    # A decoder's back end may also copy the keys and values, into a cache or another layout.
    copied = causal * (passes == 1) * ops.bytes * kv_heads / (heads + kv_heads)
    busy += values["copying"] * copied / ops.bytes_per_us

    def features() -> list[Array]:
        return [
            np.log(busy + values["launch_us"]),
            *np.log([batch, heads, heads / kv_heads, seq, head_dim, blend @ blocks]),
            causal,
            arithmetic / (arithmetic + memory),
            blend @ (seq / (tiles * tile)),
            blend @ (blocks / (waves(blocks, ops) * count)),
            np.minimum(heads / kv_heads - 1, 1),  # grouped heads often get another kernel
        ]

    return Terms(values["launch_us"], busy, features)


def _mean_width(ops: Ops) -> Array:
    """The mean of the keys' and the values' widths, over the keys'.

    Latent attention's values are narrower. A row's sizes do not say so, but its FLOPs do.
    """
    batch, heads, _, seq, head_dim, _ = ops.sizes
    passes = ops.by_op([2.5 if variant.direction == "backward" else 1 for variant in ops.variants])
    share = ops.flops / (4 * batch * heads * seq**2 * head_dim * (1 - ops.last_size / 2) * passes)
    return np.where(ops.flops > 0, share, 1)


def _passes(values: Values, ops: Ops) -> Array:
    """Backward has five matmuls to forward's two, and accumulates the queries' gradient."""
    costs = {"forward": 1.0, "backward": 2.5 * values["backward"]}
    return ops.by_op([costs[variant.direction] for variant in ops.variants])


ATTENTION = Law(
    _terms,
    {
        "launch_us": Prior(10.0, 0.7),
        "arithmetic": Prior(0.75, 0.2),
        "memory": Prior(0.8, 0.25),
        "overlap": Prior(0.45, 0.6),
        "softmax": Prior(20.0, 0.5),
        "packing": Prior(2.0, 1.5),
        "tall": Prior(3.0, 2.0),
        "waves": Prior(4.0, 1.0),
        "straddling": Prior(0.3, 0.7),
        "copying": Prior(1.0, 1.5),
        "throttle": Prior(0.12, 0.4),
        "backward": Prior(1.2, 0.1),
        "short": Prior(0.35, 0.7),
        "ramp": Prior(0.6, 0.7),
        "tail": Prior(0.75, 0.3),
        "balance": Prior(0.4, 0.7),
        "cache_mb": Prior(25.0, 0.5),
        "cache_gain": Prior(1.5, 0.3),
    },
    (
        Level(lambda variant: (variant.name,), 0.25),
        Level(lambda variant: (variant.dtype,), 0.4),
        Level(lambda variant: (variant.direction,), 0.1),
        Level(lambda variant: (variant.group,), 0.08),
        Level(lambda variant: variant.build[:1], 0.12),
        Level(lambda variant: variant.build[1:], 0.12),
    ),
    family=lambda variant: variant.dtype,
    lengths=(16, 24, 16, 24, 8, 1.2, 10, 2, 1.5, 3, 4, 10),
    error=0.3,
    drift=0.05,
    anchored=True,
)
