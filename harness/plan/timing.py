"""What each pipeline stage spends in one step."""

from collections.abc import Iterable, Mapping
from functools import cache
from math import prod
from typing import NamedTuple

from harness.costs.prices import Prices
from harness.costs.roofline import Group
from harness.plan.layout import Layout
from harness.plan.ledger import Ledger, charge, empty, part_of, total_us
from harness.plan.program import Program
from harness.plan.stages import Stage
from harness.shard.placement import Collective
from harness.shard.sharded import Compute

# Assumed: traffic that runs beside compute takes its cores and memory bandwidth for this share of
# the traffic's own time.
OVERLAP_COST = 0.15

# For each ZeRO stage, the collectives on each unit of weights: in every forward, in every
# backward, with the last backward, and with the next step's first forward.
_ZERO: dict[int, tuple[tuple[str, ...], ...]] = {
    0: ((), (), ("all_reduce",), ()),
    1: ((), (), ("reduce_scatter",), ("all_gather",)),
    2: ((), ("reduce_scatter",), (), ("all_gather",)),
    3: (("all_gather",), ("all_gather", "reduce_scatter"), (), ()),
}


class StageTime(NamedTuple):
    forward: Ledger  # of one micro-batch
    backward: Ledger
    finish: Ledger  # once a step


class Timing:
    def __init__(self, prices: Prices, overlap: bool) -> None:
        self.prices, self.overlap = prices, overlap
        self._ops = cache(self._op_ledgers)
        self._pieces = cache(self._piece_ledgers)

    def least_us(self, program: Program, layout: Layout) -> float:
        """One micro-batch through every stage: its ops and the traffic on tp, and nothing else."""
        group, total = Group(layout.tp, 1), 0.0
        for piece, ledgers in zip(program.pieces, self._ops(program), strict=True):
            moved = () if program.graph.placed else piece.forward + piece.backward
            prices = (
                self.prices.collective(kind, group, n) for kind, axis, n in moved if axis == "tp"
            )
            each_us = sum(map(total_us, ledgers)) + sum(price.time_us for price in prices)
            total += piece.segment.count * each_us
        return total

    def stage(self, program: Program, layout: Layout, stage: Stage) -> StageTime:
        groups = _groups(program, layout)
        forward, backward, finish = empty(), empty(), empty()
        pieces = self._pieces(program, layout.recompute, tuple(groups.items()))
        for count, piece in zip(stage.repeats, pieces, strict=True):
            forward += count * piece.forward
            backward += count * piece.backward
            finish += count * piece.finish

        windows = total_us(forward), total_us(backward)
        if not program.graph.placed and layout.dp > 1:
            ledgers = forward, backward, finish, finish
            for ledger, kinds, window in zip(
                ledgers, _ZERO[layout.zero], (*windows, *windows[::-1]), strict=True
            ):
                if kinds:
                    ledger += self._exposed(kinds, groups["dp"], stage, window)
        if layout.pp > 1:
            self._add_sends(program, layout, stage, StageTime(forward, backward, finish))
        if program.bucket:
            update, accumulate = map(self.prices.op, program.bucket)
            buckets = stage.trained / program.bucket[0].instance.outputs[0].numel
            charge(finish, "optimizer", update, buckets / (layout.dp if layout.zero else 1))
            # Every backward but the first adds its gradients to those that are held.
            later = 1 - 1 / layout.micro_batches(program.graph)
            held = buckets / (layout.dp if layout.zero >= 2 else 1)
            charge(backward, "optimizer", accumulate, held * later)
        return StageTime(forward, backward, finish)

    def _exposed(
        self, kinds: Iterable[str], group: Group, stage: Stage, window_us: float
    ) -> Ledger:
        """What is left of the traffic on a stage's weights after it overlaps with compute."""
        traffic, units = empty(), 0
        for count, size in zip(stage.repeats, stage.unit_bytes, strict=True):
            if size:
                units += count
                for kind in kinds:
                    price = self.prices.collective(kind, group, size)
                    charge(traffic, "data-parallel traffic", price, count)
        if not (self.overlap and units):
            return traffic
        # One unit has no compute to hide behind: the first to be gathered, the last to be reduced.
        hidden = (1 - 1 / units) * min(1.0, window_us / total_us(traffic))
        return traffic * (1 - hidden * (1 - OVERLAP_COST))

    def _add_sends(self, program: Program, layout: Layout, stage: Stage, time: StageTime) -> None:
        """Sends block the stage. An end stage has one neighbour, but it waits to receive too."""
        carry = program.sharded.types[program.graph.blocks[0].carry]
        pipeline = Group(layout.pp, layout.dp * layout.tp)
        send = self.prices.collective("send_recv", pipeline, carry.nbytes)
        charge(time.forward, "pipeline sends", send)
        charge(time.backward, "pipeline sends", send)
        if stage.shared_bytes:
            ends = Group(2, pipeline.stride * (layout.pp - 1))
            tied = self.prices.collective("all_reduce", ends, stage.shared_bytes)
            charge(time.finish, "pipeline sends", tied)

    def _op_ledgers(self, program: Program) -> list[tuple[Ledger, Ledger]]:
        found = [(empty(), empty()) for _ in program.pieces]
        for piece, ledgers in zip(program.pieces, found, strict=True):
            for _, job, in_backward in piece.uses:
                part = part_of(job.instance.call.op.category)
                charge(ledgers[in_backward], part, self.prices.op(job))
        return found

    def _piece_ledgers(
        self, program: Program, recompute: str, groups: tuple[tuple[str, Group], ...]
    ) -> list[StageTime]:
        def traffic(collectives: Iterable[Collective], part: str = "collectives in ops") -> Ledger:
            ledger = empty()
            for kind, axis, size in collectives:
                charge(ledger, part, self.prices.collective(kind, dict(groups)[axis], size))
            return ledger

        found = []
        for piece, (forward, backward), activations in zip(
            program.pieces, self._ops(program), program.activations(recompute), strict=True
        ):
            again = traffic(
                (each for step in activations.rerun for each in step.forward), "recompute"
            )
            for step in activations.rerun:
                if isinstance(step, Compute):
                    charge(again, "recompute", self.prices.op(program.jobs_of(step)[0]))
            found.append(
                StageTime(
                    forward + traffic(piece.forward),
                    backward + traffic(piece.backward) + again,
                    traffic(piece.once),
                )
            )
        return found


def _groups(program: Program, layout: Layout) -> Mapping[str, Group]:
    if not program.graph.placed:
        return {"dp": Group(layout.dp, layout.tp), "tp": Group(layout.tp, 1)}
    mesh = program.sharded.mesh
    return {
        axis: Group(mesh.sizes[i], prod(mesh.sizes[i + 1 :])) for i, axis in enumerate(mesh.axes)
    }
