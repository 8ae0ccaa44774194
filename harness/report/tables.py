"""The tables that the terminal and the report share: their headers, then their rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.report.data import sweep_data
from harness.report.result import Result
from harness.report.text import days, dollars, duration, micros, percent, rate
from harness.search.training_cost import Interval
from harness.simulate.memory import Memory
from harness.simulate.plan import Plan

_OP_COMMUNICATION = {
    "tp": "TP communication",
    "cp": "CP communication",
    "ep": "EP communication",
    "other": "other communication",
}
_MEMORY_PARTS = {
    "optimizer": "optimizer state",
    "activations": "saved activations",
    "communication": "ZeRO buffers",
    "allocator": "reserved, not allocated",
}


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


def settings(plan: Plan) -> dict[str, str]:
    """A layout in a cell for each setting. An empty one does not apply to it."""
    layout = plan.layout
    zero = f"{layout.zero}" + f" over {layout.zero_group}" * bool(layout.zero_group)
    return {
        "sharding": "per-op"
        if layout.sharded
        else "written"
        if plan.program.graph.placed
        else "named",
        **{axis: str(getattr(layout, axis)) for axis in ("dp", "tp", "pp", "cp", "ep")},
        "schedule": (layout.schedule + f" ×{layout.vpp}" * (layout.vpp > 1)) * (layout.pp > 1),
        "ZeRO": zero * (not layout.sharded),
        "sp": ("yes" if layout.sp else "no") * (layout.tp > 1 and not layout.sharded),
        "recompute": layout.recompute
        + f" ×{layout.recompute_layers}" * bool(layout.recompute_layers),
        "micro-batch": str(layout.micro_batch),
        "ranks": " ".join(layout.order),
    }


def varying(plans: Sequence[Plan]) -> list[str]:
    cells = [settings(plan) for plan in plans]
    return [key for key in cells[0] if len({each[key] for each in cells} - {""}) > 1]


def label(plan: Plan, keys: Sequence[str]) -> str:
    """A layout by only these settings."""
    cells = settings(plan)
    return ", ".join(f"{key} {cells[key]}" for key in keys if cells[key]) or "the same settings"


def plans_table(plans: Sequence[Plan], best: Plan | None = None) -> Table:
    """Only the settings in which the plans differ, from each other or from `best`."""
    best = best or plans[0]
    keys = varying([best, *plans])
    rows = [
        [
            *(place, *(settings(plan)[key] for key in keys), duration(plan.step_s)),
            f"{100 * (plan.step_s / best.step_s - 1):+.1f} %" * (plan is not best),
            *(f"{plan.peak_gib:,.1f}", percent(plan.mfu)),
        ]
        for place, plan in enumerate(plans, 1)
    ]
    return Table(("#", *keys, "step", "slower", "GiB", "MFU"), rows)


def frontier_table(plans: Sequence[Plan], best: Plan) -> Table:
    headers, rows = plans_table(plans, best)
    return Table(headers[:-1], [row[:-1] for row in rows])  # without MFU


def meshes_table(result: Result) -> Table:
    rows = [_mesh_cells(each) for each in result.meshes]
    keys = ["mesh", "devices", "step", "tokens/s", "MFU", "time", "cost", "a billion tokens"]
    keys = [key for key in keys if any(key in row for row in rows)]
    return Table(keys, [[row.get(key, "") for key in keys] for row in rows])


def _mesh_cells(result: Result) -> dict[str, str]:
    mesh = result.spec.mesh
    cells = {"mesh": mesh.name or "", "devices": f"{mesh.devices:,} × {result.device}"}
    if not result.plans:
        return cells | {"step": "no plan"}
    best = result.plans[0]
    spent = result.training_cost(best)
    cells |= {"step": duration(best.step_s), "tokens/s": rate(best.tokens_per_s)}
    cells["MFU"] = percent(best.mfu)
    if spent.days:
        cells["time"] = days(spent.days.value)
    if cost := spent.usd or spent.usd_per_billion_tokens:
        cells["cost" if spent.usd else "a billion tokens"] = dollars(cost.value)
    return cells


def ranged(estimate: Interval, shown: Callable[[float], str]) -> str:
    return "{} ({} to {})".format(*map(shown, estimate))


def sweeps_table(result: Result) -> Table:
    headers = ("op", "point", "pass", "impl", "time", "to eager", "TFLOP/s", "GB/s", "source")
    return Table(headers, list(_sweep_rows(result)))


def _sweep_rows(result: Result) -> Iterator[list[object]]:
    for row in sweep_data(result):
        time_us = row["time_us"]
        rates = (row["flops"] / 1e6, row["bytes"] / 1e3)
        yield [
            row["op"],
            ", ".join(f"{name}={value}" for name, value in row["point"].items())
            if len(row["point"]) > 1
            else " ".join(row["inputs"]),
            *(row["pass"], row["impl"], micros(time_us)),
            f"{row['speedup']:.2f}×" if row["speedup"] and row["impl"] != "eager" else "",
            *(rate(each / time_us) if time_us and each else "" for each in rates),
            f"{row['status']} {row['flags']}".strip()
            if time_us is not None
            else f"{row['status']}: {row['note']}",
        ]


def time_parts(plan: Plan) -> dict[str, float]:
    """The seconds in each part of a step, under the names that people are shown.

    Every plan has the same parts in the same order, and they add up to its step.
    """
    parts = {}
    for part, time_s in plan.parts_s.items():
        if part == "collectives in ops":
            for key, name in _OP_COMMUNICATION.items():
                parts[name] = plan.communication_s.get(key, 0.0)
        else:
            parts["DP communication" if part == "data-parallel traffic" else part] = time_s
    return parts


def memory_parts(memory: Memory) -> dict[str, float]:
    return {_MEMORY_PARTS.get(part, part): size for part, size in memory._asdict().items()}
