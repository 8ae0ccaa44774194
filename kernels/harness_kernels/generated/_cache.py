"""Load a Triton kernel from source text. Triton reads a kernel's source back from its file."""

import hashlib
import linecache
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any


def folder() -> Path:
    """Where the source of every kernel that has run is kept, for people to read."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HARNESS_KERNELS_CACHE") or Path(base, "harness_kernels"))


@cache
def load(name: str, text: str) -> Any:
    """The kernel `name` of this source. What runs is `text`, whatever the folder holds."""
    module = f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    path = folder() / f"{module}.py"
    with suppress(OSError):  # a home folder may be read-only
        _write(path, text)
    # With no modification time, linecache never checks an entry against the disk.
    linecache.cache[str(path)] = len(text), None, text.splitlines(keepends=True), str(path)
    namespace: dict[str, Any] = {"__name__": module}
    exec(compile(text, path, "exec"), namespace)
    return namespace[name]


def _write(path: Path, text: str) -> None:
    """Write the file atomically, because the ranks of a job all write the same one."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, path)
