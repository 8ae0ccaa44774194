"""The few lines that the terminal gets, and the sentences that the report shares with it."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from harness.costs.calibration import Measured
from harness.layout.layout import Layout
from harness.report.files import export_path
from harness.report.reasons import batch_advice, batch_hint, launch_lines, outcome
from harness.report.result import Planned, Result
from harness.report.tables import frontier_table, meshes_table, plans_table, ranged, sweeps_table
from harness.report.text import amount, days, dollars, duration, percent, plain_table, printable
from harness.simulate.plan import Plan

_SWEEP_LINES = 40


def summary(
    result: Result, report: Path | None, out: Path | None = None, explain: bool = False
) -> str:
    """What `plan`, `run` and `calibrate` print. `out` is the folder of any exported config.

    `explain` prints all of the result's explanation. Its better batches are printed in any case.
    """
    lines: list[str] = []
    for each in result.meshes or (result,):
        lines += _lines(each)
        if each.planned:
            lines += map(printable, _answers(each.planned, explain))
            lines += _export(each, each.planned, out)
        lines += [""] * bool(result.meshes)
    if result.meshes:
        lines += [plain_table(*meshes_table(result)), "", printable(verdict(result))]
    return "\n".join([*lines, *([f"Report: {printable(report)}"] if report else [])])


def _answers(planned: Planned, explain: bool) -> Iterator[str]:
    explanation = planned.explanation if explain else None
    for alternative in (*planned.asked, *(explanation.alternatives if explanation else ())):
        yield f"{alternative.name} {outcome(alternative, planned)}"
    yield from batch_advice(planned) if planned.explanation else batch_hint(planned)
    if explanation and len(explanation.frontier) > 1:
        yield from ("", "Time against memory:")
        yield from plain_table(*frontier_table(explanation.frontier, planned.best)).splitlines()


def _export(result: Result, planned: Planned, out: Path | None) -> Iterator[str]:
    if export := planned.export:
        yield from ("", *map(printable, launch_lines(export, result.plans[0])), export.text)
        if export.trainer.LANGUAGE == "json":  # the others hold their notes as comments
            yield from map(printable, export.notes)
        if out:
            yield f"Config for {export.trainer.NAME}: {printable(export_path(result, out))}"


def _lines(result: Result) -> Iterator[str]:
    if result.failure:
        yield printable(title(result))
        yield from map(printable, result.failure.splitlines())
    if result.planned:
        yield from _plan_lines(result, result.planned)
    headers, rows = sweeps_table(result)
    if rows:
        yield from (plain_table(headers, rows[:_SWEEP_LINES]), "")
    if len(rows) > _SWEEP_LINES:
        yield f"{len(rows) - _SWEEP_LINES:,} more rows are in --json, and in any report."
    if result.measured:
        yield counts(result.measured)


def _plan_lines(result: Result, planned: Planned) -> Iterator[str]:
    best = result.plans[0]
    yield printable(title(result))
    yield f"Recommended: {best.layout}"
    yield f"  {outlook(best)}; {sources(best)}"
    if whole := whole_run(result):
        yield f"  {whole}"
    yield from (f"  {what}: {value}" for what, value in placement(best))
    yield from ("", plain_table(*plans_table(result.plans)), "")
    if planned.assumed:
        yield printable("Assumed: " + ", ".join(f"{k} = {v}" for k, v in planned.assumed.items()))


def title(result: Result) -> str:
    mesh = result.spec.mesh
    if not (result.planned or result.failure):
        return result.spec.name
    where = f"{mesh.devices:,} × {result.device}"
    return f"{result.spec.name} on " + (f"{mesh.name} ({where})" if mesh.name else where)


def outlook(plan: Plan) -> str:
    low, high = map(duration, plan.step_s_range)
    return f"{duration(plan.step_s)} a step ({low} to {high}), {plan.peak_gib:,.1f} GiB a device"


def whole_run(result: Result) -> str:
    """Empty unless the spec has `tokens` or a price."""
    spent, tokens = result.training_cost(result.plans[0]), result.spec.train.tokens
    if tokens and spent.days:
        cost = f" and {ranged(spent.usd, dollars)}" if spent.usd else ""
        return f"{amount(tokens)} tokens take {ranged(spent.days, days)}{cost}"
    cost_of_some = spent.usd_per_billion_tokens
    return f"A billion tokens cost {ranged(cost_of_some, dollars)}" if cost_of_some else ""


def placement(plan: Plan) -> Iterator[tuple[str, str]]:
    """The settings that a layout's name leaves out."""
    if plan.layout.pp > 1:
        layers = plan.stage_layers
        even = len(set(layers)) == 1
        yield "layers in each stage", str(layers[0]) if even else _runs(layers)
    if plan.layout.order != Layout().order:
        yield "ranks, innermost first", ", ".join(plan.layout.order)


def _runs(numbers: tuple[int, ...]) -> str:
    runs = ((number, len(list(alike))) for number, alike in groupby(numbers))
    return ", ".join(f"{n} ({k} times)" if k > 3 else ", ".join([str(n)] * k) for n, k in runs)


def verdict(result: Result) -> str:
    """Which of several meshes is fastest, and which is cheapest."""
    planned = [each for each in result.meshes if each.plans]
    fastest = max(planned, key=lambda each: each.plans[0].tokens_per_s).spec.mesh.name
    if len(planned) == 1:
        return f"Only {fastest} has a plan."
    costs = {
        each.spec.mesh.name: cost.value
        for each in planned
        if (cost := each.training_cost(each.plans[0]).usd_per_billion_tokens)
    }
    if len(costs) < 2:
        return f"The fastest is {fastest}."
    among = " of those with a price" * (len(costs) < len(planned))
    cheapest = min(costs, key=costs.__getitem__)
    if cheapest == fastest:
        return f"The fastest is {fastest}, which is also the cheapest{among}."
    return f"The fastest is {fastest}, and the cheapest{among} is {cheapest}."


def sources(plan: Plan) -> str:
    return ", ".join(
        f"{percent(share)} {name}" for name, share in plan.provenance.items() if share >= 5e-4
    )


def counts(measured: Measured) -> str:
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
