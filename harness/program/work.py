"""Named work: one op or one collective of a rank, and when and where it runs.

Work holds no sizes. Its task finds them on a graph and a mesh, so one list serves every
micro-batch, and every set of degrees that shards the graph alike.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.roofline import Group
from harness.graph.graph import Graph, Node
from harness.measure.job import Job, jobs_of
from harness.ops.call import TensorType
from harness.ops.instance import Instance
from harness.ops.kinds import kind_of
from harness.program.optimizer import job_of
from harness.shard.local import inner_collectives, local_op
from harness.shard.placement import Collective, Mesh, Placement, collectives, gradient_of
from harness.shard.strategy import Strategy
from harness.spec.schema import Role

Groups = Mapping[str, Group]  # by mesh axis


class Phase(IntEnum):
    """When work runs: the first three for every micro-batch, the others once a step."""

    FORWARD = 0
    BACKWARD = 1
    RECOMPUTE = 2  # in backward, to bring back what was not saved
    STEP_START = 3  # before the first forward
    STEP_END = 4  # after the last backward


class Lane(IntEnum):
    """What work keeps busy or, for communication, what it can hide behind."""

    MATMUL = 0
    ATTENTION = 1
    OTHER = 2
    OPTIMIZER = 3
    BLOCKING = 4  # tp, cp or ep communication that nothing hides
    BEHIND_MATMUL = 5
    BEHIND_ATTENTION = 6
    DATA = 7  # of weights and their gradients, which hides behind a whole pass
    PIPELINE = 8


def lane_of(node: Node) -> Lane:
    if node.role == "mixer" and node.instance.call.op.category != "scan":
        return Lane.ATTENTION
    return Lane.MATMUL if kind_of(node.instance).role == "matmul" else Lane.OTHER


class Tensor(NamedTuple):
    """One of the graph's tensors, in one placement."""

    name: str
    placement: Placement


class ShardedOp(NamedTuple):
    """One of the graph's nodes, with its strategy on each mesh axis."""

    node: str
    strategies: tuple[Strategy, ...]

    def collectives(self, sizes: "LocalSizes", backward: bool) -> tuple[Collective, ...]:
        return inner_collectives(sizes.mesh, sizes.op(self)[0], self.strategies)[backward]


class Reshard(NamedTuple):
    """A tensor goes to another placement, and its gradient comes back from a third."""

    tensor: Tensor
    target: Placement
    gradient: Placement

    def collectives(self, sizes: "LocalSizes", backward: bool) -> tuple[Collective, ...]:
        name, source = self.tensor
        way = (self.gradient, gradient_of(source)) if backward else (source, self.target)
        return collectives(sizes.mesh, sizes.graph.types[name], *way)


class LocalSizes:
    """A graph on a mesh, which gives the shapes that one rank sees."""

    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self.graph, self.mesh = graph, mesh
        self._ops: dict[str, tuple[Instance, int]] = {}

    def op(self, op: ShardedOp) -> tuple[Instance, int]:
        """Its local call, and how often that runs: once for each step of a ring."""
        if op.node not in self._ops:
            instance = self.graph.nodes_by_name[op.node].instance
            self._ops[op.node] = local_op(instance, op.strategies, self.mesh.sizes)
        return self._ops[op.node]

    def tensor(self, tensor: Tensor) -> TensorType:
        return self.mesh.local(self.graph.types[tensor.name], tensor.placement)


class Launches(NamedTuple):
    """An op at known sizes, so many times."""

    job: Job
    runs: float

    def sized(self, sizes: LocalSizes, groups: Groups) -> "Launches":
        return self


class Message(NamedTuple):
    """A collective at a known size, among known ranks."""

    kind: str
    axis: str
    group: Group
    bytes: float  # the whole buffer

    def sized(self, sizes: LocalSizes, groups: Groups) -> "Message":
        return self

    def collectives(self, sizes: LocalSizes) -> list[Collective]:
        return [Collective(self.kind, self.axis, round(self.bytes))]


class OpPass(NamedTuple):
    op: ShardedOp
    backward: bool
    impl: str

    def sized(self, sizes: LocalSizes, groups: Groups) -> Launches:
        instance, runs = sizes.op(self.op)
        return Launches(jobs_of(instance, self.impl)[self.backward], runs)


class GradientSum(NamedTuple):
    """Autograd adds the gradients from two readers of a tensor."""

    tensor: Tensor

    def sized(self, sizes: LocalSizes, groups: Groups) -> Launches:
        local = sizes.tensor(self.tensor)
        addend = TensorType(local.shape, local.dtype)
        return Launches(job_of("torch.add", addend, addend), 1)


class Communication(NamedTuple):
    """Some of the collectives of an op or a reshard, which run as one among all their ranks."""

    origin: ShardedOp | Reshard
    backward: bool
    parts: tuple[tuple[str, str], ...]  # the kind and the mesh axis of each

    def collectives(self, sizes: LocalSizes) -> list[Collective]:
        found = self.origin.collectives(sizes, self.backward)
        return [collective for collective in found if collective[:2] in self.parts]

    def sized(self, sizes: LocalSizes, groups: Groups) -> Message:
        (kind, axis, size), *others = self.collectives(sizes)
        group = groups[axis]
        for other in others:
            ranks, stride = groups[other.axis]
            group, size = (
                Group(group.ranks * ranks, min(group.stride, stride)),
                max(size, other.bytes),
            )
        return Message(kind, axis, group, size)


Task = OpPass | GradientSum | Communication | Launches | Message


class Work(NamedTuple):
    name: str
    role: Role
    phase: Phase
    lane: Lane
    task: Task
    owner: int  # in `Owners`: a stage runs this once for each of those that it has
    weight_gradient_share: float = 0.0  # of its time, which a zero-bubble schedule puts off


@dataclass(frozen=True, eq=False)
class WorkList:
    """Work, with its numeric fields as arrays."""

    items: tuple[Work, ...]

    @classmethod
    def of(cls, work: Iterable[Work]) -> "WorkList":
        return cls(tuple(work))

    @cached_property
    def tasks(self) -> dict[Task, Lane]:
        """The distinct ones, each with a lane that it runs in. Recompute repeats many."""
        return {work.task: work.lane for work in self.items}

    @cached_property
    def task_index(self) -> NDArray[np.intp]:
        places = {task: index for index, task in enumerate(self.tasks)}
        return np.array([places[work.task] for work in self.items], np.intp)

    @cached_property
    def phase(self) -> NDArray[np.intp]:
        return np.array([int(work.phase) for work in self.items], np.intp)

    @cached_property
    def lane(self) -> NDArray[np.intp]:
        return np.array([int(work.lane) for work in self.items], np.intp)

    @cached_property
    def owner(self) -> NDArray[np.intp]:
        return np.array([work.owner for work in self.items], np.intp)

    @cached_property
    def weight_gradient_share(self) -> NDArray[np.float64]:
        return np.array([work.weight_gradient_share for work in self.items], float)
