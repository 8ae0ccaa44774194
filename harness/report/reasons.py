"""The answers to the questions that follow a plan, in words."""

from collections.abc import Iterator
from math import gcd

from harness.report.result import Planned
from harness.report.tables import label, memory_parts, time_parts, varying
from harness.report.text import duration, percent, size
from harness.search.answers.alternatives import Alternative, differences_s
from harness.search.answers.batch import nearby_batches
from harness.search.answers.export import Export
from harness.simulate.plan import Plan

_MOST_PARTS = 3


def outcome(alternative: Alternative, planned: Planned) -> str:
    """How an alternative compares with the winner, as a sentence that follows its name."""
    best, plan, limit = planned.best, alternative.plan, planned.ranking.limit_bytes
    if not plan:
        return f"cannot run: {alternative.refusal}"
    if plan.layout == best.layout:
        return "is the winner."
    if not alternative.fits:
        parts = sorted(memory_parts(plan.memory).items(), key=lambda each: -each[1])
        largest = ", ".join(f"{part} {size(n)}" for part, n in parts[:_MOST_PARTS])
        return (
            f"does not fit. Its smallest form ({plan.layout}) needs {size(plan.memory.total)}, "
            f"or {size(plan.memory.total - limit)} over the limit of {size(limit)}: {largest}."
        )
    keys, gap = varying([best, plan]), plan.step_s / best.step_s - 1
    form = f"({label(plan, keys) if keys else 'with other layers in its stages'})"
    if abs(gap) < 5e-4:
        return f"{form} is as fast, and needs {size(plan.memory.total)}."
    verdict = f"{percent(gap)} slower" if gap > 0 else f"{percent(-gap)} less"
    outside = " The spec's [plan] rules it out." * (gap < 0)
    return f"{form} takes {duration(plan.step_s)}, {verdict}: {_causes(plan, best)}.{outside}"


def _causes(plan: Plan, best: Plan) -> str:
    gaps = differences_s(time_parts(plan), time_parts(best))
    least = max(map(abs, gaps.values())) / 20
    shown = sorted([*gaps.items()][: _MOST_PARTS + 1], key=lambda each: -each[1])
    return ", ".join(
        f"{part} {'+' if s > 0 else '−'}{duration(abs(s))}" for part, s in shown if abs(s) > least
    )


def batch_advice(planned: Planned) -> Iterator[str]:
    for batch, plan in planned.explanation.better_batches if planned.explanation else ():
        gain = plan.tokens_per_s / planned.best.tokens_per_s
        faster = f"{gain:.1f} times as fast" if gain >= 2 else f"{percent(gain - 1)} faster"
        yield (
            f"A global batch of {batch:,}, in place of {planned.graph.batch:,}, would "
            f"train {faster}: {plan.layout}."
        )


def batch_hint(planned: Planned) -> Iterator[str]:
    """From divisibility alone, for when nothing is planned again."""
    batch, devices = planned.graph.batch, planned.cost_model.cluster.devices
    most = gcd(batch, devices)
    for other in nearby_batches(planned.graph, devices)[-1:]:
        if planned.best.layout.dp == most:
            yield (
                f"A global batch of {batch:,} holds dp to {most:,}, and {other:,} would allow "
                f"{gcd(other, devices):,}. --explain plans the batches nearby."
            )


def launch_lines(export: Export, best: Plan) -> Iterator[str]:
    """What a reader should know before using the config."""
    name, plan = export.trainer.NAME, export.plan
    figures = f"{duration(plan.step_s)} a step and {plan.peak_gib:,.1f} GiB a device"
    if export.refused:
        yield f"{name} cannot run the winner: {'; '.join(export.refused)}."
        yield f"This is the fastest layout that it can run, at {figures}: {plan.layout}."
    elif (plan.step_s, plan.peak_gib) != (best.step_s, best.peak_gib):
        yield (
            f"With the kernels and precisions of {name}, the winner takes {figures}. To search "
            f'under those, set train.framework = "{export.framework}".'
        )
