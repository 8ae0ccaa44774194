"""Fused Triton kernels for transformer blocks, with autograd.

A kernel is imported when it is first asked for, so the package, `reference` and `check` work
where Triton is not installed.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "bias_gelu",
    "cross_entropy",
    "rope",
    "softmax",
    "swiglu",
]

# Any other kernel `name` lives in the module `_name`. Importing a submodule binds it on the
# package, so a module with the kernel's own name would hide the function.
_SHARED_MODULES = {"add_layer_norm": "_add_norm", "add_rms_norm": "_add_norm"}

if TYPE_CHECKING:
    from ._add_norm import add_layer_norm, add_rms_norm
    from ._bias_gelu import bias_gelu
    from ._cross_entropy import cross_entropy
    from ._rope import rope
    from ._softmax import softmax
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
        module = import_module("." + _SHARED_MODULES.get(name, f"_{name}"), __name__)
        kernel = globals()[name] = getattr(module, name)
        return kernel
