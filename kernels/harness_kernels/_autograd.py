"""What the kernels' autograd functions share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's decorator, entered only under `create_graph`: otherwise it just costs time."""
    guarded = torch.autograd.function.once_differentiable(backward)

    @wraps(backward)
    def choose(*args: Any) -> Any:
        return guarded(*args) if torch.is_grad_enabled() else backward(*args)

    return choose
