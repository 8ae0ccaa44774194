"""A pipeline rank's peak memory, in parts."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from harness.plan import zero
from harness.plan.layout import Layout
from harness.plan.program import Program
from harness.plan.schedule import Array, by_rank, in_flight
from harness.plan.stages import Chunk, cut


class Memory(NamedTuple):
    """In bytes, on one device."""

    weights: float
    gradients: float
    optimizer: float
    inputs: float
    activations: float
    temporaries: float
    communication: float
    allocator: float

    @property
    def total(self) -> float:
        """What the allocator reserves."""
        return sum(self)

    @property
    def allocated(self) -> float:
        return self.total - self.allocator


def rank_memory(
    program: Program, layout: Layout, slack: float, ranks: Iterable[int] | None = None
) -> Iterator[Memory]:
    """By default, of only the first of the ranks with equal chunks, which holds the most."""
    chunks = cut(program.sharded, layout)
    counts = by_rank(layout, zero.holding_counts(program, layout, chunks))
    held = _held(program, layout.dp, layout.cp, layout.pp > 1, layout.zero, layout.zero_group)
    states, buffers = counts @ held[:, :4], ((counts > 0) * held[:, 4]).max(1, initial=0)
    if ranks is None:
        firsts = {chunks[rank :: layout.pp]: rank for rank in reversed(range(layout.pp))}
        ranks = reversed(firsts.values())
    for rank in ranks:
        own = [_activations(program, layout.recompute, each) for each in chunks[rank :: layout.pp]]
        moments = np.array(in_flight(layout, layout.micro_batches(program.graph), rank))
        sizes = moments @ np.array(own, float)
        sizes[:, 2] = ((moments > 0) * [each[2] for each in own]).max(1)
        *state, buckets = states[rank].tolist()
        parts = *state, *sizes[sizes.sum(1).argmax()].tolist(), buckets + float(buffers[rank])
        yield Memory(*parts, slack * sum(parts))


@lru_cache(maxsize=2**12)
def _held(program: Program, dp: int, cp: int, piped: bool, stage: int, group: int | None) -> Array:
    """For each holding: weights, gradients, optimizer state, buckets, and a buffer in passing."""
    layout = Layout(dp, pp=1 + piped, zero=stage, cp=cp, zero_group=group)
    framework, optimizer, found = program.framework, program.optimizer, []
    for holding in program.holdings:
        parts = zero.shards(program, layout, holding)
        weights = sum(each.nbytes for each in holding.weights)
        trained = sum(each.nbytes for each in holding.trained)
        gradients = sum(map(optimizer.gradient_bytes, holding.trained))
        mastered = sum(each.nbytes for each in holding.trained if each.dtype.itemsize < 4)
        spared = mastered * (parts.weights > 1 and framework.gathers_from_master)
        found.append(
            (
                (weights - spared) / parts.weights,
                gradients / parts.gradients,
                sum(map(optimizer.state_bytes, holding.trained)) / parts.state,
                trained * (framework.buckets_gradients and dp * cp > 1 and not stage),
                # One unit's whole gradient; its gathered weights, and the prefetched next unit's.
                gradients * (parts.gradients > 1) + 2 * weights * (parts.weights > 1),
            )
        )
    return np.array(found, float).reshape(-1, 5)


@lru_cache(maxsize=2**14)
def _activations(program: Program, recompute: str, chunk: Chunk) -> tuple[int, int, int]:
    """For one micro-batch: its inputs, what it keeps, and the most that it takes beyond that."""
    kept = peak = 0
    for index, (count, again) in enumerate(zip(chunk.repeats, chunk.recomputed, strict=True)):
        for repeats, mode in ((again, recompute), (count - again, "none")):
            if repeats:
                each = program.activations(mode)[index]
                peak = max(peak, kept + (repeats - 1) * each.kept_bytes + each.peak_bytes)
                kept += repeats * each.kept_bytes
    pieces = zip(program.pieces, chunk.repeats, strict=True)
    data = {each.name for piece, count in pieces if count for each in piece.data}
    return sum(program.sharded.types[name].nbytes for name in data), kept, max(peak - kept, 0)
