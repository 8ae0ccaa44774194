"""Pictures of ops: the roofline, and sweeps as curves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from harness.costs.device import Device
from harness.measure.record import Measurement
from harness.report.plots.canvas import COLOURS, INK, axes_of, legend, logarithmic, png, short
from harness.report.text import micros, rate

_KINDS = {"gemm": "matmuls", "attention": "attention"}
_DARK = [COLOURS[index] for index in (0, 4, 2, 6, 5, 10, 7, 8)]


@png
def roofline_plot(title: str, rows: Sequence[Measurement], device: Device) -> Axes:
    """Each row has a time, FLOPs and bytes. Without a datasheet, the roof is the best of them."""
    flops, moved, time_us = np.array([(r.flops, r.bytes, r.time_us) for r in rows], float).T
    intensity, tflops = flops / moved, flops / time_us / 1e6
    peak = device.fp32_tflops if all(row.dtype == "fp32" for row in rows) else device.tflops
    bandwidth, source = device.memory_gb_per_s, "datasheet"
    if device.nominal:
        peak, bandwidth, source = tflops.max(), (moved / time_us / 1e3).max(), "best measured"
    axes, ridge = axes_of(title, 3.7), peak * 1e3 / bandwidth
    roof = np.array([min(intensity.min(), ridge) / 2, ridge, max(intensity.max(), ridge) * 2])
    name = f"{source}: {rate(bandwidth)} GB/s, {rate(peak)} TFLOP/s"
    axes.loglog(roof, np.minimum(roof * bandwidth / 1e3, peak), color=INK, linewidth=1, label=name)
    kinds = np.array([_KINDS.get(row.shape.kind, "other ops") for row in rows])
    backward = np.array([row.key.direction == "backward" for row in rows])
    for kind, colour in zip((*_KINDS.values(), "other ops"), _DARK, strict=False):
        for way, marker in ((False, "o"), (True, "^")):
            if (chosen := (kinds == kind) & (backward == way)).any():
                name = f"{kind}, {'backward' if way else 'forward'}"
                points = intensity[chosen], tflops[chosen]
                axes.plot(*points, marker, color=colour, alpha=0.75, markersize=5.5, label=name)
    axes.set(xlabel="FLOPs for each byte moved", ylabel="TFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        logarithmic(axis, rate)
    axes.grid()
    legend(axes, 4)
    return axes


@png
def sweep_plot(rows: Sequence[Mapping[str, Any]], along: str) -> Axes:
    """Time against one name of the grid. The rows are one sweep's, as the JSON has them."""
    cases = [{**row["point"], "": row["impl"]} for row in rows]
    others = [k for k in cases[0] if k != along and len({repr(each[k]) for each in cases}) > 1]
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for row, case in zip(rows, cases, strict=True):
        name = ", ".join(f"{key}={case[key]}".lstrip("=") for key in others)
        curves[name][row["pass"]].append((case[along], row["time_us"]))
    some = f" (the first {len(_DARK)} of {len(curves):,} cases)" * (len(curves) > len(_DARK))
    axes = axes_of(f"{short(rows[0]['op'])}{some}", 3.6)
    for (name, passes), colour in zip(curves.items(), _DARK, strict=False):
        for way, points in passes.items():
            style = "o-" if way == "forward" else "^--"
            axes.loglog(*zip(*sorted(points), strict=True), style, color=colour, markersize=4)
        if name:  # a space first, or matplotlib would hide a name that begins with "_"
            axes.plot([], [], color=colour, linewidth=3, label=f" {short(name, 36)}")
    for way in dict.fromkeys(row["pass"] for row in rows):
        axes.plot([], [], "o-" if way == "forward" else "^--", color=INK, markersize=4, label=way)
    axes.set(xlabel=short(along), ylabel="time")
    logarithmic(axes.yaxis, micros)
    logarithmic(axes.xaxis, rate)
    if len(values := sorted({case[along] for case in cases})) <= 12:
        axes.set_xticks(values)
    axes.grid()
    legend(axes, 4)
    return axes
