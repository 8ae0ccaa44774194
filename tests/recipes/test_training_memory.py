"""A plan's peak tensor memory against real training of a model that is written in plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from harness.measure.peak import host_changes
from harness.ops.recipes import linear_cross_entropy
from support import spec_of

LAYERS, HIDDEN, HEADS, FFN, VOCAB, SEQ, MICRO = 6, 64, 4, 160, 1024, 48, 2


class Adapted(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base, self.a = base, nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x)) * 2.0


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        shapes = dict.fromkeys("qkvo", (HIDDEN, HIDDEN))
        shapes |= {"gate": (HIDDEN, FFN), "up": (HIDDEN, FFN), "down": (FFN, HIDDEN)}
        self.of = nn.ModuleDict({k: nn.Linear(*shape, bias=False) for k, shape in shapes.items()})

    def attend(self, x, cos, sin):
        def heads(name):
            return self.of[name](x).view(MICRO, SEQ, HEADS, -1).transpose(1, 2)

        def turned(t):
            low, high = t.chunk(2, -1)
            return t * cos + torch.cat([-high, low], -1) * sin

        q, k = turned(heads("q")), turned(heads("k"))
        mixed = F.scaled_dot_product_attention(q, k, heads("v"), is_causal=True)
        return self.of["o"](mixed.transpose(1, 2).reshape(x.shape))

    def forward(self, x, cos, sin):
        x = x + self.attend(self.first(x), cos, sin)
        normed = self.second(x)
        return x + self.of["down"](F.silu(self.of["gate"](normed)) * self.of["up"](normed))


class Llama(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.embed = fused, nn.Embedding(VOCAB, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, VOCAB, bias=False)
        self.cos, self.sin = torch.rand(2, SEQ, HIDDEN // HEADS)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        if self.fused:
            return linear_cross_entropy(self.norm(x), self.head.weight, labels)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def optimizers(model, name):
    trained = [each for each in model.parameters() if each.requires_grad]
    if name == "sgd":
        return [torch.optim.SGD(trained)]
    if name == "adamw":
        return [torch.optim.AdamW(trained, fused=True)]
    hidden = {each for each in model.layers.parameters() if each.ndim == 2}
    rest = [each for each in trained if each not in hidden]
    return [torch.optim.Muon(list(hidden)), torch.optim.AdamW(rest, fused=True)]


def real_peak(recipe):
    with host_changes("cpu") as changes:
        model = Llama(fused=recipe.get("loss") == "fused")
        if "frozen" in recipe:
            nn.ModuleList([model.embed, *model.layers[:3]]).requires_grad_(False)
        if "lora" in recipe:
            for layer in model.requires_grad_(False).layers:
                layer.of.update(
                    {k: Adapted(v, recipe["lora"]["rank"]) for k, v in layer.of.items()}
                )
        steppers = optimizers(model, recipe.get("optimizer", "adamw"))
        for _ in range(2):  # the first step makes the state
            for _ in range(2):
                model(*torch.randint(VOCAB, (2, MICRO, SEQ))).backward()
            for each in steppers:
                each.step()
                each.zero_grad()
    return changes.peak


@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": "adamw"},
        {"optimizer": "muon"},
        {"optimizer": "sgd"},
        {"loss": "fused"},
        {"lora": {"rank": 8}},
        {"lora": {"rank": 8}, "loss": "fused"},
        {"frozen": ["embed_tokens", "layers.0-2"]},
    ],
    ids=str,
)
def test_the_peak_is_within_three_percent(recipe):
    sizes = {"layers": LAYERS, "hidden": HIDDEN, "heads": HEADS, "ffn": FFN, "vocab": VOCAB}
    spec = spec_of(
        model={"family": "llama", **sizes},
        train={"seq": SEQ, "global_batch": 2 * MICRO, "dtype": "fp32", **recipe},
        mesh={"device": "local"},
        plan={"micro_batch": MICRO, "recompute": "none"},
    )
    with pytest.MonkeyPatch.context() as patch:  # real training here is on the CPU
        patch.setattr("torch.cuda.is_available", lambda: False)
        plan = harness.plan_layouts(spec).plans[0]
    assert plan.memory.allocated == pytest.approx(real_peak(recipe), rel=0.03)
