"""The law for matmuls: the library picks the tile that finishes first."""

from dataclasses import replace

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
from harness.costs.model.ops import Array, Indices, Ops

# Output tiles (rows, columns), and into how many parts a kernel splits the inner dimension.
_TILES = [(256, 128), (128, 256), (192, 128), (128, 192), (128, 128), (128, 64), (64, 128)]
_TILES += [(64, 64), (64, 32), (32, 64), (16, 64), (16, 16)]
_SPLIT = [(128, 128, 2), (128, 128, 4), (128, 128, 16), (64, 64, 4), (64, 64, 16), (32, 32, 64)]
_ROWS, _COLUMNS, _PARTS = np.array([(*tile, 1) for tile in _TILES] + _SPLIT, float).T[..., None]


def _terms(values: Values, ops: Ops) -> Terms:
    batch, m, n, k = ops.sizes
    count = processors(ops)[0]
    blocks = batch * np.ceil(m / _ROWS) * np.ceil(n / _COLUMNS) * _PARTS
    whole = waves(blocks, ops)
    # A part-full wave is not lost altogether: its blocks have the cache and the power to spare.
    rounds = whole + (np.maximum(blocks / count, 1) - whole) / (1 + values["waves"])
    # A loop over k multiplies rows × columns and loads rows + columns, so small tiles starve.
    iteration = 2 * np.hypot(_ROWS * _COLUMNS, values["feed"] * (_ROWS + _COLUMNS))
    depth = k / _PARTS
    rate = ops.flops_per_us * values["arithmetic"] / count
    # Rows that do not start on 16 bytes need narrower loads; on 128, they cross fewer cache lines.
    row_bytes = np.array([n, k]) * ops.item_bytes
    narrow = np.log2(16 / np.gcd(row_bytes.astype(np.int64), 16)).max(axis=0) / 3
    straddling = ((row_bytes % 128 > 0) & (row_bytes > 128)).mean(axis=0) * (narrow == 0)
    slower = 1 + values["unaligned"] * narrow**0.5 + values["straddling"] * straddling
    arithmetic = throttled(values, rounds * iteration * (depth + values["ramp"]) * (slower / rate))
    # However few the blocks are, each walks its k one load's latency at a time.
    memory = memory_us(values, ops)
    waiting = overlapped(memory, values["walk_ns"] / 1e3 * depth, values["walk_overlap"])
    # The parts of a split are added up by a second kernel.
    tiled = overlapped(arithmetic, waiting, values["overlap"]) + values["split_us"] * (_PARTS > 1)
    busy = tiled.min(axis=0)

    def features() -> list[Array]:
        fill, least = blocks / (whole * count), arithmetic.min(axis=0)
        return [
            np.log(busy + values["launch_us"]),
            *np.log([batch, m, n, k, blocks[4]]),
            least / (least + memory),
            m / (np.ceil(m / 128) * 128),
            np.minimum(m % 8, 1) * (m > 8),
            fill[1],
            fill[4],
            np.log(tiled[1] / busy).clip(0, 1),
            narrow + straddling / 3,
        ]

    return Terms(values["launch_us"], busy, features)


def forward_matmuls(ops: Ops) -> tuple[Ops, Indices, Array]:
    """The ops as forward matmuls: a backward op becomes two transposed ones.

    Also gives the index of each matmul's op, and the share of the matmul that runs.
    """
    backward = np.flatnonzero(
        ops.by_op([variant.direction == "backward" for variant in ops.variants])
    )
    owners, shares = np.arange(len(ops)), np.ones(len(ops) + len(backward))
    if not len(backward):
        return ops, owners, shares
    owners = np.concatenate([owners, backward])
    both = ops[owners]
    batch, m, n, k = ops.sizes[:, backward]
    flops = 2 * batch * m * n * k
    share = np.clip(ops.flops[backward] / (2 * flops), 0.5, None)  # a half if a weight is frozen
    # A convolution moves less than its matmul would, since windows overlap.
    moved = ops.item_bytes[backward] * batch * (m * k + k * n + m * n)
    moved = np.minimum(moved, np.maximum(ops.bytes[backward], 1))
    numbers = both.numbers.copy()
    for columns, sizes in ((backward, (m, k, n)), (slice(len(ops), None), (n, k, m))):
        numbers[:2, columns], numbers[-3:, columns], shares[columns] = (flops, moved), sizes, share
    return replace(both, numbers=numbers), owners, shares


GEMM = Law(
    _terms,
    {
        "launch_us": Prior(2.7, 0.7),
        "arithmetic": Prior(0.9, 0.1),
        "memory": Prior(0.85, 0.1),
        "overlap": Prior(2.2, 0.4),
        "waves": Prior(0.5, 1.2),
        "feed": Prior(30.0, 0.4),
        "ramp": Prior(150.0, 0.5),
        "split_us": Prior(2.7, 0.4),
        "walk_ns": Prior(1.5, 0.6),
        "walk_overlap": Prior(1.0, 0.4),
        "throttle": Prior(0.12, 0.4),
        "cache_mb": Prior(12.0, 0.7),
        "cache_gain": Prior(1.2, 0.4),
        "unaligned": Prior(1.0, 0.7),
        "straddling": Prior(0.07, 0.7),
    },
    (
        Level(lambda variant: (variant.name,), 0.35),
        Level(lambda variant: (variant.dtype,), 0.25),
        Level(lambda variant: (variant.group,), 0.06),
    ),
    family=lambda variant: variant.dtype,
    lengths=(5, 8, 14, 12, 6, 6, 1.3, 4, 10, 3, 4, 2, 2),
    error=0.18,
    drift=0.06,
    anchored=True,
)
