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
    """A per-op plan's JSON for one micro-batch. Its ops are as `validate` gives them, unfused."""
    if not (sharded := plan.layout.sharded):
        return {}
    ops = graph_data(sharded, (), gpu)["ops"]
    for op in ops:
        op["shard"].pop(MICRO, None)
        for key in ("partial", "same_seed"):
            op[key] = [axis for axis in op[key] if axis != MICRO]
        for key in ("collectives", "backward_collectives"):
            op[key] = [collective for collective in op[key] if collective["axis"] != MICRO]
    placements = {
        tensor.name: _by_axis(sharded, sharded.placements[tensor.name])
        for tensor in sharded.graph.inputs
    }
    return {
        "axes": _by_axis(sharded, sharded.mesh.sizes),
        "recompute_blocks": sorted(plan.layout.recompute_blocks or ()),
        "inputs": placements,
        "ops": ops,
    }


def section(ranking: Ranking, best: Plan) -> Iterator[str]:
    if not (solved := ranking.solved):
        return
    yield "## Per-op sharding"
    if not (plan := solved.plan) or not (sharded := plan.layout.sharded):
        yield f"The solver gave no plan: {escape(solved.reason)}."
        return
    mesh = " × ".join(
        f"{axis} {ranks}" for axis, ranks in _by_axis(sharded, sharded.mesh.sizes).items()
    )
    yield (
        f"On the mesh {escape(mesh)}, the solver's plan takes {duration(plan.step_s)} a step and "
        f"{plan.peak_gib:,.1f} GiB a device. {_against_winner(plan, best)} "
        f"{_gap_sentence(solved)}"
    )
    if blocks := plan.layout.recompute_blocks:
        yield f"It recomputes {escape(', '.join(sorted(blocks)))}."
    yield (
        "Placements are DTensor's, one for each axis of the mesh: `Shard(1)` splits dimension 1, "
        "`Replicate` is a whole copy on each rank, and `Partial` is a sum still to be taken. "
        "Shapes and bytes are those of one micro-batch."
    )
    headers = "op", "calls", "inputs", "output", "local shape"
    yield from _table(headers, [_op_row(sharded, instruction) for instruction in sharded.computes])
    if rows := list(_collective_rows(sharded)):
        yield from _table(("op", "on", "pass", "collective", "axis", "bytes", "calls"), rows)
    else:
        yield "It needs no collective."


def _gap_sentence(solved: Solved) -> str:
    if solved.gap is None:
        return "The search was cut short, so its gap is unknown."
    return f"Its gap to the solver's bound is {solved.gap:.2%}."


def _against_winner(plan: Plan, best: Plan) -> str:
    if plan is best:
        return "It is the recommended plan."
    if (slower := plan.step_s / best.step_s - 1) < -5e-4:
        return "It ties with the recommended layout."
    if slower < 5e-4:
        return "The recommended layout is as fast."
    return f"That is {percent(slower)} slower than the recommended layout."


def _table(headers: tuple[str, ...], rows: list[tuple[object, ...]]) -> Iterator[str]:
    yield markdown_table(headers, rows[:MOST_ROWS])
    if len(rows) > MOST_ROWS:
        yield f"`--json` has the other {len(rows) - MOST_ROWS:,}."


def _op_row(sharded: Sharded, instruction: Compute) -> tuple[object, ...]:
    node = instruction.node
    inputs = []
    for name, resharded in zip(node.inputs, instruction.inputs, strict=True):
        held, used = (
            _placement_text(sharded, sharded.placements[tensor]) for tensor in (name, resharded)
        )
        inputs.append(f"{held} → {used}" if held != used else used)
    return (
        f"{node.name} ({node.op})",
        node.count,
        ", ".join(inputs),
        ", ".join(_placement_text(sharded, sharded.placements[name]) for name in node.outputs),
        ", ".join(str(list(output.shape)) for output in instruction.instance.outputs),
    )


def _collective_rows(sharded: Sharded) -> Iterator[tuple[object, ...]]:
    for segment in sharded.segments:
        for instruction in segment.instructions:
            op = instruction.node.name
            tensor = "its statistics" if isinstance(instruction, Compute) else instruction.inputs[0]
            passes = {"forward": instruction.forward, "backward": instruction.backward}
            for direction, collectives in passes.items():
                for kind, axis, nbytes in collectives:
                    if axis != MICRO:
                        yield op, tensor, direction, kind, axis, size(nbytes), segment.count


def _by_axis(sharded: Sharded, placement: Placement) -> Mapping[str, int]:
    """A placement, or the mesh's sizes, by axis name; without replicated axes and micro-batches."""
    pairs = zip(sharded.mesh.axes, placement, strict=True)
    return {axis: state for axis, state in pairs if axis != MICRO and state != WHOLE}


def _placement_text(sharded: Sharded, placement: Placement) -> str:
    """A placement as DTensor writes it: `Shard(0)` or, on two axes, `(Shard(0), Replicate)`."""
    names = [
        {WHOLE: "Replicate", PARTIAL: "Partial"}.get(state, f"Shard({state})")
        for axis, state in zip(sharded.mesh.axes, placement, strict=True)
        if axis != MICRO
    ]
    if len(names) > 1:
        return f"({', '.join(names)})"
    return names[0] if names else "Replicate"
