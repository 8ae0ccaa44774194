"""Verified plans: as JSON, as tables, and as rows for `harness predict`."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import sha256
from math import isfinite
from pathlib import Path
from typing import Any

from harness.costs.device import LOCAL, shipped
from harness.report.data import plan_data
from harness.report.files import safe_name
from harness.report.summary import counts, sources
from harness.report.tables import Table
from harness.report.text import (
    duration,
    escape,
    fenced,
    markdown_table,
    plain_table,
    printable,
    size,
    versions,
)
from harness.runs.writing import spec_cells
from harness.spec.knobs import KNOBS
from harness.spec.schema import Spec
from harness.verify.links import volumes
from harness.verify.verdict import Verdict, Verified


def verified_data(result: Verified, report: Path | None, runs: Path | None) -> dict[str, Any]:
    return {
        "device": result.device,
        "report": report and str(report),
        "runs": runs and str(runs),
        "searched": result.searched,
        "assumed": dict(result.assumed),
        "measured": result.measured.data(),
        "stopped": result.stopped and str(result.stopped),
        "plans": [plan_data(each.plan) | _verdict_data(each) for each in result.verdicts],
    }


def _collectives(verdict: Verdict) -> list[dict[str, Any]]:
    """Of the first rank."""
    calls = Counter(each[:2] for each in verdict.outcomes[0].issued)
    issued, listed = volumes(verdict.outcomes[0].issued), volumes(verdict.listed[0])
    return [
        {"kind": key[0], "axis": key[1], "calls": calls[key]}
        | {"bytes": issued[key], "listed_bytes": listed[key]}
        for key in sorted(issued.keys() | listed.keys())
    ]


def _verdict_data(verdict: Verdict) -> dict[str, Any]:
    worst = verdict.worst_gradient
    return {
        "measured_step_s": verdict.measured_step_s,
        "measured_steps_s": verdict.steps_s,
        "measured_peak_gib": verdict.measured_peak_gib,
        "measured_allocated_gib": verdict.measured_allocated_gib,
        "inherited_gib": max(each.inherited_bytes for each in verdict.outcomes) / 2**30,
        "predicted_step_s": verdict.predicted_step_s,
        "predicted_allocated_gib": verdict.predicted.allocated / 2**30,
        "loss": _figure(verdict.loss),
        "loss_error": _figure(verdict.loss_error),
        "gradient_error": _figure(worst.error if worst else None),
        "gradient_tolerance": _figure(worst.tolerance if worst else None),
        "unchecked": verdict.unchecked,
        "ranks": len(verdict.outcomes),
        "fake_process_group": verdict.alone,
        "collectives": _collectives(verdict),
        "collectives_match": not verdict.stray_collectives,
        "failures": verdict.failures,
    }


def _figure(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and isfinite(value) else None


def verified_summary(result: Verified) -> str:
    lines = [_title(result), *(f"{at}. {each.plan.layout}" for at, each in _placed(result))]
    table = plain_table(*_table(result))
    return "\n".join([*map(printable, lines), "", table, "", counts(result.measured)])


def verified_report(result: Verified, command: Sequence[str]) -> str:
    return "\n\n".join(_blocks(result, command)) + "\n"


def _blocks(result: Verified, command: Sequence[str]) -> Iterator[str]:
    yield f"# {escape(_title(result))}"
    yield f"**{'A check failed' if result.failures else 'No check failed'}.**"
    yield from map(escape, result.notes)
    if result.stopped:
        yield escape(f"Stopped: {result.stopped}")
    yield "\n".join(f"{at}. {escape(each.plan.layout)}" for at, each in _placed(result))
    yield markdown_table(*_table(result))
    if steps := len(result.verdicts[0].steps_s):
        yield (
            f"A step is the median of {steps}, each as long as its slowest rank's. Memory is the "
            "fullest rank's. The errors of the loss and of the worst gradient are relative to the "
            "unsharded model."
        )
    for at, each in _placed(result):
        yield f"## Plan {at}"
        yield f"Its predicted time is {sources(each.plan)}."
        if each.unchecked:
            yield escape(f"The loss and the gradients were not checked: {each.unchecked}.")
        yield from (escape(f"Failed: {failure}.") for failure in each.failures)
        if rows := [list(row.values()) for row in _collectives(each)]:
            cells = [[*row[:3], *map(size, row[3:])] for row in rows]
            yield f"The collectives of one step on rank {each.outcomes[0].rank}:"
            yield markdown_table(("kind", "axis", "calls", "issued", "listed"), cells)
    yield "## How to reproduce it"
    yield fenced(shlex.join(command), "bash")
    machine = result.measured.machine
    yield escape(f"It ran on {machine.name}, under {versions(machine.software)}.")


def _title(result: Verified) -> str:
    share = "one rank's share of " * result.verdicts[0].alone
    device = "dry " * result.measured.machine.dry + result.device
    return f"{result.spec.name} verified on {share}{result.spec.mesh.devices:,} × {device}"


def _placed(result: Verified) -> Iterator[tuple[int, Verdict]]:
    return enumerate(result.verdicts, 1)


def _table(result: Verified) -> Table:
    headers = "# step measured off memory measured off loss gradients collectives"
    return Table(headers.split(), [_cells(*each) for each in _placed(result)])


def _cells(place: int, verdict: Verdict) -> list[object]:
    def beside(show: Any, predicted: float, measured: float | None) -> list[str]:
        if measured is None:
            return [show(predicted), "", ""]
        return [show(predicted), show(measured), f"{100 * (predicted / measured - 1):+.1f} %"]

    worst = verdict.worst_gradient
    return [
        place,
        *beside(duration, verdict.predicted_step_s, verdict.measured_step_s),
        *beside(size, verdict.predicted.total, max(verdict.measured_peak_gib * 2**30, 1)),
        *("" if e is None else f"{e:.1e}" for e in (verdict.loss_error, worst and worst.error)),
        "differ" if verdict.stray_collectives else "as listed",
    ]


def job_key(spec: Spec, device: str) -> str:
    """Only layouts of one job are rivals, and `--set` changes a job without changing its name."""
    job = spec.model_dump_json(include={"model", "train", "mesh"}) + device
    return sha256(job.encode()).hexdigest()[:8]


def run_rows(result: Verified, folder: Path) -> Iterator[dict[str, Any]]:
    """Of the plans that passed. A rank that ran alone has a peak, but not a whole step."""
    spec = result.spec
    common = spec_cells(spec, folder) | {"source": "verify", "peak_kind": "reserved", "oom": False}
    device = result.device if result.device in shipped() else LOCAL
    name = f"{safe_name(spec.name, 60).lstrip('=-')}-on-{spec.mesh.devices}"
    group = f"{name}-{job_key(spec, result.device)}"
    for place, verdict in _placed(result):
        plan, graph = verdict.plan, verdict.plan.program.graph
        row = common | {"id": f"{name}-plan{place}", "group": group, "device": device}
        row |= {"step_s": None if verdict.alone else verdict.measured_step_s}
        row |= {"peak_gib": verdict.measured_peak_gib}
        if plan.layout.sharded:
            row |= spec_cells(spec, folder, with_file=True) | {"per_op": True, "device": device}
        elif spec.plan.per_op:
            row |= {"per_op": False}
        if not graph.placed:
            row |= {knob: getattr(plan.layout, knob) for knob in KNOBS}
            row |= {"global_batch": graph.batch}
        if not verdict.failures:
            yield row
