"""`harness diagnose` in the terminal, as JSON, as a report and as a spec."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.diagnose.diagnosis import Diagnosis
from harness.diagnose.findings import NOTABLE, UNEXPLAINED, Finding, typical
from harness.diagnose.improvements import Setup
from harness.diagnose.job import TABLES, Job
from harness.report.data import plan_data
from harness.report.figures import headline, sources
from harness.report.files import Attachments, safe_name, write_file
from harness.report.text import (
    duration,
    escape,
    fenced,
    folded,
    markdown_table,
    percent,
    plain_table,
    printable,
    rate,
)
from harness.simulate.track_record import track_record_sentence
from harness.spec.syntax import toml_of
from harness.trainers.launch import comments

_ALWAYS = {"train": ("seq", "global_batch"), "mesh": ("device", "nodes", "devices_per_node")}
_MOST_FILES, _MOST_RANKS = 4, 16
_RANK_HEADERS = ("a step on", "compute", "exposed communication", "waiting", "data loader", "idle")


def diagnosis_data(found: Diagnosis) -> dict[str, Any]:
    job, ranks = found.job, found.ranks
    tables = {name: dict.fromkeys(_ALWAYS.get(name, ())) | job.tables[name] for name in TABLES}
    return {
        "files": [{"file": str(path), "kind": kind} for path, kind in job.files.items()],
        "spec": job.tables | tables,
        "devices": job.devices,
        "observed": asdict(found.observed),
        "predicted": found.predicted and plan_data(found.predicted),
        "best": found.best and plan_data(found.best),
        "trace": ranks[0].timeline.totals._asdict() if ranks else None,
        "ranks": [
            {"file": str(timeline.path), "rank": timeline.rank, "parts_s": parts.parts_s}
            for timeline, parts, _ in ranks
        ],
        "findings": [asdict(finding) for finding in found.findings],
        "missing": [missing._asdict() for missing in job.missing],
        "unmodelled": list(job.unmodelled),
        "warnings": list(found.warnings),
        "notes": list(job.notes),
    }


def diagnosis_text(found: Diagnosis) -> str:
    findings = [
        f"{number}. {_cost(found, finding)}\n   {printable(finding.evidence)}\n"
        f"   {printable(finding.remedy)}"
        for number, finding in enumerate(found.findings, 1)
    ]
    missing = [printable(f"  {one.what}: {one.option}") for one in found.job.missing]
    blocks = (
        [printable(line) for line in (_read(found.job), *_steps(found))],
        findings or list(_nothing_found(found)),
        [plain_table(_RANK_HEADERS, _rank_rows(found))] if found.ranks else [],
        ["To predict this run, add what the files don't say:", *missing] if missing else [],
        [printable(line) for line in _remarks(found)],
    )
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def write_diagnosis(found: Diagnosis, out: Path) -> Path:
    from harness.report.plots.diagnosis import steps_of, steps_plot

    job, first = found.job, next(iter(found.job.files))
    path = out / f"{safe_name(first.name.partition('.')[0] or 'run', 80)}-diagnosis.md"
    attachments = Attachments(path)
    blocks = [f"# Diagnosis of {escape(first.name)}", _bullets(_steps(found))]
    if steps := steps_of(found):
        blocks.append(
            attachments.picture("The steps, side by side", "steps", steps_plot(steps, found))
        )
    blocks += ["## Findings"] if found.findings else _nothing_found(found)
    for number, finding in enumerate(found.findings, 1):
        blocks.append(f"**{number}. {escape(_cost(found, finding))}** {escape(finding.evidence)}")
        as_code = fenced(finding.remedy.replace("; Remove", "\nRemove"))
        blocks.append(as_code if finding.changes else escape(finding.remedy))
    if found.ranks:
        blocks += ["## In the traces", markdown_table(_RANK_HEADERS, _rank_rows(found))]
    missing = (f"They don't say {one.what}: {one.option}" for one in job.missing)
    blocks += ["## What the files say", _bullets([_read(job), *missing, *_remarks(found)])]
    blocks.append(folded("The run as a spec", fenced(spec_text(found), "toml")))
    for attached, content in attachments.contents.items():
        write_file(attached, content)
    return write_file(path, "\n\n".join(filter(None, blocks)) + "\n")


def spec_text(found: Diagnosis) -> str:
    """What is missing is named in comments, for the user to fill in."""
    job, plan, pins = found.job, found.predicted, dict[str, Any]()
    if plan and plan.layout.pp > 1:  # these two would otherwise be searched
        pins["stage_layers"] = plan.stage_layers
    if plan and plan.layout.recompute == "selective" and plan.program.framework.selective == "core":
        pins["recompute_modules"] = plan.layout.recompute_modules or ["core_attn"]
    tables = job.tables | {"plan": job.tables["plan"] | pins}
    missing = (f"Still to add: {one.key}, {one.what}." for one in job.missing)
    header = comments(_read(job), "Remove keys of [plan] to have them searched.", *missing)
    return header + "\n" + toml_of({name: table for name, table in tables.items() if table})


def _read(job: Job) -> str:
    named = [f"{path.name} ({kind})" for path, kind in job.files.items()]
    more = f" and {len(named) - _MOST_FILES} more" if len(named) > _MOST_FILES else ""
    return f"Read {', '.join(named[:_MOST_FILES])}{more}."


def _steps(found: Diagnosis) -> Iterator[str]:
    if setup := found.own or found.winner:
        cluster, graph = setup.planning.cluster, setup.planning.graph
        yield (
            f"The job: {rate(graph.params / 1e9)} billion parameters, {graph.batch:,} × "
            f"{graph.seq:,} tokens a step, on {cluster.devices:,} × {cluster.device.name}"
        )
    yield f"Observed: {_observed(found)}"
    for label, setup in (("This layout", found.own), ("Best", found.winner)):
        if setup:
            yield f"{label}: {setup.plan.layout}"
            predicted = headline(setup.plan) + _allocated(found, setup)
            yield f"  predicted: {predicted}, {percent(setup.plan.mfu)} MFU; {sources(setup.plan)}"
    if found.own and found.observed.step_s:
        yield _gap(found.observed.step_s, found.own)
    yield from (f"Warning: {warning}" for warning in found.warnings)


def _allocated(found: Diagnosis, setup: Setup) -> str:
    """A plan's peak is what is reserved, and some logs give only what is allocated."""
    allocated_gib = setup.plan.memory.allocated / 2**30
    return f" ({allocated_gib:,.1f} allocated)" if found.observed.peak_kind == "allocated" else ""


def _observed(found: Diagnosis) -> str:
    observed, setup = found.observed, found.own or found.winner
    parts = [f"{duration(observed.step_s)} a step" if observed.step_s else "no step time"]
    if observed.tokens_per_s_per_device:
        parts.append(f"{rate(observed.tokens_per_s_per_device)} tokens/s a device")
    if observed.step_s and setup:
        mfu = setup.plan.mfu * setup.plan.step_s / observed.step_s
        parts.append(f"{percent(mfu)} MFU (attention counted unmasked)")
    if observed.peak_gib:
        parts.append(f"{observed.peak_gib:,.1f} GiB {observed.peak_kind or 'at the peak'}")
    return ", ".join(parts)


def _gap(step_s: float, own: Setup) -> str:
    predicted_s, (low, high) = own.plan.step_s, own.plan.step_s_range
    gap_s = abs(step_s - predicted_s)
    return (
        f"The run takes {duration(gap_s)} ({gap_s / predicted_s * 100:.0f} %) "
        f"{'more' if step_s > predicted_s else 'less'} than its layout should, which is "
        f"{'within' if low <= step_s <= high else 'outside'} the prediction's range."
    )


def _cost(found: Diagnosis, finding: Finding) -> str:
    name, step_s = "observed", found.observed.step_s
    if finding.changes and found.predicted:
        name, step_s = "predicted", found.predicted.step_s
    elif found.ranks and finding.cause != UNEXPLAINED:
        name, step_s = "traced", typical(found.ranks).parts.step_s
    share = f", {finding.seconds / step_s * 100:.0f} % of the {name} one" if step_s else ""
    return f"{finding.cause.capitalize()}: {duration(finding.seconds)} a step{share}."


def _nothing_found(found: Diagnosis) -> Iterator[str]:
    if found.ranks or found.own:
        yield f"No finding: nothing in these files costs {NOTABLE * 100:.0f} % of a step."


def _rank_rows(found: Diagnosis) -> list[list[str]]:
    """Of many ranks, those that wait least: a slow rank is among them."""
    shown = sorted(found.ranks, key=lambda rank: rank.parts.waiting)[:_MOST_RANKS]
    ordered = sorted(shown, key=lambda rank: rank.timeline.rank or 0)
    return [
        [rank.name, *(duration(max(part, 0)) for part in rank.parts.parts_s.values())]
        for rank in ordered
    ]


def _remarks(found: Diagnosis) -> Iterator[str]:
    if setup := found.own or found.winner:
        planning = setup.planning
        yield track_record_sentence(planning.spec, planning.graph, planning.cluster.device)
    if found.job.unmodelled:
        yield f"Not modelled: {', '.join(found.job.unmodelled)}"
    yield from found.job.notes


def _bullets(lines: Iterable[str]) -> str:
    """An indented line becomes a bullet within the one before."""
    return "\n".join(f"{'  ' * line.startswith(' ')}- {escape(line.strip())}" for line in lines)
