"""The rank program: what one rank runs, saves and holds for a micro-batch.

Time, memory, the search, `verify` and the reports all read it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from harness.costs.roofline import Group
from harness.graph.graph import Graph
from harness.layout.layout import MICRO, Layout
from harness.layout.stages import Array, LayerOrder
from harness.measure.job import Job
from harness.program.activations import ActivationBytes, Activations, op_of, tensor_of
from harness.program.experts import buffer_bytes
from harness.program.fp8 import gathers_in_fp8
from harness.program.liveness import Liveness
from harness.program.lower import CommunicationLowering
from harness.program.op_work import OpLowering
from harness.program.optimizer import Optimizer, host_copies
from harness.program.owners import MODES, Owners, owners_of
from harness.program.parameters import Parameters, WeightSet, weight_sets
from harness.program.work import (
    Lane,
    Launches,
    LocalSizes,
    Message,
    Phase,
    ShardedOp,
    Tensor,
    Work,
    WorkList,
)
from harness.shard.choose import AxisStrategies
from harness.shard.propagate import sharded_with
from harness.shard.sharded import Instruction, Move, Sharded
from harness.spec.framework import Framework
from harness.spec.schema import Spec


@dataclass(frozen=True, eq=False)
class RankProgram:
    """It holds no sizes, so all the layouts that shard a graph alike share one."""

    owners: Owners
    ops: WorkList
    communication: WorkList
    activations: Activations
    weights: tuple[WeightSet, ...]
    nodes: Mapping[str, ShardedOp]  # by name
    impls: Mapping[str, str]  # of the fused kernels and the user's own, by `impl_key`
    carry: Tensor | None  # what a pipeline stage sends to the next
    couples_samples: str | None  # an op that reads across the batch, so it allows one micro-batch
    example: Sharded = field(repr=False)  # that it was lowered from; only its sizes are its own


def lower(
    spec: Spec,
    sharded: Sharded,
    impls: Mapping[str, str],
    optimizer: Optimizer,
    gpu: bool,
    per_op: bool,
    modules: tuple[str, ...] | None = None,
) -> RankProgram:
    graph, weights = sharded.graph, tuple(weight_sets(sharded, gathers_in_fp8(spec)))
    owners = owners_of(LayerOrder.of(graph, sharded.segments), tuple(w.place for w in weights))
    liveness = Liveness(sharded, gpu, spec, modules)
    # PEFT casts an adapter's input to the dtype of its weights, unless the base is quantised.
    is_quantised = not all(weight.type.dtype.is_floating_point for weight in graph.parameters)
    adapters_cast = bool(spec.train.lora) and not is_quantised
    activations = Activations(liveness, owners, gpu, adapters_cast)
    batch_axis = MICRO if graph.placed else "dp"
    moves = (instruction for instruction in sharded.instructions if isinstance(instruction, Move))
    coupling = (
        instruction.node.name
        for instruction in moves
        for c in instruction.forward
        if c.axis == batch_axis
    )
    return RankProgram(
        owners,
        WorkList.of(OpLowering(spec, liveness, impls, gpu).work(activations)),
        WorkList.of(
            CommunicationLowering(spec, liveness, optimizer, gpu, per_op).work(activations)
        ),
        activations,
        weights,
        {instruction.node.name: op_of(instruction) for instruction in sharded.computes},
        impls,
        tensor_of(sharded, graph.blocks[-1].carry) if graph.blocks else None,
        next(coupling, None),
        sharded,
    )


@dataclass(frozen=True, eq=False)
class LocalProgram:
    """A rank program at the sizes that one layout gives it."""

    program: RankProgram
    sizes: LocalSizes
    parameters: Parameters
    optimizer: Optimizer
    framework: Framework
    gpu: bool
    strategies: tuple[AxisStrategies, ...] | None  # None if these are the sizes of its example

    @property
    def graph(self) -> Graph:
        return self.sizes.graph

    @property
    def impls(self) -> Mapping[str, str]:
        return self.program.impls

    @cached_property
    def sharded(self) -> Sharded:
        """Its instructions at these sizes, for running them."""
        if self.strategies is None:
            return self.program.example
        return sharded_with(self.graph, self.sizes.mesh, self.strategies)

    @cached_property
    def activation_bytes(self) -> ActivationBytes:
        return self.program.activations.bytes(self.sizes)

    @cached_property
    def offloaded_bytes(self) -> Array:
        """By owner, what it keeps for backward on the host. The layers share `offload_layers`."""
        offloaded = np.zeros(len(self.program.owners))
        if share := self.offloaded_share:
            for index, segment in enumerate(self.program.example.segments):
                own = [Owners.segment(index, mode) for mode in MODES]
                offloaded[own] = share * self.activation_bytes.kept[own] * bool(segment.block)
        return offloaded

    @property
    def dispatcher_bytes(self) -> float:
        carry, dispatcher = self.program.carry, self.optimizer.train.dispatcher
        return buffer_bytes(dispatcher, self.sizes, self.sizes.tensor(carry)) if carry else 0

    @property
    def offloaded_share(self) -> float:
        layers = self.optimizer.train.offload_layers
        return layers and min(layers / max(len(self.graph.layers), 1), 1.0)

    def offload_work(self) -> Iterator[Work]:
        for owner in np.flatnonzero(self.offloaded_bytes).tolist():
            copies = Launches(*host_copies(self.offloaded_bytes[owner]))
            yield Work("offload activations", "other", Phase.FORWARD, Lane.OFFLOAD, copies, owner)
            yield Work("fetch activations", "other", Phase.BACKWARD, Lane.OFFLOAD, copies, owner)

    def rerun(self, segment: int, recompute: str) -> tuple[Instruction, ...]:
        """The instructions of `sharded` that this mode of recompute runs again."""
        rerun = set(self.program.activations.saved[recompute][segment].rerun)
        instructions = (
            sharded.segments[segment].instructions
            for sharded in (self.program.example, self.sharded)
        )
        return tuple(own for example, own in zip(*instructions, strict=True) if example in rerun)

    def counted_ops(self) -> Iterator[tuple[Work, int, Launches]]:
        """One micro-batch's ops without recompute, each with its segment's repeats."""
        segments = enumerate(self.program.example.segments)
        repeats = {Owners.segment(index): segment.count for index, segment in segments}
        for work in self.program.ops.items:
            if work.phase != Phase.RECOMPUTE:
                launches = work.task.sized(self.sizes, {})
                assert isinstance(launches, Launches)
                yield work, repeats[work.owner], launches

    def counted_jobs(self) -> Iterator[tuple[float, Job]]:
        """Those ops' jobs, each with how often it runs, and then the optimizer's."""
        for _, repeats, (job, runs) in self.counted_ops():
            yield repeats * runs, job
        groups = self.parameters.groups
        updates = {job.key: job for g in groups for _, job in (*g.updates, *g.accumulations)}
        yield from ((1, job) for job in updates.values())

    def send_work(self, layout: Layout) -> Iterator[Work]:
        """Between a pipeline's chunks. An end chunk has one neighbour, but waits to receive too."""
        if layout.pp == 1 or not self.program.carry:
            return
        size: float = self.sizes.tensor(self.program.carry).nbytes
        messages = []
        if self.framework.scatters_sends and layout.tp > 1 and not layout.sp:
            messages.append(
                Message("all_gather", "tp", Group(layout.tp, layout.stride("tp")), size)
            )
            size /= layout.tp
        messages.append(Message("send_recv", "pp", Group(layout.pp, layout.stride("pp")), size))
        owner = self.program.owners.chunk
        for name, phase in (
            ("send activations", Phase.FORWARD),
            ("send gradients", Phase.BACKWARD),
        ):
            yield from (Work(name, "other", phase, Lane.PIPELINE, m, owner) for m in messages)
