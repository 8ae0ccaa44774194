"""What Triton needs of a machine before it can launch a kernel on its GPU."""

import os
import shutil
import sysconfig
from pathlib import Path

LEAST_CAPABILITY = (7, 0)  # of an NVIDIA card; torch.compile refuses Triton below the same


def unsupported_card(device: str) -> str | None:
    """Why Triton cannot use this GPU, or None if it can."""
    import torch

    try:
        card = torch.cuda.get_device_properties(device)
    except Exception as failure:  # torch raises several kinds, by what is missing
        return f"torch cannot use {device} ({failure}); check the driver and torch's build"
    if torch.version.hip or (card.major, card.minor) >= LEAST_CAPABILITY:
        return None
    return (
        f"Triton needs compute capability {LEAST_CAPABILITY[0]}.{LEAST_CAPABILITY[1]} or later, "
        f"and {card.name} has {card.major}.{card.minor}; use a newer card"
    )


def missing_build_tool() -> str | None:
    """What Triton lacks to build its launcher, a C extension, with $CC, gcc or clang; or None."""
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        return f"Triton needs a C compiler, and CC is {named!r}, which is not a program; correct it"
    if named is None and not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none on PATH; install gcc, or set CC"
    # Debian's own scheme points into /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_path("include", scheme)
    searched = [headers, *os.environ.get("CPATH", "").split(os.pathsep)]
    searched += os.environ.get("C_INCLUDE_PATH", "").split(os.pathsep)
    if not any(os.path.isfile(Path(folder, "Python.h")) for folder in searched if folder):
        return (
            f"Triton needs Python's headers, and there is no Python.h in {headers}; "
            f"install them (python{sysconfig.get_python_version()}-dev on Debian and Ubuntu)"
        )
    return None
