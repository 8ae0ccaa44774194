"""What one device runs for one micro-batch, before any prices or pipeline stages."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from harness.graph.build import padded_graph
from harness.graph.fusion import fuse
from harness.graph.graph import Graph, Input
from harness.measure.job import Job, jobs_of
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.registry import builtin
from harness.plan.kernels import Choices, kernel_of
from harness.plan.layout import Layout
from harness.plan.liveness import Activations, Liveness
from harness.plan.placing import shard
from harness.shard.placement import Collective
from harness.shard.sharded import Compute, Segment, Sharded
from harness.spec.schema import Spec

Kernels = frozenset[str] | None  # those to fuse; None for all
BUCKET = 2**24  # parameters in one call of the optimizer: far more than any cache holds


class Use(NamedTuple):
    name: str
    job: Job
    in_backward: bool


@dataclass(frozen=True, eq=False)
class Piece:
    """One repeat of a segment."""

    segment: Segment
    uses: tuple[Use, ...]
    forward: tuple[Collective, ...]
    backward: tuple[Collective, ...]
    weights: tuple[Input, ...]
    data: tuple[Input, ...]
    once: tuple[Collective, ...]  # on its weights' gradients, after the last micro-batch


class Program:
    def __init__(self, sharded: Sharded, gpu: bool, choices: Choices) -> None:
        self.sharded, self.graph, self.impls = sharded, sharded.graph, dict(choices)
        self._liveness = Liveness(sharded, gpu)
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
        names = (step.node.name for step in moves for each in step.forward if each.axis == "dp")
        return None if self.graph.placed else next(names, None)

    @cached_property
    def bucket(self) -> tuple[Job, Job] | None:
        """The optimizer's update of one bucket, and the adding of a gradient to one."""
        trained = [each.type for each in self.graph.parameters if each.type.requires_grad]
        if not trained:
            return None
        size = min(BUCKET, 1 << (self.graph.trainable_params - 1).bit_length())
        flat = TensorType((size,), max(trained, key=lambda each: each.numel).dtype)
        state = [TensorType((size,), torch.float32)] * state_tensors(flat)
        return _job("optim.adamw", flat, flat, *state), _job("torch.add", flat, flat)

    def counted_jobs(self) -> Iterator[tuple[int, Job]]:
        """Each with how often one micro-batch runs it."""
        yield from ((piece.segment.count, use.job) for piece in self.pieces for use in piece.uses)
        yield from ((1, job) for job in self.bucket or ())

    def jobs_of(self, step: Compute) -> tuple[Job, ...]:
        return jobs_of(step.instance, self.impls.get(kernel_of(step) or "", "eager"))

    def _piece(self, segment: Segment) -> Piece:
        uses = [
            Use(step.node.name, job, job.backward)
            for step in segment.steps
            if isinstance(step, Compute)
            for job in self.jobs_of(step)
        ]
        for name in self._liveness.summed_gradients(segment):
            kind = TensorType(self.sharded.types[name].shape, self.sharded.types[name].dtype)
            prefix = f"{segment.block.name}." if segment.block else ""
            uses.append(Use(f"{prefix}(sum of gradients)", _job("torch.add", kind, kind), True))
        read = Counter(name for step in segment.steps for name in step.inputs)
        weights = tuple(
            each for each in self.graph.inputs if each.role != "data" and read[each.name]
        )
        names = {each.name for each in weights}
        back = [
            (step.inputs[0] in names, each)
            for step in segment.steps
            for each in step.backward
            # Summing gradients over dp is priced apart, by the ZeRO stage.
            if self.graph.placed or each[:2] != ("all_reduce", "dp") or isinstance(step, Compute)
        ]
        return Piece(
            segment,
            tuple(uses),
            forward=tuple(each for step in segment.steps for each in step.forward),
            backward=tuple(each for of_weight, each in back if not of_weight),
            weights=weights,
            data=tuple(
                each
                for each in self.graph.inputs
                if each.role == "data" and (read[each.name] or each.name == segment.input)
            ),
            once=tuple(each for of_weight, each in back if of_weight),
        )


def state_tensors(weight: TensorType) -> int:
    """AdamW keeps two fp32 moments, and an fp32 master of a weight that is not fp32 itself."""
    return 2 if weight.dtype == torch.float32 else 3


def _job(op: str, *operands: TensorType) -> Job:
    return jobs_of(infer(Call(builtin().op(op), operands, {})))[0]


class Programs:
    """Shards each distinct local graph once, however many layouts share it."""

    def __init__(self, spec: Spec, graph: Graph, gpu: bool) -> None:
        self.spec, self.graph, self.gpu = spec, graph, gpu
        self._graphs: dict[tuple[int, Kernels], Graph] = {(1, frozenset()): graph}
        self._sharded: dict[tuple[Layout, Graph], Sharded] = {}
        self._programs: dict[tuple[Layout, Choices], Program] = {}

    def get(self, layout: Layout, choices: Choices = frozenset()) -> Program:
        if (key := (layout.local, choices)) not in self._programs:
            sharded = self.sharded(layout, frozenset(kernel for kernel, _ in choices))
            self._programs[key] = Program(sharded, self.gpu, choices)
        return self._programs[key]

    def sharded(self, layout: Layout, kernels: Kernels) -> Sharded:
        graph = self._graph(1 if self.graph.placed else layout.tp, kernels)
        if (key := (layout.local, graph)) not in self._sharded:
            self._sharded[key] = shard(self.spec, graph, layout)
        return self._sharded[key]

    def _graph(self, tp: int, kernels: Kernels) -> Graph:
        if (tp, kernels) not in self._graphs:
            if kernels == frozenset():
                graph = padded_graph(self.spec, tp)
            else:
                graph = fuse(self._graph(tp, frozenset()), kernels)
                used = frozenset(n.op.removeprefix("fused.") for n in graph.nodes if n.replaces)
                graph = self._graphs.setdefault((tp, used), graph)
            self._graphs[tp, kernels] = graph
        return self._graphs[tp, kernels]
