"""Triton's math library, with a stand-in for the interpreter, which cannot call it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice as _compiled

_TORCH_NAMES = {"cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"}


class _TorchLibdevice:
    """Computes with torch what the device's library would."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        getattr(_compiled, name)  # a name that Triton lacks fails here too
        known = _TORCH_NAMES.get(name, name)
        function = getattr(torch, known, None) or getattr(torch.special, known)

        def call(*args: Any) -> Any:
            from triton.runtime.interpreter import TensorHandle

            arrays = np.broadcast_arrays(*(arg.handle.data for arg in args))
            result = function(*(torch.from_numpy(arg.copy()) for arg in arrays)).numpy()
            dtype, blocks = args[0].dtype, any(arg.type.is_block() for arg in args)
            result_type = tl.block_type(dtype, list(result.shape)) if blocks else dtype
            return tl.tensor(TensorHandle(result, dtype), result_type)

        return call


libdevice: Any = _TorchLibdevice() if triton.knobs.runtime.interpret else _compiled
