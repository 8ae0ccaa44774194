"""What passes between the stages of a pipeline."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.ops.call import TensorType
from harness.shard.placement import Collective
from harness.verify.channels import ProcessGroup, Seat
from harness.verify.grid import Grid
from harness.verify.interpreter import laid_out

FORWARD, BACKWARD = 1, -1


class Sends:
    """A send never blocks, so that any schedule's order can run.

    Each direction between two ranks has a group of its own, because NCCL keeps a group's sends
    and receives in one queue. For a rank that runs alone, what arrives is random.
    """

    def __init__(self, grid: Grid, seat: Seat, rank: int, log: list[Collective]) -> None:
        self.log, self.device, self.gpu = log, seat.machine.torch_device, seat.machine.gpu
        self._to: dict[int, ProcessGroup] = {}
        self._from: dict[int, ProcessGroup] = {}
        pipelines, stages, own = grid.members("pp"), grid.ranks("pp"), grid.index(rank, "pp")
        for way in (FORWARD, BACKWARD) if stages > 1 else ():
            for sender in range(stages):
                ends = sorted({sender, (sender + way) % stages})
                group = seat.group(pipelines[:, ends], rank, f"{sender} sends {way}")
                if isinstance(group, ProcessGroup):
                    (self._to if sender == own else self._from)[way] = group
                    # NCCL connects on first use, and blocks until the other end does.
                    greeting = torch.zeros(1, device=self.device)
                    greet: Any = dist.send if sender == own else dist.recv
                    greet(greeting, _peer(group), group.group)
        self._under_way: dict[int, deque[tuple[Any, Future[Any] | None]]] = {
            way: deque() for way in self._to
        }
        # Gloo learns that a send has finished only by waiting for it.
        self._waiters = {way: ThreadPoolExecutor(1) for way in self._to if not self.gpu}

    def send(self, tensor: Tensor, way: int) -> None:
        self.log.append(Collective("send_recv", "pp", tensor.nbytes))
        if group := self._to.get(way):
            work: Any = dist.isend(tensor.contiguous(), _peer(group), group.group)
            waited = self._waiters[way].submit(work.wait) if self._waiters else None
            self._under_way[way].append((work, waited))

    def receive(self, kind: TensorType, way: int) -> Tensor:
        tensor = torch.empty(kind.shape, dtype=kind.dtype, device=self.device)
        if group := self._from.get(way):
            dist.recv(tensor, _peer(group), group.group)
        else:
            tensor.copy_(torch.rand(kind.shape[-1:], device=self.device) - 0.5)
        return laid_out(tensor, kind)

    def settle(self, everything: bool = False) -> None:
        """Free what has arrived."""
        for sends in self._under_way.values():
            while sends:
                work, waited = sends[0]
                if not (everything or (waited.done() if waited else work.is_completed())):
                    break
                waited.result() if waited else work.wait()
                sends.popleft()


def _peer(group: ProcessGroup) -> int:
    return group.ranks[1 - group.index]
