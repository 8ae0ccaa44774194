"""Which sums of gradients wait for the end of the step, and what backward does in their place.

On an axis that splits the batch, a tensor that no sample has reached keeps a partial gradient:
backward is linear, so the sum can be taken at the weights, once for all micro-batches.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from harness.shard.placement import PARTIAL, WHOLE, Placement, gradient_of
from harness.shard.sharded import Compute, Instruction, Move, Sharded


class Route(NamedTuple):
    """A gradient is resharded, padded with zeros along some axes, and divided."""

    source: Placement
    target: Placement
    padded: tuple[int, ...] = ()
    divisor: int = 1

    @property
    def is_empty(self) -> bool:
        return self == Route(self.source, self.source)


class Summing:
    """If `accumulates`, weights wait on the other axes too, as a norm's does under sp."""

    def __init__(
        self, sharded: Sharded, data_axes: Collection[str] = (), accumulates: bool = False
    ) -> None:
        self.sharded, self.sizes = sharded, sharded.mesh.sizes
        self.axes = [at for at, axis in enumerate(sharded.mesh.axes) if axis in data_axes]
        self._unreached = {axis: self._before_samples(axis) for axis in self.axes}
        self._makers = {
            name: instruction
            for instruction in sharded.instructions
            for name in instruction.outputs
        }
        readers = defaultdict(list)
        for instruction in sharded.instructions:
            for name in instruction.inputs:
                readers[name].append(instruction)
        self.late = {
            each.name: self._summed_by_all(each.name, readers[each.name]) if accumulates else ()
            for each in sharded.graph.parameters
        }

    def waiting(self, name: str) -> list[int]:
        """The axes on which that tensor's gradient is left partial."""
        unreached = [axis for axis in self.axes if name in self._unreached[axis]]
        return [*unreached, *self.late.get(name, ())]

    def route(self, instruction: Move) -> Route:
        before, after = (
            self.sharded.placements[name] for name in (*instruction.inputs, *instruction.outputs)
        )
        target, padded, divisor = list(gradient_of(before)), [], 1
        for axis in self.waiting(instruction.inputs[0]):
            target[axis] = instruction.gradient[axis]
            padded += [axis] * (after[axis] >= 0)
            divisor *= self.sizes[axis] if after[axis] == PARTIAL else 1
        return Route(
            instruction.gradient, tuple(target), tuple(sorted(padded, reverse=True)), divisor
        )

    def copies(self, instruction: Compute, operand: int) -> int:
        """How many ranks and micro-batches each compute all of a gradient that will be summed."""
        name, found = instruction.inputs[operand], 1
        maker = self._makers.get(name)
        for axis in self.axes:
            if name in self._unreached[axis] and self._unreached[axis].isdisjoint(
                instruction.outputs
            ):
                # An op that passes partial gradients on was given them unsummed by its readers.
                passes = isinstance(maker, Compute) and PARTIAL in maker.strategies[axis].gradients
                states = instruction.strategies[axis].gradients
                if states[operand] == WHOLE and not passes:
                    found *= self.sizes[axis]
        return found

    def _before_samples(self, axis: int) -> set[str]:
        at = self.sharded.placements
        found = {each.name for each in self.sharded.graph.inputs if at[each.name][axis] == WHOLE}
        for segment in self.sharded.segments:
            block = segment.block
            if block and segment.input in found:
                found.add(block.carry)
            for instruction in segment.instructions:
                if found.issuperset(instruction.inputs):
                    found.update(name for name in instruction.outputs if at[name][axis] == WHOLE)
            if block and segment.output in found:
                found.add(block.name)
        return found

    def _summed_by_all(self, name: str, readers: list[Instruction]) -> tuple[int, ...]:
        return tuple(
            axis
            for axis, state in enumerate(self.sharded.placements[name])
            if state == WHOLE and axis not in self.axes and readers
            if all(isinstance(each, Move) and each.gradient[axis] == PARTIAL for each in readers)
        )
