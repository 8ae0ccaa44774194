"""`nn.MultiheadAttention` with its batch and its heads kept apart, so that both can be sharded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import MultiheadAttention


@contextmanager
def plain_attention(model: torch.nn.Module) -> Iterator[None]:
    """While this lasts, the model's `nn.MultiheadAttention`s run `attend`."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module) is MultiheadAttention and "forward" not in vars(module):
                vars(module)["forward"] = partial(attend, module)
                stack.callback(vars(module).pop, "forward")
        yield


def attend(
    module: MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Any]:
    """The module's own result. Torch merges the batch into other dimensions on the way to it."""
    masks = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
    is_usual = module.in_proj_weight is not None and module.bias_k is None and query.ndim == 3
    if not is_usual or module.add_zero_attn or (attn_mask is not None and attn_mask.ndim > 2):
        return MultiheadAttention.forward(module, query, key, value, *masks)
    weight, bias = module.in_proj_weight, module.in_proj_bias
    if query is key is value:
        projected = list(F.linear(query, weight, bias).chunk(3, -1))
    else:
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = list(map(F.linear, (query, key, value), weight.chunk(3), biases))
    order = (0, 2, 1, 3) if module.batch_first else (1, 2, 0, 3)
    q, k, v = (x.unflatten(-1, (-1, module.head_dim)).permute(order) for x in projected)
    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if is_causal else _additive(attn_mask, q.dtype)
    if (padding := _additive(key_padding_mask, q.dtype)) is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    dropout, shares = module.dropout if module.training else 0.0, None
    if need_weights:  # for which torch runs no fused kernel
        scores = q * module.head_dim**-0.5 @ k.mT
        shares = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        heads, shares = shares @ v, shares.mean(1) if average_attn_weights else shares
    else:
        heads = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
    merged = heads.permute([order.index(dim) for dim in range(4)]).flatten(2)
    return F.linear(merged, module.out_proj.weight, module.out_proj.bias), shares


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
