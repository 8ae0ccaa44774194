"""Output that cannot be written, dealt with once for every command."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import wraps
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TextIO

from harness.errors import InputError


class _Stream:
    """A stream whose failure is kept for later, so that the command still writes its files."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None
        if hasattr(stream, "reconfigure"):  # a terminal's encoding may lack × and µ
            stream.reconfigure(errors="replace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.failure = self.failure or error
            # What is still in its buffer would fail again as Python exits.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Turn a failure to print, as on a full disk, into a message and exit status 2.

    A closed pipe is no failure: `head` has read all that it wants, and the status is the command's.
    """
    out: Any = _Stream(sys.stdout or open(os.devnull, "w"))  # noqa: SIM115
    err: Any = _Stream(sys.stderr or open(os.devnull, "w"))  # noqa: SIM115
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            if out.failure and not isinstance(out.failure, BrokenPipeError):
                cause = f"cannot write to standard output: {out.failure.strerror}"
                print(f"error: {cause}.\n  Free some space, or send it elsewhere.", file=err)
                sys.exit(InputError.exit_status)


def checking_destinations(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command, which first checks that it could write where `--out` and `--rows` say."""

    @wraps(command)
    def checked(**options: Any) -> Any:
        is_first_rank = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"
        if is_first_rank and not options.get("dry"):
            if options.get("out") and (options.get("export") or not options.get("no_report")):
                require_writable(options["out"], "Name another folder with --out.")
            if isinstance(rows := options.get("rows"), Path):
                require_writable(rows, "Name another file with --rows.", is_file=True)
        return command(**options)

    return checked


def require_writable(path: Path, remedy: str, is_file: bool = False) -> None:
    """Raise unless the folder, or the file, could be written now. Nothing is left behind."""
    from harness.costs.database import read_only

    folder = path.parent if is_file else path
    try:
        nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
        if not nearest.is_dir():
            cause = f"{nearest} is not a folder"
        elif is_file and path.exists() and not path.is_file():
            cause = "it is not a plain file"
        elif locked := next(filter(read_only, (nearest, path)), None):
            cause = f"{locked} is read-only"
        else:
            with TemporaryFile(dir=nearest) as probe:
                probe.write(b"\0")  # an empty file fits on a full disk
            return
    except OSError as error:
        cause = error.strerror or str(error)
    raise InputError(f"{path}: cannot write it: {cause}.\n  {remedy}")
