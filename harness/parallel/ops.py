"""Run as one op what a plan counts as one: a model's own norms, and a language model's loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import harness_kernels
from harness.graph.capture.module_seams import equal_op, forward_as


def use_planned_ops(model: nn.Module, fused_loss: bool) -> None:
    modules: list[Any] = list(model.modules())
    if not (from_transformers := [module for module in modules if hasattr(module, "loss_type")]):
        return  # only their graphs are taken with these ops
    for module in from_transformers:
        for config in (module.config, module.config.get_text_config()):
            config.use_cache = False  # which training never reads, and recompute would fill twice
    for module in modules:
        if equal := equal_op(module):
            weight = partial(_offset_weight, module, equal.offset)
            module.forward = partial(forward_as, equal, module, weight)
    for module in from_transformers if fused_loss else ():
        if module.loss_type == "ForCausalLM":
            module.loss_function = partial(_causal_loss, module.loss_function)


def _offset_weight(module: Any, offset: float) -> Tensor:
    return module.weight + offset


def _causal_loss(
    own: Callable[..., Tensor], logits: Tensor, labels: Tensor, *args: Any, **settings: Any
) -> Tensor:
    """transformers' loss with no fp32 copy of the logits. Backward overwrites them."""
    if args or settings.keys() - {"vocab_size", "num_items_in_batch"}:
        return own(logits, labels, *args, **settings)
    shifted, count = F.pad(labels[..., 1:], (0, 1), value=-100), settings.get("num_items_in_batch")
    reduction = "mean" if count is None else "sum"
    loss = harness_kernels.cross_entropy(
        logits.flatten(0, -2), shifted.flatten(), reduction=reduction
    )
    return loss if count is None else loss / count
