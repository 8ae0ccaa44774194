"""What a layout asks of its devices and links, at the cost table's prices.

Nothing here knows what overlaps or waits: `timing` makes a step of it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from math import ceil, log2, prod

import numpy as np

from harness.costs.cost_model import PROVENANCES, Estimate
from harness.costs.roofline import Cluster, Group
from harness.layout.layout import MICRO, Layout
from harness.layout.stages import cut
from harness.measure.job import Job
from harness.program import zero
from harness.program.liveness import in_core
from harness.program.program import REPLICA_AXES, Program
from harness.shard.placement import Collective
from harness.shard.sharded import Compute, Step
from harness.simulate.constants import TRITON_LAUNCHES
from harness.simulate.op_times import OpTimes
from harness.simulate.schedule import Array
from harness.spec.schema import Spec

# A row is a kind of work. Each pass has one for each of its six kinds.
FORWARD, BACKWARD, RECOMPUTE = 0, 6, 12
MATMUL, ATTENTION, OTHER, BLOCKING, BESIDE_MATMUL, BESIDE_ATTENTION = range(6)
DATA = 18  # and the next three, by `zero.Moment`
WEIGHT_GRADIENTS = 22  # the part of backward's matmuls that a schedule may put off
SEND, TIED, ONCE, UPDATE, ACCUMULATE, ROWS = range(23, 29)
_CONSTANT_OF = {MATMUL: "matmul", ATTENTION: "attention", OTHER: "pointwise"}
_CONSTANT_OF |= {UPDATE: "optimizer", ACCUMULATE: "optimizer"}

# A row's columns. Its microseconds stand twice: by how many doublings of one node they span, and
# by provenance. Errors are added, not added in quadrature: a wrong model is wrong in every layer.
# It also counts its calls, the ranks of its collectives, and their hops between nodes.
TIERS = 12
CALLS, RANKS, HOPS, SOURCES = range(TIERS, TIERS + 4)
DOUBT, COLUMNS = SOURCES + 3, SOURCES + 4

Groups = tuple[tuple[str, Group], ...]


@dataclass(frozen=True)
class Demand:
    """Work comes in lines, such as a layer's ops or the traffic on its weights."""

    layout: Layout
    micro_batches: int
    lines: Array  # by line, row and column
    counts: Array  # by chunk and line
    overlaps_data: bool


class Demands:
    def __init__(self, spec: Spec, op_prices: OpTimes, batch: int) -> None:
        self.spec, self.batch = spec, batch
        self.op_prices, self.prices = op_prices, op_prices.prices
        self._ops = cache(self._op_lines)
        self._pieces = cache(self._piece_lines)
        self._weights = cache(self._weight_lines)

    def price(self, job: Job, kind: int) -> Estimate:
        """Of an op in that kind of work."""
        return self.op_prices.op(job, _CONSTANT_OF[kind])

    def least(self, program: Program, layout: Layout) -> Array:
        """One micro-batch's ops through every stage, as one line."""
        return np.tensordot(
            [piece.segment.count for piece in program.pieces], self._ops(program), 1
        )

    def of(self, program: Program, layout: Layout, weights: bool = True) -> Demand:
        """Without `weights`, it leaves out their traffic and their update."""
        chunks, used = cut(program.sharded, layout), _used_axes(program)
        groups = tuple(each for each in groups_of(program, layout) if each[0] in used)
        repeats = np.array([each.repeats for each in chunks])
        recomputed = np.array([each.recomputed for each in chunks])
        modes, per_op = ("none", layout.recompute), layout.sharded is not None
        lines = [self._pieces(program, mode, groups, per_op) for mode in modes]
        counts = [repeats - recomputed, recomputed]
        if layout.pp > 1:
            lines.append(self._sends(program, layout))
            counts.append(np.ones((len(chunks), 1)))
        if weights:
            alike = Layout(
                layout.dp,
                layout.tp,
                layout.pp,
                layout.zero,
                cp=layout.cp,
                zero_group=layout.zero_group,
                order=layout.order,
            )
            lines.append(self._weights(program, alike))
            counts.append(zero.holding_counts(program, layout, chunks))
        framework = self.spec.framework
        overlaps = (layout.pp == 1 or framework.overlaps_with_pp) and (
            not layout.zero or framework.overlaps_zero
        )
        return Demand(
            layout,
            self.batch // (layout.dp * layout.micro_batch),
            np.concatenate(lines),
            np.hstack(counts, dtype=float),
            overlaps and self.spec.train.overlap != "none",
        )

    def _launches(self, job: Job) -> float:
        """The host's time for it, in eager ops."""
        # Where our kernels only stand in for a trainer's, its own `launch_us` covers them.
        if job.impl == "triton" and self.spec.trainer_fuses is None:
            return TRITON_LAUNCHES
        return job.touches_data

    def _op_lines(self, program: Program) -> Array:
        self.op_prices.prefetch(use.job for piece in program.pieces for use in piece.uses)
        lines = np.zeros((len(program.pieces), ROWS, COLUMNS))
        for piece, line in zip(program.pieces, lines, strict=True):
            trained = {each.name for each in piece.weights if each.type.requires_grad}
            for _, job, in_backward, step in piece.uses:
                kind, runs = kind_of(step), step.runs if step else 1
                price = self.price(job, kind)
                row = (BACKWARD if in_backward else FORWARD) + kind
                _charge(line[row], price, runs, calls=self._launches(job))
                if step and row == BACKWARD + MATMUL and trained & set(map(source_of, step.inputs)):
                    operands = step.instance.call.operands
                    products = sum(each.requires_grad and each.ndim > 1 for each in operands)
                    _charge(line[WEIGHT_GRADIENTS], price, runs / max(products, 1))
        return lines

    def _piece_lines(self, program: Program, recompute: str, groups: Groups, per_op: bool) -> Array:
        lines, by_axis = self._ops(program).copy(), dict(groups)
        hides_all = self.spec.train.overlap == "all"
        hides_backward = self.spec.framework.hides_backward_tp

        def move(
            line: Array, start: int, step: Step, found: Iterable[Collective], early: bool
        ) -> None:
            for kind, group, size, axis in joined(found, by_axis):
                # Only the gradient of a linear's input can travel while that of its weight is made.
                hidden = hides_all or (
                    hides_backward and early and (start == RECOMPUTE or kind != "all_gather")
                )
                row = (
                    BESIDE_MATMUL if hidden and axis == "tp" and kind != "all_to_all" else BLOCKING
                )
                row = BESIDE_ATTENTION if axis == "cp" and in_core(step) else row
                self.traffic(line[start + row], kind, group, size)

        for piece, line, activations in zip(
            program.pieces, lines, program.activations(recompute), strict=True
        ):
            weights = {each.name for each in piece.weights}
            # A sharding that was chosen op by op moves its weights as ZeRO does.
            apart = {s for s in piece.segment.steps if per_op and zero.moves_weight(s, weights)}
            for moment, kind, axis, total in zero.buckets(program, apart, activations.rerun):
                self.traffic(line[DATA + moment], kind, by_axis[axis], total)
            for step in (each for each in piece.segment.steps if each not in apart):
                move(line, FORWARD, step, step.forward, early=False)
                back = [each for each in step.backward if not summed_apart(program, step, each)]
                if zero.moves_weight(step, weights):
                    for kind, group, size, _ in joined(back, by_axis):
                        self.traffic(line[ONCE], kind, group, size)
                else:
                    move(line, BACKWARD, step, back, early=True)
            for step in (each for each in activations.rerun if each not in apart):
                move(line, RECOMPUTE, step, step.forward, early=recompute != "full")
                if isinstance(step, Compute):
                    job = program.jobs_of(step)[0]
                    _charge(
                        line[RECOMPUTE + kind_of(step)],
                        self.price(job, kind_of(step)),
                        step.runs,
                        calls=self._launches(job),
                    )
        return lines

    def _weight_lines(self, program: Program, layout: Layout) -> Array:
        lines, optimizer = np.zeros((len(program.holdings), ROWS, COLUMNS)), program.optimizer
        for holding, line in zip(program.holdings, lines, strict=True):
            for moment, *collective in zero.traffic(program, layout, holding):
                self.traffic(line[DATA + moment], *collective)  # type: ignore[arg-type]
            parts = zero.shards(program, layout, holding)
            for times, job in optimizer.update(holding.trained):
                _charge(line[UPDATE], self.price(job, UPDATE), times / parts.state)
            for times, job in optimizer.accumulation(holding.trained):
                if not self.spec.framework.fuses_accumulation:
                    _charge(line[ACCUMULATE], self.price(job, ACCUMULATE), times / parts.gradients)
            if holding.first != holding.piece and holding.trained and layout.pp > 1:
                ends = Group(2, layout.stride("pp") * (layout.pp - 1))
                size = sum(map(optimizer.gradient_bytes, holding.trained))
                self.traffic(line[TIED], "all_reduce", ends, size)
        return lines

    def _sends(self, program: Program, layout: Layout) -> Array:
        """An end chunk has one neighbour, but it waits to receive too."""
        line = np.zeros((1, ROWS, COLUMNS))
        size: float = program.sharded.types[program.graph.blocks[0].carry].nbytes
        if self.spec.framework.scatters_sends and layout.tp > 1 and not layout.sp:
            self.traffic(line[0, SEND], "all_gather", Group(layout.tp, layout.stride("tp")), size)
            size /= layout.tp
        self.traffic(line[0, SEND], "send_recv", Group(layout.pp, layout.stride("pp")), size)
        return line

    def traffic(self, row: Array, kind: str, group: Group, size: float) -> None:
        tier = tier_of(self.prices.cluster, kind, group)
        _charge(row, self.prices.collective(kind, group, size), tier=tier, calls=group.ranks > 1)
        row[RANKS] += group.ranks * (group.ranks > 1)
        ring = group.ranks - 1
        hops = {"all_gather": ring, "reduce_scatter": ring, "all_reduce": 2 * log2(group.ranks)}
        row[HOPS] += hops.get(kind, 1) * (tier > 0)


def tier_of(cluster: Cluster, kind: str, group: Group) -> int:
    nodes = group.ranks / cluster.in_node(group)
    return min(ceil(log2(min(nodes, 2) if kind == "send_recv" else nodes)), TIERS - 1)


def _charge(row: Array, price: Estimate, times: float = 1, tier: int = 0, calls: float = 0) -> None:
    time_us = price.time_us * times
    row[tier] += time_us
    row[CALLS] += calls * times
    row[SOURCES + PROVENANCES.index(price.provenance)] += time_us
    row[DOUBT] += time_us * price.uncertainty


def kind_of(step: Compute | None) -> int:
    if step is None:
        return OTHER
    op = step.instance.call.op
    multiplies = op.category in ("linear", "conv") or op.composite
    return ATTENTION if in_core(step) else MATMUL if multiplies else OTHER


def source_of(name: str) -> str:
    """The tensor that this one is, in whatever placement."""
    return name.partition("\0")[0]


def summed_apart(program: Program, step: Step, collective: Collective) -> bool:
    """Summing gradients over the replicas is priced by the ZeRO stage."""
    replicated = collective.axis in REPLICA_AXES and collective.kind == "all_reduce"
    return replicated and not program.graph.placed and not isinstance(step, Compute)


@lru_cache(maxsize=2**12)
def _used_axes(program: Program) -> set[str]:
    """Layouts that differ only on other axes share their pieces' lines."""
    steps = program.sharded.steps
    backward = (c for step in steps for c in step.backward if not summed_apart(program, step, c))
    return {each.axis for each in (*backward, *(c for step in steps for c in step.forward))}


def joined(
    collectives: Iterable[Collective], groups: dict[str, Group]
) -> list[tuple[str, Group, int, str]]:
    """All-to-alls on one axis after another are run as one, among all their ranks."""
    found: list[tuple[str, Group, int, str]] = []
    for kind, axis, size in collectives:
        group = groups[axis]
        if found and found[-1][0] == kind == "all_to_all":
            last = found.pop()[1]
            group = Group(last.ranks * group.ranks, min(last.stride, group.stride))
        found.append((kind, group, size, axis))
    return found


def groups_of(program: Program, layout: Layout) -> Groups:
    mesh = program.sharded.mesh
    if program.graph.placed:
        sizes = [1 if axis == MICRO else n for axis, n in zip(mesh.axes, mesh.sizes, strict=True)]
        return tuple((a, Group(sizes[i], prod(sizes[i + 1 :]))) for i, a in enumerate(mesh.axes))
    found = {axis: Group(getattr(layout, axis), layout.stride(axis)) for axis in ("dp", "tp", "cp")}
    if "ep" in mesh.axes:  # the innermost of dp's ranks
        found["ep"] = Group(mesh.sizes[mesh.axes.index("ep")], layout.stride("dp"))
    return tuple(found.items())
