"""The essential work of layouts: what they do whichever kernels are fused. It is quick to estimate.

Of the ops it has only matmuls and attention, which are few and take most of the time.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from harness.layout.layout import Layout
from harness.layout.mesh import groups_of
from harness.layout.stages import Array
from harness.program.activations import TensorSums
from harness.program.program import LocalProgram, RankProgram
from harness.program.work import Lane, Message, Work, WorkList
from harness.program.zero import parameter_work
from harness.shard.sharded import Compute, source_name
from harness.simulate.estimate import Estimates, Sized
from harness.simulate.passes import sums_by_owner
from harness.simulate.simulator import Simulator, zero_key


class _Common(NamedTuple):
    """What a rank program has both with and without fused kernels."""

    ops: WorkList
    communication: WorkList
    kept: TensorSums


class EssentialWork:
    """Estimates the essential work of many layouts at once.

    The `*_sums` methods give what `sums_by_owner` does, with a dimension for the layouts. An op
    that cannot run counts for nothing.
    """

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self._programs: dict[object, tuple[LocalProgram, _Common]] = {}
        self._pass_sums: dict[object, Array] = {}
        self._parameter_sums: dict[object, Array] = {}

    def local(self, grid: Layout) -> LocalProgram:
        """The grid's program with the fewest fused kernels."""
        return self._program(grid)[0]

    def alike(self, first: Layout, second: Layout) -> bool:
        """Whether two grids of one series have the same work, at their own sizes."""
        return self._program(first)[1] is self._program(second)[1]

    def pass_sums(self, grids: Sequence[Layout]) -> Array:
        """The ops and their collectives, for grids with one sharding and one order of ranks."""
        keys = [(grid.local_key, *map(grid.stride, ("tp", "cp", "dp"))) for grid in grids]
        new: dict[_Common, dict[object, Layout]] = defaultdict(dict)
        for key, grid in zip(keys, grids, strict=True):
            if key not in self._pass_sums:
                new[self._program(grid)[1]][key] = grid
        for common, by_key in new.items():
            alike = list(by_key.values())
            sizes = [self.local(grid).sizes for grid in alike]
            ops = [[task.sized(own, {}) for task in common.ops.tasks] for own in sizes]
            sums = self._sums(common.ops, ops, alike[0])
            sums += self._sums(common.communication, self._messages(common, alike), alike[0])
            sums = (sums * (1 - 1e-6)).astype(np.float32)  # half the memory, and rounded down
            self._pass_sums.update(zip(by_key, np.moveaxis(sums, 2, 0), strict=True))
        return np.stack([self._pass_sums[key] for key in keys], 2, dtype=float)

    def send_sums(self, grids: Sequence[Layout]) -> Array:
        """The pipeline's sends, for grids of one series."""
        lists = [WorkList.of(self.local(grid).send_work(grid)) for grid in grids]
        messages = [cast(list[Message], list(work.tasks)) for work in lists]
        return self._sums(lists[0], messages, grids[0])

    def parameter_sums(self, local: LocalProgram, layouts: Sequence[Layout]) -> Array:
        """The data-parallel communication and the optimizer, for one grid's ZeRO options."""
        by_key = {(local.parameters, zero_key(layout)): layout for layout in layouts}
        if new := [key for key in by_key if key not in self._parameter_sums]:
            # As one list, in which each layout's owners follow those of the one before.
            owners = len(local.program.owners)
            work = WorkList.of(
                work._replace(owner=work.owner + index * owners)
                for index, key in enumerate(new)
                for work in parameter_work(local.framework, by_key[key], local.parameters)
            )
            estimates = self.simulator.estimator.estimate(work, local.sizes, {})
            sums = sums_by_owner(estimates, len(new) * owners, self.simulator.constants)
            self._parameter_sums.update(zip(new, np.split(sums, len(new), -1), strict=True))
        return np.stack([self._parameter_sums[key] for key in by_key], 2)

    def kept_bytes(self, grids: Sequence[Layout]) -> Array:
        """What is kept for backward, by grid and owner, for grids that are `alike`."""
        local, common = self._program(grids[0])
        meshes = np.array([self.local(grid).sizes.mesh.sizes for grid in grids])
        return common.kept.bytes(local.graph, meshes)

    def _messages(self, common: _Common, grids: Sequence[Layout]) -> list[list[Message]]:
        """Each grid's collectives. Their sizes are affine in the micro-batch, so two give all."""

        def sized(grid: Layout) -> list[Message]:
            local = self.local(grid)
            groups = groups_of(local.graph, local.sizes.mesh, grid)
            tasks = common.communication.tasks
            return cast(list[Message], [task.sized(local.sizes, groups) for task in tasks])

        by_size = {grid.micro_batch: grid for grid in grids}
        if len(by_size) < max(len(grids), 3) or not self.simulator.graph.has_layouts:
            return list(map(sized, grids))
        low, high = min(by_size), max(by_size)
        pairs = zip(sized(by_size[low]), sized(by_size[high]), strict=True)
        lines = [(first, (last.bytes - first.bytes) // (high - low)) for first, last in pairs]
        return [
            [first._replace(bytes=first.bytes + slope * (size - low)) for first, slope in lines]
            for size in by_size
        ]

    def _sums(self, work: WorkList, sized: Sequence[Sequence[Sized]], grid: Layout) -> Array:
        costs = np.nan_to_num(self.simulator.estimator.costs(work, sized))
        return self.simulator.sums(Estimates.of(work, costs), self.local(grid))

    def _program(self, grid: Layout) -> tuple[LocalProgram, _Common]:
        if (key := grid.local_key) not in self._programs:
            fewest, most = self.simulator.program_range(grid)
            self._programs[key] = fewest, _common(fewest.program, most.program)
        return self._programs[key]


@lru_cache(maxsize=2**10)
def _common(eager: RankProgram, fused: RankProgram) -> _Common:
    """What two programs share. `fused` has every kernel that may be chosen."""
    ops = [work for work in eager.ops.items if work.lane != Lane.OTHER]
    # Of a tensor between two kernels, one might keep it only if fused, and the other only if not.
    kernels = defaultdict(set)
    for instruction in fused.example.instructions if fused is not eager else ():
        if isinstance(instruction, Compute) and instruction.node.kernel_name:
            for name in (*instruction.inputs, *instruction.outputs):
                kernels[source_name(name)].add(instruction.node.kernel_name)
    if_fused = fused.activations.kept_tensors.terms
    kept = {
        owner: {
            tensor: min(weight, if_fused[owner].get(tensor, 0))
            for tensor, weight in terms.items()
            if len(kernels[tensor.name]) < 2
        }
        for owner, terms in eager.activations.kept_tensors.terms.items()
    }
    return _Common(
        _in_both(ops, fused.ops.items),
        _in_both(eager.communication.items, fused.communication.items),
        TensorSums(kept, len(eager.owners)),
    )


def _in_both(first: Iterable[Work], second: Iterable[Work]) -> WorkList:
    def identity(work: Work) -> tuple[object, ...]:
        return work.phase, work.lane, work.task, work.owner, work.host

    spare, found = Counter(map(identity, second)), []
    for work in first:
        if spare[key := identity(work)] > 0:
            spare[key] -= 1
            found.append(work)
    return WorkList.of(found)
