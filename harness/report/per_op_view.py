"""A sharding that was chosen op by op: each op's placement, and each collective."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.layout.layout import MICRO
from harness.report.graph_view import graph_data
from harness.report.text import duration, escape, markdown_table, percent, size
from harness.shard.placement import PARTIAL, WHOLE, Placement
from harness.shard.sharded import Compute, Sharded
from harness.simulate.plan import Plan, Ranking, Solved

MOST_ROWS = 500


def sharding_data(plan: Plan, gpu: bool) -> dict[str, Any]:
    """For one micro-batch. The ops are as `validate` gives them, before any are fused."""
    if not (sharded := plan.layout.sharded):
        return {}
    ops = graph_data(sharded, (), gpu)["ops"]
    for op in ops:
        op["shard"].pop(MICRO, None)
        for key in ("partial", "same_seed"):
            op[key] = [axis for axis in op[key] if axis != MICRO]
        for key in ("collectives", "backward_collectives"):
            op[key] = [each for each in op[key] if each["axis"] != MICRO]
    placements = {
        e.name: _states(sharded, sharded.placements[e.name]) for e in sharded.graph.inputs
    }
    return {
        "axes": _states(sharded, sharded.mesh.sizes),
        "recompute_blocks": sorted(plan.layout.recompute_blocks or ()),
        "inputs": placements,
        "ops": ops,
    }


def section(ranking: Ranking) -> Iterator[str]:
    if not (solved := ranking.solved):
        return
    yield "## Per-op sharding"
    if not (plan := solved.plan) or not (sharded := plan.layout.sharded):
        yield f"The solver gave no plan: {escape(solved.reason)}."
        return
    mesh = " × ".join(f"{a} {n}" for a, n in _states(sharded, sharded.mesh.sizes).items())
    yield (
        f"On the mesh {escape(mesh)}, the solver's plan takes {duration(plan.step_s)} a step and "
        f"{plan.peak_gib:,.1f} GiB a device. {_standing(plan, ranking)} {proof(solved)}"
    )
    if blocks := plan.layout.recompute_blocks:
        yield f"It recomputes {escape(', '.join(sorted(blocks)))}."
    yield (
        "`axis:1` splits dimension 1 over that axis, and `axis:sum` is a sum still to be taken. "
        "Shapes and bytes are those of one micro-batch."
    )
    headers = "op", "calls", "inputs", "result", "local shape"
    yield from _table(headers, [_op_row(sharded, instruction) for instruction in sharded.computes])
    if rows := list(_collective_rows(sharded)):
        yield from _table(("op", "on", "pass", "collective", "axis", "bytes", "calls"), rows)
    else:
        yield "It needs no collective."


def proof(solved: Solved) -> str:
    if solved.gap is None:
        return "The search was cut short, so its gap is unknown."
    return f"Its gap to the solver's bound is {solved.gap:.2%}."


def _standing(plan: Plan, ranking: Ranking) -> str:
    best = ranking.plans[0]
    if plan is best:
        return "It is the recommended plan."
    if (slower := plan.step_s / best.step_s - 1) < 5e-4:
        return "The recommended layout is as fast."
    return f"That is {percent(slower)} slower than the recommended layout."


def _table(headers: tuple[str, ...], rows: list[tuple[object, ...]]) -> Iterator[str]:
    yield markdown_table(headers, rows[:MOST_ROWS])
    if len(rows) > MOST_ROWS:
        yield f"`--json` has the other {len(rows) - MOST_ROWS:,}."


def _op_row(sharded: Sharded, instruction: Compute) -> tuple[object, ...]:
    node = instruction.node
    inputs = []
    for name, moved in zip(node.inputs, instruction.inputs, strict=True):
        held, used = (_words(sharded, sharded.placements[each]) for each in (name, moved))
        inputs.append(f"{held} → {used}" if held != used else used)
    return (
        f"{node.name} ({node.op})",
        node.count,
        ", ".join(inputs),
        ", ".join(_words(sharded, sharded.placements[name]) for name in node.outputs),
        ", ".join(str(list(each.shape)) for each in instruction.instance.outputs),
    )


def _collective_rows(sharded: Sharded) -> Iterator[tuple[object, ...]]:
    for segment in sharded.segments:
        for instruction in segment.instructions:
            tensor = "its statistics" if isinstance(instruction, Compute) else instruction.inputs[0]
            for way, found in (
                ("forward", instruction.forward),
                ("backward", instruction.backward),
            ):
                for kind, axis, count in found:
                    if axis != MICRO:
                        yield (
                            instruction.node.name,
                            tensor,
                            way,
                            kind,
                            axis,
                            size(count),
                            segment.count,
                        )


def _states(sharded: Sharded, placement: Placement) -> Mapping[str, int]:
    pairs = zip(sharded.mesh.axes, placement, strict=True)
    return {axis: state for axis, state in pairs if axis != MICRO and state != WHOLE}


def _words(sharded: Sharded, placement: Placement) -> str:
    states = _states(sharded, placement).items()
    return " ".join(f"{a}:{'sum' if dim == PARTIAL else dim}" for a, dim in states) or "whole"
