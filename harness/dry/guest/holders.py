"""Which source lines held the device's memory at its peak, from the allocator's own history."""

from collections import Counter
from typing import Any

import torch

from .findings import Line

# The history keeps this many of the latest events, which is many micro-batches of a large model.
_EVENTS = 300_000


def record_history() -> None:
    torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=_EVENTS)


def holders(card: int, now: bool = False) -> list[dict[str, Any]]:
    """Live memory by the line that allocated it, largest first: `now`, or at the peak."""
    snapshot = torch.cuda.memory._snapshot()
    live = {
        block["address"]: (block["requested_size"], block["frames"])
        for segment in snapshot["segments"]
        if segment["device"] == card
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
    events = [] if now else snapshot["device_traces"][card][::-1]
    events = [event for event in events if event["action"] in ("alloc", "free_requested")]
    # Go back in time from what is alive now. A free's frames are those of its allocation.
    change, peak_change, events_since_peak = 0, 0, 0
    for count, event in enumerate(events, 1):
        change += -event["size"] if event["action"] == "alloc" else event["size"]
        if change > peak_change:
            peak_change, events_since_peak = change, count
    for event in events[:events_since_peak]:
        if event["action"] == "alloc":
            live.pop(event["addr"], None)
        else:
            live[event["addr"]] = event["size"], event["frames"]

    sizes, tensors = Counter[Line](), Counter[Line]()
    for size, frames in live.values():
        line = Line.innermost(Line(f["filename"], f["line"], f["name"]) for f in frames)
        sizes[line] += size
        tensors[line] += 1
    return [
        line.data() | {"bytes": size, "tensors": tensors[line]}
        for line, size in sizes.most_common()
    ]
