"""The report's sections that explain a plan: launch config, alternatives and frontier."""

from collections.abc import Iterator

from harness.report.files import Attachments
from harness.report.reasons import batch_advice, launch_lines, outcome
from harness.report.result import Planned, Result
from harness.report.tables import frontier_table
from harness.report.text import escape, fenced, markdown_table, size


def launch(result: Result, planned: Planned) -> Iterator[str]:
    if not (export := planned.explanation and planned.explanation.launch):
        return
    yield f"## Launch config for {export.trainer.NAME}"
    yield from map(escape, launch_lines(export, planned.best))
    yield fenced(export.text, export.trainer.LANGUAGE, f"{result.spec.name} {result.device}")
    if export.trainer.LANGUAGE == "json":  # other languages hold the notes as comments
        yield "\n".join(f"- {escape(note)}" for note in export.notes)
    yield "`--export megatron`, `torchtitan` or `deepspeed` writes that trainer's config to a file."


def advice(planned: Planned) -> Iterator[str]:
    return (f"> {escape(line)}" for line in batch_advice(planned))


def alternatives(planned: Planned) -> Iterator[str]:
    usual = planned.explanation.alternatives if planned.explanation else ()
    if shown := (*planned.asked, *usual):
        yield "## Why it wins"
        yield "\n".join(
            f"- **{escape(alternative.name)}** {escape(outcome(alternative, planned))}"
            for alternative in shown
        )


def frontier(planned: Planned, files: Attachments) -> Iterator[str]:
    from harness.report.plots.plans import frontier_plot

    plans = planned.explanation.frontier if planned.explanation else ()
    best, limit = planned.ranking.plans[0], planned.ranking.limit_bytes
    if len(plans) > 1:
        yield "## Time against memory"
        caption = "No layout is both faster and smaller than any of these."
        if plans[-1].memory.total > limit:
            caption += f" The last is over the limit of {size(limit)}."
        yield caption
        yield files.picture("The frontier", "frontier", frontier_plot(plans, best, limit))
        yield markdown_table(*frontier_table(plans, best))
