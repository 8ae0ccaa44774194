"""Pictures of plans: time, memory, the schedule, the frontier, and meshes side by side."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from string import ascii_uppercase
from textwrap import fill
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.ticker import FuncFormatter, MaxNLocator

from harness.report.choice import cost_of, plan_of
from harness.report.plots.canvas import (
    COLOURS,
    GREY,
    INK,
    RED,
    legend,
    panels,
    png,
    short,
    stack,
)
from harness.report.result import Result
from harness.report.tables import memory_parts, time_parts
from harness.report.text import MILLIONS_FROM, days, days_unit, dollars, duration, rate, time_unit
from harness.report.trace import SPAN_NAMES
from harness.search.training_cost import Interval
from harness.simulate.plan import Plan
from harness.simulate.schedule import TimedAction

GIB = 2**30
_LABEL_WIDTH = 46  # in characters
_SPANS_ACROSS = 60  # as many spans as half a picture's width shows well
_SPAN_COLOURS = {"F": "#4477AA", "B": "#EE7733", "W": "#DDCC77", "O": "#117733", "M": GREY}


@png
def time_plot(plans: Mapping[str, Plan]) -> Axes:
    longest = max(plan.step_s for plan in plans.values())
    unit, unit_s = time_unit(longest)
    labels = [_wrapped(label) for label in plans]
    label_lines = max(2, *(len(label.splitlines()) for label in labels))
    [axes] = panels(["Where a step's time goes"], 1.6 + 0.18 * label_lines * len(plans))
    parts = [
        {part: time_s / unit_s for part, time_s in time_parts(plan).items()}
        for plan in plans.values()
    ]
    stack(axes, parts, grey="pipeline bubble")
    axes.set_yticks(range(len(plans)), labels, fontsize=8.5)
    for row, plan in enumerate(plans.values()):
        axes.text(plan.step_s / unit_s, row, f" {duration(plan.step_s, longest)}", va="center")
    stage = " on the busiest stage" if any(plan.layout.pp > 1 for plan in plans.values()) else ""
    axes.set(xlim=(0, longest / unit_s * 1.15), xlabel=f"time{stage} ({unit})")
    legend(axes)
    return axes


def _wrapped(label: str) -> str:
    """A layout's settings on short lines, broken between settings where that is possible."""
    joined = re.sub(r"(?<!,) ", "\N{NO-BREAK SPACE}", label)
    return fill(joined, _LABEL_WIDTH, break_on_hyphens=False).replace("\N{NO-BREAK SPACE}", " ")


def _name_stages(axes: Axes, stages: int) -> None:
    if stages > 1:
        axes.yaxis.set_major_locator(MaxNLocator(17, integer=True))
        axes.set_ylabel("stage")
    else:
        axes.set_yticks([])


@png
def memory_plot(plan: Plan, limit_bytes: float, device_bytes: float) -> Axes:
    stages = plan.stage_memory
    title = "Peak memory of a device" + (", by stage" if len(stages) > 1 else "")
    [axes] = panels([title], 1.8 + min(0.26 * len(stages), 3.6))
    rows = [
        {part: nbytes / GIB for part, nbytes in memory_parts(memory).items()} for memory in stages
    ]
    stack(axes, rows, grey=[*rows[0]][-1])
    limit, capacity, fullest = limit_bytes / GIB, device_bytes / GIB, plan.peak_gib
    if fullest > capacity / 20:  # or the bars would be too short to see
        axes.axvspan(limit, capacity, color=RED, alpha=0.12, linewidth=0, label="headroom")
        axes.axvline(capacity, color=RED, linewidth=1.2, label="the device's memory")
        axes.set_xlim(0, capacity * 1.02)
    _name_stages(axes, len(stages))
    axes.set_xlabel("GiB")
    legend(axes, 5, last=("headroom", "the device's memory"))
    return axes


class _Chart(NamedTuple):
    """One panel of `meshes_plot`. Its axis and its bars' labels have the same unit."""

    title: str
    intervals: Sequence[Interval | None]
    unit: str
    scale: float  # the unit, in those of the intervals
    shown: Callable[[float], str]


def _charts(results: Sequence[Result]) -> Iterator[_Chart]:
    trainings = [cost_of(mesh) for mesh in results]
    times = [training.days for training in trainings]
    if least := min((time.value for time in times if time), default=None):
        unit, unit_days = days_unit(least)
        yield _Chart("Time to train", times, unit, unit_days, partial(days, like=least))
    else:
        rates = [_throughput(plan_of(mesh)) for mesh in results]
        yield _Chart("Throughput", rates, "tokens/s", 1, rate)
    costs = [training.usd or training.usd_per_billion_tokens for training in trainings]
    if least := min((cost.value for cost in costs if cost), default=None):
        title = "Cost" if any(times) else "Cost of a billion tokens"
        unit, usd = ("millions of US dollars", 1e6) if least >= MILLIONS_FROM else ("US dollars", 1)
        yield _Chart(title, costs, unit, usd, partial(dollars, like=least))


@png
def meshes_plot(results: Sequence[Result]) -> Axes:
    """Time and cost of meshes that each have a plan. Without `tokens`, throughput replaces days."""
    charts = list(_charts(results))
    row_of_axes = panels([chart.title for chart in charts], 1.1 + 0.42 * len(results), sharey=True)
    for axes, chart, colour in zip(row_of_axes, charts, COLOURS[1:], strict=False):
        bars = {row: interval for row, interval in enumerate(chart.intervals) if interval}
        for row, interval in bars.items():
            value, low, high = np.array(interval) / chart.scale
            errors = [[value - low], [high - value]]
            axes.barh(row, value, 0.6, color=colour, xerr=errors, ecolor=INK, capsize=3)
            axes.text(high, row, f"  {chart.shown(interval.value)}", va="center")
        axes.set_xlim(0, 1.45 * max(interval.high for interval in bars.values()) / chart.scale)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: rate(value)))
        axes.set_xlabel(f"{chart.unit}, with the range")
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
    names = [
        fill(short(mesh.spec.mesh.name, 56), 30, max_lines=2, placeholder="…") for mesh in results
    ]
    axes.set_yticks(range(len(results)), names)
    axes.set_ylim(len(results) - 0.4, -0.6)
    return axes


def _throughput(plan: Plan) -> Interval | None:
    fast, slow = (plan.tokens_per_s * plan.step_s / step_s for step_s in plan.step_s_range)
    return Interval(plan.tokens_per_s, slow, fast)


@png
def timeline_plot(plan: Plan, spans: Sequence[TimedAction]) -> Axes:
    """The whole step or, if its spans would be too thin to tell apart, its two ends."""
    pp, (unit, unit_s) = plan.layout.pp, time_unit(plan.step_s)
    windows = {"The simulated step": (0.0, plan.step_s)}
    first_rank = [span for span in spans if span.rank == 0]
    if len(first_rank) > 2 * _SPANS_ACROSS:
        filling = next(index for index, span in enumerate(first_rank) if span.kind == "B")
        shown = min(max(_SPANS_ACROSS, filling * 3 // 2), len(first_rank) // 3)
        width_s = first_rank[shown].end_s
        windows = {"The simulated step's start": (0.0, width_s)}
        windows["… and its end"] = plan.step_s - width_s, plan.step_s
    row_of_axes = panels(list(windows), 1.7 + min(0.24 * pp, 4), sharey=True)
    for axes, (start_s, end_s) in zip(row_of_axes, windows.values(), strict=True):
        _spans(
            axes,
            plan,
            [span for span in spans if span.end_s > start_s and span.start_s < end_s],
            unit_s,
        )
        axes.set(xlim=(start_s / unit_s, end_s / unit_s), xlabel=f"time ({unit})")
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.tick_params(axis="y", length=0)
    _name_stages(row_of_axes[0], pp)
    axes.set_ylim(pp - 0.5, -0.5)
    legend(axes)
    return axes


def _spans(axes: Axes, plan: Plan, spans: Sequence[TimedAction], unit_s: float) -> None:
    """Draw the spans, a row for each rank. Later chunks are paler, and a wait is left blank."""
    pp, vpp = plan.layout.pp, plan.layout.vpp
    edge = 0.4 if len(spans) <= 2 * _SPANS_ACROSS * pp else 0
    for kind, colour in _SPAN_COLOURS.items():
        if of_kind := [span for span in spans if span.kind == kind]:
            rank, chunk, start, end = np.array(
                [(span.rank, span.chunk, span.start_s, span.end_s) for span in of_kind]
            ).T
            x, y = np.array([start, end, end, start]) / unit_s, rank + np.c_[[-0.4, -0.4, 0.4, 0.4]]
            pale = np.c_[0.5 * (chunk // pp) / max(vpp - 1, 1)]
            faces = np.array(to_rgb(colour)) * (1 - pale) + pale
            corners = list(np.stack([x.T, y.T], axis=2))
            axes.add_collection(PolyCollection(corners, fc=faces, ec="white", lw=edge, snap=False))
            axes.fill([], [], color=colour, label=SPAN_NAMES[kind])


@png
def frontier_plot(plans: Sequence[Plan], best: Plan, limit_bytes: float) -> Axes:
    unit, unit_s = time_unit(best.step_s)
    x, y = [plan.peak_gib for plan in plans], [plan.step_s / unit_s for plan in plans]
    [axes] = panels(["Time against memory"], 3.2)
    axes.plot(x, y, "o:", color=COLOURS[0], label="lettered as in the table")
    axes.plot(best.peak_gib, best.step_s / unit_s, "*", color=RED, markersize=15, label="plan #1")
    # The curve falls to the right. Its letters change sides, since neighbours may nearly coincide.
    for letter, point, offset in zip(
        ascii_uppercase, zip(x, y, strict=True), cycle([(6, 6), (-12, -13)])
    ):
        axes.annotate(letter, point, xytext=offset, textcoords="offset points")
    right = 1.08 * max(x)
    if (limit := limit_bytes / GIB) < 2 * max(x):
        right = max(right, 1.08 * limit)
        axes.axvspan(limit, right, color=RED, alpha=0.1, linewidth=0, label="does not fit")
    axes.set(xlim=(0, right), xlabel="peak memory of a device (GiB)", ylabel=f"step ({unit})")
    axes.margins(y=0.18)
    axes.grid()
    legend(axes)
    return axes
