"""Pipeline schedules: what each rank does in what order, and how long that takes.

A model is cut into pp × vpp chunks, and chunk c lies on rank c % pp.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.layout.layout import Layout
from harness.layout.stages import Array

Ranks = TypeVar("Ranks", int, NDArray[np.intp])
KINDS = "FBW"  # forward; backward; the weights' gradients, where a schedule puts them off
_DIRECTIONS = np.array([1, -1, 0])  # in which each of those sends to the next chunk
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

    def order(self, rank: int) -> NDArray[np.intp]:
        """A rank's actions, as rows of their kind's index in KINDS, chunk and micro-batch.

        Interleaving takes pp micro-batches at a time through each chunk, as Megatron-LM does.
        """
        schedule, pp, vpp, count = self
        turn = np.arange(-(-count // pp) * pp * vpp)
        micro, local = turn // (pp * vpp) * pp + turn % pp, turn // pp % vpp
        warm = len(turn) if schedule == "gpipe" else self.warm_up(rank)
        # After the warm-up, each turn has a forward and then a backward. In ZB-H1 (Qi et al., 2023)
        # a rank fills its wait at the end with weights' gradients, and puts off no more of them
        # than leaves it holding what the first rank does.
        passes = [(turn - warm, local), (turn, vpp - 1 - local), (turn + rank, vpp - 1 - local)]
        passes = passes if schedule == "zero_bubble" else passes[:2]
        rows = np.concatenate(
            [
                [3 * when + kind, kind + 0 * turn, own * pp + rank, micro]
                for kind, (when, own) in enumerate(passes)
            ],
            axis=1,
        )
        rows = rows[1:, rows[0].argsort()].T
        return rows[rows[:, 2] < count]  # a last group may be short


def actions(layout: Layout, micro_batches: int) -> list[list[Action]]:
    pipeline = _Pipeline(layout.schedule, layout.pp, layout.vpp, micro_batches)
    orders = (pipeline.order(rank).tolist() for rank in range(layout.pp))
    return [[Action(KINDS[kind], *rest) for kind, *rest in order] for order in orders]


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
    slots, micros, *_ = _events(pipeline)
    return [
        TimedAction(
            slot // 3 % layout.pp,
            KINDS[slot % 3],
            slot // 3,
            micro,
            end - float(times_s.flat[slot]),
            end,
        )
        for slot, micro, end in zip(slots, micros, _ends(pipeline, times_s)[1:], strict=True)
    ]


def in_flight(schedule: str, pp: int, vpp: int, micro_batches: int, ranks: int = 0) -> Array:
    """The micro-batches that each chunk holds, by rank, by moment, and by chunk of that rank.

    The moments are those just before a backward, and a rank's fullest is among them. With `ranks`,
    it is of only the first so many.
    """
    if schedule == "gpipe":
        return np.full((ranks or pp, 1, vpp), micro_batches, float)
    return _in_flight(_Pipeline(schedule, pp, vpp, min(micro_batches, 4 * pp)), ranks or pp)


def progress(layout: Layout, micro_batches: int) -> tuple[Array, Array]:
    """The micro-batches that each chunk holds, and those that it has finished, as `in_flight`.

    The moments go on to the step's end. Of a long step, the rounds between the first and the last
    few are left out, since they hold what those do.
    """
    pipeline = _shortened(layout, micro_batches, 4 * layout.pp)
    _, pp, vpp, count = pipeline
    started, finished = _progress(pipeline, pp, -(-count // pp) * pp * vpp)
    is_late = np.arange(len(finished))[:, None] >= pp * vpp
    skipped = (micro_batches - count) * is_late
    if layout.schedule == "gpipe":
        started = np.full_like(started, micro_batches) - skipped
    return started - finished, np.broadcast_to(finished + skipped, started.shape)


@lru_cache(maxsize=2**10)
def _in_flight(pipeline: _Pipeline, first_ranks: int) -> Array:
    turns = pipeline.pp * pipeline.vpp if pipeline.vpp > 1 else 1  # the later ones repeat these
    started, finished = _progress(pipeline, first_ranks, turns)
    return started - finished


def _progress(pipeline: _Pipeline, first_ranks: int, turns: int) -> tuple[Array, Array]:
    """Each chunk's forwards and backwards so far, before each of a rank's first backwards."""
    schedule, pp, vpp, count = pipeline

    def among_first(actions: Array) -> Array:
        """Each chunk's number, among so many of a rank's forwards."""
        rounds, rest = np.divmod(actions[..., None], pp * vpp)
        return np.minimum(rounds * pp + np.clip(rest - pp * np.arange(vpp), 0, pp), count)

    ranks = np.arange(first_ranks)[:, None]
    ahead = pipeline.warm_up(ranks) + 1 + ranks * (schedule == "zero_bubble")
    freed = np.arange(turns, dtype=float)
    return among_first(freed + ahead), among_first(freed)[:, ::-1]


def _shortened(layout: Layout, count: int, enough: int) -> _Pipeline:
    count -= max(count - enough, 0) // layout.pp * layout.pp
    return _Pipeline(layout.schedule, layout.pp, layout.vpp, count)


def _ends(pipeline: _Pipeline, times: Array) -> list[float]:
    """When each of the `_events` ends, after a first entry for the start of the step."""
    flat, ends = times.ravel().tolist(), [0.0]
    slots, _, previous, senders = _events(pipeline)
    for slot, before, sender in zip(slots, previous, senders, strict=True):
        free, arrived = ends[before], ends[sender]
        ends.append((free if free > arrived else arrived) + flat[slot])
    return ends


class _Events(NamedTuple):
    """All ranks' actions, each after those that it waits for. Their numbers count from 1."""

    slots: list[int]  # of each one's time: 3 × its chunk, plus the index of its kind
    micros: list[int]
    previous: list[int]  # the number of the action before it on its rank, or 0
    senders: list[int]  # the number of the action that sends to it, or 0


@lru_cache(maxsize=512)
def _events(pipeline: _Pipeline) -> _Events:
    pp, chunks = pipeline.pp, pipeline.pp * pipeline.vpp
    orders = [pipeline.order(rank) for rank in range(pp)]
    kind, chunk, micro = np.concatenate(orders).T
    # Index the actions rank by rank, from 1. Those beyond the pipeline's ends have the index 0.
    index = np.zeros((len(KINDS), chunks + 2, pipeline.micro_batches), np.intp)
    index[kind, chunk + 1, micro] = own = np.arange(1, len(kind) + 1)
    direction = _DIRECTIONS[kind]
    sender = index[kind, chunk + 1 - direction, micro] * (direction != 0)
    ends = np.cumsum([len(order) for order in orders]).tolist()
    starts = [0, *ends[:-1]]
    previous = own - 1
    previous[starts] = 0

    # The ranks take turns, and each runs until it has to wait.
    number, waits_for = [0] * (len(kind) + 1), sender.tolist()
    done, running, next_action = 0, deque(range(pp)), starts
    while running:
        rank = running.popleft()
        action, end = next_action[rank], ends[rank]
        while action < end and (not waits_for[action] or number[waits_for[action]]):
            action += 1
            number[action] = done = done + 1
        next_action[rank] = action
        if action < end:
            running.append(rank)
    numbers = np.array(number)
    in_order = numbers[1:].argsort()
    columns = 3 * chunk + kind, micro, numbers[previous], numbers[sender]
    return _Events(*(column[in_order].tolist() for column in columns))
