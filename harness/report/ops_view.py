"""The report's sections on ops: the winner's, those that were measured, and sweeps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.costs.device import Device, device_of
from harness.measure.job import Job
from harness.measure.record import Measurement
from harness.ops.call import Call
from harness.program.work import Phase
from harness.report.data import sweep_data
from harness.report.files import Attachments
from harness.report.result import Planned, Result
from harness.report.tables import sweeps_table
from harness.report.text import folded, markdown_table, micros, percent, rate

MOST_OPS = 60
_MOST_SWEEPS, _MOST_POINTS = 12, 500
_NO_TIME_US = 0.01  # an op this quick, such as a view on a GPU, is left out
# Kinds, names and categories of op that the device's arithmetic and memory do not bound.
_OFF_THE_ROOFLINE = {"collective", "sustained", "transfer", "host", "offloaded"}


def sweeps(result: Result, files: Attachments) -> Iterator[str]:
    from harness.report.plots.ops import sweep_plot

    yield "## Sweeps"
    timed = defaultdict(list)
    for row in sweep_data(result):
        if row["time_us"]:
            timed[row["sweep"]].append(row)
    for index, rows in [*timed.items()][:_MOST_SWEEPS]:
        if along := _longest_axis(rows):
            yield files.picture(f"Sweep {index + 1}", f"sweep{index + 1}", sweep_plot(rows, along))
    headers, cells = sweeps_table(result)
    yield markdown_table(headers, cells[:_MOST_POINTS])
    if len(cells) > _MOST_POINTS:
        yield f"The other {len(cells) - _MOST_POINTS:,} rows are in the CSV."


def _longest_axis(rows: Sequence[Mapping[str, Any]]) -> str | None:
    """The key of a sweep's grid with the most values, among those that a log scale can show."""
    values = {name: [row["point"][name] for row in rows] for name in rows[0]["point"]}
    lengths = {
        name: len(set(taken))
        for name, taken in values.items()
        if all(type(value) in (int, float) and value > 0 for value in taken)
    }
    return max(
        (name for name in lengths if lengths[name] > 1), key=lengths.__getitem__, default=None
    )


def roofline(result: Result, files: Attachments) -> Iterator[str]:
    """The roofline of the ops that were measured or, if none were, of the winner's estimates."""
    if result.measured and not result.measured.machine.dry:
        device = device_of(result.measured.machine)
        rows = [row for row in result.measured.rows if row.status == "measured"]
        yield from _roofline(f"Measured ops on {device.name}", rows, device, files)
    elif result.planned and not (cost_model := result.planned.cost_model).cluster.device.nominal:
        jobs = {(job.key, direction): job for _, direction, job, _ in _launches(result.planned)}
        rows = [
            replace(
                job.record(),
                key=key._replace(direction=direction),
                time_us=cost_model.op(job).time_us,
            )
            for (key, direction), job in jobs.items()
        ]
        sources = sorted({cost_model.op(job).provenance for job in jobs.values() if job.work.flops})
        title = f"The winner's ops on {result.device}, as estimated ({', '.join(sources)})"
        yield from _roofline(title, rows, cost_model.cluster.device, files)


def _roofline(
    title: str, rows: Iterable[Measurement], device: Device, files: Attachments
) -> Iterator[str]:
    from harness.report.plots.ops import roofline_plot

    ops = (
        row
        for row in rows
        if not _OFF_THE_ROOFLINE & {row.shape.kind, row.shape.name, row.category}
    )
    if shown := [row for row in ops if row.bytes and (row.time_us or 0) > _NO_TIME_US]:
        yield files.picture("Ops on the roofline", "roofline", roofline_plot(title, shown, device))


def _launches(planned: Planned) -> Iterator[tuple[str, str, Job, float]]:
    """The winner's ops in one micro-batch: each one's name, pass, job and number of calls.

    The pass is the one in which it runs: an FP8 matmul's gradients are ops of their own.
    """
    for work, repeats, (job, runs) in planned.best.program.counted_ops():
        direction = "forward" if work.phase == Phase.FORWARD else "backward"
        yield work.name.rpartition(".")[2], direction, job, repeats * runs


@dataclass
class _OpRow:
    """The ops of one signature."""

    call: Call
    names: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)  # by pass
    total_us: Counter[str] = field(default_factory=Counter)


def estimated_ops(result: Result, planned: Planned) -> Iterator[str]:
    """A table of the winner's ops with their estimated times. Ops of one signature share a row."""
    by_signature: dict[str, _OpRow] = {}
    for name, direction, job, calls in _launches(planned):
        estimate = planned.cost_model.op(job)
        if estimate.time_us > _NO_TIME_US and calls:
            op = by_signature.setdefault(job.key.signature, _OpRow(job.instance.call))
            op.names.append(name)
            op.sources.append(estimate.provenance)
            op.calls.update({direction: calls})
            op.total_us.update({direction: calls * estimate.time_us})
    ops = sorted(by_signature.values(), key=lambda op: -op.total_us.total())
    all_us = sum(op.total_us.total() for op in ops)

    def cells(op: _OpRow) -> tuple[object, ...]:
        return (
            ", ".join([*dict.fromkeys(op.names)][:2]),
            result.shown(op.call.op.name),
            " ".join(map(str, op.call.operands)),
            *(
                f"{rate(calls)} × {micros(op.total_us[direction] / calls)}"
                if (calls := op.calls[direction])
                else ""
                for direction in ("forward", "backward")
            ),
            percent(op.total_us.total() / all_us),
            ", ".join(dict.fromkeys(op.sources)),
        )

    caption = "One micro-batch's ops at one device's shapes, slowest first"
    if len(ops) > MOST_OPS:
        caption += f" (the first {MOST_OPS} of {len(ops):,})"
    headers = "name", "op", "inputs", "forward", "backward", "share", "source"
    yield folded(caption, markdown_table(headers, map(cells, ops[:MOST_OPS])))
