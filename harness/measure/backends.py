"""Which of torch's kernels runs a call of attention."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

# Each is in the names of its aten ops. The math back end has none: it is matmuls and a softmax.
_FUSED = ("cudnn", "flash", "efficient")


def attention_backend(forward: Callable[[], Any]) -> str:
    """The back end that `forward` runs attention on, such as "sdpa_flash".

    Torch's pick depends on the card, the build, the types and the sizes.
    """
    with _AttentionOps() as seen:
        forward()
    return "sdpa_" + next((backend for backend in _FUSED if backend in seen.names), "math")


class _AttentionOps(TorchDispatchMode):
    names = ""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "attention" in func.__name__:
            self.names += func.__name__
        return func(*args, **(kwargs or {}))
