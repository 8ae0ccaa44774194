"""Fused regions to check and to time without a model."""

from functools import cache

import tomli
import torch

from harness.graph.builder import assemble
from harness.graph.fusion.facts import Facts
from harness.graph.fusion.regions import fused_regions
from harness.graph.graph import Graph
from harness.ops.call import Call
from harness.ops.registry import builtin
from harness.spec.schema import GraphSpec

# A few generated regions at Llama-2-7B's shapes.
_GENERATED = """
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
# The ops of each hand-written kernel, whose shapes a sweep replaces.
_PATTERNS = """
ops = [
  { name = "rms_sum", op = "torch.add", inputs = ["x", "y"] },
  { name = "rms", op = "nn.RMSNorm", inputs = ["rms_sum"], args = { normalized_shape = 8 } },
  { name = "sum", op = "torch.add", inputs = ["x", "y"] },
  { name = "normed", op = "nn.LayerNorm", inputs = ["sum"], args = { normalized_shape = 8 } },
  { name = "gate", op = "F.silu", inputs = ["x"] },
  { name = "gated", op = "torch.mul", inputs = ["gate", "y"] },
  { name = "biased", op = "torch.add", inputs = ["x", "bias"] },
  { name = "gelu", op = "F.gelu", inputs = ["biased"] },
  { name = "scores", op = "F.softmax", inputs = ["x", -1] },
  { name = "wide", op = "Tensor.float", inputs = ["logits"] },
  { name = "loss", op = "F.cross_entropy", inputs = ["wide", "target"] },
  { name = "split", op = "Tensor.view", inputs = ["x", 2, 6, 2, 4] },
  { name = "heads", op = "Tensor.transpose", inputs = ["split", 1, 2] },
  { name = "direct", op = "torch.mul", inputs = ["heads", "cos"] },
  { name = "halves", op = "torch.chunk", inputs = ["heads", 2, -1] },
  { name = "negated", op = "torch.neg", inputs = ["halves.1"] },
  { name = "swapped", op = "torch.cat", inputs = [["negated", "halves.0"], -1] },
  { name = "crossed", op = "torch.mul", inputs = ["swapped", "sin"] },
  { name = "rotated", op = "torch.add", inputs = ["direct", "crossed"] },
]

[inputs]
x.shape = [2, 6, 8]
y.shape = [2, 6, 8]
bias.shape = [8]
logits.shape = [6, 8]
target = { shape = [6], dtype = "int64" }
cos = { shape = [6, 4], requires_grad = false }
sin = { shape = [6, 4], requires_grad = false }
"""


def _graph(text: str, dtype: torch.dtype) -> Graph:
    return assemble(GraphSpec.model_validate(tomli.loads(text)), builtin(), dtype)[0]


@cache
def pattern_examples(dtype: torch.dtype) -> Graph:
    """A graph with a place for each hand-written kernel."""
    return _graph(_PATTERNS, dtype)


def example_calls() -> list[Call]:
    graph = _graph(_GENERATED, torch.bfloat16)
    return [
        node.instance.call for node in fused_regions(graph.nodes, Facts(graph)) if node.replaces
    ]
