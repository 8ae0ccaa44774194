"""A few generated regions at Llama-2-7B's shapes, to check and to time without a spec."""

import tomli
import torch

from harness.graph.builder import assemble
from harness.graph.fusion.facts import Facts
from harness.graph.fusion.regions import fused_regions
from harness.ops.call import Call
from harness.ops.registry import builtin
from harness.spec.schema import GraphSpec

_GRAPH = """
ops = [
  # The end of a GPT sub-block
  { name = "biased", op = "torch.add", inputs = ["x", "bias"] },
  { name = "dropped", op = "F.dropout", inputs = ["biased"], args = { p = 0.1 } },
  { name = "summed", op = "torch.add", inputs = ["dropped", "residual"] },
  # GEGLU on a packed projection
  { name = "halves", op = "torch.chunk", inputs = ["packed", 2, -1] },
  { name = "gate", op = "F.gelu", inputs = ["halves.0"], args = { approximate = "tanh" } },
  { name = "gated", op = "torch.mul", inputs = ["gate", "halves.1"] },
  # A diffusion transformer's modulation
  { name = "gain", op = "torch.add", inputs = ["scale", 1] },
  { name = "scaled", op = "torch.mul", inputs = ["x", "gain"] },
  { name = "shifted", op = "torch.add", inputs = ["scaled", "shift"] },
  # Scaled keys, copied to [batch, heads, head_dim, seq]
  { name = "heads", op = "Tensor.view", inputs = ["x", 1, 4096, 32, 128] },
  { name = "keys", op = "torch.mul", inputs = ["heads", 0.125] },
  { name = "turned", op = "Tensor.permute", inputs = ["keys", 0, 2, 3, 1] },
  { name = "copied", op = "Tensor.contiguous", inputs = ["turned"] },
  # Soft-capped logits, in fp32
  { name = "shrunk", op = "torch.mul", inputs = ["logits", 0.03125] },
  { name = "bounded", op = "torch.tanh", inputs = ["shrunk"] },
  { name = "capped", op = "torch.mul", inputs = ["bounded", 32] },
  { name = "wide", op = "Tensor.float", inputs = ["capped"] },
]

[inputs]
x.shape = [1, 4096, 4096]
residual.shape = [1, 4096, 4096]
bias.shape = [4096]
packed.shape = [1, 4096, 22016]
scale.shape = [1, 1, 4096]
shift.shape = [1, 1, 4096]
logits.shape = [1, 4096, 32000]
"""


def example_calls() -> list[Call]:
    graph, _ = assemble(GraphSpec.model_validate(tomli.loads(_GRAPH)), builtin(), torch.bfloat16)
    return [
        node.instance.call for node in fused_regions(graph.nodes, Facts(graph)) if node.replaces
    ]
