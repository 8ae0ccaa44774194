"""Several meshes side by side: the answer in sentences, and one table."""

from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

from harness.report.choice import cost_of, in_order, is_shortlist, plan_of, ranked
from harness.report.result import Result
from harness.report.tables import TextTable, ranged
from harness.report.text import days, dollars, duration, percent, printable, rate
from harness.search.savings import as_toml

_COLUMNS = (
    *("mesh", "devices", "step", "tokens/s", "tokens/s a device", "TFLOP/s a device", "MFU"),
    *("time", "cost", "a billion tokens"),
)
_DEADLINE_COLUMNS = ("mesh", "devices", "step", "time", "range", "in time", "cost")
_MOST_REFUSALS = 5


def verdict(result: Result) -> Iterator[str]:
    """The answer in one sentence, then what qualifies it."""
    meshes = ranked(result)
    if deadline := result.spec.train.deadline:
        yield from _by_deadline(meshes, deadline)
    else:
        yield _fastest_and_cheapest(meshes)


def _fastest_and_cheapest(meshes: list[Result]) -> str:
    fastest = max(meshes, key=lambda mesh: plan_of(mesh).tokens_per_s)
    if len(meshes) == 1:
        return f"Only {_name(fastest)} has a plan."
    priced = [mesh for mesh in meshes if mesh.spec.mesh.usd_per_device_hour]
    if len(priced) < 2:
        return f"The fastest is {_name(fastest)}."
    among = " of those with a price" if len(priced) < len(meshes) else ""
    if priced[0] is fastest:
        return f"The fastest is {_name(fastest)}, which is also the cheapest{among}."
    return f"The fastest is {_name(fastest)}, and the cheapest{among} is {_name(priced[0])}."


def _by_deadline(meshes: list[Result], deadline: str) -> Iterator[str]:
    best, cost = meshes[0], cost_of(meshes[0])
    if not cost.meets_deadline:
        yield f"No mesh is expected to finish in {deadline}. The fastest is {_figures(best)}."
        return
    in_time = [mesh for mesh in meshes if cost_of(mesh).meets_deadline]
    rivals = [mesh for mesh in in_time if bool(cost_of(mesh).usd) == bool(cost.usd)]
    least = "cheapest" if cost.usd else "one with the fewest device-hours"
    among = " of those with a price" if len(rivals) < len(in_time) else ""
    yield f"The {least}{among} that finishes in {deadline} is {_figures(best)}."
    if cost.in_time == "probably":
        safe = next((mesh for mesh in rivals if cost_of(mesh).in_time == "yes"), None)
        other = f"The {least} that is in time even there is {_figures(safe)}." if safe else ""
        yield f"It is late at the slow end of its range. {other}".strip()
    if best.needs and (as_written := next((mesh for mesh in rivals if not mesh.needs), None)):
        yield f"With [train] as it is written, it is {_figures(as_written)}."
    if (planned := best.planned) and planned.lacks_trainer:
        yield "No common trainer runs its layout. Set train.framework to compare under one."
    if not cost.usd:
        yield "For the cheapest, give the prices in mesh.usd_per_device_hour."
    elif close := sum(usd.value <= cost.usd.high for m in rivals[1:] if (usd := cost_of(m).usd)):
        meshes_cost = "mesh costs" if close == 1 else "meshes cost"
        yield f"{close:,} other {meshes_cost} within that range, so the order may differ."


def _name(mesh: Result) -> str:
    needs = f" (only with {as_toml(mesh.needs)})" if mesh.needs else ""
    return f"{mesh.spec.mesh.name}{needs}"


def _figures(mesh: Result) -> str:
    """A mesh's name with its time and cost, each with its range."""
    cost = cost_of(mesh)
    time = ranged(cost.days, days) if cost.days else ""
    return f"{_name(mesh)}: {time}" + (f" and {ranged(cost.usd, dollars)}" if cost.usd else "")


class _Units(NamedTuple):
    """The figures whose units the table's columns take, so that each column has only one."""

    step_s: float
    days: float
    usd: float


def meshes_table(result: Result) -> TextTable:
    plans = [plan_of(mesh) for mesh in ranked(result)]
    units = _Units(
        median_low(plan.step_s for plan in plans),
        min(plan.days or 0 for plan in plans),
        min((plan.usd for plan in plans if plan.usd), default=0),
    )
    rows = [_cells(mesh, units) for mesh in in_order(result)]
    columns = (*(_DEADLINE_COLUMNS if result.spec.train.deadline else _COLUMNS), "notes")
    headers = [column for column in columns if any(row.get(column) for row in rows)]
    return TextTable(headers, [[row.get(header, "") for header in headers] for row in rows])


def _cells(result: Result, like: _Units) -> dict[str, str]:
    mesh = result.spec.mesh
    cells = {"mesh": mesh.name or "", "devices": f"{mesh.devices:,} × {result.device}"}
    cells["notes"] = "; ".join(_row_notes(result))
    if not result.plans:
        return cells | {"step": "no plan"}
    best, training = plan_of(result), cost_of(result)
    cells |= {
        "step": duration(best.step_s, like.step_s),
        "tokens/s": rate(best.tokens_per_s),
        "tokens/s a device": rate(best.tokens_per_s_per_device),
        "TFLOP/s a device": rate(best.tflops_per_device),
        "MFU": percent(best.mfu),
        "in time": training.in_time or "",
    }
    if training.days:
        time, low, high = (days(figure, like.days) for figure in training.days)
        cells |= {"time": time, "range": f"{low} to {high}"}
    if cost := training.usd or training.usd_per_billion_tokens:
        cells["cost" if training.usd else "a billion tokens"] = dollars(cost.value, like.usd)
    return cells


def _row_notes(result: Result) -> Iterator[str]:
    if result.out_of_memory:
        yield "does not fit"
    if result.needs:
        yield f"only with {as_toml(result.needs)}"
    if planned := result.planned:
        if not planned.cost_model.cluster.device.bf16 and "train.dtype" in planned.assumed:
            yield "in fp16"
        if planned.lacks_trainer:
            yield "no common trainer"


def table_notes(result: Result) -> Iterator[str]:
    """MFU's convention, and why a shortlist's meshes have no plan if memory is not the cause."""
    plan = plan_of(ranked(result)[0])
    if plan.mfu_causal < plan.mfu and not result.spec.train.deadline:
        yield "TFLOP/s and MFU count attention unmasked, and no recompute."
    names: dict[str, list[str]] = {}
    for mesh in result.meshes if is_shortlist(result.spec) else ():
        if mesh.failure and not mesh.out_of_memory:
            reason = " ".join(line.strip() for line in mesh.failure.splitlines())
            names.setdefault(reason, []).append(mesh.spec.mesh.name or "")
    for reason, (first, *others) in list(names.items())[:_MOST_REFUSALS]:
        more = f" and {len(others):,} more" if others else ""
        yield printable(f"No plan for {first}{more}: {reason}")
    if len(names) > _MOST_REFUSALS:
        yield "The JSON says why the others have no plan."
