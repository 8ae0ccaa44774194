"""Pictures of ops: the roofline, and sweeps as curves."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from math import inf
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from harness.costs.device import Device
from harness.costs.roofline import peak_rates
from harness.measure.record import Measurement
from harness.report.plots.canvas import COLOURS, INK, RED, legend, logarithmic, panels, png, short
from harness.report.text import micros, rate

_DARK = [COLOURS[index] for index in (0, 4, 2, 6, 5, 10, 7, 8)]
_KIND_COLOURS = dict(
    zip(("matmuls", "attention", "other ops", "scans", "FP8 matmuls"), _DARK, strict=False)
)
_ROOF_LINES = ("-", "--", ":", "-.")


@png
def roofline_plot(title: str, rows: Sequence[Measurement], device: Device) -> Axes:
    """Ops on the device's roofline. Those with no FLOPs to count are set against bandwidth alone.

    Each row must have a time and bytes. Without a datasheet, the roof is the best of the rows.
    """
    computing, moving = [row for row in rows if row.flops], [row for row in rows if not row.flops]
    gb_per_s = max(map(_gb_per_s, rows)) if device.nominal else device.memory_gb_per_s
    titles = {"Ops that compute": computing, "Ops that only move memory": moving}
    row_of_axes = panels([name for name, shown in titles.items() if shown], 3.9)
    if computing:
        _against_flops(row_of_axes[0], computing, device, gb_per_s)
    if moving:
        _against_bandwidth(row_of_axes[-1], moving, gb_per_s, device.nominal)
    for axes in row_of_axes:
        axes.set_ylim(top=1.2 * axes.get_ylim()[1])
        logarithmic(axes.yaxis, rate)
        axes.grid()
    axes.figure.suptitle(short(title, 80), x=0.01, ha="left", fontsize=11, fontweight="bold")
    legend(axes, 4)
    return axes


def _against_flops(
    axes: Axes, rows: Sequence[Measurement], device: Device, gb_per_s: float
) -> None:
    """Draw the ops under a roof for each rate that their number types have on the device."""
    if device.nominal:
        roofs = {max(map(_tflops, rows)): "best measured"}
    else:
        dtypes = ((row, "fp8" if _is_fp8(row) else row.dtype) for row in rows)
        roofs = {
            peak_rates(device, replace(row, dtype=dtype))[0] / 1e6: f"{dtype} peak"
            for row, dtype in dtypes
        }
    _points(axes, rows, lambda row: (row.flops / row.bytes, _tflops(row)))
    intensities = [row.flops / row.bytes for row in rows]
    ridges = [peak * 1e3 / gb_per_s for peak in roofs]
    least, most = min(min(intensities) / 2, min(ridges) / 10), 3 * max(*intensities, *ridges)
    for peak, line in zip(sorted(roofs), cycle(_ROOF_LINES)):
        x = np.array([least, peak * 1e3 / gb_per_s, most])
        name = f"{roofs[peak]}: {rate(peak)} TFLOP/s"
        axes.loglog(x, np.minimum(x * gb_per_s / 1e3, peak), line, color=INK, label=name)
    axes.set(xlabel="FLOPs for each byte moved", ylabel="TFLOP/s")
    logarithmic(axes.xaxis, rate)


def _against_bandwidth(
    axes: Axes, rows: Sequence[Measurement], gb_per_s: float, is_measured: bool
) -> None:
    _points(axes, rows, lambda row: (row.bytes, _gb_per_s(row)))
    span = [min(row.bytes for row in rows) / 2, max(row.bytes for row in rows) * 2]
    name = "best measured" if is_measured else "memory's peak"
    axes.loglog(span, [gb_per_s] * 2, color=RED, label=f"{name}: {rate(gb_per_s)} GB/s")
    axes.set(xlabel="bytes moved", ylabel="GB/s")
    axes.set_ylim(bottom=min(min(map(_gb_per_s, rows)) / 1.5, gb_per_s / 10))
    logarithmic(axes.xaxis, _bytes)


def _tflops(row: Measurement) -> float:
    return row.flops / (row.time_us or inf) / 1e6


def _gb_per_s(row: Measurement) -> float:
    return row.bytes / (row.time_us or inf) / 1e3


def _is_fp8(row: Measurement) -> bool:
    """An FP8 matmul that is timed with its casts has the dtype of its inputs."""
    return row.dtype.startswith("fp8") or row.shape.name == "fp8_matmul"


def _kind(row: Measurement) -> str:
    if not row.flops:
        return "other ops"
    matmuls = "FP8 matmuls" if _is_fp8(row) else "matmuls"
    return {"attention": "attention", "scan": "scans"}.get(row.shape.kind, matmuls)


def _points(
    axes: Axes, rows: Sequence[Measurement], place: Callable[[Measurement], tuple[float, float]]
) -> None:
    for kind, colour in _KIND_COLOURS.items():
        for direction, marker in (("forward", "o"), ("backward", "^")):
            chosen = (row for row in rows if (_kind(row), row.key.direction) == (kind, direction))
            if points := list(map(place, chosen)):
                x, y = zip(*points, strict=True)
                axes.loglog(x, y, marker, color=colour, alpha=0.7, label=f"{kind}, {direction}")


def _bytes(count: float) -> str:
    units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    unit, scale = next(((unit, scale) for unit, scale in units if count >= scale), ("B", 1))
    return f"{count / scale:g} {unit}"


@png
def sweep_plot(rows: Sequence[Mapping[str, Any]], along: str) -> Axes:
    """Time against the grid's key `along`. The rows are one sweep's, from `sweep_data`."""
    cases = [{**row["point"], "": row["impl"]} for row in rows]
    others = [
        key for key in cases[0] if key != along and len({repr(case[key]) for case in cases}) > 1
    ]
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    names = [", ".join(f"{key}={case[key]}".lstrip("=") for key in others) for case in cases]
    for row, name in zip(rows, names, strict=True):
        curves[name][row["pass"]].append((row["point"][along], row["time_us"]))
    title = short(rows[0]["op"])
    if len(curves) > len(_DARK):
        title += f" (the first {len(_DARK)} of {len(curves):,} cases)"
    drawn = dict(zip(curves, _DARK, strict=False))
    [axes] = panels([title], 3.5 + 0.08 * len(drawn))
    for name, colour in drawn.items():
        for direction, points in curves[name].items():
            style = "o-" if direction == "forward" else "^--"
            axes.loglog(*zip(*sorted(points), strict=True), style, color=colour, markersize=4)
        if name:  # a space first, or matplotlib would hide a name that begins with "_"
            axes.plot([], [], color=colour, linewidth=3, label=f" {short(name, 64)}")
    rows = [row for row, name in zip(rows, names, strict=True) if name in drawn]
    for direction in dict.fromkeys(row["pass"] for row in rows):
        axes.plot(
            [],
            [],
            "o-" if direction == "forward" else "^--",
            color=INK,
            markersize=4,
            label=direction,
        )
    if extrapolated := [row for row in rows if row["status"] != "measured"]:
        x, y = (
            [row["point"][along] for row in extrapolated],
            [row["time_us"] for row in extrapolated],
        )
        axes.plot(x, y, "o", color=INK, fillstyle="none", markersize=9, label="extrapolated")
    axes.set(xlabel=short(along), ylabel="time")
    logarithmic(axes.yaxis, micros)
    logarithmic(axes.xaxis, rate)
    if len(values := sorted({case[along] for case in cases})) <= 12:
        axes.set_xticks(values)
    axes.grid()
    legend(axes, 4)
    return axes
