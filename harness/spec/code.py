"""Load the Python object that a spec names, as `pkg.mod:name` or `file.py:name`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType

from harness.errors import first_line, suggest
from harness.spec.schema import Spec
from harness.spec.source import Key


def load_object(spec: Spec, key: Key, text: str) -> object:
    """Import the object that `text` names. Errors point at `key`, where the spec holds `text`."""
    if not spec.source.trust_code:
        remedy = "If you trust where it came from, pass --trust-code."
        raise spec.error(key, "loading this runs code.", remedy)
    module, _, name = text.rpartition(":")
    if not module or not name:
        remedy = 'Write it as "package.module:name" or "file.py:name".'
        raise spec.error(key, f"{text!r} does not name a module and an object in it.", remedy)
    file = spec.source.path.parent / module if module.endswith(".py") else None
    if file and not file.is_file():
        raise spec.error(key, f"no file {file}.", "Give its path from the spec's folder.")
    try:
        with user_code(spec, text):
            loaded: object = _run_file(file) if file else importlib.import_module(module)
            for part in name.split("."):
                if not hasattr(loaded, part):
                    break
                loaded = getattr(loaded, part)
            else:
                return loaded
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError):
            remedy = "Install it, or put it beside the spec or in the working directory."
        else:
            remedy = "Check that Python can import it, and that importing it starts no work."
        raise spec.error(key, f"cannot import {module!r}: {describe(error)}.", remedy) from None
    public = (attribute for attribute in dir(loaded) if not attribute.startswith("_"))
    raise spec.error(key, f"{module} has no {name!r}.", suggest(part, public))


def loader(spec: Spec, text: str) -> Callable[[], None]:
    """A function that imports what `text` names in another process, to define its custom ops."""
    module = text.rpartition(":")[0]
    file = (spec.source.path.parent / module).resolve() if module.endswith(".py") else None
    return partial(_import, _folders(spec, text), file, module)


def _import(folders: list[str], file: Path | None, module: str) -> None:
    with _importable(folders):
        _run_file(file) if file else importlib.import_module(module)


def user_code(spec: Spec, text: str = "") -> AbstractContextManager[None]:
    """Make the user's folders importable, and send what their code prints to stderr."""
    return _importable(_folders(spec, text))


def _folders(spec: Spec, text: str) -> list[str]:
    folder, module = spec.source.path.parent, text.rpartition(":")[0]
    beside = [(folder / module).parent] if module.endswith(".py") else []
    return [str(path.resolve()) for path in (*beside, folder, Path.cwd())]


@contextmanager
def _importable(added: list[str]) -> Iterator[None]:
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        for entry in added:
            if entry in sys.path:
                sys.path.remove(entry)


def describe(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's code that it passed."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [
        f" (at {Path(frame.f_code.co_filename).name}:{line})"
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return f"{type(error).__name__}: {first_line(error)[:300].rstrip('.')}{''.join(places[-1:])}"


_LIBRARIES = {"", "harness", "torch", *sys.stdlib_module_names}


def _run_file(file: Path) -> ModuleType:
    """Import a file, once. It goes into `sys.modules`, where dataclasses and pickle look for it."""
    name = f"<{file.resolve().with_suffix('')}>".replace(".", "_")
    if name not in sys.modules:
        module_spec = importlib.util.spec_from_file_location(name, file)
        assert module_spec is not None
        assert module_spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(module_spec)
        try:
            module_spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
