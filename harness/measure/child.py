"""A child process that answers pickled requests, and ends with its parent however that goes."""

import ctypes
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

import cloudpickle
import torch

from harness.measure.record import Machine
from harness.ops.registry import Op, builtin
from harness.processes import fate

START_S = 300  # importing torch from a cluster's cold file system
ENDED = object()
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's malloc.h


class Child:
    """Runs `python -m module`. `deliver` gets each of its replies, and then ENDED."""

    def __init__(
        self, module: str, deliver: Callable[[Any], None], env: Mapping[str, str] | None = None
    ) -> None:
        # The child imports what this process would, and nothing else from the working directory.
        paths = os.pathsep.join(filter(None, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, **(env or {}), "PYTHONPATH": paths},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        threading.Thread(target=_read, args=(self.process.stdout, deliver), daemon=True).start()

    def send(self, message: bytes) -> None:
        assert self.process.stdin
        with suppress(OSError, ValueError):  # if it has died, its reader says so
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()

    def close(self) -> None:
        _kill_group(self.process.pid) if os.name == "posix" else self.process.kill()
        self.process.wait()
        with suppress(OSError):
            assert self.process.stdin
            self.process.stdin.close()

    def fate(self) -> str:
        """How the process ended, for a child that has delivered ENDED."""
        return fate(self.process.wait())


class Parent:
    """The child's connection to its parent. `tidy` runs if the parent ends first."""

    def __init__(self, tidy: Callable[[], Any] = lambda: None) -> None:
        self._replies, self._tidy = os.fdopen(os.dup(1), "wb"), tidy
        os.dup2(2, 1)  # what an op prints is not a reply
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        stream = os.fdopen(os.dup(0), "rb")
        threading.Thread(target=_read, args=(stream, self._deliver), daemon=True).start()

    def request(self) -> Any:
        return pickle.loads(self._requests.get())

    def reply(self, value: object) -> None:
        try:
            pickle.dump(value, self._replies)
            self._replies.flush()
        except BrokenPipeError:
            self._deliver(ENDED)

    def _deliver(self, message: Any) -> None:
        if message is ENDED:
            self._tidy()
            _kill_group(os.getpid()) if os.name == "posix" else os._exit(1)
        self._requests.put(message)


def settle_on(machine: Machine) -> None:
    """Make this process run ops as the machine's record says that they are run."""
    if machine.gpu:
        torch.cuda.set_device(machine.torch_device)
        torch.set_float32_matmul_precision(machine.software["fp32_matmul"])
        return
    torch.set_num_threads(int(machine.software["threads"]))
    # Keep freed memory, as torch does on a GPU. Glibc would hand large blocks back to the kernel,
    # by thresholds that move with its history, and each reuse would fault in every page again.
    with suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def pickled(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Op) and builtin().entries.get(value.name) is value:
            return _builtin_op, (value.name,)
        if isinstance(value, torch._ops.OpOverload):
            return _overload, (str(value),)
        return super().reducer_override(value)


def _builtin_op(name: str) -> Op:
    return builtin().op(name)


def _overload(name: str) -> Any:
    space, op, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, space), op), overload)


def _kill_group(leader: int) -> None:
    """Kill a process group, so that compilers which the child started end with it."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _read(stream: IO[bytes], deliver: Callable[[Any], None]) -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            deliver(pickle.load(stream))
    deliver(ENDED)
