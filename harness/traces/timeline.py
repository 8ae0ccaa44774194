"""When one rank computed, communicated and loaded data. It is all that is kept of a trace."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from harness.traces.spans import Spans, gaps, lengths, spans_of, uncovered
from harness.traces.trace import MATMULS, Collective, Op, Trace

# A shorter gap is the host falling behind with its launches; a longer one, the host doing
# something else. On a CPU, the Python between two ops is part of the work.
SHORT_GAP_US = 1000
# torch's and torchdata's own annotations, Megatron's timer, and what people call theirs.
_LOADER = re.compile(r"data.?(load|pipe)|(get|next|load).?batch|batch.generator", re.IGNORECASE)


class Totals(NamedTuple):
    """Over the whole of one trace. The names are JSON keys."""

    steps: int
    matmul_calls: int
    matmul_s: float
    collective_s: float
    idle_s: float


class Issued(NamedTuple):
    """One collective on one rank."""

    collective: Collective
    start_us: float
    end_us: float
    key: object  # the same in the traces of the other ranks that took part; None if unknown


@dataclass(frozen=True)
class Timeline:
    path: Path
    rank: int | None
    on_device: bool  # or else it ran on a CPU, and the ops' own times are the work
    steps_us: tuple[float, ...]
    window: tuple[float, float]  # the marked steps as the device ran them, or else the whole trace
    compute: Spans = field(repr=False)
    loader: Spans = field(repr=False)
    collectives: tuple[Issued, ...] = field(repr=False)
    totals: Totals
    longest_gap_in: str | None  # the op or annotation that the host was in

    @property
    def step_s(self) -> float | None:
        return fmean(self.steps_us) / 1e6 if self.steps_us else None

    @property
    def communication(self) -> Spans:
        return _spans(self.collectives)

    def per_step_s(self, total_us: float) -> float:
        return total_us / 1e6 / max(len(self.steps_us), 1)


def timeline_of(trace: Trace) -> Timeline:
    on_device, window = bool(trace.kernels), _window(trace)
    loading = {name for name in {op.name for op in trace.ops} if _LOADER.search(name)}
    loader = _spans(op for op in trace.ops if op.name in loading)
    matmuls = [op for op in trace.ops if op.name in MATMULS]
    issued = tuple(_issued(trace))
    if on_device:
        compute = _spans(kernel for kernel in trace.kernels if not kernel.collective)
        matmul_us = sum(op.kernel_us for op in matmuls)
    else:
        ops = (op for op in trace.ops if op.name.startswith("aten::"))
        compute = _spans(op for op in ops if loading.isdisjoint(o.name for o in op.and_parents()))
        between = gaps(window, compute, _spans(issued), loader)
        compute = np.concatenate([compute, between[lengths(between) < SHORT_GAP_US]])
        matmul_us = float(lengths(_spans(matmuls)).sum())
    totals = Totals(
        len(trace.steps),
        len(matmuls),
        matmul_us / 1e6,
        float(lengths(_spans(issued)).sum()) / 1e6,
        uncovered(window, compute, _spans(issued)) / 1e6,
    )
    steps_us = tuple(lengths(_spans(trace.steps)).tolist())
    culprit = _in_longest(trace, gaps(window, compute, _spans(issued), loader))
    return Timeline(
        trace.path,
        trace.rank,
        on_device,
        steps_us,
        window,
        compute,
        loader,
        issued,
        totals,
        culprit,
    )


def _spans(events: Iterable) -> Spans:
    return spans_of((event.start_us, event.end_us) for event in events)


def _window(trace: Trace) -> tuple[float, float]:
    """The device runs behind the host, by as long as the steps' first kernel had to queue."""
    if not trace.steps:
        whole = _spans((*trace.ops, *trace.kernels))
        return float(whole[:, 0].min()), float(whole[:, 1].max())
    start, end = trace.steps[0].start_us, trace.steps[-1].end_us
    own = [k for k in trace.kernels if k.launched_us is not None and start <= k.launched_us <= end]
    if not own:
        return start, end
    queued_us = max(own[0].start_us - (own[0].launched_us or 0), 0)
    return start + queued_us, max(end, min(end + queued_us, max(k.end_us for k in own)))


def _issued(trace: Trace) -> Iterator[Issued]:
    """A group's ranks issue its collectives in one order, so the nth of a step is the same one."""
    if trace.kernels:
        found = [(k.launched_us, k.collective, k.start_us, k.end_us) for k in trace.kernels]
    else:
        on_gloo = (op for op in trace.ops if op.name.startswith("gloo:"))
        found = [(op.start_us, op.collective, op.start_us, op.end_us) for op in on_gloo]
    starts, counts = [step.start_us for step in trace.steps], Counter[object]()
    for launched_us, collective, start_us, end_us in found:
        if not collective:
            continue
        key: object = None
        if launched_us is not None and collective.kind != "send_recv":
            index = bisect_right(starts, launched_us)
            series = index and trace.steps[index - 1].name, collective.members, collective.kind
            counts[series] += 1
            key = series, counts[series]
        yield Issued(collective, start_us, end_us, key)


def _in_longest(trace: Trace, idle: Spans) -> str | None:
    """The innermost op or annotation that spans the middle half of the longest gap."""
    if not len(idle):
        return None
    start, end = idle[lengths(idle).argmax()].tolist()
    start, end = start + (end - start) / 4, end - (end - start) / 4
    around: list[Op] = [op for op in trace.ops if op.start_us <= start and end <= op.end_us]
    return next((op.name for op in reversed(around) if op not in trace.steps), None)
