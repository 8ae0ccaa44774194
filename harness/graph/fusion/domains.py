"""Ranges for a region's inputs in which every op inside it is defined."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from harness.graph.fusion.fused_op import Member
from harness.ops.call import TensorType
from harness.ops.samples import sample

_DOMAINS = (None, "positive", "unit", "above_one")


def valid_domains(members: Sequence[Member], operands: Sequence[TensorType]) -> list[str | None]:
    """A domain for each input: what its readers ask for or, if that gives NaNs, a better one."""
    wanted: dict[int, Any] = {}
    for instance, inputs, outputs in reversed(members):
        call, passed = instance.call, next(filter(None, map(wanted.get, outputs)), None)
        for name, tensor in zip(call.operand_names, inputs, strict=True):
            asked = call.op.domain.get(name, call.op.domain.get("*"))
            wanted[tensor] = (asked if asked in _DOMAINS else None) or wanted.get(tensor) or passed
    best = [wanted.get(number) for number in range(len(operands))]
    if not any(best):
        return best
    faults = _faults(members, operands, best)
    for number in 2 * list(range(len(operands))):
        for domain in _DOMAINS if faults else ():
            trial = [*best[:number], domain, *best[number + 1 :]]
            if (trial_faults := _faults(members, operands, trial)) < faults:
                best, faults = trial, trial_faults
    return best


def _faults(
    members: Sequence[Member], operands: Sequence[TensorType], domains: list[str | None]
) -> int:
    """How many NaNs the arithmetic gives on a few samples. Views do not matter to that."""
    pairs = enumerate(zip(operands, domains, strict=True))
    values = [_probe(number, operand.dtype, domain) for number, (operand, domain) in pairs]
    with torch.random.fork_rng(devices=[]):
        for instance, inputs, outputs in members:
            call, result = instance.call, values[inputs[0]]
            if call.op.category != "reshape" and call.op.rule in ("broadcast", "cast"):
                try:
                    result = call.run(values[tensor] for tensor in inputs)
                except RuntimeError:  # bernoulli refuses what is no probability
                    result = torch.full(result.shape, torch.nan)
            values += [result] * len(outputs)
    return sum(int(value.isnan().sum()) for value in values)


@cache
def _probe(seed: int, dtype: torch.dtype, domain: str | None) -> torch.Tensor:
    return sample(TensorType((256,), dtype), torch.Generator().manual_seed(seed), domain)
