"""Python imports this as it starts, since the dry GPU puts this folder on PYTHONPATH.

It loads `../guest` under a name of its own, so that a Python without harness can run it too.
"""

import os
import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.realpath(__file__))
_GUEST = "_harness_dry_guest"
# After each of these torch modules is imported, the named guest module's `start` is called.
_AFTER = {"torch": "start", "torch.distributed.pipelining.stage": "pipelines"}


class _AfterImport(MetaPathFinder):
    """Patches torch when it is imported, so a process that never uses torch need not load it."""

    searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> "ModuleSpec | None":
        if name not in _AFTER or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            exec_module = spec.loader.exec_module

            def import_both(module: ModuleType) -> None:
                exec_module(module)
                import_module(f"{_GUEST}.{_AFTER[name]}").start()

            spec.loader.exec_module = import_both  # type: ignore[method-assign]
        return spec


def _name_the_guest() -> None:
    package = ModuleSpec(_GUEST, None, is_package=True)
    package.submodule_search_locations = [os.path.join(os.path.dirname(_HERE), "guest")]
    sys.modules[_GUEST] = module_from_spec(package)


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that this one shadows, if the distribution or the user has one."""
    others = [path for path in sys.path if os.path.realpath(path) != _HERE]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if "HARNESS_DRY_GPU" in os.environ:
    _name_the_guest()
    sys.meta_path.insert(0, _AfterImport())
_run_hidden_sitecustomize()
