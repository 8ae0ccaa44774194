"""A function that a spec names, known by a hash of its source."""

import inspect
import re
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from harness.spec.code import load_object
from harness.spec.schema import Spec
from harness.spec.source import Key

_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_NATIVE_SOURCE = re.compile(r"""["']([\w./-]{1,200}\.(?:cu|cuh|cpp|cc|c|h|hpp|hip|ptx))["']""")


class UserFunction(NamedTuple):
    load: Callable[[], Any]  # gives the function, in any process
    digest: str


def user_function(spec: Spec, key: Key, text: str, checked_against: str = "") -> UserFunction:
    """Import the function that `text` names. `checked_against` is its reference's digest."""
    load = partial(load_object, spec, key, text)
    if not callable(function := load()):
        remedy = "Name one that takes the op's arguments."
        raise spec.error(key, f"{text} is not a function.", remedy)
    parts = [(text + checked_against).encode(), *sorted(_sources(text, function).values())]
    return UserFunction(load, sha256(b"\0".join(parts)).hexdigest()[:10])


def _sources(text: str, function: Any) -> dict[Path, bytes]:
    """The function's file, the user's files that it uses, and the C++ or CUDA that they name.

    The function alone would not do: it is often only the launcher of the kernel.
    """
    owner = getattr(function, "__self__", None)  # of an autograd function's `apply`
    parts = (
        function,
        owner,
        getattr(function, "func", None),
        sys.modules.get(text.rpartition(":")[0]),
    )
    pending = [(part, True) for part in parts if part is not None]
    sources: dict[Path, bytes] = {}
    while pending:
        value, named = pending.pop()
        home = (
            value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", ""))
        )
        file = Path(vars(home).get("__file__") or "") if home else None
        if not file or file in sources or not file.is_file():
            continue
        installed = any(file.is_relative_to(library) for library in _LIBRARIES)
        if named or not installed:
            _read(file, sources)
        if not installed:
            pending += [(member, False) for member in vars(home).values()]
    return sources


def _read(file: Path, sources: dict[Path, bytes]) -> None:
    """Add the file to `sources`, with the native sources that it names or includes."""
    sources[file] = file.read_bytes()
    for name in _NATIVE_SOURCE.findall(sources[file].decode("latin-1")):
        if (named := (file.parent / name).resolve()) not in sources and named.is_file():
            _read(named, sources)
