"""Point-to-point communication between the stages of a pipeline."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.ops.call import TensorType
from harness.shard.placement import Collective
from harness.verify.channels import ProcessGroup, RankProcess
from harness.verify.grid import RankGrid
from harness.verify.interpreter import laid_out

FORWARD, BACKWARD = 1, -1


class Sends:
    """One rank's sends and receives. A send never blocks, so any schedule's order can run.

    Each direction between two ranks has a group of its own, because NCCL keeps a group's sends and
    receives in one queue. A rank that runs alone receives random values.
    """

    def __init__(
        self, grid: RankGrid, process: RankProcess, rank: int, log: list[Collective]
    ) -> None:
        self.log, self.device, self.gpu = log, process.machine.torch_device, process.machine.gpu
        self._to: dict[int, ProcessGroup] = {}
        self._from: dict[int, ProcessGroup] = {}
        pipelines, stages, stage = grid.members("pp"), grid.ranks("pp"), grid.index(rank, "pp")
        for direction in (FORWARD, BACKWARD) if stages > 1 else ():
            for sender in range(stages):
                ends = sorted({sender, (sender + direction) % stages})
                group = process.group(pipelines[:, ends], rank, f"{sender} sends {direction}")
                if isinstance(group, ProcessGroup):
                    (self._to if sender == stage else self._from)[direction] = group
                    # NCCL connects on first use, and blocks until the other end does.
                    greeting = torch.zeros(1, device=self.device)
                    greet: Any = dist.send if sender == stage else dist.recv
                    greet(greeting, _peer(group), group.group)
        self._in_flight: dict[int, deque[tuple[Any, Future[Any] | None]]] = {
            direction: deque() for direction in self._to
        }
        # Gloo learns that a send has finished only by waiting for it.
        self._waiters = {direction: ThreadPoolExecutor(1) for direction in self._to if not self.gpu}

    def send(self, tensor: Tensor, direction: int) -> None:
        self.log.append(Collective("send_recv", "pp", tensor.nbytes))
        if group := self._to.get(direction):
            work: Any = dist.isend(tensor.contiguous(), _peer(group), group.group)
            waited = self._waiters[direction].submit(work.wait) if self._waiters else None
            self._in_flight[direction].append((work, waited))

    def receive(self, tensor_type: TensorType, direction: int) -> Tensor:
        tensor = torch.empty(tensor_type.shape, dtype=tensor_type.dtype, device=self.device)
        if group := self._from.get(direction):
            dist.recv(tensor, _peer(group), group.group)
        else:
            tensor.copy_(torch.rand(tensor_type.shape[-1:], device=self.device) - 0.5)
        return laid_out(tensor, tensor_type)

    def release_finished(self, wait: bool = False) -> None:
        """Free the tensors of finished sends. With `wait`, wait for all to finish."""
        for sends in self._in_flight.values():
            while sends:
                work, waited = sends[0]
                if not (wait or (waited.done() if waited else work.is_completed())):
                    break
                if waited:
                    waited.result()
                else:
                    work.wait()
                sends.popleft()


def _peer(group: ProcessGroup) -> int:
    return group.ranks[1 - group.index]
