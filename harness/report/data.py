"""Results as JSON. Scripts depend on every key here."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.plan.plan import Plan
from harness.report.result import Result

_SWEPT = ("status", "time_us", "spread", "flops", "bytes", "peak_bytes", "flags", "note")


def result_data(result: Result, report: Path | None = None) -> dict[str, Any]:
    planned, measured = result.planned, result.measured
    data: dict[str, Any] = {
        "device": planned.prices.cluster.device.name if planned else measured and measured.device,
        "report": report and str(report),
        "searched": planned.ranking.searched if planned else 0,
        "assumed": dict(planned.assumed) if planned else {},
    }
    if measured:
        counts = ("device", "new", "reused", "skipped", "failed")
        data["measured"] = {key: getattr(measured, key) for key in counts}
    if result.points:
        data["sweeps"] = sweep_data(result)
    return data | {"plans": [plan_data(plan) for plan in result.plans]}


def plan_data(plan: Plan) -> dict[str, Any]:
    return {
        **dict.fromkeys(("dp", "tp", "pp", "vpp", "cp", "ep"), 1),
        **asdict(plan.layout),
        "step_s": plan.step_s,
        "step_s_range": list(plan.step_s_range),
        "peak_gib": plan.peak_gib,
        "mfu": plan.mfu,
        "tokens_per_s": plan.tokens_per_s,
        "provenance": dict(plan.provenance),
        "kernels": dict(sorted(plan.program.impls.items())),
        "stage_layers": list(plan.stage_layers),
        "parts_s": {
            part.replace(" ", "_").replace("-", "_"): s for part, s in plan.parts_s.items()
        },
        "parts_gib": {part: size / 2**30 for part, size in plan.memory._asdict().items()},
    }


def sweep_data(result: Result) -> list[dict[str, Any]]:
    rows = defaultdict(list)
    for row in result.measured.rows if result.measured else ():
        rows[row.key.signature].append(row)
    found = []
    for point in result.points:
        own = rows[point.node.instance.call.signature]
        eager = {row.key.direction: row.time_us for row in own if row.key.impl == "eager"}
        for row in sorted(own, key=lambda r: (r.key.direction != "forward", r.key.impl != "eager")):
            base_us = eager.get(row.key.direction)
            found.append(
                {
                    "sweep": point.sweep,
                    "op": point.node.op,
                    "point": dict(point.values),
                    "inputs": [str(each) for each in point.node.instance.call.operands],
                    "pass": row.key.direction,
                    "impl": row.key.impl.rpartition("@")[0] or row.key.impl,
                    "speedup": base_us / row.time_us if base_us and row.time_us else None,
                    **{name: getattr(row, name) for name in _SWEPT},
                }
            )
    return found
