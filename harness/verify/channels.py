"""Process groups: real ones of `torch.distributed`, and fake ones for a rank that runs alone."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from harness.measure.collectives import World, collective

Wait = Callable[[], None]


class AsyncGroup:
    """A process group whose collectives can be started now and waited for later."""

    size: int
    index: int

    def start(self, kind: str, *tensors: Tensor) -> Wait:
        raise NotImplementedError

    def all_reduce(self, tensor: Tensor, maximum: bool = False) -> None:
        self.start("maximum" if maximum else "all_reduce", tensor)()

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        self.start("all_gather", whole, part)()

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None:
        self.start("reduce_scatter", part, whole)()

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self.start("all_to_all", received, sent)()


class ProcessGroup(AsyncGroup):
    """A group of `torch.distributed`, by default that of all ranks."""

    # Gloo's threads hold a finished collective's tensors a moment longer. While memory is being
    # counted, the rank waits this long so that its own thread frees them: the count does not
    # see what another thread frees.
    linger_s = 0.0

    def __init__(self, group: Any = None) -> None:
        self.group = group or dist.group.WORLD
        self.ranks = dist.get_process_group_ranks(self.group)
        self.size, self.index = len(self.ranks), dist.get_rank(group)

    def start(self, kind: str, *tensors: Tensor) -> Wait:
        works = self._issue(kind, *tensors)

        def wait() -> None:
            for work in works:
                work.wait()
            if works and self.linger_s:
                time.sleep(self.linger_s)
            works.clear()

        return wait

    def _issue(self, kind: str, *tensors: Tensor) -> list[Any]:
        options: dict[str, Any] = {"group": self.group, "async_op": True}
        if kind == "maximum":
            kind, options["op"] = "all_reduce", dist.ReduceOp.MAX
        return [collective(kind)(*tensors, **options)]


class FakeGroup(AsyncGroup):
    """Acts as if every peer held this rank's values, so results have the right size and scale."""

    def __init__(self, size: int, index: int) -> None:
        self.size, self.index = size, index

    def start(self, kind: str, *tensors: Tensor) -> Wait:
        result, source = tensors[0], tensors[-1]
        if kind == "all_gather":
            for part in result.chunk(self.size):
                part.copy_(source)
        elif kind == "reduce_scatter":
            result.copy_(source.chunk(self.size)[self.index])
        else:
            result.copy_(source)
        return lambda: None


@dataclass(frozen=True)
class RankProcess(World):
    """One process of a run, with the process groups that it has made."""

    _groups: dict[object, Any] = field(default_factory=dict, repr=False)

    def group(self, members: NDArray, rank: int, purpose: str = "") -> AsyncGroup | None:
        """The group of the row of `members` that holds `rank`. None if there is no peer.

        Every process has to call this, in the same order. Groups with different purposes do not
        wait for each other's collectives.
        """
        positions = np.argwhere(members == rank)
        if members.shape[1] == 1:
            return None
        if self.size == 1:
            return FakeGroup(members.shape[1], int(positions[0, 1])) if len(positions) else None
        if (key := (members.shape, members.tobytes(), purpose)) not in self._groups:
            self._groups[key] = dist.new_subgroups_by_enumeration(members.tolist())[0]
        return ProcessGroup(self._groups[key]) if len(positions) else None
