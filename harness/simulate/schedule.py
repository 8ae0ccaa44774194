"""Pipeline schedules: what each rank does in what order, and how long that takes.

A model is cut into pp × vpp chunks, and chunk c lies on rank c % pp.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.layout.layout import Layout

Array = NDArray[np.float64]
KINDS = "FBW"  # forward; backward; the weights' gradients, where a schedule puts them off
_DIRECTIONS = {"F": 1, "B": -1, "W": 0}  # in which each sends to the next chunk
_SIMULATED = 128  # micro-batches; by then every further one costs what the slowest rank takes


class Action(NamedTuple):
    kind: str
    chunk: int
    micro: int


class Span(NamedTuple):
    """An action in time. The kind "O" is what follows the last one: reduction and optimizer."""

    rank: int
    kind: str
    chunk: int
    micro: int
    start_s: float
    end_s: float


class _Pipeline(NamedTuple):
    schedule: str
    pp: int
    vpp: int
    micro_batches: int

    def order(self, rank: int) -> Iterator[Action]:
        """Interleaving takes pp micro-batches at a time through each chunk, as Megatron-LM does."""
        schedule, pp, vpp, count = self
        groups = [range(first, first + pp) for first in range(0, count, pp)]
        chunks = range(rank, pp * vpp, pp)
        forwards = [Action("F", c, j) for group in groups for c in chunks for j in group]
        backwards = [Action("B", c, j) for group in groups for c in chunks[::-1] for j in group]
        warm = pp - 1 - rank if vpp == 1 else 2 * (pp - 1 - rank) + (vpp - 1) * pp
        warm = len(forwards) if schedule == "gpipe" else warm
        # ZB-H1 (Qi et al., 2023): a rank fills its wait at the end with weights' gradients, and
        # puts off no more of them than leaves it holding what the first rank does.
        weights = [Action("W", *each[1:]) for each in backwards] * (schedule == "zero_bubble")
        found = forwards[:warm]
        for turn in range(len(backwards) + rank):
            found += forwards[warm + turn : warm + turn + 1] + backwards[turn : turn + 1]
            found += weights[turn - rank : turn - rank + 1] if turn >= rank else []
        return (each for each in found if each.micro < count)  # a last group may be short


def actions(layout: Layout, micro_batches: int) -> list[list[Action]]:
    pipeline = _Pipeline(layout.schedule, layout.pp, layout.vpp, micro_batches)
    return [list(pipeline.order(rank)) for rank in range(layout.pp)]


def by_rank(layout: Layout, values: Array) -> Array:
    """From a row for each chunk to a row for each rank."""
    return values.reshape(layout.vpp, layout.pp, *values.shape[1:]).sum(0)


def lower_bound(layout: Layout, times: Array, micro_batches: int) -> float:
    """`times` has a row for each chunk, and a column for each of KINDS.

    A rank waits for the first forward to reach it, and its last backward has to get back.
    """
    first, own = times[: layout.pp], micro_batches * by_rank(layout, times)
    before = first.cumsum(0) - first
    rest = np.maximum(own[:, 2], before[:, 1])
    return float((before[:, 0] + own[:, 0] + own[:, 1] + rest).max())


def simulate(layout: Layout, times: Array, micro_batches: int) -> float:
    if layout.pp == 1:
        return micro_batches * float(times.sum())
    pipeline = _shortened(layout, micro_batches, max(_SIMULATED, 4 * layout.pp))
    slowest = float(by_rank(layout, times).sum(1).max())
    return max(_ends(pipeline, times)) + (micro_batches - pipeline.micro_batches) * slowest


def timeline(layout: Layout, times_s: Array, micro_batches: int) -> list[Span]:
    """Of a step with very many micro-batches, only as many as are simulated."""
    pipeline = _shortened(layout, micro_batches, max(_SIMULATED, 4 * layout.pp))
    return [
        Span(each.chunk % layout.pp, *each, end - float(times_s.flat[slot]), end)
        for (each, slot, _, _), end in zip(
            _events(pipeline), _ends(pipeline, times_s)[1:], strict=True
        )
    ]


def in_flight(layout: Layout, micro_batches: int, rank: int) -> Array:
    """At each moment that may be the rank's fullest, the micro-batches that its chunks hold."""
    if layout.schedule == "gpipe":
        return np.full((1, layout.vpp), micro_batches, float)
    if layout.vpp == 1:
        ahead = layout.pp - rank * (layout.schedule != "zero_bubble")
        return np.array([[min(ahead, micro_batches)]], float)
    return _held(_shortened(layout, micro_batches, 3 * layout.pp), rank)


@lru_cache(maxsize=2**12)
def _held(pipeline: _Pipeline, rank: int) -> Array:
    held, found, grown = [0] * pipeline.vpp, set(), False
    last = "W" if pipeline.schedule == "zero_bubble" else "B"
    for kind, chunk, _ in pipeline.order(rank):
        if kind == last and grown:  # without a forward since the last, it only holds less
            found.add(tuple(held))
        grown = kind == "F" or (grown and kind != last)
        held[chunk // pipeline.pp] += (kind == "F") - (kind == last)
    return np.array(list(found), float)


def _shortened(layout: Layout, count: int, enough: int) -> _Pipeline:
    count -= max(count - enough, 0) // layout.pp * layout.pp
    return _Pipeline(layout.schedule, layout.pp, layout.vpp, count)


def _ends(pipeline: _Pipeline, times: Array) -> list[float]:
    flat, ends = times.ravel().tolist(), [0.0]
    for _, slot, previous, source in _events(pipeline):
        free, arrived = ends[previous], ends[source]
        ends.append((free if free > arrived else arrived) + flat[slot])
    return ends


@lru_cache(maxsize=512)
def _events(pipeline: _Pipeline) -> list[tuple[Action, int, int, int]]:
    """Every action, after those that it waits for.

    With it go the slot of its time, and the places of the action before it on its rank and of
    the one that sends to it. Places count from 1.
    """
    pp, chunks = pipeline.pp, pipeline.pp * pipeline.vpp
    queues = [list(pipeline.order(rank))[::-1] for rank in range(pp)]
    places: dict[tuple[str, int, int], int] = {}
    found, previous, woken = [], [0] * pp, [0]
    while woken:
        queue = queues[rank := woken.pop()]
        while queue:
            kind, chunk, micro = action = queue[-1]
            step = _DIRECTIONS[kind]
            source = (
                places.get((kind, chunk - step, micro))
                if step and 0 <= chunk - step < chunks
                else 0
            )
            if source is None:
                break
            found.append((queue.pop(), 3 * chunk + KINDS.index(kind), previous[rank], source))
            places[action] = previous[rank] = len(found)
            if (neighbour := (rank + step) % pp) not in woken:
                woken.append(neighbour)
    return found
