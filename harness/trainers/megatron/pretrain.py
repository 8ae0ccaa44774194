"""Megatron's own training loop on generated tokens, since its wheel has no pretrain_gpt.py.

    python pretrain.py JOB.json

`dry.py` writes the job. This runs in the trainer's Python, so it imports nothing of harness. It is
for the dry GPU alone: its stand-ins hold the right tensors, but `FlashAttention` has no window.
"""

# mypy: disable-error-code="import-not-found"

import json
import os
import sys
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FlashAttention(nn.Module):
    """Torch's fused attention for Transformer Engine's. The local one holds every score."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self.dropout = config.attention_dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """From [seq, batch, heads, head_dim] to [seq, batch, heads × head_dim]."""
        q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        result = F.scaled_dot_product_attention(
            q, k, v, dropout_p=self.dropout, is_causal=True, enable_gqa=k.size(1) < q.size(1)
        )
        return result.permute(2, 0, 1, 3).flatten(2).contiguous()


def norm(config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> nn.Module:
    """Torch's norm, marked for sequence parallelism, which the local layers' own refuses."""
    module: Any = (nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm)(
        hidden_size, eps
    )
    module.returns_residual = False
    for weight in module.parameters():
        weight.sequence_parallel = config.sequence_parallel
    return module


def install_stand_ins(is_unfused: bool) -> None:
    from megatron.core.datasets import utils
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction

    utils.compile_helpers = lambda: None  # the wheel has them built, and no Makefile
    WrappedTorchNorm.__new__ = lambda _, *args, **kwargs: norm(*args, **kwargs)
    # These two test for classes that exist only with Transformer Engine.
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    # Unfused, these hold a copy of the gradients or moments, which Transformer Engine's do not.
    optimizer: Any
    for optimizer in (torch.optim.AdamW, torch.optim.SGD):
        optimizer.__init__ = partialmethod(optimizer.__init__, fused=True)
    if not is_unfused:
        LocalSpecProvider.core_attention = lambda _: FlashAttention


def forward_step(args: Any, batches: Any, model: Any) -> tuple[Tensor, Any]:
    from megatron.training.losses import language_model_loss

    shape = args.micro_batch_size, args.seq_length
    tokens = torch.randint(args.vocab_size, shape, device="cuda")
    positions = torch.arange(args.seq_length, device="cuda").expand(shape)
    mask = torch.ones(shape, device="cuda")
    losses = model(tokens, positions, None, labels=tokens, loss_mask=mask)
    return losses, partial(language_model_loss, mask)


def main(job: dict[str, Any]) -> None:
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    os.environ.update(job["environment"])
    sys.argv[1:] = job["arguments"]

    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, global_vars, pretrain
    from megatron.training.datasets.providers import build_gpt_datasets

    args = arguments.parse_and_validate_args()
    install_stand_ins(is_unfused=args.attention_backend.name == "unfused")
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    global_vars.set_run_config(config)
    build_gpt_datasets.is_distributed = True  # every rank asks, and Megatron picks those that build
    pretrain(config, build_gpt_datasets, ModelType.encoder_or_decoder, partial(forward_step, args))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
