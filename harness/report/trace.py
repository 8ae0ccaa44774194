"""A simulated step in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Sequence

from harness.simulate.plan import Plan
from harness.simulate.schedule import TimedAction

SPAN_NAMES = {
    "F": "forward",
    "B": "backward",
    "W": "weight gradients",
    "O": "reduction and optimizer",
    "M": "more micro-batches",
}


def whole_step(plan: Plan) -> list[TimedAction]:
    """A plan's timeline, lengthened to cover the whole step.

    Micro-batches that were not simulated take one span of kind "M" on each rank, half way
    through. That span's `micro` is their number.
    """
    spans, count = plan.timeline(), plan.step.work.micro_batches
    simulated = 1 + max(span.micro for span in spans)
    if simulated >= count:
        return spans
    end_s = max(span.end_s for span in spans)
    # Each rank pauses at its first action after one instant, which keeps every dependency.
    extra_s, instant = plan.step_s - end_s, end_s / 2
    pauses_s = dict.fromkeys(range(plan.layout.pp), instant)
    for span in spans:
        if span.start_s < instant:
            pauses_s[span.rank] = max(pauses_s[span.rank], span.end_s)
    unsimulated = count - simulated
    return [
        *(span for span in spans if span.start_s < instant),
        *(
            TimedAction(rank, "M", rank, unsimulated, pause_s, pause_s + extra_s)
            for rank, pause_s in pauses_s.items()
        ),
        *(
            span._replace(start_s=span.start_s + extra_s, end_s=span.end_s + extra_s)
            for span in spans
            if span.start_s >= instant
        ),
    ]


def chrome_trace(name: str, spans: Sequence[TimedAction]) -> str:
    """The spans as trace JSON, with a thread for each pipeline rank and a line for each event."""
    events: list[dict[str, object]] = [
        {"ph": "M", "pid": 1, "tid": 0, "name": "process_name", "args": {"name": name}}
    ]
    for rank in sorted({span.rank for span in spans}):
        thread = {"name": f"stage {rank}"}
        events.append({"ph": "M", "pid": 1, "tid": rank + 1, "name": "thread_name", "args": thread})
    for span in sorted(spans, key=lambda span: (span.rank, span.start_s)):
        # Whole nanoseconds, so that no span ends after the next begins.
        start, end = round(span.start_s * 1e9), round(span.end_s * 1e9)
        events.append(
            {"ph": "X", "pid": 1, "tid": span.rank + 1, "ts": start / 1e3}
            | {"dur": max(end - start - 1, 0) / 1e3, "name": SPAN_NAMES[span.kind]}
            | {"args": _arguments(span)}
        )
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return f'{{"displayTimeUnit":"ms","traceEvents":[\n{lines}\n]}}\n'


def _arguments(span: TimedAction) -> dict[str, int]:
    if span.kind == "M":
        return {"count": span.micro}
    return {} if span.kind == "O" else {"micro": span.micro, "chunk": span.chunk}
