"""The few lines that the terminal gets, and the sentences that the report shares with it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.costs.calibration import Measured
from harness.plan.plan import Plan
from harness.report.data import sweep_data
from harness.report.result import Planned, Result
from harness.report.text import duration, micros, percent, plain_table, printable, rate

PLAN_HEADERS = (
    "#",
    "dp",
    "tp",
    "pp",
    "ZeRO",
    "sp",
    "recompute",
    "micro-batch",
    "step",
    "GiB",
    "MFU",
)
SWEEP_HEADERS = ("op", "point", "pass", "impl", "time", "to eager", "TFLOP/s", "GB/s", "source")
_SWEEP_LINES = 40


def summary(result: Result, report: Path | None) -> str:
    lines = []
    if planned := result.planned:
        best = result.plans[0]
        lines += [
            printable(title(result.spec.name, planned)),
            f"Recommended: {best.layout}",
            f"  {outlook(best)}; {sources(best)}",
            "",
            plain_table(PLAN_HEADERS, plan_rows(result.plans)),
            "",
        ]
        if planned.assumed:
            lines.append("Assumed: " + ", ".join(f"{k} = {v}" for k, v in planned.assumed.items()))
    if rows := list(sweep_rows(result)):
        lines += [plain_table(SWEEP_HEADERS, rows[:_SWEEP_LINES]), ""]
        if len(rows) > _SWEEP_LINES:
            lines.append(
                f"{len(rows) - _SWEEP_LINES:,} more rows are in --json, and in any report."
            )
    if result.measured:
        lines.append(counts(result.measured))
    return "\n".join([*lines, *([f"Report: {report}"] if report else [])])


def title(name: str, planned: Planned) -> str:
    cluster = planned.prices.cluster
    return f"{name} on {cluster.devices:,} × {cluster.device.name}"


def outlook(plan: Plan) -> str:
    low, high = map(duration, plan.step_s_range)
    return f"{duration(plan.step_s)} a step ({low} to {high}), {plan.peak_gib:,.1f} GiB a device"


def sources(plan: Plan) -> str:
    return ", ".join(
        f"{percent(share)} {name}" for name, share in plan.provenance.items() if share >= 5e-4
    )


def counts(measured: Measured) -> str:
    fitted = sum(row.status == "fitted" for row in measured.rows)
    return (
        f"Measured on {measured.device} in {measured.seconds:.0f} s: {measured.new} new, "
        f"{measured.reused} reused, {measured.skipped} skipped, {measured.failed} failed"
        + (f"; {fitted} of the times are extrapolated from smaller sizes." if fitted else ".")
    )


def plan_rows(plans: Sequence[Plan]) -> Iterator[list[object]]:
    for place, plan in enumerate(plans, 1):
        each = plan.layout
        yield [
            *(place, each.dp, each.tp, each.pp, each.zero, "yes" if each.sp else "no"),
            *(each.recompute, each.micro_batch, duration(plan.step_s), f"{plan.peak_gib:,.1f}"),
            percent(plan.mfu),
        ]


def sweep_rows(result: Result) -> Iterator[list[object]]:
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
