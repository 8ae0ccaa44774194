"""The report's sections that explain a plan: launch config, alternatives and frontier."""

from collections.abc import Iterator

from harness.report.files import Attachments
from harness.report.reasons import batch_advice, launch_lines, outcome, rivals
from harness.report.result import Planned, Result
from harness.report.tables import frontier_table
from harness.report.text import bullets, escape, fenced, folded, markdown_table, size


def launch(result: Result, planned: Planned) -> Iterator[str]:
    if not (export := planned.explanation and planned.explanation.launch):
        return
    trainer = export.trainer
    yield f"## Launch config for {trainer.NAME}"
    yield from map(escape, launch_lines(export, planned.best))
    config = fenced(export.text, trainer.LANGUAGE, f"{result.spec.name} {result.device}")
    if trainer.LANGUAGE == "json":  # other languages hold the notes as comments
        config += "\n\n" + bullets(map(escape, export.notes))
    yield folded("The config", config)
    yield f"`--export {export.framework}` writes it to a file."


def advice(planned: Planned) -> Iterator[str]:
    return (f"> {escape(line)}" for line in batch_advice(planned))


def alternatives(planned: Planned) -> Iterator[str]:
    if shown := (*planned.asked, *rivals(planned)):
        yield "## Why it wins"
        yield "Each alternative is at its best, and is described by what differs from the winner."
        yield bullets(
            f"**{escape(alternative.name)}** {escape(outcome(alternative, planned))}"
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
