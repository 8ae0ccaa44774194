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
from harness.verify.channels import Seat

T = TypeVar("T")
_BLAME_S = 1.0  # a rank that dies makes its peers fail too, and they may report first
_OPEN_S = 5.0  # for the file that the ranks meet through
_IDLE = timedelta(days=30)  # ranks wait for as long as the first one measures and plans


class _Failure(NamedTuple):
    cause: str


class Team:
    """A context manager: its ranks end with it."""

    def __init__(self, machine: Machine, size: int, node_size: int, patience_s: float) -> None:
        self.machine, self.size, self.node_size = machine, size, node_size
        self.patience_s = patience_s  # for any one collective

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(self, function: Callable[[Seat], T], timeout_s: float) -> list[T]:
        """Each rank's result."""
        raise NotImplementedError


class LocalTeam(Team):
    """Children of this process, which meet through a file and talk on loopback."""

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
            seat = Seat(rank, self.size, self.size, replace(self.machine, torch_device=device))
            child.send(pickled((seat, self.patience_s)))
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def run(self, function: Callable[[Seat], T], timeout_s: float) -> list[T]:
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
        with suppress(queue.Empty):
            while reply is not ENDED:
                if (other := self._replies.get(timeout=_BLAME_S))[1] is ENDED:
                    rank, reply = other
        return _stopped(rank, self._children[rank].fate() if reply is ENDED else reply.cause)


class LaunchedTeam(Team):
    """The processes that torchrun started. The first directs, and the others `follow`."""

    def __enter__(self) -> Self:
        threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
        self._rank = int(os.environ["RANK"])
        self._seat = Seat(self._rank, self.size, self.node_size, self.machine)
        self._guarded(partial(_join, self._seat, self.patience_s))
        if self.size > 1:
            self._orders: Any = self._guarded(
                partial(dist.new_group, backend="gloo", timeout=_IDLE)
            )
        self._between_orders = True
        return self

    def __exit__(self, *_: object) -> None:
        if self.size > 1 and self._between_orders:
            with suppress(HarnessError):
                if not self._rank:
                    self._order(None)
                dist.destroy_process_group()

    def run(self, function: Callable[[Seat], T], timeout_s: float) -> list[T]:
        self._order(pickled(function))
        return self._obey(function)

    def follow(self) -> None:
        while message := self._order(None):
            self._obey(pickle.loads(message))

    def _order(self, message: bytes | None) -> bytes | None:
        box = [message]
        if self.size > 1:
            self._guarded(partial(dist.broadcast_object_list, box, 0, self._orders))
        return box[0]

    def _obey(self, function: Callable[[Seat], T]) -> list[T]:
        self._between_orders = False
        results = [self._guarded(partial(function, self._seat))] * self.size
        if self.size > 1:
            gathered = None if self._rank else results
            self._guarded(partial(dist.gather_object, results[0], gathered, 0, self._orders))
        self._between_orders = True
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


def _join(seat: Seat, patience_s: float, **where: Any) -> None:
    settle_on(seat.machine)
    if seat.size > 1:
        connect(seat.machine, timedelta(seconds=patience_s), **where)


def _end_with(parent: int) -> None:
    """A torchrun that is killed outright leaves its ranks running."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _store(folder: str, size: int) -> dist.Store:
    """If the run is over and its folder gone, torch waits for minutes and lets no thread run."""
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(_OPEN_S, exit=True, file=nowhere)
        try:
            store = dist.FileStore(str(Path(folder, "store")), size)
        finally:
            faulthandler.cancel_dump_traceback_later()
    store.set_timeout(timedelta(seconds=START_S))
    return store


def _remove(folder: str) -> None:
    """Under another name, since ranks may still be making the store in it."""
    with suppress(OSError):
        shutil.rmtree(Path(folder).rename(f"{folder}-ended"))


def _serve() -> None:
    folder, joined = os.environ[_FOLDER], False
    parent = Parent(partial(_remove, folder))
    seat, patience_s = parent.request()
    while True:
        try:
            function = parent.request()
            if not joined:
                store = _store(folder, seat.size)
                _join(seat, patience_s, store=store, rank=seat.rank, world_size=seat.size)
                joined = True
            parent.reply(function(seat))
        except Exception as error:
            parent.reply(_Failure(_cause(error)))


if __name__ == "__main__":
    from harness.verify import ranks  # so that what it sends back is of the parent's classes

    ranks._serve()
