"""The report's sections on a plan: the answer, and where its time and memory go."""

from collections.abc import Iterator

from harness.report.files import Attachments
from harness.report.result import Planned, Result
from harness.report.summary import (
    confidence,
    headline,
    sources,
    title,
    training_cost_line,
    unnamed_settings,
)
from harness.report.tables import label, memory_parts, ranking_table, time_parts, varying
from harness.report.text import duration, escape, markdown_table, percent, rate, size
from harness.report.trace import chrome_trace, whole_step
from harness.simulate.plan import Plan
from harness.spec.schema import TrainSpec

_MOST_BARS, _MOST_REASONS = 5, 60
_ROUTINGS = {
    "real": (
        "A real router loads some experts more than others. On a GPU the estimate allows for the "
        "usual imbalance, and `train.expert_imbalance` sets the busiest rank's load instead."
    ),
    "balanced": "Routing is balanced by force, as in a benchmark. Real training is slower.",
    "capacity": "Each expert is padded to the mean load, and the tokens over that are dropped.",
}


def recommendation(result: Result, planned: Planned) -> Iterator[str]:
    best, graph = planned.best, planned.graph
    yield "## Recommended layout"
    yield f"**{escape(best.layout)}**: {headline(best)}."
    yield from map(escape, confidence(result, planned))
    if cost := training_cost_line(result):
        yield f"**{escape(cost)}**, without start-up, checkpoints or failures."
    trained = (
        f", {graph.trainable_params:,} trained" if graph.trainable_params < graph.params else ""
    )
    batch = f"{graph.batch:,} × {graph.seq:,} tokens" if graph.seq > 1 else f"{graph.batch:,}"
    rows = [
        ("throughput", f"{rate(best.tokens_per_s)} {'tokens' if graph.seq > 1 else 'samples'}/s"),
        ("MFU", percent(best.mfu)),
        ("parameters", f"{graph.params:,}{trained}"),
        ("global batch", batch),
        ("micro-batches a step", f"{best.layout.micro_batches(graph):,}"),
        *unnamed_settings(best),
        *((key, str(value).lower()) for key, value in planned.settings.items()),
        ("sources of the estimate", sources(best)),
    ]
    yield markdown_table(("", "prediction"), rows)
    if graph.experts:
        yield _imbalance(result.spec.train, best.layout.ep)
    if graph.placed and not best.layout.sharded:
        yield "The spec places its own tensors, and this layout was estimated as it is written."
    if not planned.sets:
        yield (
            f"The cost table has no measurements of {escape(result.device)}. To measure the ops "
            "under your own software, use `harness run` on a machine with one such device."
        )


def _imbalance(train: TrainSpec, ep: int) -> str:
    if (ratio := train.expert_imbalance) == 1:
        return _ROUTINGS[train.routing]
    cap = f" With ep {ep}, no rank can take more than {ep} times the mean." if ep < ratio else ""
    return (
        f"The busiest expert-parallel rank is assumed to take {ratio:g} times the mean load "
        f"(`train.expert_imbalance`), which sets the experts' time and memory.{cap}"
    )


def runners_up(planned: Planned) -> Iterator[str]:
    ranking = planned.ranking
    yield "## Runners-up"
    yield (
        f"The fastest that fit, of {ranking.searched:,} layouts. A setting that is not shown is "
        "the winner's."
    )
    yield markdown_table(*ranking_table(planned))
    if ranking.excluded:
        reasons = [(reason,) for reason in ranking.excluded[:_MOST_REASONS]]
        yield markdown_table(("some layouts were excluded because",), reasons)


def step_time(planned: Planned, files: Attachments) -> Iterator[str]:
    from harness.report.plots.plans import time_plot

    best, plans = planned.best, list(planned.ranking.plans[:_MOST_BARS])
    if planned.place(best) >= _MOST_BARS:
        plans[-1] = best
    headers = varying(plans)
    bars = {
        f"#{planned.place(plan) + 1} {label(plan, headers) if headers else ''}": plan
        for plan in plans
    }
    yield "## Where the time goes"
    yield "One step on the busiest stage. Communication counts only where compute does not hide it."
    yield files.picture("The parts of a step", "time", time_plot(bars))
    parts = [
        *((part, time_s) for part, time_s in time_parts(best).items() if time_s),
        ("step", best.step_s),
    ]
    rows = ((part, duration(time_s), percent(time_s / best.step_s)) for part, time_s in parts)
    yield markdown_table(("part", "time", "share"), rows)


def schedule(result: Result, best: Plan, files: Attachments) -> Iterator[str]:
    from harness.report.plots.plans import timeline_plot

    spans = whole_step(best)
    yield files.picture("The simulated step", "timeline", timeline_plot(best, spans))
    trace = files.link("this trace", "trace.json", chrome_trace(title(result), spans))
    pale = "Paler spans are a stage's later chunks. " if best.layout.vpp > 1 else ""
    yield f"{pale}To zoom in, open {trace} in [Perfetto](https://ui.perfetto.dev)."


def memory(best: Plan, planned: Planned, files: Attachments) -> Iterator[str]:
    from harness.report.plots.plans import memory_plot

    capacity, limit = planned.cost_model.cluster.device.memory_bytes, planned.ranking.limit_bytes
    peak = best.memory
    yield "## Where the memory goes"
    yield (
        f"At its peak, the fullest device has {size(peak.allocated)} allocated and "
        f"{size(peak.total)} reserved, of {size(capacity)}. A layout may fill {size(limit)}, which "
        f"leaves a headroom of {percent(1 - limit / capacity)}."
    )
    yield files.picture("Memory by stage", "memory", memory_plot(best, limit, capacity))
    parts = [
        *((part, nbytes) for part, nbytes in memory_parts(peak).items() if nbytes),
        ("peak", peak.total),
    ]
    rows = ((part, size(nbytes), percent(nbytes / peak.total)) for part, nbytes in parts)
    yield markdown_table(("part", "memory", "share"), rows)
