"""Factories for the importer's tests."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(num_hidden_layers=2, image_size=32, num_labels=5, **_SIZES)
    return ViTForImageClassification(config)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 48, "vocab_size": 50}
    return T5ForConditionalGeneration(T5Config(num_layers=3, decoder_start_token_id=0, **sizes))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(num_hidden_layers=3, num_key_value_heads=2, vocab_size=50, **_SIZES)
    return LlamaForCausalLM(config)


def mlp():
    print("building")
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4, False))


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.SiLU(inplace=True),
        nn.Upsample(scale_factor=2),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.Dropout2d(),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 11, False)
        self.head.weight = self.embed.weight
        self.frozen, self.unused = nn.Linear(8, 8).requires_grad_(False), nn.Linear(2, 2)
        self.register_buffer("shift", torch.randn(8))
        self.scale = torch.full((8,), 0.5)

    def forward(self, ids):
        return self.head(self.frozen(self.embed(ids) * self.scale) + self.shift)


@dataclass
class Output:
    value: torch.Tensor
    note: object


class Function(nn.Module):
    """One weight, and whatever `body` does with it."""

    def __init__(self, body):
        super().__init__()
        self.weight, self.body = nn.Parameter(torch.randn(8, 8)), body

    def forward(self, x):
        return self.body(x, self.weight)


def _regions(x, w):
    with torch.no_grad():
        target = x @ w
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, w)
    return y.float() * target


def _writes(x, w):
    out = torch.zeros(len(x), 5, 8)
    out[:, 1:] = (x @ w)[:, :-1]
    out[:, 0].add_(1)
    return out.relu_() @ w


def _pieces(x, w):
    a, b = (x @ w.T).split([3, 5], -1)
    top, at = b.topk(2)
    torch.sin(x)  # dead
    parts = (
        1 - a[..., torch.arange(2) - 1],
        top,
        b.max(-1, keepdim=True).values,
        b.gather(2, at).movedim(1, 2).mT,
    )
    return Output(torch.cat([*parts, w[0].repeat(len(x), 1, 1).expand_as(x)], -1), object())


def _einsum(x, w):
    return torch.einsum("bsd,btd->bst", torch.einsum("...d,de", x, w), x)


def _unknown(x, w):
    y = torch.tensordot(x, w, 1)
    return torch.take(y, y.argmin(2))[..., None] + torch.renorm(y, 2, 1, 1.0)


def _branches(x, w):
    return x @ w if x.sum() > 0 else x


def regions():
    return Function(_regions)


def writes():
    return Function(_writes)


def pieces():
    return Function(_pieces)


def einsum():
    return Function(_einsum)


def unknown():
    return Function(_unknown)


def branches():
    return Function(_branches)


def masks():
    return Function(lambda x, w: x[x > 0])


def silent():
    return Function(lambda x, w: None)


def needs_values():
    rates = torch.linspace(0, 0.1, 2).tolist()  # meta tensors have none
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(rates[0]))


class Stack(nn.Module):
    def __init__(self, tapped=None):
        super().__init__()
        stage = lambda n: nn.Sequential(*(Function(lambda x, w: x.tanh() @ w) for _ in range(n)))  # noqa: E731
        self.stages, self.tapped = nn.ModuleList([stage(2), stage(5)]), tapped

    def forward(self, x):
        x, seen = self.stages[0](x), []
        for layer in self.stages[1]:
            seen.append(x := layer(x))
        return x + seen[self.tapped] if self.tapped else x


def tapped():
    return Stack(tapped=2)


def raises():
    nn.Linear(2**20, 2**20)  # too large to try again on the CPU
    raise ValueError("no such size")


def not_a_module():
    return 3
