"""Which gradient all-reduces wait for the end of the step, and what backward does instead.

On an axis that splits the batch, a tensor that depends on no sample keeps a partial gradient.
Backward is linear, so the sum can be taken at the weights, once for all micro-batches.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from harness.shard.placement import PARTIAL, WHOLE, Placement, gradient_of
from harness.shard.sharded import Compute, Instruction, Move, Sharded


class GradientReshard(NamedTuple):
    """A move's backward: reshard the gradient, pad it with zeros along some axes, and divide."""

    source: Placement
    target: Placement
    padded: tuple[int, ...] = ()
    divisor: int = 1

    @property
    def is_empty(self) -> bool:
        return self == GradientReshard(self.source, self.source)


class GradientSync:
    """Where a sharded graph's gradients are summed.

    If gradients accumulate over micro-batches (`accumulates`), a weight's sum waits on other axes
    than the data axes too, as a norm's does under sp. `late_axes` gives those axes for each weight.
    """

    def __init__(
        self, sharded: Sharded, data_axes: Collection[str] = (), accumulates: bool = False
    ) -> None:
        self.sharded, self.sizes = sharded, sharded.mesh.sizes
        self.axes = [index for index, axis in enumerate(sharded.mesh.axes) if axis in data_axes]
        self._sample_free = {axis: sharded.sample_free(axis) for axis in self.axes}
        self._producers = {
            name: instruction
            for instruction in sharded.instructions
            for name in instruction.outputs
        }
        readers = defaultdict(list)
        for instruction in sharded.instructions:
            for name in instruction.inputs:
                readers[name].append(instruction)
        self.late_axes = {
            weight.name: self._axes_all_readers_sum(weight.name, readers[weight.name])
            if accumulates
            else ()
            for weight in sharded.graph.parameters
        }

    def partial_axes(self, name: str) -> list[int]:
        """The axes on which that tensor's gradient is left partial."""
        sample_free = [axis for axis in self.axes if name in self._sample_free[axis]]
        return [*sample_free, *self.late_axes.get(name, ())]

    def gradient_reshard(self, instruction: Move) -> GradientReshard:
        before, after = (
            self.sharded.placements[name] for name in (*instruction.inputs, *instruction.outputs)
        )
        target, padded, divisor = list(gradient_of(before)), [], 1
        for axis in self.partial_axes(instruction.inputs[0]):
            target[axis] = instruction.gradient[axis]
            padded += [axis] * (after[axis] >= 0)
            divisor *= self.sizes[axis] if after[axis] == PARTIAL else 1
        return GradientReshard(
            instruction.gradient, tuple(target), tuple(sorted(padded, reverse=True)), divisor
        )

    def copies(self, instruction: Compute, operand: int) -> int:
        """How many ranks and micro-batches each compute an operand's whole gradient.

        Those copies will be summed, so backward divides by their number.
        """
        name, copies = instruction.inputs[operand], 1
        producer = self._producers.get(name)
        for axis in self.axes:
            if name in self._sample_free[axis] and self._sample_free[axis].isdisjoint(
                instruction.outputs
            ):
                # An op that passes partial gradients on was given them unsummed by its readers.
                passes = (
                    isinstance(producer, Compute) and PARTIAL in producer.strategies[axis].gradients
                )
                states = instruction.strategies[axis].gradients
                if states[operand] == WHOLE and not passes:
                    copies *= self.sizes[axis]
        return copies

    def _axes_all_readers_sum(self, name: str, readers: list[Instruction]) -> tuple[int, ...]:
        """The axes, other than data axes, on which every reader all-reduces a weight's gradient."""
        return tuple(
            axis
            for axis, state in enumerate(self.sharded.placements[name])
            if state == WHOLE and axis not in self.axes and readers
            if all(
                isinstance(reader, Move) and reader.gradient[axis] == PARTIAL for reader in readers
            )
        )
