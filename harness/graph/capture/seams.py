"""While a model is traced, take some parts of transformers' code whole, as trainers run them.

Its attention, experts and scans each go through one function, for which trainers put in a fused
kernel. The Python behind those functions would give other FLOPs and far more memory.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations import moe

from harness.graph.capture.expert_seams import experts_forward, llama4_forward
from harness.graph.capture.module_seams import equal_op, forward_as
from harness.graph.capture.tracer import Tracer
from harness.graph.capture.weights import Relaid
from harness.ops.spans import Span

Function = Callable[..., Any]


@contextmanager
def seams(
    tracer: Tracer, doc_len: int | None = None, fused_attention: bool = True
) -> Iterator[None]:
    modules, attention = list(tracer.module.modules()), _Attention(tracer, doc_len)
    with ExitStack() as stack:

        def put(owner: Any, name: str, value: Any) -> None:
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, value))

        if fused_attention:
            put(AttentionInterface, "get_interface", lambda *_: attention.attend)
            for name in ("sliding_window_causal_mask_function", "chunked_causal_mask_function"):
                put(
                    masking_utils,
                    name,
                    partial(attention.mask_function, getattr(masking_utils, name)),
                )
            masks: Any = AttentionMaskInterface._global_mapping
            noting = {
                name: partial(attention.mask, name, masks[name]) for name in ("sdpa", "eager")
            }
            stack.enter_context(patch.dict(masks, noting))
        put(masking_utils, "find_packed_sequence_indices", lambda *_: None)
        put(moe.ExpertsInterface, "get_interface", lambda *_: partial(experts_forward, tracer))
        for source in {sys.modules.get(type(module).__module__) for module in modules}:
            for name, scan in _SCANS.items():
                if (original := getattr(source, name, None)) is not None:
                    put(source, name, partial(_scan, tracer, scan, original))
            for name in _WHOLE_MIXERS:
                put(source, name, lambda *_, **__: None)
        for module in modules:
            if (forward := _forward_for(tracer, module)) and "forward" not in vars(module):
                vars(module)["forward"] = forward
                stack.callback(vars(module).pop, "forward")
        yield


def _forward_for(tracer: Tracer, module: Any) -> Function | None:
    """What to run in place of a module's own `forward`, if anything."""
    name = type(module).__name__
    if name == "Llama4TextMoe":
        return partial(llama4_forward, tracer, module)
    if name == "Conv1D":  # GPT-2's linear, whose weight is [inputs, outputs]
        weight = partial(tracer.relaid, module, "weight", Relaid("weight", transposed=True))
        return lambda input: F.linear(input, weight(), module.bias)
    if equal := equal_op(module):
        weight = partial(tracer.relaid, module, "weight", Relaid("weight", offset=equal.offset))
        return partial(forward_as, equal, module, weight)
    return None


class _Attention:
    """Attention as one op. A mask that a flash kernel takes as arguments becomes those."""

    def __init__(self, tracer: Tracer, doc_len: int | None) -> None:
        self.tracer, self.doc_len = tracer, doc_len
        self._spans: dict[int, tuple[object, Span]] = {}  # by the id of a mask or its function
        self._note(masking_utils.causal_mask_function, Span(is_causal=True))

    def _note(self, mask: Any, span: Span | None) -> Any:
        if span and mask is not None:
            self._spans[id(mask)] = mask, span
        return mask

    def _span(self, mask: object) -> Span | None:
        return self._spans.get(id(mask), (None, None))[1]

    def mask_function(self, make: Function, size: int, *padding: Any) -> Function:
        span = Span(True, doc_len=size) if padding else Span(True, window=size)
        return self._note(make(size, *padding), span)

    def mask(self, kernel: str, make: Function, **given: Any) -> Tensor | None:
        """Padding after a causal sequence changes no token's result, so it is left out."""
        function, span = given["mask_function"], self._span(given["mask_function"])
        if kernel == "sdpa" and span == Span(True) and given.get("allow_is_causal_skip"):
            return None
        sees_all = function is masking_utils.bidirectional_mask_function
        if sees_all and given.get("attention_mask") is None:
            if given.get("allow_is_bidirectional_skip"):
                return None
            span = Span(False)
        return self._note(make(**given), span)

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **given: Any
    ) -> tuple[Tensor, None]:
        given |= dict(zip(("attention_mask", "dropout", "scaling"), args, strict=False))
        mask, bias, seq = given.get("attention_mask"), given.get("position_bias"), query.shape[2]
        causal = given.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        span = Span(bool(causal)) if mask is None else self._span(mask)
        if given.get("softcap"):
            self.tracer.warnings[
                "The cap on attention's scores is left out: torch's fused attention has none."
            ] = None
        scale, dropout = given.get("scaling"), given.get("dropout")
        options = {
            "dropout_p": dropout or None,
            "scale": None if scale == query.shape[-1] ** -0.5 else scale,
            "enable_gqa": key.shape[1] < query.shape[1],
        }
        tensors, sinks = (query, key, value), given.get("s_aux")
        if span is None or bias is not None or key.shape[2] != seq:
            if sinks is not None:
                self.tracer.warnings[
                    "Attention's sinks are left out where it has a mask of its own."
                ] = None
            if span == Span(False):
                mask = None
            elif mask is None:
                mask = torch.ones(seq, key.shape[2], dtype=torch.bool, device=query.device).tril()
            result = self.tracer.call(_SDPA, *tensors, attn_mask=_biased(mask, bias), **options)
        else:
            doc_len = min(span.doc_len or seq, self.doc_len or seq)
            local = {
                "doc_len": doc_len if doc_len < seq else None,
                "window": span.window if 0 < (span.window or 0) < min(doc_len, seq) else None,
                "sinks": sinks,
            }
            op = (
                _SDPA
                if all(setting is None for setting in local.values())
                else "layers.local_attention"
            )
            result = self.tracer.call(op, *tensors, is_causal=span.is_causal, **local, **options)
        return result.transpose(1, 2).contiguous(), None


_SDPA = "F.scaled_dot_product_attention"


def _biased(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return (
        torch.where(mask, bias, torch.finfo(bias.dtype).min)
        if mask.dtype == torch.bool
        else bias + mask
    )


def _scan(tracer: Tracer, scan: Function, original: Function, *args: Any, **kwargs: Any) -> Any:
    """The scan as one op or, with settings that no op has, as transformers writes it."""
    result = scan(tracer, *args, **kwargs)
    return original(*args, **kwargs) if result is None else result


def _conv(
    tracer: Tracer,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor | None:
    if dilation != 1 or activation not in (None, "silu", "swish"):
        return None
    settings = {"bias": bias, "activation": activation and "silu"}
    return tracer.call("scans.causal_conv", hidden_states, weight, **settings)


def _tensors(names: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(name) for name in names.split()[len(args) :])]


def _mamba(tracer: Tracer, *args: Any, **kwargs: Any) -> Tensor | None:
    *tensors, gate, bias = _tensors("hidden_states dt A B C D z delta_bias", args, kwargs)
    if any(x is None for x in (*tensors, gate, bias)) or not kwargs.get("delta_softplus"):
        return None
    return tracer.call("scans.mamba_scan", *tensors, bias, gate) if tensors[3].ndim == 3 else None


def _mamba2(tracer: Tracer, *args: Any, **kwargs: Any) -> Tensor | None:
    *tensors, chunk, D, bias = _tensors("hidden_states dt A B C chunk_size D dt_bias", args, kwargs)
    if D is None or bias is None or not kwargs.get("dt_softplus"):
        return None
    limit = tuple(kwargs.get("dt_limit") or (0, torch.inf))
    settings = {"chunk": chunk, "dt_limit": None if limit == (0, torch.inf) else limit}
    return tracer.call("scans.mamba2_scan", *tensors, D, bias, **settings)


def _delta_rule(tracer: Tracer, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    tensors = _tensors("query key value g beta", args[:5], kwargs)
    normalize = kwargs.get("use_qk_l2norm_in_kernel", False)
    return tracer.call("scans.gated_delta_rule", *tensors, normalize=normalize), None


_SCANS: dict[str, Function] = {
    "causal_conv1d_fn": _conv,
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
}
# Kernels of a whole mixer, which mamba-ssm would put in. Without them, its parts are called.
_WHOLE_MIXERS = ("mamba_inner_fn", "mamba2_split_conv1d_scan_combined")
