"""A run's own file, such as a config, a log or a trace, which may be gzipped."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from harness.tabular.files import Refusal, uncoloured

MAX_BYTES = 2 * 2**30  # once it is unpacked
_GZIP = b"\x1f\x8b"
_LINE_END = re.compile(rb"[\r\n]")
# What srun, pdsh, torchrun and mpirun put before each line of a rank, in any order.
_PREFIXES = re.compile(r"(?: *\d+: |[\w.-]*\d[\w.-]*: |\[[a-z]*\d+\]:|\[\d+,\d+\]<std\w+>:)*")


@dataclass(frozen=True)
class SavedFile:
    path: Path
    data: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "SavedFile":
        try:
            with path.open("rb") as file:
                unpacked = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
                data = unpacked.read(MAX_BYTES + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            cause, remedy = "the archive is cut short or damaged", "Copy it again, whole."
            raise Refusal(cause, remedy).at(path) from None
        except OSError as error:
            raise Refusal(f"cannot read it: {error.strerror}", "Check the path.").at(path) from None
        if len(data) > MAX_BYTES:
            cause = f"it is over the limit of {MAX_BYTES >> 30} GiB"
            raise Refusal(cause, "Give a part of a log, or profile fewer steps.").at(path)
        return cls(path, data)

    @property
    def encoding(self) -> str:
        return json.detect_encoding(self.data)

    @cached_property
    def text(self) -> str:
        """All of it, as a config is read."""
        return self._as_text().read()

    def log_lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, less its colours and its launcher's prefixes."""
        for number, line in enumerate(self._as_text(), 1):
            yield number, _PREFIXES.sub("", uncoloured(line), 1).rstrip()

    def has(self, *phrases: str) -> bool:
        """Whether any of the phrases is in it."""
        return any(phrase.encode() in self._utf8 for phrase in phrases)

    def matches(
        self, phrase: str, pattern: re.Pattern[str], start: int = 0
    ) -> Iterator[re.Match[str]]:
        """The pattern's matches in the lines that have the phrase, less their colours."""
        for first, end in self.spans(phrase, start):
            line = self._utf8[first:end].decode(errors="replace")
            yield from pattern.finditer(uncoloured(line) if "\x1b" in line else line)

    def part(self, start: int, end: int) -> "SavedFile":
        """What lies between two offsets."""
        return SavedFile(self.path, self._utf8[start:end])

    def line_at(self, offset: int, start: int = 0) -> int:
        """The number of the line at an offset, counted from the line at `start`."""
        return self._utf8.count(b"\n", start, offset) + 1

    def spans(self, phrase: str, start: int = 0) -> Iterator[tuple[int, int]]:
        """The offsets at which each line that has the phrase begins and ends.

        The other lines are never decoded. A progress bar's carriage return ends a line too.
        """
        data, wanted = self._utf8, phrase.encode()
        while (place := data.find(wanted, start)) >= 0:
            first = max(data.rfind(b"\n", start, place) + 1, start)
            first = max(data.rfind(b"\r", first, place) + 1, first)
            end = _LINE_END.search(data, place)
            start = end.start() if end else len(data)
            yield first, start

    @cached_property
    def _utf8(self) -> bytes:
        return self.data if self.encoding.startswith("utf-8") else self.text.encode()

    def _as_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self.data), self.encoding, errors="replace")
