"""Results as JSON. Scripts depend on every key here."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.layout.layout import FOLDED_DEGREES
from harness.layout.mesh import knob_values
from harness.report.files import export_files, export_path
from harness.report.hardware_data import hardware_data, with_choice
from harness.report.own_kernels_view import own_kernels_data
from harness.report.per_op_view import sharding_data
from harness.report.result import Planned, Result
from harness.report.sheets import Row, flat_rows
from harness.search.answers.alternatives import Alternative, differences_s
from harness.search.training_cost import Interval, TrainingCost
from harness.simulate.plan import Plan
from harness.simulate.throughput import Throughput
from harness.simulate.track_record import track_record
from harness.spec.knobs import KNOBS

_SWEEP_FIELDS = ("status", "time_us", "spread", "flops", "bytes", "peak_bytes", "flags", "note")


def result_data(result: Result, report: Path | None = None, out: Path | None = None) -> Any:
    """A result as a JSON object or, for several meshes, as a list of them.

    `report` is the report's path, and `out` the folder of any exported config.
    """
    if result.meshes:
        return with_choice(result, [result_data(mesh, report, out) for mesh in result.meshes])
    planned, measured, mesh = result.planned, result.measured, result.spec.mesh
    data: dict[str, Any] = {"mesh": mesh.name} if mesh.name else {}
    data |= {
        "device": result.device,
        "report": report and str(report),
        "searched": planned.ranking.searched if planned else 0,
        "assumed": dict(planned.assumed) if planned else {},
    }
    if result.failure:
        data["error"] = result.failure
    if planned and planned.graph.obstacles:
        data["unavailable"] = dict(planned.graph.obstacles)
    if measured:
        data["measured"] = measured.data()
    if result.points:
        data["sweeps"] = sweep_data(result)
    if planned and (solved := planned.ranking.solved):
        data["per_op"] = {"gap": solved.gap, "solve_s": solved.seconds} | (
            {"plan": _full_plan_data(result, solved.plan)}
            if solved.plan
            else {"error": solved.reason}
        )
    data |= hardware_data(result, plan_data)
    data["plans"] = [_full_plan_data(result, plan) for plan in result.plans]
    if planned:
        data |= _recommendation_data(result, planned) | own_kernels_data(planned.own_kernels)
    if planned and (export := planned.export):
        data["export"] = {
            "framework": export.framework,
            "path": out and str(export_path(result, out)),
            "text": export.text,
            "files": [
                {"name": path.name, "path": out and str(path), "text": text}
                for path, text in export_files(result, out or ".").items()
            ],
            "refused": list(export.refused),
            "notes": list(export.notes),
            "plan": _full_plan_data(result, export.plan),
        }
    if planned and planned.asked:
        data["why"] = [_alternative_data(asked, result.plans[0]) for asked in planned.asked]
    if planned and (explanation := planned.explanation):
        data["rivals"] = [
            _alternative_data(alternative, result.plans[0])
            for alternative in explanation.alternatives
        ]
        data["frontier"] = [plan_data(plan) for plan in explanation.frontier]
        data["better_batches"] = [
            {"global_batch": batch} | plan_data(plan) for batch, plan in explanation.better_batches
        ]
    return data


def _recommendation_data(result: Result, planned: Planned) -> dict[str, Any]:
    record = track_record(result.spec, planned.graph, planned.cost_model.cluster.device)
    return {
        "recommended": planned.place(planned.best),
        "tied": [planned.place(plan) for plan in planned.tied],
        "track_record": record._asdict() if record else None,
        "settings": dict(planned.settings),
    }


def _alternative_data(alternative: Alternative, first: Plan) -> dict[str, Any]:
    data: dict[str, Any] = {"name": alternative.name, "runs": bool(alternative.plan)}
    if not alternative.plan:
        return data | {"error": alternative.refusal}
    gaps = _with_json_keys(differences_s(alternative.plan.parts_s, first.parts_s))
    return data | {
        "fits": alternative.fits,
        "differences_s": gaps,
        "plan": plan_data(alternative.plan),
    }


def _with_json_keys(parts: Mapping[str, float]) -> dict[str, float]:
    return {part.replace(" ", "_").replace("-", "_"): time_s for part, time_s in parts.items()}


def plan_rows(result: Result) -> list[Row]:
    """A flat row for each plan of each mesh. Kernels and per-op shardings are only in the JSON."""
    return flat_rows(
        {"mesh": mesh.spec.mesh.name, "device": mesh.device, "devices": mesh.spec.mesh.devices}
        | {"place": place}
        | {key: value for key, value in plan_data(plan).items() if key != "kernels"}
        | _training_cost_data(mesh.training_cost(plan))
        | {"recommended": plan is mesh.recommended, "tied": plan in mesh.tied}
        for mesh in result.meshes or (result,)
        for place, plan in enumerate(mesh.plans, 1)
    )


def sweep_rows(result: Result) -> list[Row]:
    """`sweep_data` as flat rows. Several meshes share their sweeps."""
    return flat_rows(next(filter(None, map(sweep_data, result.meshes or (result,))), ()))


def _full_plan_data(result: Result, plan: Plan) -> dict[str, Any]:
    """`plan_data`, with the training cost and, for a per-op plan, each op's sharding."""
    data = plan_data(plan) | _training_cost_data(result.training_cost(plan))
    if (planned := result.planned) and (solved := planned.ranking.solved) and plan is solved.plan:
        data |= {"gap": solved.gap} | sharding_data(plan, planned.cost_model.cluster.device.gpu)
    return data


def plan_data(plan: Plan) -> dict[str, Any]:
    return {
        **_layout_data(plan),
        "stage_layers": list(plan.stage_layers),
        "step_s": plan.step_s,
        "step_s_range": list(plan.step_s_range),
        "peak_gib": plan.peak_gib,
        "peak_gib_range": list(plan.peak_gib_range),
        "host_gib": plan.host_gib,
        "allocated_gib": plan.memory.allocated / 2**30,
        **{rate: getattr(plan, rate) for rate in Throughput._fields},
        "provenance": dict(plan.provenance),
        "kernels": dict(sorted(plan.program.impls.items())),
        "parts_s": _with_json_keys(plan.parts_s),
        "communication_s": dict(plan.communication_s),
        "offload_s": plan.offload_s,
        "parts_gib": {part: size / 2**30 for part, size in plan.memory._asdict().items()},
        "stage_peak_gib": [memory.total / 2**30 for memory in plan.stage_memory],
    }


def degrees() -> list[str]:
    """The knobs that are degrees of parallelism, in the order in which they are shown."""
    return ["dp", "tp", "pp", "cp", *FOLDED_DEGREES]


def _layout_data(plan: Plan) -> dict[str, Any]:
    """Every knob of a plan's layout, the degrees first."""
    layout, values = plan.layout, knob_values(plan.program.graph, plan.layout)
    return {knob: values[knob] for knob in (*degrees(), *KNOBS)} | {
        "order": list(layout.order),
        "per_op": bool(layout.sharded),
    }


def _training_cost_data(cost: TrainingCost) -> dict[str, Any]:
    data: dict[str, Any] = {"steps": cost.steps} if cost.steps else {}
    for key, figure in cost._asdict().items():
        if isinstance(figure, Interval):
            data |= {key: figure.value, f"{key}_range": [figure.low, figure.high]}
    return data


def sweep_data(result: Result) -> list[dict[str, Any]]:
    """A record for each sweep point, pass and implementation; forward and eager come first."""
    by_signature = defaultdict(list)
    for row in result.measured.rows if result.measured else ():
        by_signature[row.key.signature].append(row)
    records = []
    for point in result.points:
        rows = by_signature[point.node.instance.call.signature]
        eager_us = {row.key.direction: row.time_us for row in rows if row.key.impl_name == "eager"}
        for row in sorted(
            rows, key=lambda row: (row.key.direction != "forward", row.key.impl_name != "eager")
        ):
            base_us = eager_us.get(row.key.direction)
            records.append(
                {
                    "sweep": point.sweep,
                    "op": point.node.op,
                    "point": dict(point.values),
                    "inputs": [str(operand) for operand in point.node.instance.call.operands],
                    "pass": row.key.direction,
                    "impl": row.key.impl_name,
                    "speedup": base_us / row.time_us if base_us and row.time_us else None,
                    **{name: getattr(row, name) for name in _SWEEP_FIELDS},
                }
            )
    return records
