"""Track one process of a dry run, and save its usage to a file for `harness dry-run`."""

import atexit
import ctypes
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from .findings import GUEST, SETTINGS, TORCH, Findings, Line, current_stack
from .holders import holders, record_history
from .recorder import Recorder

_SAVE_EVERY_S = 0.5
# NCCL's watchdog lets go of a finished collective's tensors ten times a second. A dry step may be
# over before that, and would hold them through the next forward.
_WATCHDOG_S = 0.25
_MOST_CARDS, _MOST_TOTALS = 64, 1024  # as in ../cuda
_NOT_READERS = GUEST, TORCH + "_ops", TORCH + "library"
# These modules read back only what they sent, to compare it with what their peers sent.
_START_UP_CHECKS = tuple(
    TORCH + path
    for path in ("distributed/distributed_c10d", "distributed/utils", "nn/parallel/distributed")
)


class _Total(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("ranks", "calls", "bytes")),
    )


class _Peak(ctypes.Structure):
    _fields_ = (("allocated", ctypes.c_size_t), ("reserved", ctypes.c_size_t))


class _Engine(torch._C._ImperativeEngine):
    """Autograd's engine, as a class whose methods can be replaced."""


class Watcher:
    """Hooks backward, optimizer steps and the allocator, and saves what they show as JSON."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self.library = findings, ctypes.CDLL(None)
        self.peaks = (_Peak * _MOST_CARDS).in_dll(self.library, "dry_peaks")
        self.totals = (_Total * _MOST_TOTALS).in_dll(self.library, "dry_collectives")
        self.has_gradients: bool | None = None  # since the last step; None before any backward
        self.totals_after_steps: list[dict[tuple[str, int], tuple[int, int]]] = [{}]
        self.explained_bytes = 0  # the peak that `holders` describes
        self.state: dict[str, Any] = {"holders": [], "out_of_memory": None, "finished": False}
        self.saving = threading.Lock()
        self.recorder = Recorder(findings, self.library)

    def start(self) -> None:
        # As torch.compiler.disable, but without loading the compiler until it is first called.
        untraced = torch._disable_dynamo
        register_optimizer_step_post_hook(untraced(partial(self._after_step)))
        # On the engine itself, since Megatron's pipelines call it without `torch.autograd`.
        engine: Any = _Engine()
        engine.run_backward = untraced(partial(self._backward, engine.run_backward))
        torch.autograd.Variable._execution_engine = engine
        torch.cuda._lazy_call(self._on_first_use)

    def _on_first_use(self) -> None:
        record_history()
        torch._C._cuda_attach_out_of_memory_observer(self._on_out_of_memory)  # type: ignore[attr-defined]
        self.on_read = ctypes.CFUNCTYPE(None)(self._on_read)  # kept, since C only borrows it
        self._set_on_read(ctypes.cast(self.on_read, ctypes.c_void_p).value)
        atexit.register(self._at_exit)
        vars(os)["_exit"] = partial(self._exit_now, os._exit, os.getpid())
        threading.Thread(target=self._keep_saving, daemon=True).start()

    def _set_on_read(self, address: int | None) -> None:
        ctypes.c_void_p.in_dll(self.library, "dry_on_read").value = address

    def _on_read(self) -> None:
        stack = [line for line in current_stack() if not line.file.startswith(_NOT_READERS)]
        if not (stack and stack[0].file.startswith(_START_UP_CHECKS)):
            self.findings.reads[Line.innermost(stack)] += 1

    def _on_out_of_memory(self, card: int, wanted: int, total: int, free: int) -> None:
        failure = Line.innermost(current_stack()).data() | {"bytes": wanted, "free_bytes": free}
        failure["allocated_bytes"] = torch.cuda.memory_allocated(card)
        failure["reserved_bytes"] = torch.cuda.memory_reserved(card)
        self.state |= {"out_of_memory": failure, "holders": holders(card, now=True)}
        self.explained_bytes = 0
        self._save()

    def _backward(self, run_backward: Any, *args: Any, **kwargs: Any) -> Any:
        """Run backward, unless the steps are done. A script with no further step ends by itself."""
        if self.has_gradients is None:  # any step so far only made the optimizer's state
            del self.totals_after_steps[1:]
            self.recorder.start_over()
        self._finish_if_done()
        self.has_gradients = True
        with self.recorder.backward():
            return run_backward(*args, **kwargs)

    def _finish_if_done(self) -> None:
        """After the last step, wait to be killed: left to end, a script would save a junk model."""
        if not 0 < SETTINGS["steps"] <= self.steps:
            return
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self._explain_peak()
        self.state["finished"] = True
        self._keep_saving()

    def _after_step(self, *_: Any) -> None:
        """Count a step once per backward, though it may call several optimizers."""
        if self.has_gradients is False:
            return
        if self.has_gradients:
            self.has_gradients = False
        else:  # it trains without autograd
            self._finish_if_done()
        self.totals_after_steps.append(self._totals())
        self.recorder.after_step(self.steps)
        if dist.is_initialized():
            time.sleep(_WATCHDOG_S)
        if self.state["out_of_memory"]:
            self.state |= {"out_of_memory": None, "caught_out_of_memory": True}
        self._explain_peak()
        self._save()

    def _at_exit(self) -> None:
        self._set_on_read(None)
        self.recorder.stop()
        fatal = getattr(sys, "last_value", None)
        if self.state["out_of_memory"] and fatal and not _from_out_of_memory(fatal):
            self.state |= {"out_of_memory": None, "caught_out_of_memory": True}
        if not self.state["out_of_memory"]:
            self._explain_peak()
        self._save()

    def _exit_now(self, os_exit: Any, pid: int, status: int) -> None:
        """Replaces `os._exit`, which skips atexit. A forked worker has nothing to save."""
        try:
            if os.getpid() == pid:
                self._at_exit()
        finally:
            os_exit(status)

    @property
    def steps(self) -> int:
        return len(self.totals_after_steps) - 1

    def _fullest_card(self) -> int:
        return max(range(_MOST_CARDS), key=lambda card: self.peaks[card].reserved)

    def _explain_peak(self) -> None:
        """Record which lines hold memory at the peak, if the peak has grown."""
        card = self._fullest_card()
        if self.peaks[card].allocated > self.explained_bytes:
            self.explained_bytes = self.peaks[card].allocated
            self.state["holders"] = holders(card)

    def _totals(self) -> dict[tuple[str, int], tuple[int, int]]:
        """The calls and bytes so far, by collective and group size."""
        used = takewhile(lambda total: total.kind, self.totals)
        return {(total.kind.decode(), total.ranks): (total.calls, total.bytes) for total in used}

    def _keep_saving(self) -> None:
        """Save periodically, because the process may be killed at any moment."""
        while True:
            self._save()
            time.sleep(_SAVE_EVERY_S)
            self._end_if_orphaned()

    def _end_if_orphaned(self) -> None:
        if not os.path.exists(f"/proc/{SETTINGS['launcher']}/exe"):  # which a zombie lacks too
            os.killpg(0, signal.SIGKILL)

    def _save(self) -> None:
        with self.saving, suppress(OSError):  # the run may be over, and its folder gone
            if dist.is_initialized():
                with suppress(ValueError):  # it is being destroyed
                    self.state |= {"rank": dist.get_rank(), "ranks": dist.get_world_size()}
            peak, totals = self.peaks[self._fullest_card()], self._totals()
            before, after = self.totals_after_steps[-2:] if self.steps > 1 else ({}, totals)
            record = self.state | {
                "allocated_bytes": peak.allocated,
                "reserved_bytes": peak.reserved,
                "steps": self.steps,
                "node_size": os.environ.get("LOCAL_WORLD_SIZE"),
                "trace": self.recorder.saved,
                "untraced": self.recorder.obstacle,
                "collectives": _between(before, after),
                "all_collectives": _between({}, totals),
                "reads": [
                    line.data() | {"calls": calls}
                    for line, calls in Counter(self.findings.reads).most_common()
                ],
                "notes": list(self.findings.notes),
            }
            path = os.path.join(SETTINGS["folder"], str(os.getpid()))
            with open(f"{path}.draft", "w", encoding="utf-8") as file:
                json.dump(record, file)
            os.replace(f"{path}.draft", f"{path}.json")
            if record["finished"]:
                open(f"{path}.finished", "w").close()


def _from_out_of_memory(error: BaseException | None) -> bool:
    while error and not isinstance(error, torch.OutOfMemoryError):
        error = error.__cause__ or error.__context__
    return error is not None


def _between(before: Any, after: Any) -> list[dict[str, Any]]:
    """The collectives issued between two snapshots of the totals."""
    collectives = []
    for (kind, ranks), (calls, size) in sorted(after.items()):
        earlier_calls, earlier_size = before.get((kind, ranks), (0, 0))
        if calls > earlier_calls:
            collectives.append(
                {
                    "kind": kind,
                    "ranks": ranks,
                    "calls": calls - earlier_calls,
                    "bytes": size - earlier_size,
                }
            )
    return collectives
