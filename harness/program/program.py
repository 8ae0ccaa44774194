"""What one device runs for one micro-batch, before any prices or pipeline stages."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from harness.graph.fusion import fuse
from harness.graph.graph import Graph, Input
from harness.layout.layout import MICRO, Layout
from harness.layout.mesh import graph_for, graph_key, shard
from harness.measure.job import Job, jobs_of
from harness.ops.call import TensorType
from harness.program.liveness import Activations, Liveness
from harness.program.optimizer import Optimizer, job_of
from harness.shard.fusing import fused_like
from harness.shard.sharded import Compute, Segment, Sharded
from harness.simulate.fusion import Choices
from harness.spec.schema import Spec

Kernels = frozenset[str] | None  # those to fuse; None for all
REPLICA_AXES = ("dp", "ep", "cp")  # whose ranks hold the same weights, but for the experts'


class Use(NamedTuple):
    name: str
    job: Job
    in_backward: bool
    step: Compute | None = None


@dataclass(frozen=True, eq=False)
class Piece:
    """One repeat of a segment."""

    segment: Segment
    uses: tuple[Use, ...]
    weights: tuple[Input, ...]
    data: tuple[Input, ...]


class Holding(NamedTuple):
    """Weights of one piece that travel together, at one device's shapes."""

    piece: int
    first: int  # the first piece that reads them: an earlier one, as with tied embeddings
    repeated: bool  # each repeat has its own
    spread: int  # the ranks of dp × cp that share them out, as they do experts
    statistics: bool  # which every rank keeps whole, because it updates them itself
    weights: tuple[TensorType, ...]

    @property
    def trained(self) -> list[TensorType]:
        return [each for each in self.weights if each.requires_grad]


class Program:
    def __init__(self, spec: Spec, sharded: Sharded, gpu: bool, choices: Choices) -> None:
        self.sharded, self.graph, self.impls = sharded, sharded.graph, dict(choices)
        self.framework, self.optimizer = spec.framework, Optimizer(spec, self.graph)
        self.gpu, self._liveness = gpu, Liveness(sharded, gpu, spec.framework)
        self._activations: dict[str, list[Activations]] = {}
        self.pieces = tuple(self._piece(segment) for segment in sharded.segments)

    def activations(self, recompute: str) -> list[Activations]:
        if recompute not in self._activations:
            self._activations[recompute] = self._liveness.activations(recompute)
        return self._activations[recompute]

    @cached_property
    def couples_samples(self) -> str | None:
        """The name of an op that reads across the batch, which rules out a second micro-batch."""
        moves = (step for step in self.sharded.steps if not isinstance(step, Compute))
        axis = MICRO if self.graph.placed else "dp"
        return next((s.node.name for s in moves for each in s.forward if each.axis == axis), None)

    @cached_property
    def holdings(self) -> tuple[Holding, ...]:
        mesh, found = self.sharded.mesh, defaultdict(list)
        firsts: dict[Input, int] = {}
        running = running_statistics(self.graph)
        for index, piece in enumerate(self.pieces):
            for each in piece.weights:
                axes = zip(mesh.axes, mesh.sizes, self.sharded.placements[each.name], strict=True)
                spread = prod(size for axis, size, dim in axes if dim >= 0 and axis in REPLICA_AXES)
                key = (
                    index,
                    firsts.setdefault(each, index),
                    bool(each.block),
                    spread,
                    each.name in running,
                )
                found[key].append(self.optimizer.held(each, self.sharded.types[each.name]))
        return tuple(Holding(*key, tuple(weights)) for key, weights in found.items())

    @cached_property
    def structure(self) -> str:
        """Programs that share it are cut into stages alike. Text is quick to hash."""
        blocks = [each.block and each.count for each in self.sharded.segments]
        return repr((blocks, [each[:3] for each in self.holdings]))

    @cached_property
    def weights_key(self) -> str:
        return repr((self.structure, self.holdings))

    def counted_jobs(self) -> Iterator[tuple[float, Job]]:
        """Each with how often one micro-batch runs it."""
        for piece in self.pieces:
            for use in piece.uses:
                yield piece.segment.count * (use.step.runs if use.step else 1), use.job
        updates = (
            job
            for each in self.holdings
            for calls in (self.optimizer.update, self.optimizer.accumulation)
            for _, job in calls(each.trained)
        )
        yield from ((1, job) for job in {job.key: job for job in updates}.values())

    def jobs_of(self, step: Compute) -> tuple[Job, ...]:
        return jobs_of(step.instance, self.impls.get(step.node.kernel_name or "", "eager"))

    def _piece(self, segment: Segment) -> Piece:
        uses = [
            Use(step.node.name, job, job.backward, step)
            for step in segment.steps
            if isinstance(step, Compute)
            for job in self.jobs_of(step)
        ]
        for name in self._liveness.summed_gradients(segment):
            kind = TensorType(self.sharded.types[name].shape, self.sharded.types[name].dtype)
            prefix = f"{segment.block.name}." if segment.block else ""
            uses.append(Use(f"{prefix}(sum of gradients)", job_of("torch.add", kind, kind), True))
        read = Counter(name for step in segment.steps for name in step.inputs)
        used = [each for each in self.graph.inputs if read[each.name] or each.name == segment.input]
        return Piece(
            segment,
            tuple(uses),
            weights=tuple(each for each in used if each.role != "data" and read[each.name]),
            data=tuple(each for each in used if each.role == "data"),
        )


def running_statistics(graph: Graph) -> set[str]:
    norms = (node for node in graph.nodes if node.instance.call.op.category == "batchnorm")
    buffers = {each.name for each in graph.inputs if each.role == "buffer"}
    return buffers.intersection(name for node in norms for name in node.inputs)


class Programs:
    """Shards each distinct local graph once, however many layouts share it."""

    def __init__(self, spec: Spec, graph: Graph, gpu: bool) -> None:
        self.spec, self.graph, self.gpu = spec, graph, gpu
        self._graphs: dict[tuple[Layout, Kernels], Graph] = {(Layout(), frozenset()): graph}
        self._sharded: dict[tuple[Layout, Graph], Sharded] = {}
        self._programs: dict[tuple[Layout, Choices], Program] = {}

    def get(self, layout: Layout, choices: Choices = frozenset()) -> Program:
        if (key := (layout.local, choices)) not in self._programs:
            sharded = self.sharded(layout, frozenset(kernel for kernel, _ in choices))
            self._programs[key] = Program(self.spec, sharded, self.gpu, choices)
        return self._programs[key]

    def sharded(self, layout: Layout, kernels: Kernels) -> Sharded:
        graph = self.graph_of(layout, kernels)
        if (key := (layout.local, graph)) not in self._sharded:
            given = layout.sharded
            self._sharded[key] = (
                fused_like(given, graph) if given else shard(self.spec, graph, layout)
            )
        return self._sharded[key]

    def graph_of(self, layout: Layout, kernels: Kernels) -> Graph:
        return self._graph(Layout() if layout.sharded else graph_key(self.graph, layout), kernels)

    def _graph(self, key: Layout, kernels: Kernels) -> Graph:
        if (key, kernels) not in self._graphs:
            if kernels == frozenset():
                graph = graph_for(self.spec, key)
            else:
                graph = fuse(self._graph(key, frozenset()), kernels)
                used = frozenset(filter(None, (node.kernel_name for node in graph.nodes)))
                graph = self._graphs.setdefault((key, used), graph)
            self._graphs[key, kernels] = graph
        return self._graphs[key, kernels]
