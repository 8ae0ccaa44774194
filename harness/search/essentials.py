"""The essential work of layouts: what they do whichever kernels are fused. It is quick to estimate.

Of the ops it has only matmuls and attention, which are few and take most of the time.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from harness.layout.layout import Layout
from harness.layout.mesh import groups_of
from harness.layout.stages import Array
from harness.program.activations import TensorSums
from harness.program.program import LocalProgram, RankProgram
from harness.program.work import Lane, Message, Work, WorkList
from harness.shard.sharded import Compute, source_name
from harness.simulate.estimate import Estimates, Sized
from harness.simulate.simulator import Simulator


class _Common(NamedTuple):
    ops: WorkList
    communication: WorkList
    kept: TensorSums


class EssentialWork:
    """Its methods take grids that are `alike`, and give arrays with an entry for each."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self._ranges: dict[object, tuple[LocalProgram, _Common]] = {}
        self._sums: dict[object, Array] = {}

    def local(self, grid: Layout) -> LocalProgram:
        return self._range(grid)[0]

    def alike(self, first: Layout, second: Layout) -> bool:
        """Of two grids in one series, whether they have the same work at their own sizes."""
        return self._range(first)[1] is self._range(second)[1]

    def sums(self, grids: Sequence[Layout]) -> Array:
        """As `sums_by_owner` gives them. An op that cannot run counts for nothing."""
        keys = [(grid.local_key, *map(grid.stride, ("tp", "cp", "dp"))) for grid in grids]
        new: dict[_Common, dict[object, Layout]] = defaultdict(dict)
        for key, grid in zip(keys, grids, strict=True):
            if key not in self._sums:
                new[self._range(grid)[1]][key] = grid
        for common, by_key in new.items():
            own = list(by_key.values())
            ops = [[task.sized(self.local(g).sizes, {}) for task in common.ops.tasks] for g in own]
            sums = self._summed(common.ops, ops, own[0])
            sums += self._summed(common.communication, self._messages(common, own), own[0])
            self._sums.update(zip(by_key, np.moveaxis(sums, 2, 0), strict=True))
        return np.stack([self._sums[key] for key in keys], 2)

    def send_sums(self, grids: Sequence[Layout]) -> Array:
        lists = [WorkList.of(self.local(grid).send_work(grid)) for grid in grids]
        return self._summed(lists[0], [list(work.tasks) for work in lists], grids[0])  # type: ignore[arg-type]

    def kept_bytes(self, grids: Sequence[Layout]) -> Array:
        local, common = self._range(grids[0])
        return common.kept.bytes(
            local.graph, np.array([self.local(g).sizes.mesh.sizes for g in grids])
        )

    def _messages(self, common: _Common, grids: Sequence[Layout]) -> list[list[Sized]]:
        """LocalSizes are affine in the micro-batch, so two grids give those of all the others."""

        def sized(grid: Layout) -> list[Message]:
            local = self.local(grid)
            groups = groups_of(local.graph, local.sizes.mesh, grid)
            return [task.sized(local.sizes, groups) for task in common.communication.tasks]  # type: ignore[misc]

        by_size = {grid.micro_batch: grid for grid in grids}
        if len(by_size) < max(len(grids), 3) or not self.simulator.graph.tp_divides:
            return [list(sized(grid)) for grid in grids]
        low, high = min(by_size), max(by_size)
        pairs = zip(sized(by_size[low]), sized(by_size[high]), strict=True)
        lines = [(first, (last.bytes - first.bytes) // (high - low)) for first, last in pairs]
        return [
            [Message(*first[:3], first.bytes + slope * (size - low)) for first, slope in lines]
            for size in by_size
        ]

    def _summed(self, work: WorkList, sized: Sequence[Sequence[Sized]], grid: Layout) -> Array:
        costs = np.nan_to_num(self.simulator.estimator.costs(work, sized))
        return self.simulator.sums(Estimates.of(work, costs), self.local(grid))

    def _range(self, grid: Layout) -> tuple[LocalProgram, _Common]:
        if (key := grid.local_key) not in self._ranges:
            fewest, most = self.simulator.program_range(grid)
            self._ranges[key] = fewest, _common(fewest.program, most.program)
        return self._ranges[key]


@lru_cache(maxsize=2**10)
def _common(eager: RankProgram, fused: RankProgram) -> _Common:
    """`fused` has every kernel that may be chosen."""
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
        return work.phase, work.lane, work.task, work.owner

    spare, found = Counter(map(identity, second)), []
    for work in first:
        if spare[key := identity(work)] > 0:
            spare[key] -= 1
            found.append(work)
    return WorkList.of(found)
