"""Each optimizer's update of one flat bucket of parameters, or one matrix, as an op to be timed.

A 16-bit weight may be updated through an fp32 `master`. Settings are torch's defaults.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim._muon import muon as _muon
from torch.optim.adamw import adamw as _adamw

from harness.ops.composite_parts import NEWTON_SCHULZ_STEPS
from harness.ops.recipes.compiling import fused_on_gpu

_LR, _BETA1, _BETA2, _DECAY, _EPS = 1e-3, 0.9, 0.999, 1e-2, 1e-8
_BLOCK = 256  # 8-bit moments that share one fp32 scale, as in bitsandbytes
_SLAB = 64 * _BLOCK
State = list[tuple[tuple[int, ...], torch.dtype]]


def state_of(
    optimizer: str, shape: tuple[int, ...], mastered: bool, moments: torch.dtype = torch.float32
) -> State:
    """The shape and dtype of each argument that follows the weight and its gradient."""
    moment, scales = (shape, moments), ((-(-shape[0] // _BLOCK),), torch.float32)
    state = {
        "adamw": [moment, moment],
        "adamw_8bit": [(shape, torch.int8), (shape, torch.uint8), scales, scales],
        "muon": [moment],
        "sgd": [],
    }
    return [*state[optimizer], (shape, torch.float32)] if mastered else state[optimizer]


def new_state(
    optimizer: str,
    weight: Tensor,
    mastered: bool,
    moments: torch.dtype = torch.float32,
    on_host: bool = False,
) -> list[Tensor]:
    """Zeroed moments, then the fp32 master if there is one."""
    device = "cpu" if on_host else weight.device
    layouts = state_of(optimizer, tuple(weight.shape), False, moments)
    state = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in layouts]
    return [*state, weight.to(device, torch.float32, copy=True)] if mastered else state


def adamw(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, master: Tensor | None = None
) -> Tensor:
    """AdamW, with torch's fused kernel, which takes one dtype. Narrower moments are cast for it."""
    updated = weight if master is None else master
    first, second = exp_avg.to(updated.dtype), exp_avg_sq.to(updated.dtype)
    _adamw(
        params=[updated],
        grads=[grad.to(updated.dtype)],
        exp_avgs=[first],
        exp_avg_sqs=[second],
        max_exp_avg_sqs=[],
        state_steps=[torch.zeros((), device=weight.device)],
        fused=True,
        amsgrad=False,
        maximize=False,
        beta1=_BETA1,
        beta2=_BETA2,
        lr=_LR,
        weight_decay=_DECAY,
        eps=_EPS,
    )
    if first is not exp_avg:
        exp_avg.copy_(first)
        exp_avg_sq.copy_(second)
    return weight if master is None else weight.copy_(master)


def adamw_8bit(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    root: Tensor,
    mean_scales: Tensor,
    root_scales: Tensor,
    master: Tensor | None = None,
) -> Tensor:
    """AdamW with 8-bit moments.

    The first moment and the root of the second are held as multiples of their block's scale.
    """
    # A CPU runs eager ops, whose temporaries have to stay small.
    size = _SLAB if weight.is_cpu else -(-len(weight) // _BLOCK) * _BLOCK
    wide = weight if master is None else master
    values = (tensor.split(size) for tensor in (wide, grad, mean, root))
    scales = (tensor.split(size // _BLOCK) for tensor in (mean_scales, root_scales))
    for slab in zip(*values, *scales, strict=True):
        _step_8bit(*slab)
    return weight if master is None else weight.copy_(master)


@fused_on_gpu
def _step_8bit(weight: Tensor, grad: Tensor, *state: Tensor) -> None:
    mean, root, mean_scales, root_scales = state

    def blocks(flat: Tensor) -> Tensor:
        return F.pad(flat, (0, -len(flat) % _BLOCK)).view(-1, _BLOCK).float()

    def store(values: Tensor, codes: Tensor, scales: Tensor, up: bool) -> None:
        scales.copy_(values.abs().amax(1).clamp(min=1e-30) / (most := 255 if up else 127))
        multiples = values / scales[:, None]
        codes.copy_(
            (multiples.ceil() if up else multiples.round()).clamp(max=most).flatten()[: len(codes)]
        )

    gradient = blocks(grad)
    first = (blocks(mean) * mean_scales[:, None]).lerp(gradient, 1 - _BETA1)
    second = (blocks(root) * root_scales[:, None]).square().lerp(gradient.square(), 1 - _BETA2)
    store(first, mean, mean_scales, up=False)
    store(second.sqrt(), root, root_scales, up=True)  # so that no divisor is rounded to zero
    update = first / (1 - _BETA1) / ((second / (1 - _BETA2)).sqrt() + _EPS)
    weight.mul_(1 - _LR * _DECAY).sub_(update.flatten()[: len(weight)], alpha=_LR)


def muon(weight: Tensor, grad: Tensor, momentum: Tensor, master: Tensor | None = None) -> Tensor:
    """`torch.optim.Muon` on one matrix."""
    _muon(
        [weight if master is None else master],
        [grad.to(momentum.dtype)],
        [momentum],
        lr=_LR,
        weight_decay=0.1,
        momentum=0.95,
        nesterov=True,
        ns_coefficients=(3.4445, -4.7750, 2.0315),
        ns_steps=NEWTON_SCHULZ_STEPS,
        eps=1e-7,
        adjust_lr_fn=None,
        has_complex=False,
    )
    return weight if master is None else weight.copy_(master)


def sgd(weight: Tensor, grad: Tensor, master: Tensor | None = None) -> Tensor:
    """SGD without momentum."""
    (weight if master is None else master).add_(grad, alpha=-_LR)
    return weight if master is None else weight.copy_(master)


def offloaded(
    weight: Tensor, grad: Tensor, optimizer: str, state: Sequence[Tensor] | None = None
) -> Tensor:
    """An update on the host, which holds `state`: the gradient goes there, the weight returns."""
    if weight.is_meta:
        return weight
    pinned = weight.is_cuda
    sent = _staging("gradient", len(grad), grad.dtype, pinned).copy_(grad)
    result = _staging("weight", len(weight), weight.dtype, pinned)
    state = state or _timed_state(optimizer, len(weight))
    return weight.copy_(_FLAT[optimizer](result, sent, *state))


_FLAT: dict[str, Callable[..., Tensor]] = {"adamw": adamw, "adamw_8bit": adamw_8bit, "sgd": sgd}


@lru_cache(maxsize=8)
def _staging(purpose: str, size: int, dtype: torch.dtype, pinned: bool) -> Tensor:
    return torch.empty(size, dtype=dtype, pin_memory=pinned)


@lru_cache(maxsize=1)
def _timed_state(optimizer: str, size: int) -> list[Tensor]:
    return new_state(optimizer, torch.ones(size), mastered=True, on_host=True)
