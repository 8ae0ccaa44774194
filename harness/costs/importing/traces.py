"""The matmuls and the attention of a torch profiler trace, each as the median of its calls."""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import median

from harness.costs.importing.given import Given
from harness.costs.names import device_name
from harness.costs.rows import TRACED
from harness.costs.table import Entry
from harness.costs.traced import launchers, op_row
from harness.measure.record import Measurement, spread_of
from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.traces.kineto import read_trace
from harness.traces.trace import Kernel, Trace

log = logging.getLogger(__name__)
_STORED = "linear", "attention"  # the categories


def read_entries(file: SavedFile, given: Given) -> list[Entry]:
    trace = read_trace(file)
    if not (rows := _measured(trace)):
        raise _why_none(trace)
    if not (device := device_name(trace.device or given.device or "")):
        raise Refusal("the trace names no device", "Give --device.")
    if any(kernel.collective for kernel in trace.kernels):
        cause = "their durations include waiting for other ranks"
        log.info("The collectives of %s are not stored: %s.", file.path, cause)
    return [Entry(device, {"source": "trace"}, row) for row in rows]


def _measured(trace: Trace) -> list[Measurement]:
    """A collective takes processors from the calls beside it, so those count only if all are."""
    overlaps = _overlap_test([kernel for kernel in trace.kernels if kernel.collective])
    queries, calls = {}, defaultdict(list)
    for op, parts in launchers(trace.ops).items():
        kernels = [kernel for part in parts for kernel in part.kernels if not kernel.is_copy]
        row, time_us = op_row(op, kernels), sum(kernel.duration_us for kernel in kernels)
        if row and row.category in _STORED and row.flops and time_us > 0:
            queries[row.key] = row
            calls[row.key].append((time_us, any(map(overlaps, kernels))))
    rows = []
    for key, timed in calls.items():
        times = [us for us, overlapped in timed if not overlapped] or [us for us, _ in timed]
        row = replace(queries[key], status="measured", time_us=median(times), note=TRACED)
        rows.append(replace(row, spread=spread_of(times), samples=len(times)))
    return rows


def _overlap_test(collectives: Sequence[Kernel]) -> Callable[[Kernel], bool]:
    """Whether a kernel runs beside any of `collectives`, which are in the order of their starts."""
    starts = [kernel.start_us for kernel in collectives]
    latest_ends = list(accumulate((kernel.end_us for kernel in collectives), max))

    def overlaps(kernel: Kernel) -> bool:
        begun = bisect_left(starts, kernel.end_us)
        return begun > 0 and latest_ends[begun - 1] > kernel.start_us

    return overlaps


def _why_none(trace: Trace) -> Refusal:
    if not trace.kernels:
        remedy = "Profile on a GPU, with ProfilerActivity.CUDA among the activities."
        return Refusal("the trace has no kernels, and so no times of a device", remedy)
    if not any(op.inputs for op in trace.ops):
        remedy = (
            "Profile again with record_shapes=True and ProfilerActivity.CPU; in Megatron, with "
            "--pytorch-profiler-collect-shapes."
        )
        return Refusal("the trace has no shapes, so its times belong to no known op", remedy)
    remedy = "Those of Transformer Engine and within CUDA graphs cannot be read."
    return Refusal("the trace has no matmul or attention of torch's, with its kernels", remedy)
