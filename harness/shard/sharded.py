"""A graph as one device runs it: local ops, with the moves between them."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property

from harness.graph.graph import Block, Graph, Node
from harness.ops.call import TensorType
from harness.ops.instance import Instance
from harness.shard.placement import WHOLE, Collective, Mesh, Placement
from harness.shard.strategy import Strategy


def moved_name(name: str, number: int) -> str:
    """A name for a tensor in another placement. No spec can write it."""
    return f"{name}\0{number}"


def source_name(name: str) -> str:
    """The graph's name for a tensor, in whatever placement it is."""
    return name.partition("\0")[0]


@dataclass(frozen=True, eq=False)
class Instruction:
    node: Node  # the op that this instruction computes, or moves a tensor for
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    forward: tuple[Collective, ...]
    backward: tuple[Collective, ...]


@dataclass(frozen=True, eq=False)
class Move(Instruction):
    """Redistributes a tensor to another placement. It may communicate in backward only."""

    gradient: Placement  # the placement in which its readers leave its output's gradient


@dataclass(frozen=True, eq=False)
class Compute(Instruction):
    """An op at its local shape. Its collectives, if any, swap statistics inside it."""

    instance: Instance
    strategies: tuple[Strategy, ...]  # one for each mesh axis
    same_seed: tuple[str, ...]  # the axes whose replicas must draw the same random numbers
    runs: int = 1  # once for each round of a ring, whose communication it overlaps

    def axes_splitting(self, labels: Container[str | None]) -> list[int]:
        return [axis for axis, strategy in enumerate(self.strategies) if strategy.label in labels]


@dataclass(frozen=True, eq=False)
class Segment:
    """One repeat of a block, or the instructions between two blocks."""

    instructions: tuple[Instruction, ...]
    block: Block | None = None
    input: str = ""  # a block's first carry and each later one, in the carry's placement
    output: str = ""

    @property
    def count(self) -> int:
        return self.block.count if self.block else 1


@dataclass(frozen=True, eq=False)
class Sharded:
    """A graph on a mesh: the instructions that one device runs, and each tensor's placement."""

    graph: Graph
    mesh: Mesh
    segments: tuple[Segment, ...]
    placements: Mapping[str, Placement]

    @cached_property
    def types(self) -> Mapping[str, TensorType]:
        """Each tensor at one rank's shape."""
        types, placed = self.graph.types, self.placements.items()
        return {
            name: self.mesh.local(types[source_name(name)], placement) for name, placement in placed
        }

    @cached_property
    def instructions(self) -> list[Instruction]:
        return [instruction for segment in self.segments for instruction in segment.instructions]

    @cached_property
    def segment_of(self) -> Mapping[Block, Segment]:
        return {segment.block: segment for segment in self.segments if segment.block}

    @property
    def computes(self) -> list[Compute]:
        return [
            instruction for instruction in self.instructions if isinstance(instruction, Compute)
        ]

    def sample_free(self, axis: int) -> set[str]:
        """The tensors that are replicated on this axis and depend on no sample."""
        placements = self.placements
        names = {
            tensor.name for tensor in self.graph.inputs if placements[tensor.name][axis] == WHOLE
        }
        for segment in self.segments:
            block = segment.block
            if block and segment.input in names:
                names.add(block.carry)
            for instruction in segment.instructions:
                if names.issuperset(instruction.inputs):
                    names.update(
                        name for name in instruction.outputs if placements[name][axis] == WHOLE
                    )
            if block and segment.output in names:
                names.add(block.name)
        return names
