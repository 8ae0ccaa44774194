"""The ranks of a run. One process directs, and every rank runs each function that it is given."""

import faulthandler
import os
import pickle
import queue
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import torch.distributed as dist

from harness.errors import HarnessError, first_line
from harness.measure.child import ENDED, START_S, Child, Parent, pickled, settle_on
from harness.measure.collectives import connect
from harness.measure.record import Machine
from harness.verify.channels import RankProcess

T = TypeVar("T")
_BLAME_S = 1.0  # a rank that dies makes its peers fail too, and they may report first
_OPEN_S = 5.0  # to open the file store
_IDLE = timedelta(days=30)  # ranks wait for as long as the first one measures and plans


class _Failure(NamedTuple):
    cause: str


class Ranks:
    """The processes of a run. A context manager: they end when it exits."""

    def __init__(self, machine: Machine, size: int, node_size: int, hang_timeout_s: float) -> None:
        self.machine, self.size, self.node_size = machine, size, node_size
        self.hang_timeout_s = hang_timeout_s  # for any one collective

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(self, function: Callable[[RankProcess], T], timeout_s: float) -> list[T]:
        """Run the function on every rank, and return each rank's result."""
        raise NotImplementedError


class LocalRanks(Ranks):
    """Child processes, which meet through a file store and communicate on loopback."""

    def __enter__(self) -> Self:
        self._folder, self._children = tempfile.mkdtemp(prefix="harness-"), list[Child]()
        self._replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env = {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            _FOLDER: self._folder,
        }
        for rank in range(self.size):
            self._children.append(child := Child(__name__, partial(self._deliver, rank), env))
            device = f"cuda:{rank}" if self.machine.gpu else "cpu"
            process = RankProcess(
                rank, self.size, self.size, replace(self.machine, torch_device=device)
            )
            child.send(pickled((process, self.hang_timeout_s)))
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def run(self, function: Callable[[RankProcess], T], timeout_s: float) -> list[T]:
        message, results = pickled(function), dict[int, T]()
        for child in self._children:  # a stopped rank would block the pipe
            threading.Thread(target=child.send, args=(message,), daemon=True).start()
        deadline = time.monotonic() + START_S + timeout_s
        while len(results) < self.size:
            try:
                rank, reply = self._replies.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                rank = min(set(range(self.size)) - results.keys())
                raise _stopped(rank, f"had not finished after {timeout_s:.0f} s") from None
            if reply is ENDED or isinstance(reply, _Failure):
                raise self._blame(rank, reply)
            results[rank] = reply
        return [results[rank] for rank in range(self.size)]

    def _deliver(self, rank: int, reply: Any) -> None:
        self._replies.put((rank, reply))

    def _blame(self, rank: int, reply: Any) -> HarnessError:
        """The error to report: a rank that has died, in preference to a peer that then failed."""
        with suppress(queue.Empty):
            while reply is not ENDED:
                if (other := self._replies.get(timeout=_BLAME_S))[1] is ENDED:
                    rank, reply = other
        return _stopped(rank, self._children[rank].fate() if reply is ENDED else reply.cause)


class TorchrunRanks(Ranks):
    """The processes that torchrun started. Rank 0 directs, and the others call `follow`."""

    def __enter__(self) -> Self:
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
        self._rank = int(os.environ["RANK"])
        self._seat = RankProcess(self._rank, self.size, self.node_size, self.machine)
        self._guarded(partial(_join, self._seat, self.hang_timeout_s))
        if self.size > 1:
            self._control_group: Any = self._guarded(
                partial(dist.new_group, backend="gloo", timeout=_IDLE)
            )
        self._idle = True
        return self

    def __exit__(self, *_: object) -> None:
        if self.size > 1 and self._idle:
            with suppress(HarnessError):
                if not self._rank:
                    self._broadcast(None)
                dist.destroy_process_group()

    def run(self, function: Callable[[RankProcess], T], timeout_s: float) -> list[T]:
        self._broadcast(pickled(function))
        return self._run_and_gather(function)

    def follow(self) -> None:
        while message := self._broadcast(None):
            self._run_and_gather(pickle.loads(message))

    def _broadcast(self, message: bytes | None) -> bytes | None:
        objects = [message]
        if self.size > 1:
            self._guarded(partial(dist.broadcast_object_list, objects, 0, self._control_group))
        return objects[0]

    def _run_and_gather(self, function: Callable[[RankProcess], T]) -> list[T]:
        self._idle = False
        results = [self._guarded(partial(function, self._seat))] * self.size
        if self.size > 1:
            gathered = None if self._rank else results
            self._guarded(partial(dist.gather_object, results[0], gathered, 0, self._control_group))
        self._idle = True
        return results

    def _guarded(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except Exception as error:
            raise _stopped(self._rank, _cause(error)) from None


_FOLDER = "HARNESS_RANKS_FOLDER"


def _stopped(rank: int, cause: str) -> HarnessError:
    return HarnessError(f"rank {rank} {cause.rstrip('.')}.\n  The run was stopped on every rank.")


def _cause(error: Exception) -> str:
    text = first_line(error)
    if "gloo" in text.lower() and any(word in text for word in ("peer", "closed", "reset")):
        return "lost its connection to another rank, which has died"
    return f"failed: {text}"


def _join(process: RankProcess, hang_timeout_s: float, **rendezvous: Any) -> None:
    settle_on(process.machine)
    if process.size > 1:
        connect(process.machine, timedelta(seconds=hang_timeout_s), **rendezvous)


def _exit_with_parent(parent: int) -> None:
    """Exit when the parent has: a torchrun that is killed outright leaves its ranks running."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _store(folder: str, size: int) -> dist.Store:
    """Open the ranks' file store, or exit if that hangs.

    If the run is over and its folder gone, torch waits for minutes and lets no thread run.
    """
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(_OPEN_S, exit=True, file=nowhere)
        try:
            store = dist.FileStore(str(Path(folder, "store")), size)
        finally:
            faulthandler.cancel_dump_traceback_later()
    store.set_timeout(timedelta(seconds=START_S))
    return store


def _remove(folder: str) -> None:
    """Remove the folder. It is renamed first, since ranks may still be making the store in it."""
    with suppress(OSError):
        shutil.rmtree(Path(folder).rename(f"{folder}-ended"))


def _serve() -> None:
    """A local rank's main loop: run each function that the parent sends, and reply."""
    folder, joined = os.environ[_FOLDER], False
    parent = Parent(partial(_remove, folder))
    process, hang_timeout_s = parent.request()
    while True:
        try:
            function = parent.request()
            if not joined:
                store = _store(folder, process.size)
                _join(
                    process, hang_timeout_s, store=store, rank=process.rank, world_size=process.size
                )
                joined = True
            parent.reply(function(process))
        except Exception as error:
            parent.reply(_Failure(_cause(error)))


if __name__ == "__main__":
    from harness.verify import ranks  # so that what it sends back is of the parent's classes

    ranks._serve()
