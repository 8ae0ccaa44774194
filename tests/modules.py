"""Modules as users write them, for `module` in a spec."""

import torch
import torch.nn.functional as F
from torch import nn


@torch.library.custom_op("tested::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(x)


squash.register_fake(torch.empty_like)
squash.register_autograd(
    lambda ctx, grad: torch.ops.aten.silu_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("tested::centre", mutates_args=())
def centre(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x - x.mean(dim, keepdim=True)


centre.register_fake(lambda x, dim: torch.empty_like(x))
centre.register_autograd(
    lambda ctx, grad: (centre(grad, ctx.dim), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "dim", inputs[1]),
)


@torch.library.custom_op("tested::on_gpu", mutates_args=(), device_types="cuda")
def on_gpu(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


on_gpu.register_fake(torch.empty_like)
on_gpu.register_autograd(lambda ctx, grad: grad)


class PackedAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.proj = (
            heads,
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )

    def forward(self, x):
        batch, tokens, width = x.shape
        packed = self.qkv(x).reshape(batch, tokens, 3, self.heads, width // self.heads)
        mixed = F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4).unbind(0))
        return self.proj(mixed.transpose(1, 2).reshape(batch, tokens, width))


class TorchAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.inner = nn.MultiheadAttention(width, heads, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]


class Block(nn.Module):
    def __init__(self, width, heads, attention, activation):
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.attn, self.activation = attention(width, heads), activation
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x, condition):
        shift, scale, gate, shift2, scale2, gate2 = self.modulation(condition)[:, None].chunk(6, -1)
        x = x + gate * self.attn(self.norm(x) * (1 + scale) + shift)
        return x + gate2 * self.fc2(self.activation(self.fc1(self.norm(x) * (1 + scale2) + shift2)))


class DiT(nn.Module):
    """A diffusion transformer on 4-channel latents, in patches of 2 × 2, with its loss."""

    def __init__(self, width=32, heads=4, depth=3, side=8, attention=PackedAttention, act=F.silu):
        super().__init__()
        self.patches = nn.Conv2d(4, width, 2, 2)
        self.positions = nn.Parameter(torch.randn(1, side**2 // 4, width) / 10)
        self.time = nn.Sequential(nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(width, heads, attention, act) for _ in range(depth))
        self.out = nn.Linear(width, 16)

    def forward(self, x, t):
        condition = F.silu(self.time(t))
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            tokens = block(tokens, condition)
        return self.out(tokens).float().square().mean()


def dit_inputs(batch=4, side=8):
    frozen = {"requires_grad": False}
    return {"x": {"shape": [batch, 4, side, side]} | frozen, "t": {"shape": [batch, 16]} | frozen}


def torch_dit():
    return DiT(attention=TorchAttention)


def custom_dit():
    return DiT(act=squash)


def by_token_dit():
    return DiT(act=lambda x: centre(x, 2))


def mixing_dit():
    return DiT(act=lambda x: centre(x, 0))


def gpu_dit():
    return DiT(act=on_gpu)


class Sorting(nn.Module):
    """Sorts the tokens of the whole batch, as a hand-written layer of experts would."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.ones(5, 8, 8))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        return tokens[tokens[:, 0].argsort()].view(5, -1, 8) @ self.experts


def shared_dit():
    model = DiT(depth=4)
    model.blocks[1].fc1, model.blocks[3] = model.blocks[0].fc1, model.blocks[2]
    return model


def dropout_dit():
    model = DiT()
    model.out = nn.Sequential(nn.Dropout(0.5), model.out)
    return model


def dit_xl():
    return DiT(1152, 16, 28, 32)


def custom_dit_xl():
    return DiT(1152, 16, 28, 32, act=squash)


def _language_model(name, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes))


def llama():
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "intermediate_size": 48, "vocab_size": 51}
    return _language_model("qwen3", head_dim=8, tie_word_embeddings=True, **sizes)


def gpt2():
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return _language_model("gpt2", n_embd=32, n_head=4, n_layer=2, vocab_size=50, **rates)


def llama_1b():
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8}
    return _language_model("llama", num_hidden_layers=16, intermediate_size=8192, **sizes)


def llama_8b():
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    return _language_model("llama", max_position_embeddings=131072, **sizes)


def gpt_oss_20b():
    return _language_model("gpt_oss", num_hidden_layers=24, num_local_experts=32)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 48, "vocab_size": 50}
    config = T5Config(num_layers=3, decoder_start_token_id=0, dropout_rate=0.0, **sizes)
    return T5ForConditionalGeneration(config)


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
    config = ViTConfig(num_hidden_layers=2, image_size=32, num_labels=6, **sizes)
    return ViTForImageClassification(config)


def tokens(batch=4, seq=8):
    return {name: {"shape": [batch, seq], "dtype": "int64"} for name in ("input_ids", "labels")}


def images(batch=4):
    pixels = {"shape": [batch, 3, 32, 32], "requires_grad": False}
    return {"pixel_values": pixels, "labels": {"shape": [batch], "dtype": "int64"}}
