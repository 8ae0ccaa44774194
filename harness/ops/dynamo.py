"""Run meta kernels without loading torch's compiler, which takes as long as a plan's search.

Those written in Python import `torch._dynamo` only to tell it not to trace them.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

_NAME = "torch._dynamo"


class _StandIn(ModuleType):
    """Any other use of it loads the real module."""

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
            del sys.modules[_NAME], torch._dynamo


@contextmanager
def unloaded() -> Iterator[None]:
    stand_in = _StandIn(_NAME)
    if sys.modules.setdefault(_NAME, stand_in) is stand_in:
        vars(torch)["_dynamo"] = stand_in
    try:
        yield
    finally:
        stand_in.withdraw()
