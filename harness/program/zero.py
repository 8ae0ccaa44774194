"""ZeRO: what the replicas of a weight share out, and the traffic that this takes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from harness.costs.roofline import Group
from harness.layout.layout import MICRO, Layout
from harness.layout.stages import Chunk
from harness.program.program import Holding, Program
from harness.shard.sharded import Move, Step
from harness.simulate.schedule import Array


class Moment(IntEnum):
    EACH_FORWARD = 0
    EACH_BACKWARD = 1
    FIRST_FORWARD = 2
    LAST_BACKWARD = 3


class Shards(NamedTuple):
    """Into how many parts each is divided."""

    weights: int
    gradients: int
    state: int


def replicas(program: Program, layout: Layout, holding: Holding) -> Group:
    alone = program.graph.placed or holding.statistics
    ranks = 1 if alone else layout.dp * layout.cp // holding.spread
    stride = min(layout.stride(axis) for axis in ("dp", "cp")[: 1 + (layout.cp > 1)])
    return Group(ranks, stride * holding.spread)


def shards(program: Program, layout: Layout, holding: Holding) -> Shards:
    ranks = replicas(program, layout, holding).ranks
    parts = max(min(ranks, (layout.zero_group or 2**62) // holding.spread), 1)
    kept = layout.pp > 1 and program.framework.pp_keeps_gradients
    stages = layout.zero == 3, layout.zero >= 2 and not kept, layout.zero >= 1
    return Shards(*(parts if divided else 1 for divided in stages))


def traffic(
    program: Program, layout: Layout, holding: Holding
) -> Iterator[tuple[Moment, str, Group, float]]:
    """Each collective on one repeat's weights, with its bytes."""
    everyone, parts = replicas(program, layout, holding), shards(program, layout, holding)
    group = Group(parts.state, everyone.stride)
    reduced = updated = sum(each.nbytes for each in holding.trained)
    if not program.framework.reduces_in_16_bits:
        reduced = sum(map(program.optimizer.gradient_bytes, holding.trained))
    if parts.weights > 1:
        backward = any(use.in_backward for use in program.pieces[holding.piece].uses)
        for moment in (Moment.EACH_FORWARD, Moment.EACH_BACKWARD)[: 1 + backward]:
            yield moment, "all_gather", group, sum(each.nbytes for each in holding.weights)
    elif parts.state > 1 and updated:
        yield Moment.FIRST_FORWARD, "all_gather", group, updated
    if parts.state > 1 and reduced:
        moment = Moment.EACH_BACKWARD if parts.gradients > 1 else Moment.LAST_BACKWARD
        yield moment, "reduce_scatter", group, reduced
    if everyone.ranks > parts.state and reduced:
        copies = Group(everyone.ranks // parts.state, everyone.stride * parts.state)
        yield Moment.LAST_BACKWARD, "all_reduce", copies, reduced / parts.state


def moves_weight(step: Step, weights: Collection[str]) -> bool:
    return isinstance(step, Move) and step.inputs[0] in weights


def buckets(
    program: Program, moves: Collection[Step], rerun: Iterable[Step]
) -> Iterator[tuple[Moment, str, str, float]]:
    """The collectives of these moves of weights. Those of one kind on one axis travel together."""
    sizes: dict[tuple[Moment, str, str], float] = defaultdict(float)
    forward, backward = Moment.FIRST_FORWARD, Moment.LAST_BACKWARD
    if MICRO in program.sharded.mesh.axes:
        forward, backward = Moment.EACH_FORWARD, Moment.EACH_BACKWARD
    for step in moves:
        weight = program.sharded.types[step.inputs[0]]
        for kind, axis, size in step.forward:
            sizes[forward, kind, axis] += size
        for kind, axis, size in step.backward:
            # A gradient that stays whole can be summed after the last micro-batch.
            moment = Moment.LAST_BACKWARD if kind == "all_reduce" else backward
            wider = program.optimizer.gradient_bytes(weight) / max(weight.nbytes, 1)
            sizes[moment, kind, axis] += size * wider
    for kind, axis, size in (each for step in rerun if step in moves for each in step.forward):
        sizes[backward, kind, axis] += size
    return ((*key, size) for key, size in sorted(sizes.items()) if key[2] != MICRO)


def holding_counts(program: Program, layout: Layout, chunks: tuple[Chunk, ...]) -> Array:
    """How many of each holding each chunk has. A rank holds a shared weight once."""
    return _counts(tuple(each[:3] for each in program.holdings), layout.pp, chunks)


@lru_cache(maxsize=2**12)
def _counts(
    holdings: tuple[tuple[int, int, bool], ...], pp: int, chunks: tuple[Chunk, ...]
) -> Array:
    repeats = np.array([chunk.repeats for chunk in chunks])
    found = np.zeros((len(chunks), len(holdings)))
    for column, (piece, first, repeated) in enumerate(holdings):
        found[:, column] = repeats[:, piece] if repeated else repeats[:, piece] > 0
        if first != piece:
            held = repeats[:, first].reshape(-1, pp).any(0)
            found[:, column] *= ~np.tile(held, len(chunks) // pp)
    return found
