"""The law for a grouped GEMM: one kernel whose blocks take the output tiles of every group in turn.

Unlike a dense GEMM it never splits the inner dimension, and it has few tiles to choose from. A
weight's gradient has a group's tokens as its inner dimension, so starting and storing a tile
(`ramp`) and writing the result take much of its time.
"""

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

_TILES = [(256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (16, 128)]
_ROWS, _COLUMNS = np.array(_TILES, float).T[..., None]


def grouped_terms(values: Values, ops: Ops, ragged: Array | float = 0.0) -> Terms:
    """The law's terms. `ragged` is 1 where groups differ in size, and `m` is only their mean."""
    groups, m, n, k = ops.sizes
    count = processors(ops)[0]
    row_tiles = np.where(ragged, np.maximum(m / _ROWS + 0.5, 1), np.ceil(m / _ROWS))
    blocks = groups * row_tiles * np.ceil(n / _COLUMNS)
    whole = waves(blocks, ops)
    rounds = whole + (np.maximum(blocks / count, 1) - whole) / (1 + values["waves"])
    iteration = 2 * np.hypot(_ROWS * _COLUMNS, values["feed"] * (_ROWS + _COLUMNS))
    rate = ops.flops_per_us * values["arithmetic"] / count
    arithmetic = throttled(values, (rounds * iteration).min(axis=0) * (k + values["ramp"]) / rate)
    memory = memory_us(values, ops)
    busy = overlapped(arithmetic, memory, values["overlap"])

    def features() -> list[Array]:
        return [
            np.log(busy + values["launch_us"]),
            *np.log([groups, m, n, k]),
            arithmetic / (arithmetic + memory),
            m / (np.ceil(m / 128) * 128),
        ]

    return Terms(values["launch_us"], busy, features)


GROUPED_GEMM = Law(
    grouped_terms,
    {
        "launch_us": Prior(7.0, 0.2),  # with the kernel that lays out the groups' pointers
        "arithmetic": Prior(0.88, 0.05),
        "memory": Prior(0.85, 0.1),
        "overlap": Prior(2.2, 0.4),
        "waves": Prior(0.5, 1.0),
        "feed": Prior(30.0, 0.4),
        "ramp": Prior(200.0, 0.3),
        "throttle": Prior(0.12, 0.4),
        "cache_mb": Prior(12.0, 0.5),
        "cache_gain": Prior(1.2, 0.2),
    },
    (
        Level(lambda variant: (variant.dtype,), 0.25),
        Level(lambda variant: (variant.group,), 0.08),
    ),
    family=lambda variant: variant.dtype,
    lengths=(5, 8, 6, 6, 6, 1.3, 4),
    error=0.2,
    drift=0.06,
    anchored=True,
)
