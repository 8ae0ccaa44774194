"""A sweep's `impls`: the user's own kernels, known by a hash of their source."""

import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from harness.spec.code import load_object
from harness.spec.schema import Spec

_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def own_kernels(spec: Spec, sweep: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each kernel's name in the cost table, and a function that loads it in any process."""
    for name, text in spec.sweeps[sweep].impls.items():
        key = "sweeps", sweep, "impls", name
        load = partial(load_object, spec, key, text)
        if not callable(function := load()):
            raise spec.error(
                key, f"{text} is not a function.", "Name one that takes the op's arguments."
            )
        yield f"{name}@{_digest(text, function)}", load


def _digest(text: str, function: Any) -> str:
    """A hash of the function's file and the user's files that it uses.

    The function alone would not do: it is often only the launcher of the kernel.
    """
    owner = getattr(function, "__self__", None)  # of an autograd function's `apply`
    parts = (
        function,
        owner,
        getattr(function, "func", None),
        sys.modules.get(text.rpartition(":")[0]),
    )
    pending, sources = [(part, True) for part in parts if part is not None], {}
    while pending:
        value, named = pending.pop()
        home = (
            value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", ""))
        )
        file = vars(home).get("__file__") if home else None
        if not file or file in sources or not Path(file).is_file():
            continue
        installed = any(Path(file).is_relative_to(library) for library in _LIBRARIES)
        if named or not installed:
            sources[file] = Path(file).read_bytes()
        if not installed:
            pending += [(member, False) for member in vars(home).values()]
    return sha256(b"\0".join([text.encode(), *sorted(sources.values())])).hexdigest()[:10]
