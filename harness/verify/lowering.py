"""From a plan to what its ranks run, and to the collectives that it lists for each of them."""

from collections.abc import Iterator

from harness.graph.graph import Graph
from harness.layout.layout import MICRO
from harness.program import zero
from harness.program.program import REPLICA_AXES
from harness.shard.placement import Collective
from harness.shard.sharded import Move
from harness.simulate.plan import Plan
from harness.simulate.schedule import actions, by_rank
from harness.verify.buckets import WEIGHTS
from harness.verify.grid import Grid
from harness.verify.task import Task, Unit
from harness.verify.values import results_of
from harness.verify.wiring import Wiring


def task_of(plan: Plan, whole: Graph, overlaps: bool) -> Task:
    layout, program = plan.layout, plan.program
    sharded, count = program.sharded, layout.micro_batches(program.graph)
    mesh = dict(zip(sharded.mesh.axes, sharded.mesh.sizes, strict=True))
    data_axes: tuple[str, ...] = (MICRO,)
    sizes = {axis: size for axis, size in mesh.items() if axis != MICRO}
    if not sharded.graph.placed:
        data_axes, sizes, ep = REPLICA_AXES, {}, mesh.get("ep", 1)
        for axis in reversed(layout.order):
            sizes |= (
                {"dp": layout.dp // ep, "ep": ep} if axis == "dp" else {axis: getattr(layout, axis)}
            )
    impls = {
        s: program.impls[name]
        for s in sharded.computes
        if (name := s.node.kernel_name) in program.impls
    }
    return Task(
        layout,
        sharded,
        whole,
        Grid(sizes),
        data_axes,
        count,
        tuple(_chunks(plan)),
        actions(layout, count),
        impls,
        program.optimizer,
        overlaps,
    )


def _chunks(plan: Plan) -> Iterator[tuple[Unit, ...]]:
    program, done = plan.program, [0] * len(plan.program.pieces)
    for chunk in plan.chunks:
        units = []
        for index, segment in enumerate(program.sharded.segments):
            for turn in range(chunk.repeats[index]):
                mode = plan.layout.recompute if turn < chunk.recomputed[index] else "none"
                units.append(
                    Unit(segment, done[index] + turn, program.activations(mode)[index].rerun)
                )
            done[index] += chunk.repeats[index]
        yield tuple(units)


def listed(plan: Plan, task: Task, stage: int) -> list[Collective]:
    """For one step of a rank in that pipeline stage."""
    found = [*_in_ops(task, stage), *_between_stages(plan, task, stage)]
    layout, program = plan.layout, plan.program
    counts = by_rank(layout, zero.holding_counts(program, layout, plan.chunks))[stage]
    for holding, count in zip(program.holdings, counts.astype(int).tolist(), strict=True):
        for moment, kind, _, size in zero.traffic(program, layout, holding):
            each = moment in (zero.Moment.EACH_FORWARD, zero.Moment.EACH_BACKWARD)
            uses = sum(chunk.repeats[holding.piece] for chunk in plan.chunks[stage :: layout.pp])
            found += [Collective(kind, WEIGHTS, round(size))] * (
                uses * task.micro_batches if each else count
            )
    return found


def _in_ops(task: Task, stage: int) -> Iterator[Collective]:
    axes, once = task.sharded.mesh.axes, set[tuple[str, int, Collective]]()
    for unit in (unit for chunk in task.chunks[stage :: task.layout.pp] for unit in chunk):
        found = [each for step in (*unit.segment.steps, *unit.rerun) for each in step.forward]
        for step in unit.segment.steps:
            name = step.inputs[0] if isinstance(step, Move) else ""
            waiting = [axes[axis] for axis in task.summing.waiting(name)]
            found += (each for each in step.backward if each.axis not in waiting)
            late = (each for each in step.backward if each.axis in set(waiting) - {*task.data_axes})
            once.update((name, unit.repeat, each) for each in late)
        yield from [each for each in found if task.grid.ranks(each.axis) > 1] * task.micro_batches
    yield from (each for _, _, each in once)


def _between_stages(plan: Plan, task: Task, stage: int) -> Iterator[Collective]:
    layout, program = plan.layout, plan.program
    if layout.pp == 1:
        return
    carry = program.sharded.types[program.graph.blocks[0].carry]
    cuts = Wiring(task, results_of(task.whole)).cuts
    for chunk in range(stage, layout.chunks, layout.pp):
        returns = chunk > 0 and any(each.requires_grad for each in cuts[chunk].values())
        sends = (chunk + 1 < layout.chunks) + returns
        yield from [Collective("send_recv", "pp", carry.nbytes)] * sends * task.micro_batches
    for each in program.holdings if stage in (0, layout.pp - 1) else ():
        if each.first != each.piece and not each.repeated:
            for weight in each.trained:
                yield Collective("all_reduce", "pp", program.optimizer.gradient_bytes(weight))
