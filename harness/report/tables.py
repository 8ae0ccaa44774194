"""The tables that the terminal and the report share: their headers, then their rows."""

from collections.abc import Callable, Iterator, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from harness.layout.layout import Layout
from harness.layout.mesh import knob_values
from harness.report.data import degrees, sweep_data
from harness.report.result import Planned, Result
from harness.report.text import duration, micros, percent, rate
from harness.search.training_cost import Interval
from harness.simulate.memory import Memory
from harness.simulate.plan import Plan
from harness.spec.knobs import KNOBS

# Knobs that `settings` words itself or, for the stages' layers, leaves out. Any other knob gets a
# column with its name and its value.
_WORDED_KNOBS = {
    *("schedule", "vpp", "zero", "zero_group", "sp"),
    *("recompute", "recompute_layers", "recompute_modules", "stage_layers"),
}
_OP_COMMUNICATION = {
    "tp": "TP communication",
    "cp": "CP communication",
    "ep": "EP communication",
    "other": "other communication",
}
_MEMORY_PARTS = {
    "optimizer": "optimizer state",
    "activations": "saved activations",
    "communication": "communication buffers",
    "allocator": "reserved, not allocated",
}


class TextTable(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


class SettingText(NamedTuple):
    """One setting of a layout, as people read it."""

    cell: str  # in a table, under the setting's header; empty for a knob left to its default
    phrase: str  # in a sentence, where it has to name itself


def settings(plan: Plan) -> dict[str, SettingText | None]:
    """A plan's settings by column header. None marks one that does not apply to this plan."""
    layout = plan.layout
    sharding = "written" if plan.program.graph.placed else "named"
    schedule = f"{layout.schedule}, vpp {layout.vpp}" if layout.vpp > 1 else layout.schedule
    has_tp = layout.tp > 1 and not layout.sharded
    others = [knob for knob in KNOBS if knob not in (*degrees(), *_WORDED_KNOBS)]
    return {
        "sharding": _setting("sharding", "per-op" if layout.sharded else sharding),
        **_knob_settings(plan, degrees()),
        "schedule": _setting("schedule", schedule) if layout.pp > 1 else None,
        "ZeRO": None if layout.sharded else _zero_setting(layout),
        "sp": _setting("sp", layout.sp) if has_tp else None,
        "recompute": _recompute_setting(plan),
        **_knob_settings(plan, others),
        "rank order": _setting("rank order", " ".join(layout.order)),
    }


def _setting(header: str, value: object) -> SettingText:
    if value is None:
        return SettingText("", f"default {header}")
    if isinstance(value, bool):
        value = "yes" if value else "no"
    return SettingText(str(value), f"{header} {value}")


def _knob_settings(plan: Plan, knobs: Sequence[str]) -> dict[str, SettingText]:
    values = knob_values(plan.program.graph, plan.layout)
    return {(header := knob.replace("_", "-")): _setting(header, values[knob]) for knob in knobs}


def _zero_setting(layout: Layout) -> SettingText:
    if not layout.zero_group:
        return SettingText(str(layout.zero), f"ZeRO-{layout.zero}")
    groups = f"in groups of {layout.zero_group}"
    return SettingText(f"{layout.zero}, {groups}", f"ZeRO-{layout.zero} {groups}")


def _recompute_setting(plan: Plan) -> SettingText:
    """The mode of recompute or, if only some layers use it, how many of the longest chunk's do."""
    layout, layers = plan.layout, max(plan.stage_layers)
    mode = layout.recompute
    if layout.recompute_modules:
        mode += f" ({', '.join(layout.recompute_modules)})"
    if not layout.recompute_layers:
        return _setting("recompute", mode)
    some = f"{min(layout.recompute_layers, layers)} of {layers} layers"
    if layout.recompute == "full":
        return SettingText(f"{some} checkpointed", f"{some} checkpointed")
    return _setting("recompute", f"{mode} on {some}")


def varying(plans: Sequence[Plan]) -> list[str]:
    """The headers of the settings that differ between plans to which they apply."""
    rows = [settings(plan) for plan in plans]
    return [header for header in rows[0] if len({row[header] for row in rows} - {None}) > 1]


def label(plan: Plan, headers: Sequence[str]) -> str:
    """A plan's layout in words, by only the settings with these headers."""
    shown = map(settings(plan).get, headers)
    return ", ".join(setting.phrase for setting in shown if setting) or "the same settings"


def plans_table(plans: Sequence[Plan], best: Plan | None = None) -> TextTable:
    """A row for each plan, with only the settings in which they, and `best`, differ."""
    best = best or plans[0]
    headers, rows = varying([best, *plans]), []
    for place, plan in enumerate(plans, 1):
        cells = [setting.cell if setting else "" for setting in map(settings(plan).get, headers)]
        slower = "" if plan is best else f"{100 * (plan.step_s / best.step_s - 1):+.1f} %"
        step = duration(plan.step_s, best.step_s)
        rows.append([place, *cells, step, slower, f"{plan.peak_gib:,.1f}", percent(plan.mfu)])
    return TextTable(("#", *headers, "step", "slower", "GiB", "MFU"), rows)


def ranking_table(planned: Planned) -> TextTable:
    """The ranked plans, with a column that marks a tie if there is one."""
    headers, rows = plans_table(planned.ranking.plans)
    if not planned.tied:
        return TextTable(headers, rows)
    marks = {planned.place(plan): "tied" for plan in planned.tied}
    marks[planned.place(planned.best)] = "recommended"
    marked = [[*row, marks.get(index, "")] for index, row in enumerate(rows)]
    return TextTable((*headers, "tie"), marked)


def frontier_table(plans: Sequence[Plan], best: Plan) -> TextTable:
    """The frontier without MFU. Its plans have letters, since numbers are the ranked plans'."""
    headers, rows = plans_table(plans, best)
    lettered = [[letter, *row[1:-1]] for letter, row in zip(ascii_uppercase, rows, strict=False)]
    return TextTable(("", *headers[1:-1]), lettered)


def ranged(interval: Interval, formatted: Callable[[float, float], str]) -> str:
    """A figure with its interval, all in one unit, as in `12 days (10 days to 14 days)`."""
    return "{} ({} to {})".format(*(formatted(figure, interval.low) for figure in interval))


def sweeps_table(result: Result) -> TextTable:
    headers = ("op", "point", "pass", "impl", "time", "to eager", "TFLOP/s", "GB/s", "source")
    return TextTable(headers, list(_sweep_rows(result)))


def _sweep_rows(result: Result) -> Iterator[list[object]]:
    for row in sweep_data(result):
        time_us = row["time_us"]
        amounts = (row["flops"] / 1e6, row["bytes"] / 1e3)  # over µs, these are TFLOP/s and GB/s
        yield [
            row["op"],
            ", ".join(f"{name}={value}" for name, value in row["point"].items())
            if len(row["point"]) > 1
            else " ".join(row["inputs"]),
            *(row["pass"], row["impl"], micros(time_us)),
            f"{row['speedup']:.2f}×" if row["speedup"] and row["impl"] != "eager" else "",
            *(rate(amount / time_us) if time_us and amount else "" for amount in amounts),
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
        elif part == "data-parallel traffic":
            parts["DP communication"] = max(time_s - plan.offload_s, 0.0)
        else:
            parts[part] = time_s
    return parts | {"offload copies": plan.offload_s}


def memory_parts(memory: Memory) -> dict[str, float]:
    """The bytes in each part of a device's memory, under the names that people are shown."""
    return {_MEMORY_PARTS.get(part, part): size for part, size in memory._asdict().items()}
