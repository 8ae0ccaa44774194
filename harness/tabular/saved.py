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

    def _as_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self.data), self.encoding, errors="replace")
