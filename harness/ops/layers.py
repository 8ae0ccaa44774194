"""Ops that trainers run as one kernel, and that torch has no one function for."""

from typing import Any

import torch
import torch.nn.functional as F

from harness.ops.sinks import attend, with_sinks

_MOST_BLOCKS = 16  # of queries: the backward of each makes gradients as large as all the keys
_MOST_GROUPS = 1024  # one block of threads lays out a grouped GEMM's pointers
# Flash attention has no fp32, and the memory-efficient kernel takes grouped heads from 2.14 on.
_FUSES_GROUPS_IN_FP32 = torch.__version__ >= "2.14"  # compared as versions


def has_fused_kernel(dtype: torch.dtype, head_dim: int, grouped: bool) -> bool:
    """Whether attention on CUDA avoids the math back end, which keeps all of its scores."""
    if dtype == torch.float32:
        return head_dim % 4 == 0 and (_FUSES_GROUPS_IN_FP32 or not grouped)
    return dtype.itemsize == 2


def expert_matmul(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """[experts, ..., k] @ [experts, k, n]. Each row dimension may be sharded separately."""
    rows, shape = input.flatten(1, -2), (*input.shape[:-1], weight.shape[-1])
    if _has_grouped_kernel(rows, weight):
        result = torch._grouped_mm(rows, weight)
        return (result if bias is None else result + bias.flatten(1, -2)).view(shape)
    if bias is None:
        return torch.bmm(rows, weight).view(shape)
    return torch.baddbmm(bias.flatten(1, -2), rows, weight).view(shape)


def _has_grouped_kernel(rows: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether torch runs these as one grouped GEMM. Elsewhere it would loop over the experts."""
    if not rows.is_cuda or torch.version.hip or not rows.dtype == weight.dtype == torch.bfloat16:
        return False
    # The kernel loads 16 bytes at a time, along either of a matrix's dimensions.
    aligned = all(size % 8 == 0 for size in weight.shape[1:]) and all(
        1 in tensor.stride()[1:]
        and all(step % 8 == 0 for step in (tensor.storage_offset(), *tensor.stride()) if step != 1)
        for tensor in (rows, weight)
    )
    has_kernel = torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    return aligned and has_kernel and 1 < len(rows) < _MOST_GROUPS and rows.numel() > 0


def masked_softmax(input: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """Megatron-LM's softmax of scaled scores, over the keys where the mask is true."""
    hidden = torch.zeros_like(mask, dtype=input.dtype).masked_fill_(~mask, -10_000)
    return torch.add(hidden, input, alpha=scale).softmax(-1)


def local_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    doc_len: int | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """Self-attention of [batch, heads, seq, width] within packed documents and a sliding window.

    `sinks` has a score for each head. `options` are those of `F.scaled_dot_product_attention`.
    """
    batch, heads, seq, head_dim = query.shape
    if query.is_cuda and key.shape[1] < heads and not has_fused_kernel(query.dtype, head_dim, True):
        key, value = (tensor.repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
    tensors = query, key, value
    if key.shape[2] != seq or min(doc_len or 1, window or 1) < 1:
        raise ValueError("it needs a key for each query, and positive lengths")
    if window and not options.get("is_causal"):
        raise ValueError("a window needs is_causal")
    if query.is_meta or not doc_len or doc_len >= seq:
        return _windowed(*tensors, None if query.is_meta else window, sinks, options)
    if rest := seq % doc_len:
        parts = zip(*(tensor.split([seq - rest, rest], 2) for tensor in tensors), strict=True)
        results = [local_attention(q, k, v, doc_len, window, sinks, **options) for q, k, v in parts]
        return _joined(results)
    q, k, v = (
        tensor.unflatten(2, (-1, doc_len)).transpose(1, 2).flatten(0, 1) for tensor in tensors
    )
    documents = _windowed(q, k, v, window, sinks, options)
    return documents.unflatten(0, (batch, -1)).transpose(1, 2).flatten(2, 3)


def _windowed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    window: int | None,
    sinks: torch.Tensor | None,
    options: dict[str, Any],
) -> torch.Tensor:
    """Causal attention in a sliding window: by the flash kernel, or else in masked blocks."""
    seq = q.shape[2]
    window = window if window and window < seq else None
    dropout, grouped = options.get("dropout_p", 0.0), options.get("enable_gqa", False)
    causal = options.get("is_causal", False)
    if (
        q.is_cuda
        and (window or sinks is not None)
        and torch.backends.cuda.can_use_flash_attention(
            torch.backends.cuda.SDPAParams(q, k, v, None, dropout, causal, grouped)
        )
    ):
        # The kernel wants heads in multiples of 8. Zeros change no score, but would the scale.
        head_dim, padding = q.shape[-1], (0, -q.shape[-1] % 8)
        padded = (F.pad(tensor, padding) if any(padding) else tensor for tensor in (q, k, v))
        out, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            *(tensor.transpose(1, 2) for tensor in padded),
            *(None, None, seq, seq, dropout, causal, False),
            scale=options.get("scale") or head_dim**-0.5,
            window_size_left=window and window - 1,
            window_size_right=window and 0,
        )
        out = out if sinks is None else with_sinks(out, log_sum_exp, sinks, heads_dim=2)
        return torch.transpose(out[..., :head_dim] if any(padding) else out, 1, 2)
    if not window:
        return attend(q, k, v, sinks, **options)
    # Each block of queries takes the keys that any of them sees. One mask serves all blocks.
    size, options = max(-(-window // 2), -(-seq // _MOST_BLOCKS)), options | {"is_causal": False}
    band = q.new_ones(size, size + window - 1, dtype=torch.bool).triu().tril(window - 1)
    mask, blocks = q.new_zeros(band.shape).masked_fill_(~band, -torch.inf), []
    for start, queries in zip(range(0, seq, size), q.split(size, 2), strict=True):
        first, rows = max(start - window + 1, 0), queries.shape[2]
        keys, values = (tensor[:, :, first : start + rows] for tensor in (k, v))
        seen = mask[:rows, first - start + window - 1 : rows + window - 1]
        blocks.append(attend(queries, keys, values, sinks, attn_mask=seen, **options))
    return _joined(blocks)


def _joined(blocks: list[torch.Tensor]) -> torch.Tensor:
    """Concatenate along the sequence, with heads inside tokens, as flash kernels leave them."""
    return torch.cat([block.transpose(1, 2) for block in blocks], 1).transpose(1, 2)
