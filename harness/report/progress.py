"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

_LINE_EVERY_S = 10


@contextmanager
def show_progress() -> Iterator[Callable[[int, int, float], None]]:
    """Gives a callback that takes the measurements done, their total and the seconds left."""
    console = Console(stderr=True)
    columns = "Measuring", BarColumn(), MofNCompleteColumn(), "{task.description}"
    # No thread redraws it: that would take a core from the op that is being timed.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task, left_at_last_line = bar.add_task(""), inf

    def update(done: int, total: int, left_s: float) -> None:
        nonlocal left_at_last_line
        left = f"at most {left_s:.0f} s left"
        if console.is_terminal:
            bar.start()
            bar.update(task, completed=done, total=total, description=left, refresh=True)
        elif done < total and left_at_last_line - left_s >= _LINE_EVERY_S:
            left_at_last_line = left_s
            print(f"Measuring: {done}/{total}, {left}", file=sys.stderr, flush=True)

    try:
        yield update
    finally:
        if console.is_terminal:
            bar.stop()
