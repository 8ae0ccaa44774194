"""The report's sections on a plan: the answer, and where its time and memory go."""

from collections.abc import Iterator

from harness.graph.fusion.names import without_hashes
from harness.report.caveats import caveats, main_assumptions, model_notes
from harness.report.figures import (
    device_rates,
    headline,
    mfu_text,
    sources,
    tokens_rate,
    training_cost_line,
    unnamed_settings,
)
from harness.report.files import Attachments
from harness.report.reasons import tie_sentence
from harness.report.result import Planned, Result
from harness.report.summary import title
from harness.report.tables import label, memory_parts, ranking_table, time_parts, varying
from harness.report.text import (
    bullets,
    duration,
    escape,
    folded,
    markdown_table,
    percent,
    rate,
    size,
)
from harness.report.trace import chrome_trace, whole_step
from harness.simulate.plan import Plan
from harness.simulate.track_record import track_record_sentence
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
    best, graph, train = planned.best, planned.graph, result.spec.train
    yield "## Recommended layout"
    yield f"**{escape(best.layout)}**: {headline(best)}."
    if cost := training_cost_line(result):
        yield f"**{escape(cost)}**, without start-up, checkpoints or failures."
    if planned.tied:
        yield escape(tie_sentence(planned))
    for line in (*caveats(result, planned), *model_notes(result, planned)):
        yield f"> {escape(line)}"
    trained = (
        f", of which {graph.trainable_params:,} are trained"
        if graph.trainable_params < graph.params
        else ""
    )
    batch = f"{graph.batch:,} × {graph.seq:,} tokens" if graph.seq > 1 else f"{graph.batch:,}"
    rows = [
        ("throughput", f"{device_rates(best)}; {tokens_rate(best, best.tokens_per_s)} in all"),
        ("MFU", mfu_text(best)),
        ("parameters", f"{graph.params:,}{trained}"),
        ("global batch", batch),
        ("micro-batches a step", f"{best.layout.micro_batches(graph):,}"),
        *unnamed_settings(best),
        ("trainer", "none named" if train.framework == "other" else train.framework),
        *((key, str(value).lower()) for key, value in planned.settings.items()),
    ]
    yield markdown_table(("", "this plan"), rows)
    yield _mfu_convention(planned, train.dtype)


def _mfu_convention(planned: Planned, dtype: str) -> str:
    peak = f"{rate(planned.cost_model.peak_tflops(dtype))} TFLOP/s"
    if planned.cost_model.cluster.device.nominal:
        peak += ", which stands in for the peak of a device with no datasheet"
    else:
        peak = f"the device's dense {'fp32' if dtype == 'fp32' else '16-bit'} peak of {peak}"
    unmasked = " and with attention unmasked" if planned.best.mfu_causal < planned.best.mfu else ""
    return (
        f"TFLOP/s count the model's forward and backward, without recompute{unmasked}. MFU is "
        f"their share of {peak}."
    )


def evidence(result: Result, planned: Planned) -> Iterator[str]:
    yield "The prediction rests on:"
    yield bullets(_evidence(result, planned))


def _evidence(result: Result, planned: Planned) -> Iterator[str]:
    best, graph, device = planned.best, planned.graph, planned.cost_model.cluster.device
    times = f"**Times.** The step is {sources(best)}."
    if best.provenance["fitted"]:
        times += " A fitted time is from a model of measured ops and collectives."
    if not planned.sets:
        times += (
            f" The cost table has no measurements of {escape(device.name)}: `harness run` takes "
            "them under your own software, on a machine with one such device."
        )
    yield times
    low, high = best.peak_gib_range
    is_close = high * 2**30 > device.memory_bytes
    check = " Its top would not fit, so try the job with `harness dry-run`." if is_close else ""
    yield (
        f"**Accuracy.** {escape(track_record_sentence(result.spec, graph, device))} The range of "
        f"the peak memory is {low:,.1f} to {high:,.1f} GiB.{check} docs/accuracy.md says how often "
        "the ranges have held."
    )
    if graph.experts:
        yield f"**Routing.** {_imbalance(result.spec.train, best.layout.ep)}"
    if graph.placed and not best.layout.sharded:
        yield "The spec places its own tensors, and this layout was estimated as it is written."
    if assumed := main_assumptions(planned):
        yield f"**Assumed:** {escape(', '.join(assumed))}."
    yield from map(escape, result.notes)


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
        reasons = [(without_hashes(reason),) for reason in ranking.excluded[:_MOST_REASONS]]
        yield folded("Why some layouts were excluded", markdown_table(("reason",), reasons))


def step_time(planned: Planned, files: Attachments) -> Iterator[str]:
    from harness.report.plots.plans import time_plot

    best, plans = planned.best, list(planned.ranking.plans[:_MOST_BARS])
    if planned.place(best) >= _MOST_BARS:
        plans[-1] = best
    headers = varying(plans)
    bars = {}
    for plan in plans:
        mark = " (recommended)" if plan is best and planned.place(best) else ""
        differences = f": {label(plan, headers)}" if headers else ""
        bars[f"#{planned.place(plan) + 1}{mark}{differences}"] = plan
    stage = " on the busiest stage" if any(plan.layout.pp > 1 for plan in plans) else ""
    yield "## Where the time goes"
    yield f"One step{stage}. Communication counts only where compute does not hide it."
    yield files.picture("The parts of a step", "time", time_plot(bars))
    parts = [
        *((part, time_s) for part, time_s in time_parts(best).items() if time_s),
        ("step", best.step_s),
    ]
    rows = ((part, duration(time_s), percent(time_s / best.step_s)) for part, time_s in parts)
    yield markdown_table(("part of the winner's step", "time", "share"), rows)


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
    yield files.picture("Peak memory", "memory", memory_plot(best, limit, capacity))
    parts = [
        *((part, nbytes) for part, nbytes in memory_parts(peak).items() if nbytes),
        ("peak", peak.total),
    ]
    rows = ((part, size(nbytes), percent(nbytes / peak.total)) for part, nbytes in parts)
    yield markdown_table(("part", "memory", "share"), rows)
