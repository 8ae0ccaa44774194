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
from harness.verify.gradient_sync import GradientSync
from harness.verify.grid import RankGrid


class StageLayer(NamedTuple):
    """One repeat of a segment: a model's layer, or the ops before or after its layers."""

    segment: Segment
    repeat: int
    rerun: tuple[Instruction, ...]
    # The keys of the tensors that a model's layer takes from the one before, and hands on.
    carry_in: str = ""
    carry_out: str = ""


@dataclass(frozen=True, eq=False)
class Task:
    layout: Layout
    sharded: Sharded
    whole: Graph  # the same model, unfused
    grid: RankGrid
    data_axes: tuple[str, ...]  # of the mesh; the first also counts the micro-batches
    micro_batches: int
    chunks: tuple[tuple[StageLayer, ...], ...]
    actions: list[list[Action]]  # of each pipeline stage
    impls: Mapping[Compute, str]  # of the fused instructions
    optimizer: Optimizer
    overlaps: bool  # whether data-parallel communication overlaps compute

    @cached_property
    def gradient_sync(self) -> GradientSync:
        return GradientSync(self.sharded, self.data_axes, self.micro_batches > 1)

    @cached_property
    def _running_statistics(self) -> set[str]:
        return running_statistics(self.sharded.graph)

    def weights_of(self, segment: Segment) -> list[Input]:
        read = {
            segment.input,
            *(name for instruction in segment.instructions for name in instruction.inputs),
        }
        inputs = self.sharded.graph.inputs
        return [weight for weight in inputs if weight.usage != "data" and weight.name in read]

    def replica_axes(self, weight: Input) -> tuple[str, ...]:
        """The axes along which ranks hold the same shard of this weight, and see other samples."""
        if weight.name in self._running_statistics:
            return ()
        states = zip(self.sharded.mesh.axes, self.sharded.placements[weight.name], strict=True)
        return tuple(axis for axis, state in states if axis in self.data_axes and state == WHOLE)
