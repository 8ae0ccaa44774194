"""From a plan to what its ranks run, and to the collectives that it lists for each of them."""

from collections.abc import Iterator
from functools import cache
from math import prod

from harness.graph.graph import Graph
from harness.layout.layout import MICRO
from harness.layout.mesh import axes_of, dimension_of, splits_data
from harness.program.work import Communication, Lane, Message, Phase, Work
from harness.program.zero import WEIGHTS
from harness.shard.placement import Collective
from harness.simulate.plan import Plan
from harness.simulate.schedule import actions, by_rank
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
        data_axes, sizes = ("dp", *(a for a in mesh if a != "dp" and splits_data(a))), {}
        for dimension in reversed(layout.order):
            inner = {a.name: a.ranks for a in axes_of(layout) if dimension_of(a.name) == dimension}
            sizes |= {dimension: getattr(layout, dimension) // prod(inner.values())} | inner
    impls = {
        s: program.impls[name]
        for s in sharded.computes
        if (name := s.node.kernel_name or "") in program.impls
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
    program, done = plan.program, [0] * len(plan.program.sharded.segments)
    rerun = cache(program.rerun)
    for chunk in plan.chunks:
        units = []
        for index, segment in enumerate(program.sharded.segments):
            for turn in range(chunk.repeats[index]):
                mode = plan.layout.recompute if turn < chunk.recomputed[index] else "none"
                units.append(Unit(segment, done[index] + turn, rerun(index, mode)))
            done[index] += chunk.repeats[index]
        yield tuple(units)


def listed(plan: Plan, task: Task, stage: int) -> list[Collective]:
    """The collectives in the work that the plan timed, for one step of a rank in that stage."""
    timed, found = plan.step.work, []
    counts = by_rank(plan.layout, timed.counts)[stage].astype(int).tolist()
    for work in timed.estimates.work:
        if isinstance(work.task, Communication | Message):
            runs = (
                _sends(plan, task, stage, work)
                if work.lane == Lane.PIPELINE
                else counts[work.owner]
            )
            runs *= task.micro_batches if work.phase < Phase.STEP_START else 1
            found += work.task.collectives(plan.program.sizes) * runs
    return [one for one in found if one.axis == WEIGHTS or task.grid.ranks(one.axis) > 1]


def _sends(plan: Plan, task: Task, stage: int, work: Work) -> int:
    """How often the rank sends. Its chunks at the pipeline's ends only wait to receive."""
    layout = plan.layout
    chunks = range(stage, layout.chunks, layout.pp)
    if work.phase == Phase.FORWARD:
        return sum(chunk + 1 < layout.chunks for chunk in chunks)
    if work.phase == Phase.BACKWARD:
        received = Wiring(task, results_of(task.whole)).cuts
        return sum(
            any(t.requires_grad for t in received[chunk].values()) for chunk in chunks if chunk
        )
    return stage in (0, layout.pp - 1)  # which sum their tied weights' gradients
