"""Attention sinks: a learned score for each head, which joins the softmax but has no value."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, **options: Any
) -> Tensor:
    """`F.scaled_dot_product_attention` with these sinks, if there are any."""
    if sinks is None:
        return F.scaled_dot_product_attention(query, key, value, **options)
    if query.is_meta:
        return attend(query, key, value, None, **options) + sinks.to(query.dtype)[:, None, None]
    mask, scale = options.get("attn_mask"), options.get("scale")
    dropout, causal = options.get("dropout_p", 0.0), options.get("is_causal", False)
    if query.is_cpu and not dropout and key.shape[-1] == value.shape[-1]:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, log_sum_exp = flash(query, key, value, 0.0, causal, attn_mask=mask, scale=scale)
        return with_sinks(out, log_sum_exp, sinks)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if causal:
        future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    shares = torch.cat([scores if mask is None else scores + mask, column], -1).softmax(-1)
    return F.dropout(shares[..., :-1], dropout) @ value


def with_sinks(out: Tensor, log_sum_exp: Tensor, sinks: Tensor, heads_dim: int = 1) -> Tensor:
    """Add sinks to the results of a flash kernel. `log_sum_exp` is [batch, heads, seq].

    The kernel has saved both for its backward, which is right with sinks too once they are
    corrected. So they are corrected where they lie, and nothing more is saved.
    """
    total = torch.logaddexp(log_sum_exp.detach(), sinks.detach().to(log_sum_exp.dtype)[:, None])
    out.data.transpose(1, heads_dim).mul_((log_sum_exp.detach() - total).exp()[..., None])
    log_sum_exp.data.copy_(total)
    return _SinkGradient.apply(out, log_sum_exp.detach(), sinks, heads_dim)


class _SinkGradient(torch.autograd.Function):
    """The identity on attention's result. Backward gives the sinks their gradient."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, log_sum_exp: Tensor, sinks: Tensor, heads_dim: int
    ) -> Tensor:
        ctx.save_for_backward(out, log_sum_exp, sinks)
        ctx.heads_dim = heads_dim
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sum_exp, sinks = ctx.saved_tensors
        rows = (gradient * out).sum(-1, dtype=log_sum_exp.dtype).transpose(1, ctx.heads_dim)
        shares = (sinks[:, None] - log_sum_exp).exp()
        return gradient, None, -(shares * rows).sum((0, 2)).to(sinks.dtype), None
