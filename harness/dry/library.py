"""Build the dry GPU's library with the system's compiler, once for each version of torch."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from harness.dry import stubs
from harness.errors import HarnessError, InputError

LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")
_SOURCES = Path(__file__).with_name("cuda")


def library_folder() -> Path:
    """The library's folder in the user's cache, built on first use. Imports no torch."""
    if sys.platform != "linux":
        raise InputError(
            f"the dry GPU needs Linux, and this is {sys.platform}.\n"
            "  Run it in a Linux container or virtual machine."
        )
    torch = _package("torch")
    build = runpy.run_path(str(torch / "version.py"))
    if not build.get("cuda"):
        raise InputError(
            f"the dry GPU needs a CUDA build of torch, and this is {build['__version__']}.\n"
            "  Install PyPI's in a new venv: pip install torch. It needs no GPU."
        )
    sources = [*sorted(_SOURCES.iterdir()), Path(stubs.__file__)]
    digest = sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
    cache = platformdirs.user_cache_path("harness", appauthor=False) / "dry-gpu"
    folder = cache / f"torch-{build['__version__']}-{os.uname().machine}-{digest}"
    if not (folder / LIBRARY).exists():
        try:
            _install(folder, torch)
        except OSError as error:
            raise InputError(
                f"{cache}: cannot build the dry GPU there: {error.strerror}.\n"
                "  Set XDG_CACHE_HOME to a folder that you can write to."
            ) from None
    return folder


def _install(folder: Path, torch: Path) -> None:
    """Build the library into `folder` atomically: several processes may build it at once."""
    compiler = [*_compiler(), *_includes(torch)]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        draft = Path(name)
        headers = "".join(
            f"#if __has_include(<{header}>)\n#include <{header}>\n#endif\n"
            for header in stubs.HEADERS
        )
        declared = _run([*compiler, "-E", "-P", "-x", "c", "-"], headers)
        (draft / "stubs.c").write_text(stubs.stubs_source(declared), encoding="utf-8")
        files = [*sorted(_SOURCES.glob("*.c")), draft / "stubs.c"]
        # Its calls of its own functions must not reach another library's of the same name.
        linking = ["-shared", f"-Wl,-soname,{LIBRARY},-Bsymbolic-functions", "-ldl", "-pthread"]
        _run([*compiler, "-fPIC", *map(str, files), *linking, "-o", str(draft / LIBRARY)])
        for other in _OTHER_NAMES:
            (draft / other).symlink_to(LIBRARY)
        for file in (*_OTHER_NAMES, LIBRARY):
            (draft / file).replace(folder / file)


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else (["cc"], ["gcc"], ["clang"]):
        if shutil.which(command[0]):
            return command
    raise InputError(
        "the dry GPU is built with a C compiler, and "
        + (f"CC names {named[0]!r}, which was not found" if named else "there is none on the PATH")
        + ".\n  Install gcc or clang, or name one in CC."
    )


def _includes(torch: Path) -> list[str]:
    """Include flags for CUDA's headers: torch's wheels have most, and Triton's a few more."""
    folders = sorted(torch.parent.glob("nvidia/*/include"))
    if find_spec("triton"):
        folders.append(_package("triton") / "backends" / "nvidia" / "include")
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    return [f"-I{folder}" for folder in folders]


def _package(name: str) -> Path:
    spec = find_spec(name)
    assert spec
    return Path(spec.origin or "").parent


def _run(command: list[str], text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"it exited with status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise HarnessError(
            f"{command[0]} could not build the dry GPU: {cause}\n"
            "  It needs the C library's headers, and CUDA's from torch's and Triton's wheels or "
            "in CUDA_HOME."
        )
    return done.stdout
