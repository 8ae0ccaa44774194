"""Read a file however it was saved, and say where it is wrong."""

import gc
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from harness.errors import InputError
from harness.spec.text import decode

MAX_ROWS = 1_000_000
MAX_BYTES = 2**30  # enough for that many exported rows


class Refusal(Exception):
    """A value is wrong. Whoever knows where it was written adds the place."""

    def __init__(self, cause: str, remedy: str = "Correct it, or remove the row.") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy

    def within(self, place: str) -> "Refusal":
        return Refusal(f"{place}: {self.cause}", self.remedy)

    def at(self, path: Path, line: int | None = None) -> InputError:
        return InputError(f"{path}{f':{line}' if line else ''}: {self.cause}.\n  {self.remedy}")


def too_many_rows() -> Refusal:
    return Refusal(f"it is over the limit of {MAX_ROWS:,} rows", "Split it into several files.")


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size <= MAX_BYTES:
            with path.open("rb") as file:
                data = bytearray()
                while len(data) <= MAX_BYTES and (chunk := file.read(2**24)):  # it may be a pipe
                    data += chunk
            if len(data) <= MAX_BYTES:
                return bytes(data)
    except OSError as error:
        raise Refusal(f"cannot read it: {error.strerror}", "Check the path.") from None
    raise Refusal(f"it is over the limit of {MAX_BYTES >> 30} GiB", "Split it into several files.")


def decoded(data: bytes) -> str:
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise Refusal("it is a workbook or an archive", "Unpack it, or save the sheet as CSV.")
    try:
        return decode(data, or_cp1252=True)
    except UnicodeDecodeError:
        raise Refusal("it is not text in a known encoding", "Save it as UTF-8.") from None


def uncoloured(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)


@lru_cache(maxsize=1024)
def word(cell: str) -> str:
    """A name without what cannot be seen in it, so that two that look alike are one."""
    text = " ".join(unicodedata.normalize("NFKC", uncoloured(cell)).split())
    return "".join(filter(str.isprintable, text)).strip().removesuffix(".")


@contextmanager
def without_gc() -> Iterator[None]:
    """Pause garbage collection: rows form no cycles, and it takes a third of a large import."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
