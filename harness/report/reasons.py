"""Sentences that explain a plan: why an alternative loses, a better batch, a launch config."""

from collections import Counter
from collections.abc import Iterator
from math import gcd

from harness.report.result import Planned
from harness.report.tables import label, memory_parts, time_parts, varying
from harness.report.text import duration, percent, size
from harness.search.answers.alternatives import Alternative, differences_s
from harness.search.answers.batch import nearby_batches
from harness.search.answers.export import Export
from harness.search.ties import complications
from harness.simulate.plan import Plan

_MOST_PARTS = 3


def rivals(planned: Planned) -> list[Alternative]:
    """The explanation's alternatives, but for the runner-up if that is what is recommended."""
    found = planned.explanation.alternatives if planned.explanation else ()
    return [rival for rival in found if rival.plan is not planned.best]


def outcome(alternative: Alternative, planned: Planned) -> str:
    """How an alternative compares with the winner, as a sentence that follows its name."""
    best, plan, limit = planned.best, alternative.plan, planned.ranking.limit_bytes
    if not plan:
        return f"cannot run: {alternative.refusal}"
    if plan.layout == best.layout:
        return "is the recommended plan." if planned.place(best) else "is the winner."
    if not alternative.fits:
        parts = Counter(memory_parts(plan.memory)).most_common(_MOST_PARTS)
        largest = ", ".join(f"{part} {size(nbytes)}" for part, nbytes in parts)
        return (
            f"does not fit. Its smallest form ({plan.layout}) needs {size(plan.memory.total)}, "
            f"or {size(plan.memory.total - limit)} over the limit of {size(limit)}: {largest}."
        )
    headers, gap = varying([best, plan]), plan.step_s / best.step_s - 1
    form = label(plan, headers) if headers else "with other layers in its stages"
    is_ranked = any(plan.layout == ranked.layout for ranked in planned.ranking.plans)
    form = f"(#{planned.place(plan) + 1}: {form})" if is_ranked else f"({form})"
    if abs(gap) < 5e-4:
        return f"{form} is as fast, and needs {size(plan.memory.total)}."
    verdict = f"{percent(gap)} slower" if gap > 0 else f"{percent(-gap)} less time"
    remark = ""
    if any(plan.layout == tied.layout for tied in planned.tied):
        remark = " That is a tie."
    elif plan.step_s < planned.ranking.plans[0].step_s:
        remark = " The spec's [plan] rules it out."
    elif gap < 0:
        remark = " It is no faster than plan #1."
    step = duration(plan.step_s, best.step_s)
    return f"{form} takes {step}, {verdict}: {_causes(plan, best)}.{remark}"


def tie_sentence(planned: Planned) -> str:
    """Which plans tie and, if the recommended one is not the first, why not."""
    best, first = planned.best, planned.ranking.plans[0]
    *places, last = (f"#{planned.place(plan) + 1}" for plan in planned.tied)
    tie = f"Plans {', '.join(places)} and {last} tie, as the estimate cannot tell them apart"
    if best is first:
        return f"{tie}."
    needed, own = complications(first), complications(best)
    if len(own) < len(needed):
        *others, spared = (name for name in needed if name not in own)
        spared = f"{', '.join(others)} and {spared}" if others else spared
        reason = f"it is simpler: it does without {spared}"
    else:
        reason = f"it leaves {size(first.memory.total - best.memory.total)} more free"
    gap = best.step_s / first.step_s - 1
    cost = f", though {percent(gap)} slower" if gap >= 5e-4 else ""
    return f"{tie}. #{planned.place(best) + 1} is recommended over #1{cost}, because {reason}."


def _causes(plan: Plan, best: Plan) -> str:
    """The parts of a step that differ most from the winner's. Those that decide it come first."""
    gaps_s = differences_s(time_parts(plan), time_parts(best))
    negligible_s = max(map(abs, gaps_s.values())) / 20
    is_slower = plan.step_s > best.step_s
    largest = sorted(list(gaps_s)[: _MOST_PARTS + 1], key=gaps_s.__getitem__, reverse=is_slower)
    return ", ".join(
        f"{part} {'+' if gaps_s[part] > 0 else '−'}{duration(abs(gaps_s[part]))}"
        for part in largest
        if abs(gaps_s[part]) > negligible_s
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
    """Suggest a global batch from divisibility alone, when no other batch has been planned."""
    batch, devices = planned.graph.batch, planned.cost_model.cluster.devices
    largest_dp = gcd(batch, devices)
    for other in nearby_batches(planned.graph, devices)[-1:]:
        if planned.best.layout.dp == largest_dp:
            yield (
                f"A global batch of {batch:,} holds dp to {largest_dp:,}, and {other:,} would "
                f"allow {gcd(other, devices):,}. --explain plans the batches nearby."
            )


def launch_lines(export: Export, best: Plan) -> Iterator[str]:
    """Warn if an exported config is not the winner's, or if its trainer changes the figures."""
    name, plan = export.trainer.NAME, export.plan
    figures = f"{duration(plan.step_s)} a step and {plan.peak_gib:,.1f} GiB a device"
    if export.refused:
        yield f"{name} cannot run the winner: {'; '.join(export.refused)}."
        yield f"This is the fastest layout that it can run, at {figures}: {plan.layout}."
        if plan.step_s < best.step_s:
            yield f"With its own kernels and precisions it beats the winner: {_causes(plan, best)}."
    elif (plan.step_s, plan.peak_gib) != (best.step_s, best.peak_gib):
        causes = f" ({_causes(plan, best)})" if plan.step_s != best.step_s else ""
        yield (
            f"With the kernels and precisions of {name}, the winner takes {figures}{causes}. To "
            f'search under those, set train.framework = "{export.framework}".'
        )
