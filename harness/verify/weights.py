"""A pipeline stage's weights: their buckets, their traffic through a step, and their update."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import gcd

from torch import Tensor

from harness.graph.graph import Input
from harness.shard.placement import Collective
from harness.verify.buckets import Bucket, Sharing
from harness.verify.channels import Group, Seat, Wait
from harness.verify.task import Task, Unit
from harness.verify.update import updater

Weight = tuple[Input, int]  # with its repeat


class Weights:
    """Those that the same units read, and that the same ranks share, lie in one bucket."""

    def __init__(
        self,
        task: Task,
        seat: Seat,
        rank: int,
        channels: Mapping[int, Group],
        draw: Callable[[Input, int], Tensor],
        log: list[Collective],
    ) -> None:
        self.task, stage = task, task.grid.index(rank, "pp")
        readers: dict[Weight, list[Unit]] = defaultdict(list)
        stages: dict[Weight, set[int]] = defaultdict(set)
        for chunk, unit, weight in self._reads():
            stages[weight].add(chunk % task.layout.pp)
            if chunk % task.layout.pp == stage:
                readers[weight].append(unit)
        # Every rank makes every group, whether or not its stage has a use for it.
        axes = sorted({task.replica_axes(each) for each, _ in stages})
        sharings = {each: self._sharing(seat, rank, each) for each in axes}
        pipelines = task.grid.members("pp")
        ties = {
            held: seat.group(pipelines[:, held], rank, "ties")
            for held in sorted({tuple(sorted(each)) for each in stages.values()})
        }

        alike = defaultdict(list)
        for weight, units in readers.items():
            each, tie = weight[0], ties[tuple(sorted(stages[weight]))]
            trained = each.usage == "parameter" and each.type.requires_grad
            key = tuple(units), each.type.dtype, trained, task.replica_axes(each), tie
            alike[key].append(weight)
        self.buckets: dict[Bucket, list[Weight]] = {}
        self.of: dict[Unit, list[Bucket]] = defaultdict(list)
        self._sums: list[tuple[Bucket, Group, str, int]] = []
        for (own, _, trained, replicas, tie), held in alike.items():
            kinds = [task.sharded.types[each.name] for each, _ in held]
            kinds = [replace(k, strides=None) if k.extent != k.numel else k for k in kinds]
            bucket = Bucket(
                kinds,
                lambda index, held=held: draw(*held[index]),  # type: ignore[misc]
                task.optimizer.gradient_dtype(kinds[0]) if trained else None,
                sharings[replicas],
                seat.machine.torch_device,
                log,
            )
            self.buckets[bucket] = held
            for unit in own:
                self.of[unit].append(bucket)
            for index, (each, _) in enumerate(held if trained else ()):
                late = (axis for axis in task.summing.late[each.name] if axis in channels)
                self._sums += [
                    (bucket, channels[a], task.sharded.mesh.axes[a], index) for a in late
                ]
                self._sums += [(bucket, tie, "pp", index)] if tie else []
        self._updates = [
            updater(task.optimizer, bucket, [each for each, _ in held])
            for bucket, held in self.buckets.items()
            if bucket.trained
        ]
        self._awaited: Counter[Bucket] = Counter()
        self._pending: list[Wait] = []

    def leaves(self, unit: Unit) -> dict[str, Tensor]:
        return {
            each.name: leaf
            for bucket in self.of[unit]
            for (each, _), leaf in zip(self.buckets[bucket], bucket.leaves, strict=True)
        }

    def begin_step(self) -> None:
        uses = (bucket for buckets in self.of.values() for bucket in buckets)
        self._awaited = Counter(list(uses) * self.task.micro_batches)
        for bucket in self.buckets:
            bucket.begin_step()
            if not self.task.overlaps and bucket.zero < 3:
                bucket.gather()

    def gather(self, unit: Unit, following: Unit | None) -> None:
        for bucket in self.of[unit]:
            bucket.gather()
        for bucket in self.of[following] if following and self.task.overlaps else ():
            bucket.prefetch()

    def release(self, unit: Unit) -> None:
        for bucket in self.of[unit]:
            bucket.release()

    def expect(self, unit: Unit) -> None:
        for bucket in self._trained(unit):
            bucket.expect()

    def reduce(self, unit: Unit) -> None:
        """Under ZeRO-2 and 3 a gradient is whole until it is scattered, so only one may wait."""
        if self.task.layout.zero > 1:
            self._settle()
        for bucket in self._trained(unit):
            self._awaited[bucket] -= 1
            if wait := bucket.reduce(last=not self._awaited[bucket]):
                self._pending.append(wait)
            if not self.task.overlaps:
                self._settle()

    def finish_gradients(self) -> None:
        self._settle()
        for bucket, group, axis, index in self._sums:
            bucket.sum_over(group, axis, index)

    def update(self) -> None:
        for each in self._updates:
            each()

    def _settle(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    def _trained(self, unit: Unit) -> list[Bucket]:
        return [bucket for bucket in self.of[unit] if bucket.trained]

    def _reads(self) -> Iterator[tuple[int, Unit, Weight]]:
        read = {segment: self.task.weights_of(segment) for segment in self.task.sharded.segments}
        for chunk, units in enumerate(self.task.chunks):
            for unit in units:
                for each in read[unit.segment]:
                    yield chunk, unit, (each, unit.repeat if each.block else 0)

    def _sharing(self, seat: Seat, rank: int, axes: tuple[str, ...]) -> Sharing:
        """Shards span the nearest ranks."""
        layout, members = self.task.layout, self.task.grid.members(*axes)
        ranks = members.shape[1]
        span = gcd(layout.zero_group or ranks, ranks) if layout.zero else 1
        members = members.reshape(-1, ranks // span, span)
        shards = seat.group(members.reshape(-1, span), rank, "weights")
        copies = seat.group(members.swapaxes(1, 2).reshape(-1, ranks // span), rank, "weights")
        return Sharing(layout.zero if shards else 0, shards, copies)
