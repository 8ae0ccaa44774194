"""The report: the answer, its evidence and why it wins, then the details, then how to run it."""

import os
from collections.abc import Iterator
from pathlib import Path

from harness.report import answers_view, ops_view, per_op_view, plan_view
from harness.report.choice import described, in_order
from harness.report.files import Attachments, report_path, write_exports, write_file
from harness.report.meshes_view import meshes_table, table_notes, verdict
from harness.report.own_kernels_view import own_kernels_section
from harness.report.provenance import provenance
from harness.report.reproduce import reproduce
from harness.report.result import Planned, Result
from harness.report.summary import title
from harness.report.text import escape, fenced, markdown_table

_MOST_BARS = 24


def write_markdown(result: Result, out: str | os.PathLike[str] = "reports") -> Path:
    """Write the report, its pictures and its data into `out`. Returns the report's path.

    This starts no search: a section that needs an `Explanation` is left out if there is none.
    """
    files = Attachments(report_path(result.spec, out))
    body = _meshes_sections(result, files) if result.meshes else _sections(result, files)
    blocks = [f"# {escape(title(result))}", *body, *reproduce(result, files)]
    write_exports(result, out)
    for path, content in files.contents.items():
        write_file(path, content)
    return write_file(files.report, "\n\n".join(blocks) + "\n")


def _sections(result: Result, files: Attachments) -> Iterator[str]:
    if planned := result.planned:
        yield from _plan_sections(result, planned, files)
        yield "## Ops"
        yield from ops_view.roofline(result, files)
        yield from ops_view.estimated_ops(result, planned)
    if result.points:
        yield from ops_view.sweeps(result, files)
    if not planned:
        yield from ops_view.roofline(result, files)
    yield from _appendices(result)


def _appendices(result: Result) -> Iterator[str]:
    yield from provenance(result)
    if result.planned:
        yield from answers_view.launch(result, result.planned)


def _plan_sections(result: Result, planned: Planned, files: Attachments) -> Iterator[str]:
    yield from plan_view.recommendation(result, planned)
    yield from answers_view.advice(planned)
    yield from plan_view.evidence(result, planned)
    yield from answers_view.alternatives(planned)
    yield from plan_view.runners_up(planned)
    yield from own_kernels_section(planned.own_kernels, planned.best)
    yield from plan_view.step_time(planned, files)
    yield from plan_view.schedule(result, planned.best, files)
    yield from plan_view.memory(planned.best, planned, files)
    yield from answers_view.frontier(planned, files)
    yield from per_op_view.section(planned.ranking, planned.best)


def _meshes_sections(result: Result, files: Attachments) -> Iterator[str]:
    """Several meshes side by side, and then the own sections of those that are described."""
    from harness.report.plots.plans import meshes_plot

    planned = [mesh for mesh in in_order(result) if mesh.planned]
    yield "## Meshes compared"
    answer, *more = map(escape, verdict(result))
    yield from (f"**{answer}**", *more, markdown_table(*meshes_table(result)))
    yield from map(escape, table_notes(result))
    yield files.picture("The meshes side by side", "meshes", meshes_plot(planned[:_MOST_BARS]))
    for mesh in described(result):
        yield f"## {escape(title(mesh))}"
        if mesh.planned:
            blocks = (
                *_plan_sections(mesh, mesh.planned, files.of_mesh(mesh.spec)),
                *_appendices(mesh),
            )
            # The mesh's sections go one level down, under its title.
            yield from (f"#{block}" if block.startswith("## ") else block for block in blocks)
        else:
            yield from ("It has no plan:", fenced(mesh.failure or ""))
    if planned[0].points:
        yield from ops_view.sweeps(planned[0], files)
