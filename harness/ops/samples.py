"""Random tensors that are valid inputs of a call."""

from typing import Any

import torch

from harness.ops.call import Call, TensorType

# Drawing is several times slower than copying, so a large tensor repeats one draw. The length is
# prime so that no two rows are alike.
_DRAW = 1_048_573
_RANGES = {
    "positive": (0.5, 2.0),
    "negative": (-1.0, -0.05),
    "unit": (0.05, 0.95),
    "small": (0.02, 0.2),
    "above_one": (1.1, 3.0),
}


UNREAD = "unread"  # the domain of a tensor whose values nothing looks at


def sample_operands(call: Call, device: torch.device | str, seed: int = 0) -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    pairs = zip(call.operands, domains_of(call), strict=True)
    return [sample(operand, generator, domain) for operand, domain in pairs]


def domains_of(call: Call) -> list[Any]:
    """Each operand's domain of valid values, as `sample` takes it."""
    domains = call.op.domain
    return [_resolve(call, domains.get(name, domains.get("*"))) for name in call.operand_names]


def sample(tensor_type: TensorType, generator: torch.Generator, domain: Any = None) -> torch.Tensor:
    """A random leaf tensor. `domain` names a range, or holds the integers to draw from."""
    storage = torch.empty(tensor_type.extent, dtype=tensor_type.dtype, device=generator.device)
    if domain is not UNREAD:
        _fill(storage, generator, domain)
    return (
        storage.as_strided(tensor_type.shape, tensor_type.layout)
        .detach()
        .requires_grad_(tensor_type.requires_grad)
    )


def _fill(storage: torch.Tensor, generator: torch.Generator, domain: Any) -> None:
    draw = storage[:_DRAW]
    if isinstance(domain, torch.Tensor):
        draw.copy_(domain)
    elif storage.dtype == torch.bool:
        draw.bernoulli_(0.75, generator=generator)
    elif not (storage.is_floating_point() or storage.is_complex()):
        # Small and not zero, unless they are indices: safe to divide by and to raise to.
        bounds = domain if isinstance(domain, range) else range(1, 4)
        stop = min(bounds.stop, torch.iinfo(storage.dtype).max)
        draw.random_(bounds.start, stop, generator=generator)
    elif storage.dtype.itemsize == 1:  # torch draws no FP8
        draw.copy_(torch.rand(draw.shape, generator=generator, device=draw.device))
    elif domain is None:
        draw.normal_(generator=generator)
    else:  # where indices may also be probabilities, as a loss's targets
        draw.uniform_(*_RANGES.get(domain, _RANGES["unit"]), generator=generator)
    for piece in storage[_DRAW:].split(_DRAW):
        piece.copy_(draw[: len(piece)])


def _resolve(call: Call, domain: Any) -> Any:
    """Turn a domain from `ops.toml` into the values or the range that it means for this call."""
    if domain == "offsets":  # the ends of equal groups
        left, right = call.operands[:2]
        divided = left.shape[0] if left.ndim < right.ndim else right.shape[left.ndim - 2]
        groups = call.get("offs").numel
        return torch.arange(1, groups + 1) * divided // groups
    if domain == "bytes":
        return range(256)
    if not isinstance(domain, list):
        return domain
    indexed, dim = call.get(domain[0]), domain[1]
    if not isinstance(indexed, TensorType):
        return range(indexed)
    if isinstance(call.get("index"), tuple):  # several indices: stay inside every dimension
        return range(min(indexed.shape))
    dim = min(1, indexed.ndim - 1) if dim == "classes" else call.get(dim, dim)
    return range((indexed.shape or (1,))[dim])
