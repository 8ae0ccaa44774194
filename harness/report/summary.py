"""The few lines that the terminal gets, and the sentences that the report shares with it."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from harness.costs.calibration import Measured
from harness.costs.device import shipped
from harness.layout.applying import why_not_applied
from harness.layout.layout import Layout
from harness.layout.modules import modules_in
from harness.report.choice import described, is_shortlist
from harness.report.files import export_files, export_path
from harness.report.meshes_view import meshes_table, table_notes, verdict
from harness.report.reasons import batch_advice, batch_hint, launch_lines, outcome, tie_sentence
from harness.report.result import Planned, Result
from harness.report.tables import frontier_table, ranged, ranking_table, sweeps_table
from harness.report.text import amount, days, dollars, duration, percent, plain_table, printable
from harness.search.savings import as_toml
from harness.simulate.plan import Plan
from harness.simulate.track_record import track_record_sentence

_TABLE_LINES = 40
_IN_TIME = {
    "yes": "which meets the deadline of {}",
    "probably": "which meets the deadline of {}, though not at the slow end of that range",
    "unlikely": "which misses the deadline of {}, though not at the fast end of that range",
    "no": "which misses the deadline of {}",
}


def summary(
    result: Result, report: Path | None, out: Path | None = None, explain: bool = False
) -> str:
    """What `plan`, `run` and `calibrate` print. `out` is the folder of any exported config.

    `explain` prints all of the result's explanation. Its better batches are printed in any case.
    """
    lines: list[str] = []
    short = is_shortlist(result.spec)
    if short:
        lines += [*_comparison(result), ""]
    for mesh in described(result):
        lines += _lines(mesh)
        if mesh.planned:
            lines += map(printable, _answers(mesh.planned, explain))
            lines += _export(mesh, mesh.planned, out)
        if result.meshes:
            lines.append("")
    if result.meshes and not short:
        lines += [plain_table(*meshes_table(result)), "", *map(printable, verdict(result))]
    if report:
        lines.append(f"Report: {printable(report)}")
    return "\n".join(lines)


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
    for alternative in (*planned.asked, *(explanation.alternatives if explanation else ())):
        yield f"{alternative.name} {outcome(alternative, planned)}"
    yield from batch_advice(planned) if planned.explanation else batch_hint(planned)
    if explanation and len(explanation.frontier) > 1:
        yield from ("", "Time against memory:")
        yield from plain_table(
            *frontier_table(explanation.frontier, planned.ranking.plans[0])
        ).splitlines()


def _export(result: Result, planned: Planned, out: Path | None) -> Iterator[str]:
    if export := planned.export:
        yield from ("", *map(printable, launch_lines(export, planned.best)), export.text)
        if export.trainer.LANGUAGE == "json":  # other languages hold the notes as comments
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
    best = planned.best
    yield printable(title(result))
    yield f"Recommended: {best.layout}"
    yield f"  {headline(best)}; {sources(best)}"
    if cost := training_cost_line(result):
        yield f"  {cost}"
    yield from (f"  {name}: {value}" for name, value in unnamed_settings(best))
    yield from (f"  {printable(line)}" for line in confidence(result, planned))
    yield from (f"  {printable(line)}" for line in caveats(result, planned))
    yield from ("", plain_table(*ranking_table(planned)), "")
    yield from map(printable, model_notes(result, planned))
    if planned.assumed:
        defaults = ", ".join(f"{key} = {value}" for key, value in planned.assumed.items())
        yield printable(f"Assumed: {defaults}")


def confidence(result: Result, planned: Planned) -> Iterator[str]:
    """Which plans tie, and how well jobs of this kind have been predicted."""
    if planned.tied:
        yield tie_sentence(planned)
    yield track_record_sentence(result.spec, planned.graph, planned.cost_model.cluster.device)


def _doubtful_settings(result: Result, planned: Planned) -> Iterator[str]:
    """Those that the device's hosts are unlikely to have, or that this plan makes no use of."""
    mesh, train, layout = result.spec.mesh, result.spec.train, planned.best.layout
    cluster = planned.cost_model.cluster
    device = cluster.device
    if not mesh.devices_per_node and min(mesh.node_size, mesh.devices) > device.host_size:
        yield (
            f"This plan has {mesh.node_size} devices a node, but a {device.name} host has "
            f"{device.host_size}. Set mesh.devices_per_node."
        )
    usual_domain = device.nvlink_domain or mesh.node_size
    if cluster.node_size > usual_domain:
        yield (
            f"The links of {device.name} usually join {usual_domain} devices. This plan takes them "
            f"to join {cluster.node_size} at the same rate (mesh.nvlink_domain)."
        )
    if train.dispatcher != "alltoall" and layout.ep == 1:
        yield f"With ep 1 no token leaves its rank, so {train.dispatcher} is not used."
    if train.ep_overlap and layout.micro_batches(planned.graph) == 1:
        yield "With one micro-batch a step, train.ep_overlap hides nothing."
    if lacked := set(layout.recompute_modules or ()) - set(modules_in(planned.graph)):
        yield f"The model has no {' or '.join(sorted(lacked))} to recompute."


def caveats(result: Result, planned: Planned) -> Iterator[str]:
    """What to know before launching the winner: the settings it needs, and who can run it."""
    device, profile = planned.cost_model.cluster.device, planned.cost_model.profile
    if result.needs:
        yield f"It fits only with {as_toml(result.needs)} under [train]."
    if not device.bf16 and "train.dtype" in planned.assumed:
        yield f"{device.name} has no bf16, so this plan is in fp16."
    if profile and device.like and device.name in shipped().keys() - result.spec.devices.keys():
        yield (
            f"{device.name} has no profile of its own. That of {device.like} is scaled to its "
            "datasheet, and the range does not allow for that."
        )
    yield from _doubtful_settings(result, planned)
    if not (support := planned.support):
        return
    if not planned.lacks_trainer:
        yield f"Trainers that run this layout: {', '.join(support.trainers)}."
    elif plan := support.fastest:
        slower = percent(plan.step_s / planned.best.step_s - 1)
        cost = training_cost_line(result, plan)
        yield (
            f"No common trainer runs this layout. The fastest that one does is {plan.layout}, "
            f"under {' or '.join(support.trainers)}: {headline(plan)}, {slower} slower."
            + (f" {cost}." if cost else "")
        )
        yield "Set train.framework to plan with a trainer's own kernels and memory."
    else:
        yield (
            "No common trainer runs this layout, or any other that fits and that [plan] allows. "
            "Set train.framework to see what a trainer needs."
        )


def model_notes(result: Result, planned: Planned) -> Iterator[str]:
    """The layouts that a captured model cannot have, and what else a reader must know of it."""
    graph, best, model = planned.graph, planned.best, result.spec.model
    by_reason: dict[str, list[str]] = {}
    for knob, reason in (graph.obstacles or {}).items() if result.spec.mesh.devices > 1 else ():
        if knob != "ep":
            by_reason.setdefault(reason, []).append(knob)
    yield from (f"No {' or '.join(knobs)}: {reason}." for reason, knobs in by_reason.items())
    jobs = (
        job for _, job in best.program.counted_jobs() if job.instance.call.op.category == "scan"
    )
    if guessed := {
        job.instance.call.op.name
        for job in jobs
        if planned.cost_model.op(job).provenance == "datasheet"
    }:
        yield (
            f"The time of {' and '.join(sorted(guessed))} rests on the datasheet, until `harness "
            "run` measures it on this device."
        )
    if model and model.module and result.spec.mesh.devices > 1:
        which = "recommended" if planned.place(best) else "first"
        if lacked := " and ".join(why_not_applied(graph, best.layout)):
            yield f"harness.parallelize cannot apply the {which} plan, which has {lacked}."
        elif best.layout.tp > 1 and best.program.impls:
            yield 'harness.parallelize fuses no kernels under tp. For that, set kernels = "eager".'
        elif any(plan.step_s < result.plans[0].step_s for plan in result.plans):
            yield "The first plan is the fastest that harness.parallelize can apply."


def title(result: Result) -> str:
    mesh = result.spec.mesh
    if not (result.planned or result.failure):
        return result.spec.name
    where = f"{mesh.devices:,} × {result.device}"
    return f"{result.spec.name} on " + (f"{mesh.name} ({where})" if mesh.name else where)


def headline(plan: Plan) -> str:
    """A plan's step time with its range, and its peak memory."""
    low, high = map(duration, plan.step_s_range)
    memory = f"{plan.peak_gib:,.1f} GiB a device"
    memory += f", with {plan.host_gib:,.1f} GiB of its host's" if plan.host_gib else ""
    return f"{duration(plan.step_s)} a step ({low} to {high}), {memory}"


def training_cost_line(result: Result, plan: Plan | None = None) -> str:
    """A plan's days and dollars, by default the winner's. Empty with no `tokens` and no price."""
    cost, tokens = (
        result.training_cost(plan or result.recommended or result.plans[0]),
        result.spec.train.tokens,
    )
    if tokens and cost.days:
        usd = f" and {ranged(cost.usd, dollars)}" if cost.usd else ""
        line = f"{amount(tokens)} tokens take {ranged(cost.days, days)}{usd}"
        if cost.in_time:
            line += ", " + _IN_TIME[cost.in_time].format(printable(result.spec.train.deadline))
        return line
    per_billion = cost.usd_per_billion_tokens
    return f"A billion tokens cost {ranged(per_billion, dollars)}" if per_billion else ""


def unnamed_settings(plan: Plan) -> Iterator[tuple[str, str]]:
    """The settings that `str(layout)` leaves out: each stage's layers, and the order of ranks."""
    if plan.layout.pp > 1:
        layers = plan.stage_layers
        even = len(set(layers)) == 1
        yield "layers in each stage", str(layers[0]) if even else _run_lengths(layers)
    if plan.layout.order != Layout().order:
        yield "ranks, innermost first", ", ".join(plan.layout.order)


def _run_lengths(numbers: tuple[int, ...]) -> str:
    """The numbers as a list in which long runs are counted, as in "4 (18 times), 5, 3"."""
    words = []
    for number, run in groupby(numbers):
        length = len(list(run))
        words += [f"{number} ({length} times)"] if length > 3 else [str(number)] * length
    return ", ".join(words)


def sources(plan: Plan) -> str:
    """The shares of a plan's time that are measured, fitted and from a datasheet."""
    return ", ".join(
        f"{percent(share)} {name}" for name, share in plan.provenance.items() if share >= 5e-4
    )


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
