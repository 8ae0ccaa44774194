"""Helpers for code that starts child processes."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def fate(status: int) -> str:
    """How a process ended, from its return code."""
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as happens when the host is out of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Make `kill` and a closed terminal unwind the stack as Ctrl-C does, so children are ended."""
    endings = [ending for ending in signal.Signals if ending.name in ("SIGTERM", "SIGHUP")]
    # A signal that is handled or ignored already, as under nohup, is left alone.
    endings = [ending for ending in endings if signal.getsignal(ending) == signal.SIG_DFL]
    for ending in endings:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for ending in endings:
            signal.signal(ending, signal.SIG_DFL)
