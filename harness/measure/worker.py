"""Measure in another process, so that a crash, a hang or a broken device costs one op."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from harness.errors import HarnessError, first_line
from harness.measure.child import ENDED, START_S, Child, Parent, pickled, settle_on
from harness.measure.job import Job
from harness.measure.record import HUNG, Machine, Measurement
from harness.measure.runner import Runner

T = TypeVar("T")
Task = Callable[[Runner], Measurement]


class Worker:
    """A measuring process, started when it is first needed and again if it is lost."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._child: Child | None = None
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def start(self) -> None:
        if self._child and self._child.process.poll() is None:
            return
        self.close()
        self._replies = queue.SimpleQueue()
        self._child = Child(__name__, self._replies.put)
        if (reply := self._ask(pickled(self.machine), START_S)) is not True:
            cause = reply if isinstance(reply, str) else self._loss(reply, START_S)
            self.close()
            raise HarnessError(f"cannot measure on {self.machine.name}: {cause}.")

    def run(self, task: Task, job: Job, timeout_s: float) -> Measurement:
        """The task's result. If the process is lost, the job has failed, and the row says how."""
        message = pickled(task)
        self.start()
        reply = self._ask(message, timeout_s)
        if not isinstance(reply, tuple):
            return job.record("failed", note=self._loss(reply, timeout_s))
        row, healthy = reply
        if not healthy:
            self.close()
        return row if isinstance(row, Measurement) else job.record("failed", note=row)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def _ask(self, message: bytes, timeout_s: float) -> Any:
        if child := self._child:
            child.send(message)
        try:
            return self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _loss(self, reply: Any, timeout_s: float) -> str:
        child = self._child
        fate = child.fate() if child and reply is ENDED else None
        self.close()
        if fate is None:
            return f"{HUNG}: it had not finished after {timeout_s:.0f} s"
        return f"the worker {fate}"


class LockstepWorkers:
    """Workers that each take every task at once, as ranks that share a CPU do.

    Ranks wait for each other, so the slowest one's time counts.
    """

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers

    def start(self) -> None:
        self._on_all(lambda worker: worker.start())

    def run(self, task: Task, job: Job, timeout_s: float) -> Measurement:
        rows = self._on_all(lambda worker: worker.run(task, job, timeout_s))
        return max(rows, key=lambda row: (row.status == "measured", row.time_us or 0))

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def _on_all(self, action: Callable[[Worker], T]) -> list[T]:
        with ThreadPoolExecutor(len(self.workers)) as threads:
            return list(threads.map(action, self.workers))


def _serve() -> None:
    parent = Parent()
    machine: Machine = parent.request()
    try:
        runner = _prepared(machine)
    except Exception as error:
        return parent.reply(first_line(error))
    parent.reply(True)
    while True:
        try:
            row = parent.request()(runner)
        except Exception as error:
            row = first_line(error)
        parent.reply((row, _healthy(machine)))


def _prepared(machine: Machine) -> Runner:
    settle_on(machine)
    # The first backward imports for half a second, which no op should pay out of its allowance.
    ones = torch.ones(1, device=machine.torch_device, requires_grad=True)
    torch.autograd.grad(ones * ones, ones, ones.detach())
    return Runner.on(machine)


def _healthy(machine: Machine) -> bool:
    """After an illegal access or a failed assertion, every later call in the context fails."""
    try:
        if machine.gpu:
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    _serve()
