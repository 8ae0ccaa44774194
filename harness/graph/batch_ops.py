"""Ops that take the batch size from a tensor that is split as the batch is.

Export writes the batch size into calls as a number, so a mask or a class token would be made for
the global batch on every device.
"""

from typing import Any

import torch

from harness.ops.call import Call
from harness.ops.labels import Dims, Labels, aligned, leading, numbered
from harness.ops.registry import Op
from harness.ops.rules import Outputs, rule


def _expand(source: torch.Tensor, batch: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    return source.expand(size)


def _full(batch: torch.Tensor, size: tuple[int, ...], value: Any, dtype: Any) -> torch.Tensor:
    return batch.new_full(size, value, dtype=dtype)


def _index(source: torch.Tensor, index: tuple[torch.Tensor, ...], ndim: int) -> torch.Tensor:
    """Index each sample's own row of `source`."""
    rows = torch.arange(len(source), device=source.device).view(-1, *[1] * (ndim - 1))
    return source[(rows, *index)]


@rule
def per_sample(call: Call, outputs: Outputs) -> Labels:
    *sources, batch = call.operands
    out = numbered(outputs[0].ndim)
    operands = [aligned(source.shape, outputs[0].shape, out) for source in sources]
    unread = frozenset({len(sources)})
    return Labels((*operands, leading(batch.ndim)), (out,), sizes={"size": out}, unread=unread)


@rule
def own_row(call: Call, outputs: Outputs) -> Labels:
    source, *indices = call.operands
    picked = numbered(call.get("ndim"))
    rest: Dims = (None,) * (outputs[0].ndim - len(picked))
    operands = (aligned(index.shape, outputs[0].shape[: len(picked)], picked) for index in indices)
    return Labels((leading(source.ndim), *operands), (picked + rest,))


BATCH_EXPAND = Op(
    "batch.expand", _expand, "reshape", "per_sample", ("input", "batch", "size"), linear="first"
)
BATCH_FULL = Op(
    "batch.full", _full, "elementwise", "per_sample", ("batch", "size", "value", "dtype")
)
BATCH_INDEX = Op(
    "batch.index",
    _index,
    "embedding",
    "own_row",
    ("input", "index", "ndim"),
    linear="first",
    domain={"index": ["input", 0]},
)
