"""Pipeline schedules: what each rank does in what order, and how long that takes.

A model is cut into pp × vpp chunks, and chunk c lies on rank c % pp.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.layout.layout import Layout
from harness.layout.stages import Array

Ranks = TypeVar("Ranks", int, NDArray[np.intp])
KINDS = "FBW"  # forward; backward; the weights' gradients, where a schedule puts them off
_DIRECTIONS = {"F": 1, "B": -1, "W": 0}  # in which each sends to the next chunk
_SIMULATED = 128  # micro-batches; by then every further one costs what the slowest rank takes


class Action(NamedTuple):
    kind: str
    chunk: int
    micro: int


class TimedAction(NamedTuple):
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

    def warm_up(self, rank: Ranks) -> Ranks:
        """The forwards that a rank runs before it alternates them with backwards."""
        later = self.pp - 1 - rank
        return later if self.vpp == 1 else 2 * later + (self.vpp - 1) * self.pp

    def order(self, rank: int) -> Iterator[Action]:
        """Interleaving takes pp micro-batches at a time through each chunk, as Megatron-LM does."""
        schedule, pp, vpp, count = self
        groups = [range(first, first + pp) for first in range(0, count, pp)]
        chunks = range(rank, pp * vpp, pp)
        forwards = [Action("F", c, j) for group in groups for c in chunks for j in group]
        backwards = [Action("B", c, j) for group in groups for c in chunks[::-1] for j in group]
        warm = len(forwards) if schedule == "gpipe" else self.warm_up(rank)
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
    """`times` has a row for each chunk, and a column for each of KINDS."""
    first = times[: layout.pp]
    before = first.cumsum(0) - first
    return float(earliest_ends(by_rank(layout, times).T, before.T, micro_batches).max())


def earliest_ends(
    own: Sequence[Array] | Array, before: Sequence[Array] | Array, micro_batches: Array | int
) -> Array:
    """When ranks can end at the earliest. Both arguments have an array for each of KINDS.

    A rank waits for the first forward to pass the chunks `before` it, runs its `own` for every
    micro-batch, and the last backward has to get back.
    """
    (forward, backward, weights), (wait, way_back, _) = own, before
    rest = np.maximum(micro_batches * weights, way_back)
    return wait + micro_batches * (forward + backward) + rest


def simulate(layout: Layout, times: Array, micro_batches: int) -> float:
    if layout.pp == 1:
        return micro_batches * float(times.sum())
    pipeline = _shortened(layout, micro_batches, max(_SIMULATED, 4 * layout.pp))
    slowest = float(by_rank(layout, times).sum(1).max())
    return max(_ends(pipeline, times)) + (micro_batches - pipeline.micro_batches) * slowest


def timeline(layout: Layout, times_s: Array, micro_batches: int) -> list[TimedAction]:
    """Of a step with very many micro-batches, only as many as are simulated."""
    pipeline = _shortened(layout, micro_batches, max(_SIMULATED, 4 * layout.pp))
    return [
        TimedAction(each.chunk % layout.pp, *each, end - float(times_s.flat[slot]), end)
        for (each, slot, _, _), end in zip(
            _events(pipeline), _ends(pipeline, times_s)[1:], strict=True
        )
    ]


def in_flight(schedule: str, pp: int, vpp: int, micro_batches: int, ranks: int = 0) -> Array:
    """The micro-batches that each chunk holds, by rank, by moment, and by chunk of that rank.

    The moments are those just before a backward, and a rank's fullest is among them. With `ranks`,
    it is of only the first so many.
    """
    if schedule == "gpipe":
        return np.full((ranks or pp, 1, vpp), micro_batches, float)
    return _in_flight(_Pipeline(schedule, pp, vpp, min(micro_batches, 4 * pp)), ranks or pp)


@lru_cache(maxsize=2**10)
def _in_flight(pipeline: _Pipeline, first_ranks: int) -> Array:
    schedule, pp, vpp, count = pipeline

    def among_first(actions: Array) -> Array:
        """Each chunk's number, among so many of a rank's forwards."""
        rounds, rest = np.divmod(actions[..., None], pp * vpp)
        return np.minimum(rounds * pp + np.clip(rest - pp * np.arange(vpp), 0, pp), count)

    ranks = np.arange(first_ranks)[:, None]
    ahead = pipeline.warm_up(ranks) + 1 + ranks * (schedule == "zero_bubble")
    freed = np.arange(pp * vpp if vpp > 1 else 1, dtype=float)  # the later turns repeat these
    return among_first(freed + ahead) - among_first(freed)[:, ::-1]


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
