"""Where each rank's step went. A collective's duration is split into waiting and transfer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.traces.spans import gaps, lengths, spans_of, uncovered
from harness.traces.timeline import SHORT_GAP_US, Issued, Timeline
from harness.traces.trace import Collective

_JITTER = 1.5  # between two transfers of one size, when nobody is late
_SLOWEST_FABRIC = 3  # over the estimate: published fabrics differ by up to 2.4 times

Expected = Callable[[Collective], float | None]  # a transfer's microseconds, if they can be told


class Breakdown(NamedTuple):
    """Seconds a step on one rank."""

    compute: float
    communication: float  # transfers that no compute hid
    waiting: float  # in collectives, for ranks that came later
    loader: float  # with the device idle
    idle: float
    idle_in_short_gaps: float = 0.0  # a part of `idle`

    @property
    def parts_s(self) -> dict[str, float]:
        return {
            name: time_s for name, time_s in self._asdict().items() if name != "idle_in_short_gaps"
        }

    @property
    def step_s(self) -> float:
        return sum(self.parts_s.values())


def breakdowns(timelines: Sequence[Timeline], expected_us: Expected) -> list[Breakdown]:
    """The last rank to join a collective waits for nobody, so its duration is the transfer's.

    Durations are compared, and not starts, since the clocks of two hosts differ. If some ranks'
    traces are missing, the last may be among those. Then a transfer that is far longer than the
    quickest of its size, or than its estimate, is taken to have waited too.
    """
    by_key, by_size = defaultdict[object, dict[int | None, float]](dict), defaultdict(list)
    for timeline in timelines:
        for collective, start_us, end_us, key in timeline.collectives:
            by_key[key][timeline.rank] = end_us - start_us
            by_size[collective].append(end_us - start_us)
    usual = {size: _usual_us(min(found), expected_us(size)) for size, found in by_size.items()}

    def transfer_us(issued: Issued) -> float:
        collective, start_us, end_us, key = issued
        by_rank = by_key[key] if key else {None: end_us - start_us}
        least_us = min(by_rank.values())
        if collective.bytes is None or len(by_rank) >= (collective.ranks or 2):
            return least_us
        return usual[collective] if least_us > _JITTER * usual[collective] else least_us

    return [_breakdown(timeline, transfer_us) for timeline in timelines]


def _usual_us(quickest_us: float, expected_us: float | None) -> float:
    is_always_late = expected_us and quickest_us > _SLOWEST_FABRIC * expected_us
    return expected_us if expected_us and is_always_late else quickest_us


def _breakdown(timeline: Timeline, transfer_us: Callable[[Issued], float]) -> Breakdown:
    """Each moment goes to the first of the parts that covers it."""
    window, compute, collectives = timeline.window, timeline.compute, timeline.communication
    transfers = spans_of(
        (one.end_us - transfer_us(one), one.end_us) for one in timeline.collectives
    )
    idle = lengths(gaps(window, compute, collectives, timeline.loader))
    left = [
        window[1] - window[0],
        uncovered(window, compute),
        uncovered(window, compute, transfers),
        uncovered(window, compute, collectives),
        float(idle.sum()),
    ]
    parts = [before - after for before, after in zip(left, [*left[1:], 0], strict=True)]
    return Breakdown(*map(timeline.per_step_s, (*parts, float(idle[idle < SHORT_GAP_US].sum()))))
