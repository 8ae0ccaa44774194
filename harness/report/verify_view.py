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
from harness.report.figures import sources
from harness.report.files import safe_name
from harness.report.summary import counts
from harness.report.tables import TextTable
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
from harness.verify.comm import volumes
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
        "plans": [plan_data(verdict.plan) | _verdict_data(verdict) for verdict in result.verdicts],
    }


def _collectives(verdict: Verdict) -> list[dict[str, Any]]:
    """The first rank's collectives by kind and axis: those it issued, and those the plan lists."""
    calls = Counter((call.kind, call.axis) for call in verdict.outcomes[0].issued)
    issued, listed = volumes(verdict.outcomes[0].issued), volumes(verdict.listed[0])
    return [
        {"kind": kind, "axis": axis, "calls": calls[kind, axis]}
        | {"bytes": issued[kind, axis], "listed_bytes": listed[kind, axis]}
        for kind, axis in sorted(issued.keys() | listed.keys())
    ]


def _verdict_data(verdict: Verdict) -> dict[str, Any]:
    worst = verdict.worst_gradient
    return {
        "measured_step_s": verdict.measured_step_s,
        "measured_steps_s": verdict.steps_s,
        "measured_peak_gib": verdict.measured_peak_gib,
        "measured_allocated_gib": verdict.measured_allocated_gib,
        "inherited_gib": max(outcome.inherited_bytes for outcome in verdict.outcomes) / 2**30,
        "predicted_step_s": verdict.predicted_step_s,
        "predicted_allocated_gib": verdict.predicted.allocated / 2**30,
        "loss": _finite_or_none(verdict.loss),
        "loss_error": _finite_or_none(verdict.loss_error),
        "gradient_error": _finite_or_none(worst.error if worst else None),
        "gradient_tolerance": _finite_or_none(worst.tolerance if worst else None),
        "unchecked": verdict.unchecked,
        "ranks": len(verdict.outcomes),
        "fake_process_group": verdict.alone,
        "collectives": _collectives(verdict),
        "collectives_match": not verdict.stray_collectives,
        "failures": verdict.failures,
    }


def _finite_or_none(value: float | None) -> float | None:
    """None in place of NaN or infinity, which JSON lacks."""
    return value if value is not None and isfinite(value) else None


def verified_summary(result: Verified) -> str:
    lines = [
        _title(result),
        *(f"{place}. {verdict.plan.layout}" for place, verdict in _numbered(result)),
    ]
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
    yield "\n".join(
        f"{place}. {escape(verdict.plan.layout)}" for place, verdict in _numbered(result)
    )
    yield markdown_table(*_table(result))
    if steps := len(result.verdicts[0].steps_s):
        yield (
            f"A step is the median of {steps}, each as long as its slowest rank's. Memory is the "
            "fullest rank's. The errors of the loss and of the worst gradient are relative to the "
            "unsharded model."
        )
    for place, verdict in _numbered(result):
        yield f"## Plan {place}"
        yield f"Its predicted time is {sources(verdict.plan)}."
        if verdict.unchecked:
            yield escape(f"The loss and the gradients were not checked: {verdict.unchecked}.")
        yield from (escape(f"Failed: {failure}.") for failure in verdict.failures)
        if rows := _collectives(verdict):
            cells = [
                (
                    row["kind"],
                    row["axis"],
                    row["calls"],
                    size(row["bytes"]),
                    size(row["listed_bytes"]),
                )
                for row in rows
            ]
            yield f"The collectives of one step on rank {verdict.outcomes[0].rank}:"
            yield markdown_table(("kind", "axis", "calls", "issued", "listed"), cells)
    yield "## How to reproduce it"
    yield fenced(shlex.join(command), "bash")
    machine = result.measured.machine
    yield escape(f"It ran on {machine.name}, under {versions(machine.software)}.")


def _title(result: Verified) -> str:
    share = "one rank's share of " if result.verdicts[0].alone else ""
    device = f"dry {result.device}" if result.measured.machine.dry else result.device
    return f"{result.spec.name} verified on {share}{result.spec.mesh.devices:,} × {device}"


def _numbered(result: Verified) -> Iterator[tuple[int, Verdict]]:
    return enumerate(result.verdicts, 1)


def _table(result: Verified) -> TextTable:
    headers = "# step measured off memory measured off loss gradients collectives"
    return TextTable(
        headers.split(), [_cells(place, verdict) for place, verdict in _numbered(result)]
    )


def _cells(place: int, verdict: Verdict) -> list[object]:
    def beside(show: Any, predicted: float, measured: float | None) -> list[str]:
        """Three cells: the prediction, the measurement, and how far off the prediction is."""
        if measured is None:
            return [show(predicted), "", ""]
        return [show(predicted), show(measured), f"{100 * (predicted / measured - 1):+.1f} %"]

    worst = verdict.worst_gradient
    return [
        place,
        *beside(duration, verdict.predicted_step_s, verdict.measured_step_s),
        *beside(size, verdict.predicted.total, max(verdict.measured_peak_gib * 2**30, 1)),
        *(
            "" if error is None else f"{error:.1e}"
            for error in (verdict.loss_error, worst and worst.error)
        ),
        "differ" if verdict.stray_collectives else "as listed",
    ]


def job_key(spec: Spec, device: str) -> str:
    """A digest of the job, which groups the runs whose layouts can be compared.

    The spec's name would not do, since `--set` changes a job without changing its name.
    """
    job = spec.model_dump_json(include={"model", "train", "mesh"}) + device
    return sha256(job.encode()).hexdigest()[:8]


def run_rows(result: Verified, folder: Path) -> Iterator[dict[str, Any]]:
    """A runs-table row for each plan that passed. A rank that ran alone gives no step time."""
    spec = result.spec
    common = spec_cells(spec, folder) | {"source": "verify", "peak_kind": "reserved", "oom": False}
    device = result.device if result.device in shipped() else LOCAL
    name = f"{safe_name(spec.name, 60).lstrip('=-')}-on-{spec.mesh.devices}"
    group = f"{name}-{job_key(spec, result.device)}"
    for place, verdict in _numbered(result):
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
