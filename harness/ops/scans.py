"""The recurrences of Mamba and gated DeltaNet, each as the one op that trainers run.

On a GPU an op calls its fused kernel, if the package that `PACKAGES` names is installed. Anywhere
else it runs in plain torch, and like the kernel saves only its inputs and recomputes the rest.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DELTA_CHUNK = 64  # tokens, in flash-linear-attention's kernels
PACKAGES = {  # the distribution, and the name that it is imported by
    "causal_conv": ("causal-conv1d", "causal_conv1d"),
    "mamba_scan": ("mamba-ssm", "mamba_ssm"),
    "mamba2_scan": ("mamba-ssm", "mamba_ssm"),
    "gated_delta_rule": ("flash-linear-attention", "fla"),
}


@cache
def has_kernel(name: str) -> bool:
    return find_spec(PACKAGES[name][1]) is not None


def causal_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """A depthwise convolution of [batch, channels, seq] over earlier tokens, and perhaps SiLU."""
    if input.is_cuda and has_kernel("causal_conv"):
        kernel = import_module("causal_conv1d").causal_conv1d_fn
        return kernel(input, weight, bias, activation=activation)
    return _Recomputed.apply(partial(_conv, activation), input, weight, bias)


def mamba_scan(
    input: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    gate: Tensor,
) -> Tensor:
    """Mamba's selective scan of [batch, channels, seq]. B and C are [batch, state, seq]."""
    if input.is_cuda and has_kernel("mamba_scan"):
        kernel = import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
        return kernel(input, dt, A, B, C, D, gate, dt_bias, delta_softplus=True)
    return _Recomputed.apply(_selective_scan, input, dt, A, B, C, D, dt_bias, gate)


def mamba2_scan(
    input: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    chunk: int = 256,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
) -> Tensor:
    """Mamba-2's scan of [batch, seq, heads, width]. B and C are [batch, seq, groups, state]."""
    if input.is_cuda and has_kernel("mamba2_scan"):
        kernel = import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
        settings = {"D": D, "dt_bias": dt_bias, "dt_softplus": True, "dt_limit": dt_limit}
        return kernel(input, dt, A, B, C, chunk, **settings)
    return _Recomputed.apply(partial(_state_space, chunk, dt_limit), input, dt, A, B, C, D, dt_bias)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, normalize: bool = True
) -> Tensor:
    """The gated delta rule on [batch, seq, heads, width].

    `decay` is a logarithm: one for each head or, as in Kimi's, for each of a key's values.
    """
    if query.is_cuda and has_kernel("gated_delta_rule"):
        kernels = import_module("fla.ops")
        kernel = kernels.chunk_kda if decay.ndim == 4 else kernels.chunk_gated_delta_rule
        query, key = (_for_each_head(tensor, value.shape[2]) for tensor in (query, key))
        return kernel(query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=normalize)[0]
    # The output is shaped like the first tensor.
    return _Recomputed.apply(partial(_delta_rule, normalize), value, query, key, decay, beta)


class _Recomputed(torch.autograd.Function):
    """Applies a function in fp32, and runs it again in backward. The result is like its input."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *tensors: Any) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        result = torch.empty_like(tensors[0])
        return result if result.is_meta else result.copy_(function(*map(_widened, tensors)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pairs = list(zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True))
        leaves = [
            tensor.detach().requires_grad_() if wanted else tensor for tensor, wanted in pairs
        ]
        trained = [leaf for leaf, (_, wanted) in zip(leaves, pairs, strict=True) if wanted]
        with torch.enable_grad():
            result = ctx.function(*map(_widened, leaves))
        found = iter(torch.autograd.grad(result, trained, gradient.to(result.dtype)))
        return None, *(next(found) if wanted else None for _, wanted in pairs)


def _widened(tensor: Tensor | None) -> Any:
    return tensor if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _for_each_head(grouped: Tensor, heads: int) -> Tensor:
    groups = grouped.shape[2]
    return grouped if groups == heads else grouped.repeat_interleave(heads // groups, 2)


def _conv(activation: str | None, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padded = F.pad(input, (weight.shape[1] - 1, 0))
    result = F.conv1d(padded, weight[:, None], bias, groups=len(weight))
    return F.silu(result) if activation else result


def _selective_scan(*tensors: Tensor) -> Tensor:
    input, dt, A, B, C, D, dt_bias, gate = tensors
    dt = F.softplus(dt + dt_bias[:, None])
    state, results = input.new_zeros(len(input), *A.shape), []
    for x, step, write, read in zip(*(t.unbind(2) for t in (input, dt, B, C)), strict=True):
        state = (step[..., None] * A).exp() * state + (step * x)[..., None] * write[:, None]
        results.append((state * read[:, None]).sum(-1))
    return (torch.stack(results, 2) + D[:, None] * input) * F.silu(gate)


def _chunks(size: int, *tensors: Tensor) -> Any:
    """Each chunk of the sequence, as tensors of [batch, heads, tokens, ...]."""
    return zip(*(tensor.transpose(1, 2).split(size, 2) for tensor in tensors), strict=True)


def _between(decayed: Tensor) -> Tensor:
    """What is left at each token of what each earlier one wrote: [..., later, earlier, values].

    `decayed` holds the sums of the decays' logarithms, as [..., tokens, values].
    """
    tokens = decayed.shape[-2]
    future = decayed.new_ones(tokens, tokens, dtype=torch.bool).triu(1)[..., None]
    return (decayed.unsqueeze(-2) - decayed.unsqueeze(-3)).masked_fill(future, -torch.inf).exp()


def _state_space(chunk: int, dt_limit: tuple[float, float], *tensors: Tensor) -> Tensor:
    """state = exp(dt A) state + dt B xᵀ, and y = Cᵀ state + D x, a chunk at a time."""
    input, dt, A, B, C, D, dt_bias = tensors
    batch, _, heads, width = input.shape
    dt = F.softplus(dt + dt_bias).clamp(*dt_limit)[..., None]
    B, C = _for_each_head(B, heads), _for_each_head(C, heads)
    state, results = input.new_zeros(batch, heads, B.shape[-1], width), []
    for x, decay, write, read in _chunks(chunk, input * dt, dt * A[:, None], B, C):
        decayed = decay.cumsum(2)
        total = decayed[:, :, -1:]
        within = (read @ write.mT * _between(decayed)[..., 0]) @ x
        results.append(within + read * decayed.exp() @ state)
        state = total.exp() * state + (write * (total - decayed).exp()).mT @ x
    return torch.cat(results, 2).transpose(1, 2) + D[:, None] * input


def _delta_rule(normalize: bool, *tensors: Tensor) -> Tensor:
    """state = decayed state + k (β (v - kᵀ decayed state))ᵀ, and y = qᵀ state, by chunks."""
    value, query, key, decay, beta = tensors
    batch, _, heads, width = value.shape
    if normalize:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = _for_each_head(query * key.shape[-1] ** -0.5, heads), _for_each_head(key, heads)
    decay = decay if decay.ndim == 4 else decay[..., None]
    state, results = value.new_zeros(batch, heads, key.shape[-1], width), []
    for q, k, v, g, b in _chunks(DELTA_CHUNK, query, key, value, decay, beta[..., None]):
        decayed = g.cumsum(2)
        total, left = decayed[:, :, -1:], _between(decayed)
        if left.shape[-1] == 1:
            overlaps, scores = (rows @ k.mT * left[..., 0] for rows in (k, q))
        else:
            overlaps, scores = (
                (rows.unsqueeze(3) * k.unsqueeze(2) * left).sum(-1) for rows in (k, q)
            )
        # What each token writes depends on what the earlier ones of its chunk wrote.
        errors = b * (v - k * decayed.exp() @ state)
        written = torch.linalg.solve_triangular(
            b * overlaps, errors, upper=False, unitriangular=True
        )
        results.append(q * decayed.exp() @ state + scores @ written)
        state = total.mT.exp() * state + (k * (total - decayed).exp()).mT @ written
    return torch.cat(results, 2).transpose(1, 2)
