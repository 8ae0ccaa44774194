"""A pipeline stage's weights: their buckets, their collectives in a step, and their update."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import gcd

from torch import Tensor

from harness.graph.graph import Input
from harness.shard.placement import Collective
from harness.verify.buckets import Bucket, ZeroGroups
from harness.verify.channels import AsyncGroup, RankProcess, Wait
from harness.verify.task import StageLayer, Task
from harness.verify.update import updater

Weight = tuple[Input, int]  # with its repeat


class Weights:
    """One rank's weights. Weights with the same readers and replicas share a bucket."""

    def __init__(
        self,
        task: Task,
        process: RankProcess,
        rank: int,
        channels: Mapping[int, AsyncGroup],
        draw: Callable[[Input, int], Tensor],
        log: list[Collective],
    ) -> None:
        self.task, stage = task, task.grid.index(rank, "pp")
        readers: dict[Weight, list[StageLayer]] = defaultdict(list)
        stages: dict[Weight, set[int]] = defaultdict(set)
        for chunk, layer, weight in self._reads():
            stages[weight].add(chunk % task.layout.pp)
            if chunk % task.layout.pp == stage:
                readers[weight].append(layer)
        # Every rank makes every group, whether or not its stage has a use for it.
        axes = sorted({task.replica_axes(graph_input) for graph_input, _ in stages})
        zero_groups = {replicas: self._zero_groups(process, rank, replicas) for replicas in axes}
        pipelines = task.grid.members("pp")
        tied_groups = {
            holders: process.group(pipelines[:, holders], rank, "ties")
            for holders in sorted({tuple(sorted(holders)) for holders in stages.values()})
        }

        by_bucket = defaultdict(list)
        for weight, layers in readers.items():
            graph_input, tied_group = weight[0], tied_groups[tuple(sorted(stages[weight]))]
            trained = graph_input.usage == "parameter" and graph_input.type.requires_grad
            key = (
                tuple(layers),
                graph_input.type.dtype,
                trained,
                task.replica_axes(graph_input),
                tied_group,
            )
            by_bucket[key].append(weight)
        self.buckets: dict[Bucket, list[Weight]] = {}
        self.buckets_of: dict[StageLayer, list[Bucket]] = defaultdict(list)
        self._late_all_reduces: list[tuple[Bucket, AsyncGroup, str, int]] = []
        for (bucket_readers, _, trained, replicas, tied_group), members in by_bucket.items():
            types = [task.sharded.types[graph_input.name] for graph_input, _ in members]
            types = [replace(t, strides=None) if t.extent != t.numel else t for t in types]
            bucket = Bucket(
                types,
                lambda index, members=members: draw(*members[index]),  # type: ignore[misc]
                task.optimizer.gradient_dtype(types[0]) if trained else None,
                zero_groups[replicas],
                process.machine.torch_device,
                log,
            )
            self.buckets[bucket] = members
            for layer in bucket_readers:
                self.buckets_of[layer].append(bucket)
            for index, (graph_input, _) in enumerate(members if trained else ()):
                late = (
                    axis
                    for axis in task.gradient_sync.late_axes[graph_input.name]
                    if axis in channels
                )
                self._late_all_reduces += [
                    (bucket, channels[axis], task.sharded.mesh.axes[axis], index) for axis in late
                ]
                if tied_group:
                    self._late_all_reduces.append((bucket, tied_group, "pp", index))
        self._updates = [
            updater(task.optimizer, bucket, [graph_input for graph_input, _ in members])
            for bucket, members in self.buckets.items()
            if bucket.trained
        ]
        self._passes_left: Counter[Bucket] = Counter()
        self._pending: list[Wait] = []

    def leaves(self, layer: StageLayer) -> dict[str, Tensor]:
        return {
            graph_input.name: leaf
            for bucket in self.buckets_of[layer]
            for (graph_input, _), leaf in zip(self.buckets[bucket], bucket.leaves, strict=True)
        }

    def begin_step(self) -> None:
        uses = (bucket for buckets in self.buckets_of.values() for bucket in buckets)
        self._passes_left = Counter(list(uses) * self.task.micro_batches)
        for bucket in self.buckets:
            bucket.begin_step()
            if not self.task.overlaps and bucket.zero < 3:
                bucket.gather()

    def gather(self, layer: StageLayer, next_layer: StageLayer | None) -> None:
        for bucket in self.buckets_of[layer]:
            bucket.gather()
        for bucket in self.buckets_of[next_layer] if next_layer and self.task.overlaps else ():
            bucket.prefetch()

    def release(self, layer: StageLayer) -> None:
        for bucket in self.buckets_of[layer]:
            bucket.release()

    def prepare_for_gradients(self, layer: StageLayer) -> None:
        for bucket in self._trained(layer):
            bucket.prepare_for_gradients()

    def reduce(self, layer: StageLayer) -> None:
        """Start to reduce a layer's gradients.

        Under ZeRO-2 and 3 a gradient is whole until it is scattered, so only one layer's may be in
        flight.
        """
        if self.task.layout.zero > 1:
            self._wait_for_reductions()
        for bucket in self._trained(layer):
            self._passes_left[bucket] -= 1
            if wait := bucket.reduce(last=not self._passes_left[bucket]):
                self._pending.append(wait)
            if not self.task.overlaps:
                self._wait_for_reductions()

    def finish_gradients(self) -> None:
        self._wait_for_reductions()
        for bucket, group, axis, index in self._late_all_reduces:
            bucket.all_reduce_gradient(group, axis, index)

    def update(self) -> None:
        for update in self._updates:
            update()

    def _wait_for_reductions(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    def _trained(self, layer: StageLayer) -> list[Bucket]:
        return [bucket for bucket in self.buckets_of[layer] if bucket.trained]

    def _reads(self) -> Iterator[tuple[int, StageLayer, Weight]]:
        read = {segment: self.task.weights_of(segment) for segment in self.task.sharded.segments}
        for chunk, layers in enumerate(self.task.chunks):
            for layer in layers:
                for graph_input in read[layer.segment]:
                    yield chunk, layer, (graph_input, layer.repeat if graph_input.block else 0)

    def _zero_groups(self, process: RankProcess, rank: int, axes: tuple[str, ...]) -> ZeroGroups:
        """The groups of a weight with these replica axes. Shards span the nearest ranks."""
        layout, members = self.task.layout, self.task.grid.members(*axes)
        ranks = members.shape[1]
        span = gcd(layout.zero_group or ranks, ranks) if layout.zero else 1
        members = members.reshape(-1, ranks // span, span)
        shard_group = process.group(members.reshape(-1, span), rank, "weights")
        replica_group = process.group(
            members.swapaxes(1, 2).reshape(-1, ranks // span), rank, "weights"
        )
        return ZeroGroups(layout.zero if shard_group else 0, shard_group, replica_group)
