"""Run meta kernels without loading torch's compiler, which takes as long as a plan's search.

Those written in Python import `torch._dynamo` only to tell it not to trace them, so a stand-in for
that module will do. Another thread could come upon it, so it is used only where harness owns the
process: in the `harness` command, and never when harness is a library.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

_NAME = "torch._dynamo"
_ALLOWED = ContextVar("stand-in allowed", default=False)


class _StandIn(ModuleType):
    """Has only `disable`. Asking it for anything else loads the real module."""

    def disable(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        disabled = cache(lambda: self.__getattr__("disable")(function, *args, **kwargs))
        if function is None:
            return disabled()

        def call(*arguments: Any, **named: Any) -> Any:
            unloaded = isinstance(sys.modules.get(_NAME, self), _StandIn)
            return (function if unloaded else disabled())(*arguments, **named)

        return call

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(import_module(_NAME), name)

    def withdraw(self) -> None:
        if sys.modules.get(_NAME) is self:
            del sys.modules[_NAME], vars(sys.modules["torch"])["_dynamo"]


@contextmanager
def stand_in_allowed() -> Iterator[None]:
    """For the owner of the process to say that `unloaded` may use the stand-in."""
    token = _ALLOWED.set(True)
    try:
        yield
    finally:
        _ALLOWED.reset(token)


@contextmanager
def unloaded() -> Iterator[None]:
    """Around calls of meta kernels."""
    stand_in = _StandIn(_NAME)
    if _ALLOWED.get() and sys.modules.setdefault(_NAME, stand_in) is stand_in:
        vars(sys.modules["torch"])["_dynamo"] = stand_in
    try:
        yield
    finally:
        stand_in.withdraw()
