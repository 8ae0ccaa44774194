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
    """Seconds a step on one rank. The first five add up to the step."""

    compute: float
    communication: float  # transfers that no compute hid
    waiting: float  # in collectives, for ranks that came later
    loader: float  # with the device idle
    idle: float
    idle_in_short_gaps: float = 0.0

    @property
    def step_s(self) -> float:
        return self.compute + self.communication + self.waiting + self.loader + self.idle


def breakdowns(timelines: Sequence[Timeline], expected_us: Expected) -> list[Breakdown]:
    """The last rank to join a collective waits for nobody, so its duration is the transfer's.

    Durations are compared, and not starts, since the clocks of two hosts differ. Where no other
    rank's trace has the collective, its transfer is the quickest of its size, or its estimate.
    """
    by_key, by_size = defaultdict(list), defaultdict(list)
    for timeline in timelines:
        for issued in timeline.collectives:
            by_key[issued.key].append((timeline.rank, issued.end_us - issued.start_us))
            by_size[issued.collective].append(issued.end_us - issued.start_us)
    matched = {
        key: min(duration_us for _, duration_us in found)
        for key, found in by_key.items()
        if key and len({rank for rank, _ in found}) > 1
    }
    usual = {size: _usual_us(min(found), expected_us(size)) for size, found in by_size.items()}

    def transfer_us(issued: Issued) -> float:
        duration_us, usual_us = issued.end_us - issued.start_us, usual[issued.collective]
        is_late = issued.collective.bytes is not None and duration_us > _JITTER * usual_us
        return matched.get(issued.key, usual_us if is_late else duration_us)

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
