"""transformers' experts as balanced ones: each takes an equal run of the tokens, in one matmul."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.graph.capture.experts import COMBINE, DISPATCH
from harness.graph.capture.tracer import Tracer
from harness.graph.capture.weights import Relaid


def experts_forward(tracer: Tracer, experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Stands for the experts interface, whose tensors have a row for each token of the batch."""
    given = (*args, *kwargs.values())[:3]
    tokens, choices, weights = (x.reshape(tracer.batch, -1, x.shape[-1]) for x in given)
    count, transposed = experts.down_proj.shape[0], not experts.is_transposed
    rows, order = tracer.call(DISPATCH, tokens, choices, count)

    def project(rows: Tensor, source: str, name: str = "", half: int | None = None) -> Tensor:
        name, bias = name or source, None
        weight = tracer.relaid(experts, name, Relaid(source, transposed, half))
        if experts.has_bias:
            shape = count, 1, 1, 1, weight.shape[-1]
            bias = tracer.relaid(
                experts, f"{name}_bias", Relaid(f"{source}_bias", half=half), shape
            )
        return tracer.call("layers.expert_matmul", rows, weight, bias=bias)

    if not getattr(experts, "has_gate", True):
        hidden = experts.act_fn(project(rows, "up_proj"))
    elif experts._apply_gate.__name__ == "_default_apply_gate":
        gate, up = (
            project(rows, "gate_up_proj", *half) for half in (("gate_proj", 0), ("up_proj", 1))
        )
        hidden = experts.act_fn(gate) * up
    else:
        hidden = experts._apply_gate(project(rows, "gate_up_proj"))
    rows = project(hidden, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        owners = torch.arange(count, device=rows.device).view(-1, 1, 1, 1)
        rows = experts._apply_post_expert_norm(rows, owners)
    return tracer.call(COMBINE, rows, order, weights.to(rows.dtype)).reshape(given[0].shape)


def llama4_forward(tracer: Tracer, block: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's own code gives every token to every expert, most of them times zero."""
    experts, logits = block.experts, F.linear(tokens, block.router.weight)
    scores, choices = logits.topk(block.top_k)
    result = block.shared_expert(tokens)
    gate, up = (
        tracer.relaid(experts, name, Relaid("gate_up_proj", half=half))
        for half, name in enumerate(("gate_proj", "up_proj"))
    )
    # The score scales an expert's input, so each of a token's choices travels by itself.
    for score, choice in zip(scores.split(1, -1), choices.split(1, -1), strict=True):
        scaled = tokens * score.float().sigmoid().to(tokens.dtype)
        rows, order = tracer.call(DISPATCH, scaled, choice, len(gate))
        gated, values = (tracer.call("layers.expert_matmul", rows, weight) for weight in (gate, up))
        rows = tracer.call(
            "layers.expert_matmul", experts.act_fn(gated) * values, experts.down_proj
        )
        result = result + tracer.call(COMBINE, rows, order)
    return result.flatten(0, 1), logits
