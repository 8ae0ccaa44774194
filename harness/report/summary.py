"""The few lines that the terminal gets."""

from collections.abc import Iterator
from pathlib import Path

from harness.costs.calibration import Measured
from harness.report.caveats import caveats, main_assumptions, model_notes
from harness.report.choice import described
from harness.report.figures import (
    device_rates,
    headline,
    mfu_text,
    sources,
    time_shares,
    training_cost_line,
    unnamed_settings,
)
from harness.report.files import export_files, export_path
from harness.report.meshes_view import meshes_table, table_notes, verdict
from harness.report.own_kernels_view import own_kernel_lines
from harness.report.reasons import (
    batch_advice,
    batch_hint,
    launch_lines,
    outcome,
    rivals,
    tie_sentence,
)
from harness.report.result import Planned, Result
from harness.report.tables import frontier_table, ranking_table, sweeps_table
from harness.report.text import plain_table, printable
from harness.simulate.track_record import track_record_sentence

_TABLE_LINES = 40


def summary(
    result: Result,
    report: Path | None,
    out: Path | None = None,
    explain: bool = False,
    with_config: bool = True,
) -> str:
    """What `plan`, `run` and `calibrate` print. `out` is the folder of any exported config.

    `explain` prints all of the result's explanation. Its better batches are printed in any case.
    `with_config` prints an exported config's text, after every mesh's answer.
    """
    blocks = [list(_comparison(result))] if result.meshes else []
    for mesh in described(result):
        answers = _answers(mesh.planned, explain) if mesh.planned else ()
        blocks.append([*_lines(mesh), *map(printable, answers)])
    blocks += (list(_export(mesh, out, with_config)) for mesh in described(result))
    blocks.append([f"Report: {printable(report)}"] if report else [])
    return "\n\n".join("\n".join(lines).rstrip("\n") for lines in blocks if lines)


def _comparison(result: Result) -> Iterator[str]:
    """The answer, then the meshes in one table."""
    headers, rows = meshes_table(result)
    yield from map(printable, verdict(result))
    yield from ("", plain_table(headers, rows[:_TABLE_LINES]))
    if len(rows) > _TABLE_LINES:
        yield f"{len(rows) - _TABLE_LINES:,} more meshes are in --json, and in any report."
    yield from table_notes(result)


def _answers(planned: Planned, explain: bool) -> Iterator[str]:
    explanation = planned.explanation if explain else None
    for alternative in (*planned.asked, *(rivals(planned) if explain else ())):
        yield f"{alternative.name} {outcome(alternative, planned)}"
    yield from batch_advice(planned) if planned.explanation else batch_hint(planned)
    if explanation and len(explanation.frontier) > 1:
        yield from ("", "Time against memory:")
        yield from plain_table(
            *frontier_table(explanation.frontier, planned.ranking.plans[0])
        ).splitlines()


def _export(result: Result, out: Path | None, with_config: bool) -> Iterator[str]:
    if not ((planned := result.planned) and (export := planned.export)):
        return
    yield from map(printable, launch_lines(export, planned.best))
    if with_config:
        yield export.text
    if export.trainer.LANGUAGE == "json" or not with_config:  # or else they are its comments
        yield from map(printable, export.notes)
    if out:
        yield f"Config for {export.trainer.NAME}: {printable(export_path(result, out))}"
        yield from (f"  and {printable(path)}" for path in export_files(result, out))


def _lines(result: Result) -> Iterator[str]:
    if result.failure:
        yield printable(title(result))
        yield from map(printable, result.failure.splitlines())
    if result.planned:
        yield from _plan_lines(result, result.planned)
    headers, rows = sweeps_table(result)
    if rows:
        yield from (plain_table(headers, rows[:_TABLE_LINES]), "")
    if len(rows) > _TABLE_LINES:
        yield f"{len(rows) - _TABLE_LINES:,} more rows are in --json, and in any report."
    if result.measured:
        yield counts(result.measured)


def _plan_lines(result: Result, planned: Planned) -> Iterator[str]:
    yield from (printable(title(result)), f"Recommended: {planned.best.layout}")
    yield from (f"  {printable(line)}" for line in _recommendation(result, planned))
    yield from ("", plain_table(*ranking_table(planned)), "")
    yield from map(printable, own_kernel_lines(planned.own_kernels, planned.best))
    yield from map(printable, model_notes(result, planned))
    for index, line in enumerate(main_assumptions(planned)):
        yield printable(f"{'' if index else 'Assumed:':8} {line}")


def _recommendation(result: Result, planned: Planned) -> Iterator[str]:
    best = planned.best
    yield f"{headline(best)}; {sources(best)}"
    yield f"{device_rates(best)}; MFU {mfu_text(best)}"
    if cost := training_cost_line(result):
        yield cost
    yield f"time: {time_shares(best)}"
    yield from (f"{name}: {value}" for name, value in unnamed_settings(best))
    if planned.tied:
        yield tie_sentence(planned)
    yield track_record_sentence(result.spec, planned.graph, planned.cost_model.cluster.device)
    yield from caveats(result, planned)


def title(result: Result) -> str:
    mesh = result.spec.mesh
    if not (result.planned or result.failure):
        return result.spec.name
    where = f"{mesh.devices:,} × {result.device}"
    return f"{result.spec.name} on " + (f"{mesh.name} ({where})" if mesh.name else where)


def counts(measured: Measured) -> str:
    """A sentence that counts the measurements that were new, reused, skipped and failed."""
    if measured.machine.dry:
        return (
            f"Ran on a dry {measured.device}, which times nothing: {measured.dry} ran, "
            f"{measured.skipped} skipped, {measured.failed} failed."
        )
    fitted = sum(row.status == "fitted" for row in measured.rows)
    return (
        f"Measured on {measured.device} in {measured.seconds:.0f} s: {measured.new} new, "
        f"{measured.reused} reused, {measured.skipped} skipped, {measured.failed} failed"
        + (f"; {fitted} of the times are extrapolated from smaller sizes." if fitted else ".")
    )
