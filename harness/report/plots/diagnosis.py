"""A run's observed step, beside the predicted one and the best."""

from matplotlib.axes import Axes

from harness.diagnose.diagnosis import Diagnosis
from harness.diagnose.findings import last_to_arrive, planned_breakdown, typical
from harness.report.plots.canvas import INK, legend, panels, png, short, stack
from harness.report.text import duration, time_unit
from harness.traces.breakdown import Breakdown

_UNTRACED = "not traced"
_PARTS = {
    "communication": "exposed communication",
    "waiting": "waiting for other ranks",
    "loader": "data loader",
    "idle": "idle device",
}
_PLANS = ("predicted for this layout", "best")


def steps_of(found: Diagnosis) -> dict[str, dict[str, float]]:
    """The seconds in each part of each step that is known. A trace cannot tell recompute apart."""

    def named(parts: Breakdown, recompute_s: float = 0) -> dict[str, float]:
        compute = {"compute": parts.compute - recompute_s, "recompute": recompute_s}
        return compute | {name: parts.parts_s[part] for part, name in _PARTS.items()}

    steps, ranks, step_s = {}, found.ranks, found.observed.step_s
    if step_s and not (ranks and step_s == typical(ranks).timeline.step_s):
        steps["observed"] = named(Breakdown(0, 0, 0, 0, 0)) | {_UNTRACED: step_s}
    for rank in (typical(ranks), last_to_arrive(ranks)) if ranks else ():
        steps[f"traced on {short(rank.name, 24)}"] = named(rank.parts)
    for label, plan in zip(_PLANS, (found.predicted, found.best), strict=True):
        if plan:
            steps[label] = named(planned_breakdown(plan), plan.parts_s["recompute"])
    return steps


@png
def steps_plot(steps: dict[str, dict[str, float]], found: Diagnosis) -> Axes:
    """A plan's bar has its range as a line."""
    plans = dict(zip(_PLANS, (found.predicted, found.best), strict=True))
    totals_s = {label: sum(parts.values()) for label, parts in steps.items()}
    ranges_s = {label: plan.step_s_range for label, plan in plans.items() if plan}
    longest_s = max(*totals_s.values(), *(high for _, high in ranges_s.values()), 1e-9)
    unit, unit_s = time_unit(longest_s)
    [axes] = panels(["Where a step's time goes"], 1.6 + 0.4 * len(steps))
    rows = [{part: time_s / unit_s for part, time_s in parts.items()} for parts in steps.values()]
    stack(axes, rows, grey=_UNTRACED)
    labels = [f"{label}: {duration(total_s)}" for label, total_s in totals_s.items()]
    axes.set_yticks(range(len(steps)), labels)
    for row, label in enumerate(steps):
        if label in ranges_s:
            ends = [end_s / unit_s for end_s in ranges_s[label]]
            axes.plot(ends, [row, row], "|-", color=INK, linewidth=1, label="90 % range")
    axes.set(xlim=(0, longest_s / unit_s * 1.02), xlabel=f"time ({unit})")
    legend(axes, 4, last=("90 % range",))
    return axes
