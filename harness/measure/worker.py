"""Measure in another process, so that a crash, a hang or a broken device costs one op."""

import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle
import torch

from harness.errors import HarnessError, first_line
from harness.measure.job import Job
from harness.measure.record import Machine, Measurement
from harness.measure.runner import Runner
from harness.ops.registry import Op, builtin

Task = Callable[[Runner], Measurement]
HUNG = "it hung"
_START_S = 300  # importing torch from a cluster's cold file system
_ENDED = object()


class Worker:
    """Starts its process when it is first needed, and again after losing it."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.close()
        # The child imports what this process would, and nothing else from the working directory.
        paths = os.pathsep.join(filter(None, sys.path))
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, "PYTHONPATH": paths},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._replies = queue.SimpleQueue()
        threading.Thread(
            target=_read, args=(process.stdout, self._replies.put), daemon=True
        ).start()
        if (reply := self._ask(_pickled(self.machine), _START_S)) is not True:
            cause = reply if isinstance(reply, str) else self._loss(reply, _START_S)
            self.close()
            raise HarnessError(f"cannot measure on {self.machine.name}: {cause}.")

    def run(self, task: Task, job: Job, timeout_s: float) -> Measurement:
        """The task's result. If the process is lost, the job has failed, and the row says how."""
        message = _pickled(task)
        self.start()
        reply = self._ask(message, timeout_s)
        if not isinstance(reply, tuple):
            return job.record("failed", note=self._loss(reply, timeout_s))
        row, healthy = reply
        if not healthy:
            self.close()
        return row if isinstance(row, Measurement) else job.record("failed", note=row)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            _kill_group(process.pid) if os.name == "posix" else process.kill()
            process.wait()
            with suppress(OSError):
                assert process.stdin
                process.stdin.close()

    def _ask(self, message: bytes, timeout_s: float) -> Any:
        process = self._process
        with suppress(OSError, ValueError):  # if it has died, its reader says so
            if process and process.stdin:
                pickle.dump(message, process.stdin)
                process.stdin.flush()
        try:
            return self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _loss(self, reply: Any, timeout_s: float) -> str:
        process = self._process
        status = process.wait() if process and reply is _ENDED else None
        self.close()
        if status is None:
            return f"{HUNG}: it had not finished after {timeout_s:.0f} s"
        if status >= 0:
            return f"the worker exited with status {status}"
        hint = ", as happens when the host is out of memory" * (-status == signal.SIGKILL)
        return f"the worker was killed by {signal.Signals(-status).name}{hint}"


def _kill_group(leader: int) -> None:
    """Compilers that the worker started go with it."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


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


def _pickled(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _read(stream: IO[bytes], deliver: Callable[[Any], None]) -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            deliver(pickle.load(stream))
    deliver(_ENDED)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an op prints is not a reply
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def deliver(message: Any) -> None:
        if message is _ENDED:  # the parent is gone, however it went
            _kill_group(os.getpid()) if os.name == "posix" else os._exit(1)
        requests.put(message)

    def reply(value: object) -> None:
        pickle.dump(value, replies)
        replies.flush()

    threading.Thread(target=_read, args=(os.fdopen(os.dup(0), "rb"), deliver), daemon=True).start()
    machine: Machine = pickle.loads(requests.get())
    try:
        runner = _prepared(machine)
    except Exception as error:
        return reply(first_line(error))
    reply(True)
    while True:
        try:
            row = pickle.loads(requests.get())(runner)
        except Exception as error:
            row = first_line(error)
        reply((row, _healthy(machine)))


def _prepared(machine: Machine) -> Runner:
    if machine.gpu:
        torch.cuda.set_device(machine.torch_device)
        torch.set_float32_matmul_precision(machine.software["fp32_matmul"])
    else:
        torch.set_num_threads(int(machine.software["threads"]))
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
