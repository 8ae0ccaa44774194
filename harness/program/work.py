"""Named work: one op or one collective of a rank, and when and where it runs.

Work holds no sizes. Its task finds them on a graph and a mesh, so one list serves every
micro-batch, and every set of degrees that shards the graph alike.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import prod, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.roofline import Group
from harness.graph.graph import EXPERT, EXPERT_TENSOR, SEQUENCE, Graph, Node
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
# The standard deviation of an expert's load in a micro-batch, over its mean. It is assumed, for a
# router that is trained to balance: the published runs that say how they route force it.
_EXPERT_SPREAD = 0.1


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
    DISPATCH = 6  # of tokens, which hides behind shared experts or another micro-batch
    BEHIND_ATTENTION = 7
    DATA = 8  # of weights and their gradients, which hides behind a whole pass
    PIPELINE = 9
    OFFLOAD = 10  # to and from the host, on copy engines that take nothing from compute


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

    def ranks_on(self, *logical: str) -> int:
        """Of the mesh's axes that stand for all of these."""
        axes = zip(self.mesh.logical_axes, self.mesh.sizes, strict=True)
        return prod(ranks for own, ranks in axes if set(logical) <= set(own))

    @cached_property
    def imbalance(self) -> float:
        """The busiest expert rank's load over the mean, under real routing."""
        ranks = self.ranks_on(EXPERT)
        largest = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # Blom's mean maximum
        return 1 + _EXPERT_SPREAD * largest * sqrt(ranks / max(self.graph.experts, 1))

    def tensor(self, tensor: Tensor) -> TensorType:
        return self.mesh.local(self.graph.types[tensor.name], tensor.placement)


class Launches(NamedTuple):
    """An op at known sizes, so many times."""

    job: Job
    runs: float

    def sized(self, sizes: LocalSizes, groups: Groups) -> "Launches":
        return self


class Routed(NamedTuple):
    """An all-to-all of tokens, each of which goes to several experts."""

    dispatcher: str
    hidden: int
    top_k: int
    is_combine: bool


class Message(NamedTuple):
    """A collective at a known size, among known ranks."""

    kind: str
    axis: str
    group: Group
    bytes: float  # the whole buffer
    routed: Routed | None = None

    def sized(self, sizes: LocalSizes, groups: Groups) -> "Message":
        return self

    def collectives(self, sizes: LocalSizes) -> list[Collective]:
        return [Collective(self.kind, self.axis, round(self.bytes))]


class OpPass(NamedTuple):
    op: ShardedOp
    backward: bool
    impl: str
    on_busiest: bool = False  # of the expert ranks, for which the others wait

    def sized(self, sizes: LocalSizes, groups: Groups) -> Launches:
        instance, runs = sizes.op(self.op)
        load = sizes.imbalance if self.on_busiest else 1
        return Launches(jobs_of(instance, self.impl)[self.backward], runs * load)


class Kernel(NamedTuple):
    """One that a trainer runs for an op, and that the graph does not have, such as a cast."""

    op: ShardedOp
    launches: Callable[[Instance], Launches]  # from the op's local call
    on_busiest: bool = False

    def sized(self, sizes: LocalSizes, groups: Groups) -> Launches:
        job, runs = self.launches(sizes.op(self.op)[0])
        return Launches(job, runs * (sizes.imbalance if self.on_busiest else 1))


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
    share: float = 1.0  # of the graph's bytes that the trainer sends
    routed: Routed | None = None
    sent_as: str | None = None  # the kind of collective, if the trainer uses another
    on_busiest: bool = False
    before_gathering: bool = False  # a rank sends its own tokens, which etp gathers afterwards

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
        share = self.share * (sizes.imbalance if self.on_busiest else 1)
        share /= sizes.ranks_on(EXPERT_TENSOR, SEQUENCE) if self.before_gathering else 1
        return Message(self.sent_as or kind, axis, group, size * share, self.routed)


class Host(NamedTuple):
    """What a piece of work asks of the host, besides or in place of launching it."""

    launches: float = 1  # the share of its launches that no CUDA graph replays
    modules: float = 0  # calls of a library's module, such as Transformer Engine's Linear
    per_expert: float = 0  # launches for each expert of a grouped GEMM
    routings: float = 0  # passes through a layer's router and dispatcher
    readbacks: float = 0  # of the experts' token counts, after which the device waits for the host


Task = OpPass | Kernel | GradientSum | Communication | Launches | Message


class Work(NamedTuple):
    name: str
    role: Role
    phase: Phase
    lane: Lane
    task: Task
    owner: int  # in `Owners`: a stage runs this once for each of those that it has
    weight_gradient_share: float = 0.0  # of its time, which a zero-bubble schedule puts off
    host: Host = Host()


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

    @cached_property
    def hides_dispatch(self) -> NDArray[np.bool_]:
        return np.array([work.role == "shared_expert" for work in self.items], bool)

    @cached_property
    def host(self) -> NDArray[np.float64]:
        """With a column for each field of `Host`."""
        return np.array([work.host for work in self.items], float).reshape(-1, len(Host._fields))
