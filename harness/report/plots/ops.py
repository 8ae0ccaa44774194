"""Pictures of ops: the roofline, and sweeps as curves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from harness.costs.device import Device
from harness.measure.record import Measurement
from harness.report.plots.canvas import COLOURS, INK, legend, logarithmic, panels, png, short
from harness.report.text import micros, rate

_KINDS = {"gemm": "matmuls", "grouped_gemm": "matmuls", "attention": "attention"}
_DARK = [COLOURS[index] for index in (0, 4, 2, 6, 5, 10, 7, 8)]


@png
def roofline_plot(title: str, rows: Sequence[Measurement], device: Device) -> Axes:
    """Ops on the device's roofline. Those with no FLOPs to count are set against bandwidth alone.

    Each row must have a time and bytes. Without a datasheet, the roof is the best of the rows.
    """
    flops, moved, time_us = np.array([(row.flops, row.bytes, row.time_us) for row in rows], float).T
    tflops, gb_per_s, has_flops = flops / time_us / 1e6, moved / time_us / 1e3, flops > 0
    dtypes = {row.dtype for row in rows if row.flops}
    peak = device.fp32_tflops if dtypes == {"fp32"} else device.tflops
    if "fp8" in dtypes:
        peak *= 2
    bandwidth, source = device.memory_gb_per_s, "the datasheet"
    if device.nominal:
        peak, bandwidth, source = tflops.max(), gb_per_s.max(), "the best measured"
    titles = ["Matmuls and attention"] if has_flops.any() else []
    if not has_flops.all():
        titles.append("Other ops")
    row_of_axes = panels(titles, 3.8)
    if has_flops.any():
        axes, intensity, ridge = row_of_axes[0], flops / moved, peak * 1e3 / bandwidth
        least, most = (
            min(intensity[has_flops].min() / 2, ridge / 10),
            max(intensity.max(), ridge) * 3,
        )
        roof = np.array([least, ridge, most])
        axes.loglog(roof, np.minimum(roof * bandwidth / 1e3, peak), color=INK, label=source)
        _points(axes, rows, has_flops, intensity, tflops)
        axes.set(xlabel="FLOPs for each byte moved", ylabel=f"TFLOP/s, of {rate(peak)}")
        logarithmic(axes.xaxis, rate)
    if not has_flops.all():
        axes, span = row_of_axes[-1], [moved[~has_flops].min() / 2, moved[~has_flops].max() * 2]
        axes.loglog(span, [bandwidth] * 2, color=INK, label=source)
        _points(axes, rows, ~has_flops, moved, gb_per_s)
        axes.set(xlabel="bytes moved", ylabel=f"GB/s, of {rate(bandwidth)}")
        axes.set_ylim(bottom=min(gb_per_s[~has_flops].min() / 1.5, bandwidth / 10))
        logarithmic(axes.xaxis, _bytes, sparse=True)
    for axes in row_of_axes:
        logarithmic(axes.yaxis, rate)
        axes.grid()
    axes.figure.suptitle(short(title, 90), x=0.01, ha="left", fontsize=11, fontweight="bold")
    legend(axes, 4, last=[source])
    return axes


def _points(
    axes: Axes, rows: Sequence[Measurement], shown: NDArray, x: NDArray, y: NDArray
) -> None:
    kinds = np.array([_KINDS.get(row.shape.kind, "other ops") for row in rows])
    directions = np.array([row.key.direction for row in rows])
    for kind, colour in zip((*dict.fromkeys(_KINDS.values()), "other ops"), _DARK, strict=False):
        for direction, marker in (("forward", "o"), ("backward", "^")):
            if (chosen := shown & (kinds == kind) & (directions == direction)).any():
                name = f"{kind}, {direction}"
                axes.plot(x[chosen], y[chosen], marker, color=colour, alpha=0.7, label=name)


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
    [axes] = panels([title], 3.7)
    drawn = dict(zip(curves, _DARK, strict=False))
    for name, colour in drawn.items():
        for direction, points in curves[name].items():
            style = "o-" if direction == "forward" else "^--"
            axes.loglog(*zip(*sorted(points), strict=True), style, color=colour, markersize=4)
        if name:  # a space first, or matplotlib would hide a name that begins with "_"
            axes.plot([], [], color=colour, linewidth=3, label=f" {short(name, 36)}")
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
