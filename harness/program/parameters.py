"""A rank's weights, in groups that are gathered, reduced and updated together."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from harness.graph.graph import Graph
from harness.layout.mesh import splits_data
from harness.measure.job import Job
from harness.ops.call import TensorType
from harness.program.fp8 import is_fp8
from harness.program.optimizer import Optimizer
from harness.program.owners import GroupPlace, Owners
from harness.program.work import LocalSizes, Tensor
from harness.shard.sharded import Compute, Sharded


class WeightSet(NamedTuple):
    """A parameter group without its sizes."""

    place: GroupPlace
    spread_axes: tuple[int, ...]  # those of dp and cp that share the weights out, as for experts
    unreplicated: bool  # no rank sums their gradients with another's through ZeRO
    has_backward: bool  # whether their segment has one
    tensors: tuple[Tensor, ...]
    cast: frozenset[str]  # those of them that are gathered in FP8


@dataclass(frozen=True)
class ParameterGroup:
    """One repeat's weights at one rank's shapes, before ZeRO. Sizes are in bytes."""

    place: GroupPlace
    spread: int  # the ranks of dp × cp that hold different parts of them
    unreplicated: bool
    has_backward: bool
    weights: int
    spared: int  # of `weights`, by gathering them in FP8
    trained: int  # the part of `weights` that has gradients
    gradients: int
    optimizer_state: int
    offload: str  # what the host holds, as `train.offload` names it
    mastered: int  # the part of `trained` that has an fp32 copy in that state
    bf16_elements: int  # of `trained`
    distinct_matrices: int  # one trained matrix of each shape
    update_scratch: int  # for one matrix at a time
    update_copies: int  # for all the weights at once
    updates: tuple[tuple[float, Job], ...]  # each job, with how often it runs
    accumulations: tuple[tuple[float, Job], ...]


@dataclass(frozen=True)
class Parameters:
    """Layouts with equal parameters share all that follows from them."""

    groups: tuple[ParameterGroup, ...]
    owners: Owners

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def bytes(self) -> int:
        """Of all the weights."""
        layers = self.owners.order.layers
        return sum(
            group.weights * (layers.count(group.place.segment) if group.place.repeated else 1)
            for group in self.groups
            if group.place.segment == group.place.first_segment
        )

    @cached_property
    def _hash(self) -> int:
        return hash((self.groups, self.owners))


def weight_sets(sharded: Sharded, gathers_fp8: bool) -> list[WeightSet]:
    """The weights that each segment reads, grouped by how they are shared and replicated."""
    graph, running = sharded.graph, running_statistics(sharded.graph)
    data_axes = [index for index, axis in enumerate(sharded.mesh.axes) if splits_data(axis)]
    first_segments: dict[str, int] = {}
    found = defaultdict(list)
    for index, segment in enumerate(sharded.segments):
        read = {name for instruction in segment.instructions for name in instruction.inputs}
        backward = any(
            isinstance(s, Compute) and s.instance.has_backward for s in segment.instructions
        )
        if index == 0:  # it holds those that nothing reads, such as a vision tower's
            read |= (
                {w.name for w in graph.parameters} - graph.readers.keys() - graph.trained_weights
            )
        for weight in graph.inputs:
            if weight.usage != "data" and weight.name in read:
                placement = sharded.placements[weight.name]
                place = GroupPlace(
                    index, first_segments.setdefault(weight.name, index), bool(weight.block)
                )
                spread_axes = tuple(axis for axis in data_axes if placement[axis] >= 0)
                key = place, spread_axes, graph.placed or weight.name in running, backward
                found[key].append(Tensor(weight.name, placement))
    cast = frozenset(node.inputs[1] for node in graph.nodes if gathers_fp8 and is_fp8(node))
    return [WeightSet(*key, tuple(tensors), cast) for key, tensors in found.items()]


def parameter_group(weights: WeightSet, sizes: LocalSizes, optimizer: Optimizer) -> ParameterGroup:
    types = [optimizer.held(tensor.name, sizes.tensor(tensor)) for tensor in weights.tensors]
    trained: list[TensorType] = [weight for weight in types if weight.requires_grad]
    return ParameterGroup(
        weights.place,
        prod(sizes.mesh.sizes[axis] for axis in weights.spread_axes),
        weights.unreplicated,
        weights.has_backward,
        weights=sum(weight.nbytes for weight in types),
        spared=sum(sizes.tensor(t).nbytes // 2 for t in weights.tensors if t.name in weights.cast),
        trained=sum(weight.nbytes for weight in trained),
        gradients=sum(map(optimizer.gradient_bytes, trained)),
        optimizer_state=sum(map(optimizer.state_bytes, trained)),
        offload=optimizer.train.offload,
        mastered=sum(
            w.nbytes for w in trained if w.dtype.itemsize < 4 and optimizer.is_mastered(w)
        ),
        bf16_elements=sum(weight.numel for weight in trained if weight.dtype == torch.bfloat16),
        distinct_matrices=sum(weight.nbytes for weight in set(trained) if weight.ndim == 2),
        update_scratch=optimizer.scratch_bytes(trained),
        update_copies=sum(map(optimizer.copied_bytes, trained)),
        updates=tuple(optimizer.update(trained)),
        accumulations=tuple(optimizer.accumulation(trained)),
    )


def running_statistics(graph: Graph) -> set[str]:
    """Batch norms' buffers, which every rank keeps whole because it updates them itself."""
    norms = (node for node in graph.nodes if node.instance.call.op.category == "batchnorm")
    buffers = {tensor.name for tensor in graph.inputs if tensor.usage == "buffer"}
    return buffers.intersection(name for node in norms for name in node.inputs)
