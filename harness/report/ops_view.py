"""The report's sections on ops: the winner's, those that were measured, and sweeps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from harness.costs.cost_model import Estimate
from harness.costs.device import Device, device_of
from harness.measure.record import Measurement
from harness.report.data import sweep_data
from harness.report.files import Attachments
from harness.report.result import Planned, Result
from harness.report.tables import sweeps_table
from harness.report.text import folded, markdown_table, micros, percent
from harness.simulate.plan import Plan

MOST_OPS = 60
_MOST_SWEEPS, _MOST_POINTS = 12, 500
_NO_TIME_US = 0.01  # an op this quick, such as a view on a GPU, is left out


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
        jobs = {job.key: job for _, job in result.planned.best.program.counted_jobs()}.values()
        rows = [replace(job.record(), time_us=cost_model.op(job).time_us) for job in jobs]
        sources = sorted({cost_model.op(job).provenance for job in jobs if job.record().flops})
        title = f"The winner's ops on {result.device}, as estimated ({', '.join(sources)})"
        yield from _roofline(title, rows, cost_model.cluster.device, files)


def _roofline(
    title: str, rows: Iterable[Measurement], device: Device, files: Attachments
) -> Iterator[str]:
    from harness.report.plots.ops import roofline_plot

    ops = (row for row in rows if row.shape.kind not in ("collective", "sustained"))
    if shown := [row for row in ops if row.bytes and (row.time_us or 0) > _NO_TIME_US]:
        yield files.picture("Ops on the roofline", "roofline", roofline_plot(title, shown, device))


def estimated_ops(best: Plan, planned: Planned) -> Iterator[str]:
    """A table of the winner's ops with their estimated times. Ops of one signature share a row."""
    # All are keyed by signature, and `estimates` then by whether the pass is backward.
    names: dict[str, list[str]] = defaultdict(list)
    counts: dict[str, int] = defaultdict(int)
    estimates: dict[str, dict[bool, Estimate]] = defaultdict(dict)
    calls = {}
    for work, repeats, (job, _) in best.program.counted_ops():
        key = job.key.signature
        estimates[key][job.backward], calls[key] = planned.cost_model.op(job), job.instance.call
        if not job.backward:
            names[key].append(work.name.rpartition(".")[2])
            counts[key] += repeats
    totals_us = {
        key: counts[key] * sum(estimate.time_us for estimate in passes.values())
        for key, passes in estimates.items()
    }
    keys = sorted(
        (key for key in totals_us if totals_us[key] > _NO_TIME_US * counts[key]),
        key=totals_us.__getitem__,
        reverse=True,
    )

    def row(key: str) -> tuple[object, ...]:
        passes = estimates[key]
        return (
            ", ".join([*dict.fromkeys(names[key])][:2]),
            calls[key].op.name,
            " ".join(map(str, calls[key].operands)),
            counts[key],
            *(micros(passes[back].time_us) if back in passes else "" for back in (False, True)),
            percent(totals_us[key] / sum(totals_us.values())),
            ", ".join(dict.fromkeys(estimate.provenance for estimate in passes.values())),
        )

    caption = "One micro-batch's ops at one device's shapes, slowest first"
    if len(keys) > MOST_OPS:
        caption += f" (the first {MOST_OPS} of {len(keys):,})"
    headers = "name", "op", "inputs", "calls", "forward", "backward", "share", "source"
    yield folded(caption, markdown_table(headers, map(row, keys[:MOST_OPS])))
