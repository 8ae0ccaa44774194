"""The report's sections on ops: the winner's, those that were measured, and sweeps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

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
_NO_TIME_US = 0.01  # as a view takes on a GPU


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
    """The grid's name with the most values, of those that a log scale can show."""
    values = {name: [row["point"][name] for row in rows] for name in rows[0]["point"]}
    lengths = {
        name: len(set(each))
        for name, each in values.items()
        if all(type(value) in (int, float) and value > 0 for value in each)
    }
    return max(
        (name for name in lengths if lengths[name] > 1), key=lengths.__getitem__, default=None
    )


def roofline(result: Result, files: Attachments) -> Iterator[str]:
    """Of what this run measured or, if it measured nothing, of the winner's ops as priced."""
    if result.measured and not result.measured.machine.dry:
        device = device_of(result.measured.machine)
        rows = [row for row in result.measured.rows if row.status == "measured"]
        yield from _roofline(f"Measured ops on {device.name}", rows, device, files)
    elif result.planned and not (prices := result.planned.cost_model).cluster.device.nominal:
        jobs = {job.key: job for _, job in result.plans[0].program.counted_jobs()}.values()
        rows = [replace(job.record(), time_us=prices.op(job).time_us) for job in jobs]
        kinds = sorted({prices.op(job).provenance for job in jobs if job.record().flops})
        title = f"The winner's ops on {result.device}, as priced ({', '.join(kinds)})"
        yield from _roofline(title, rows, prices.cluster.device, files)


def _roofline(
    title: str, rows: Iterable[Measurement], device: Device, files: Attachments
) -> Iterator[str]:
    from harness.report.plots.ops import roofline_plot

    ops = (row for row in rows if row.shape.kind not in ("collective", "sustained"))
    if shown := [r for r in ops if r.bytes and (r.time_us or 0) > _NO_TIME_US]:
        yield files.picture("Ops on the roofline", "roofline", roofline_plot(title, shown, device))


def priced_ops(best: Plan, planned: Planned) -> Iterator[str]:
    """Ops with one signature share a row."""
    names: dict[str, list[str]] = defaultdict(list)
    calls: dict[str, int] = defaultdict(int)
    prices: dict[str, dict[bool, tuple[float, str]]] = defaultdict(dict)
    shown = {}
    for work, repeats, (job, _) in best.program.counted_ops():
        price, key = planned.cost_model.op(job), job.key.signature
        prices[key][job.backward], shown[key] = price[:2], job.instance.call
        if not job.backward:
            names[key].append(work.name.rpartition(".")[2])
            calls[key] += repeats
    totals = {key: calls[key] * sum(t for t, _ in prices[key].values()) for key in shown}
    keys = sorted(
        (key for key in totals if totals[key] > _NO_TIME_US * calls[key]),
        key=totals.__getitem__,
        reverse=True,
    )
    some = f" (the first {MOST_OPS} of {len(keys):,})" * (len(keys) > MOST_OPS)
    table = markdown_table(
        ("name", "op", "inputs", "calls", "forward", "backward", "share", "source"),
        (
            (
                ", ".join([*dict.fromkeys(names[key])][:2]),
                shown[key].op.name,
                " ".join(map(str, shown[key].operands)),
                calls[key],
                *(micros(prices[key].get(back, (None,))[0]) for back in (False, True)),
                percent(totals[key] / sum(totals.values())),
                ", ".join(dict.fromkeys(source for _, source in prices[key].values())),
            )
            for key in keys[:MOST_OPS]
        ),
    )
    yield folded(f"One micro-batch's ops at one device's shapes, costliest first{some}", table)
