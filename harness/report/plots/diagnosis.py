"""A run's observed step, beside the predicted one and the best."""

from matplotlib.axes import Axes

from harness.diagnose.diagnosis import Diagnosis
from harness.diagnose.findings import planned_breakdown, typical
from harness.report.plots.canvas import legend, panels, png, stack
from harness.report.text import duration, time_unit
from harness.traces.breakdown import Breakdown

_UNTRACED = "not traced"
_PARTS = (
    "compute",
    "exposed communication",
    "waiting for other ranks",
    "data loader",
    "idle device",
)


def steps_of(found: Diagnosis) -> dict[str, dict[str, float]]:
    """The seconds in each part of each step that is known."""

    def named(parts: Breakdown) -> dict[str, float]:
        return dict(zip(_PARTS, parts, strict=False))

    steps, ranks, step_s = {}, found.ranks, found.observed.step_s
    if step_s and not (ranks and step_s == typical(ranks).timeline.step_s):
        steps["observed"] = dict.fromkeys(_PARTS, 0.0) | {_UNTRACED: step_s}
    if ranks:
        steps["observed, in the trace"] = named(typical(ranks).parts)
    for label, plan in (("predicted for this layout", found.predicted), ("best", found.best)):
        if plan:
            steps[label] = named(planned_breakdown(plan))
    return steps


@png
def steps_plot(steps: dict[str, dict[str, float]]) -> Axes:
    totals_s = [sum(parts.values()) for parts in steps.values()]
    unit, unit_s = time_unit(max(totals_s))
    [axes] = panels(["A step, as observed and as predicted"], 1.5 + 0.4 * len(steps))
    rows = [{part: time_s / unit_s for part, time_s in parts.items()} for parts in steps.values()]
    stack(axes, rows, grey=_UNTRACED)
    axes.set_yticks(range(len(steps)), list(steps))
    for row, total_s in enumerate(totals_s):
        axes.text(total_s / unit_s, row, f" {duration(total_s)}", va="center")
    axes.set(xlim=(0, max(totals_s) / unit_s * 1.12), xlabel=f"time ({unit})")
    legend(axes, 6)
    return axes
