"""What every part that starts other processes needs."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def fate(status: int) -> str:
    """How a process ended, from its return code."""
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as happens when the host is out of memory" * (-status == signal.SIGKILL)
    return f"was killed by {signal.Signals(-status).name}{hint}"


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """`kill` and a closed terminal then unwind the stack as Ctrl-C does, so children are ended."""
    endings = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    endings = [each for each in endings if signal.getsignal(each) == signal.SIG_DFL]  # not nohup's
    for each in endings:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in endings:
            signal.signal(each, signal.SIG_DFL)
