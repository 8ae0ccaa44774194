"""From a plan to what its ranks run, and to the collectives that it lists for each of them."""

from collections.abc import Iterator
from functools import cache
from itertools import islice, pairwise
from math import prod

from harness.graph.graph import Graph
from harness.layout.layout import MICRO
from harness.layout.mesh import axes_of, dimension_of, splits_data
from harness.program.work import Communication, Lane, Message, Phase, Work
from harness.program.zero import WEIGHTS
from harness.shard.placement import Collective
from harness.shard.sharded import Sharded
from harness.simulate.plan import Plan
from harness.simulate.schedule import actions, by_rank
from harness.verify.dataflow import Dataflow
from harness.verify.grid import RankGrid
from harness.verify.task import StageLayer, Task
from harness.verify.values import results_of


def task_of(plan: Plan, whole: Graph, overlaps: bool) -> Task:
    """What the ranks need to run a plan. `whole` is its model's unfused graph."""
    layout, program = plan.layout, plan.program
    sharded, micro_batches = program.sharded, layout.micro_batches(program.graph)
    mesh = dict(zip(sharded.mesh.axes, sharded.mesh.sizes, strict=True))
    data_axes: tuple[str, ...] = (MICRO,)
    sizes = {axis: size for axis, size in mesh.items() if axis != MICRO}
    if not sharded.graph.placed:
        data_axes = ("dp", *(axis for axis in mesh if axis != "dp" and splits_data(axis)))
        sizes = {}
        for dimension in reversed(layout.order):
            inner = {
                axis.name: axis.ranks
                for axis in axes_of(layout)
                if dimension_of(axis.name) == dimension
            }
            sizes |= {dimension: getattr(layout, dimension) // prod(inner.values())} | inner
    impls = {
        compute: program.impls[name]
        for compute in sharded.computes
        if (name := compute.node.kernel_name or "") in program.impls
    }
    return Task(
        layout,
        sharded,
        whole,
        RankGrid(sizes),
        data_axes,
        micro_batches,
        tuple(_chunks(plan)),
        actions(layout, micro_batches),
        impls,
        program.optimizer,
        overlaps,
    )


def _chunks(plan: Plan) -> Iterator[tuple[StageLayer, ...]]:
    """The layers of each pipeline chunk, with what each recomputes."""
    program, layers = plan.program, _layers(plan.program.sharded)
    rerun, segments = cache(program.rerun), program.sharded.segments
    for chunk in plan.chunks:
        to_recompute, own = list(chunk.recomputed), []
        for layer in islice(layers, sum(chunk.repeats)):
            index = segments.index(layer.segment)
            mode = plan.layout.recompute if to_recompute[index] > 0 else "none"
            to_recompute[index] -= 1
            own.append(layer._replace(rerun=rerun(index, mode)))
        yield tuple(own)


def _layers(sharded: Sharded) -> Iterator[StageLayer]:
    """All the repeats of the segments, in the order in which they run."""
    for segment in sharded.segments:
        if not (block := segment.block):
            yield StageLayer(segment, 0, ())
            continue
        keys = [segment.input, *(f"{block.name}\0{n}" for n in range(1, block.count)), block.name]
        for (layer, repeat), ends in zip(
            sharded.graph.in_place_of[block], pairwise(keys), strict=True
        ):
            yield StageLayer(sharded.segment_of[layer], repeat, (), *ends)


def listed_collectives(plan: Plan, task: Task, stage: int) -> list[Collective]:
    """The collectives in the work that the plan timed, for one step of a rank in that stage."""
    timed, collectives = plan.step.work, []
    counts = by_rank(plan.layout, timed.counts)[stage].astype(int).tolist()
    for work in timed.estimates.work:
        if isinstance(work.task, Communication | Message):
            runs = (
                _sends(plan, task, stage, work)
                if work.lane == Lane.PIPELINE
                else counts[work.owner]
            )
            runs *= task.micro_batches if work.phase < Phase.STEP_START else 1
            collectives += work.task.collectives(plan.program.sizes) * runs
    return [
        collective
        for collective in collectives
        if collective.axis == WEIGHTS or task.grid.ranks(collective.axis) > 1
    ]


def _sends(plan: Plan, task: Task, stage: int, work: Work) -> int:
    """How many sends the rank makes for this work. A pipeline's end chunks only receive."""
    layout = plan.layout
    chunks = range(stage, layout.chunks, layout.pp)
    if work.phase == Phase.FORWARD:
        return sum(chunk + 1 < layout.chunks for chunk in chunks)
    if work.phase == Phase.BACKWARD:
        received = Dataflow(task, results_of(task.whole)).received
        return sum(
            any(tensor.requires_grad for tensor in received[chunk].values())
            for chunk in chunks
            if chunk
        )
    return stage in (0, layout.pp - 1)  # the stages that sum their tied weights' gradients
