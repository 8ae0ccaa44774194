"""All that a rank needs to train under one plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from harness.graph.graph import Graph, Input
from harness.layout.layout import Layout
from harness.program.optimizer import Optimizer
from harness.program.parameters import running_statistics
from harness.shard.placement import WHOLE
from harness.shard.sharded import Compute, Instruction, Segment, Sharded
from harness.simulate.schedule import Action
from harness.verify.gradient_sync import Summing
from harness.verify.grid import Grid


class Unit(NamedTuple):
    """One repeat of a segment: a layer, or what lies before or after the layers."""

    segment: Segment
    repeat: int
    rerun: tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Task:
    layout: Layout
    sharded: Sharded
    whole: Graph  # the same model, unfused
    grid: Grid
    data_axes: tuple[str, ...]  # of the mesh; the first also counts the micro-batches
    micro_batches: int
    chunks: tuple[tuple[Unit, ...], ...]
    actions: list[list[Action]]  # of each pipeline stage
    impls: Mapping[Compute, str]  # of the fused instructions
    optimizer: Optimizer
    overlaps: bool  # whether the weights' traffic runs beside compute

    @cached_property
    def summing(self) -> Summing:
        return Summing(self.sharded, self.data_axes, self.micro_batches > 1)

    @cached_property
    def _running(self) -> set[str]:
        return running_statistics(self.sharded.graph)

    def weights_of(self, segment: Segment) -> list[Input]:
        read = {
            segment.input,
            *(name for instruction in segment.instructions for name in instruction.inputs),
        }
        inputs = self.sharded.graph.inputs
        return [each for each in inputs if each.usage != "data" and each.name in read]

    def replica_axes(self, weight: Input) -> tuple[str, ...]:
        """Those along which ranks hold this weight's same shard, and see other samples."""
        if weight.name in self._running:
            return ()
        states = zip(self.sharded.mesh.axes, self.sharded.placements[weight.name], strict=True)
        return tuple(axis for axis, state in states if axis in self.data_axes and state == WHOLE)
