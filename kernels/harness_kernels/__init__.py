"""Fused Triton kernels for transformer blocks, with autograd.

A kernel is imported when it is first asked for, so the package, `reference` and `check` work
where Triton is not installed.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

# Kernel `name` lives in the module `_name`. Importing a submodule binds it on the package, so a
# module with the kernel's own name would hide the function.
__all__ = ["add_rms_norm", "rope", "swiglu"]

if TYPE_CHECKING:
    from ._add_rms_norm import add_rms_norm
    from ._rope import rope
    from ._swiglu import swiglu
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if find_spec("triton") is None:
            raise ModuleNotFoundError(
                f"{__name__}.{name} needs Triton, which is not installed. Run `pip install triton` "
                f"(Linux only), or use {__name__}.reference.{name}, which is plain torch.",
                name="triton",
            )
        kernel = globals()[name] = getattr(import_module(f"._{name}", __name__), name)
        return kernel
