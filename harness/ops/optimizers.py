"""The optimizer's update of one flat bucket of parameters, as an op that can be timed."""

import torch
from torch.optim.adamw import adamw as _adamw


def adamw(
    weight: torch.Tensor,
    grad: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    master: torch.Tensor | None = None,
) -> torch.Tensor:
    """Fused AdamW with torch's defaults. A 16-bit weight is updated through its fp32 master."""
    _adamw(
        params=[weight if master is None else master],
        grads=[grad.float()],
        exp_avgs=[exp_avg],
        exp_avg_sqs=[exp_avg_sq],
        max_exp_avg_sqs=[],
        state_steps=[torch.zeros((), device=weight.device)],
        fused=True,
        amsgrad=False,
        maximize=False,
        beta1=0.9,
        beta2=0.999,
        lr=1e-3,
        weight_decay=1e-2,
        eps=1e-8,
    )
    return weight if master is None else weight.copy_(master)
