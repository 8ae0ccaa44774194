"""Ops that trainers run as one kernel, and that torch has no one function for."""

import torch


def expert_matmul(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[experts, ..., k] by [experts, k, n]. Each dimension of the rows may be sharded by itself."""
    return torch.bmm(input.flatten(1, -2), weight).view(*input.shape[:-1], weight.shape[-1])


def masked_softmax(input: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """Megatron-LM's softmax of scaled scores, over the keys where the mask is true."""
    hidden = torch.zeros_like(mask, dtype=input.dtype).masked_fill_(~mask, -10_000)
    return torch.add(hidden, input, alpha=scale).softmax(-1)
