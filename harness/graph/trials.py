"""Find out how an op can be sharded, by running a small call of it whole and in halves."""

from dataclasses import replace
from functools import lru_cache, partial

import torch

from harness.errors import first_line
from harness.ops.call import Call, TensorType, leaves
from harness.ops.instance import Instance
from harness.ops.labels import Dims, Labels, numbered
from harness.ops.rules import RULES, Outputs
from harness.ops.samples import sample_operands

ASSUMED = "assumed_by_sample"  # the rule of an op that could not be tried
_MOST_BYTES = 2**28
_MOST_LEADING = 4


def _by_leading(count: int, call: Call, outputs: Outputs) -> Labels:
    """Rule for ops that treat each index of their first `count` dimensions alone."""
    sizes = outputs[0].shape[:count]

    def dims_of(tensor: TensorType) -> Dims:
        same = [
            d for d, pair in enumerate(zip(tensor.shape, sizes, strict=False)) if len({*pair}) == 1
        ]
        return numbered(
            tensor.ndim, (d for d in range(tensor.ndim) if d not in same or 0 not in same)
        )

    return Labels(tuple(map(dims_of, call.operands)), tuple(map(dims_of, outputs)))


RULES |= {f"leading{count}": partial(_by_leading, count) for count in range(1, _MOST_LEADING + 1)}
RULES[ASSUMED] = RULES["leading1"]


@lru_cache(maxsize=2**10)
def with_tried_rule(instance: Instance) -> Instance:
    """A call of an op that has no rule, with the most general one that holds when it is tried.

    One that cannot run here, such as a CUDA kernel, is taken to keep the samples apart.
    """
    outputs = instance.outputs
    if not (outputs and outputs[0].ndim):
        return instance
    counts = range(min(outputs[0].ndim, _MOST_LEADING), 0, -1)
    elementwise = ["broadcast"] if len({output.shape for output in outputs}) == 1 else []
    for rule in (*elementwise, *(f"leading{count}" for count in counts)):
        ruled = _with_rule(instance, rule)
        read = {label for dims in ruled.labels.operands for label in dims}
        if not read.issuperset(filter(None, ruled.labels.outputs[0])):
            continue
        try:
            if instance.call.op.random:
                raise NotImplementedError
            if not shard_fault(ruled):
                return ruled
        except NotImplementedError:
            if rule == "leading1":
                return _with_rule(instance, ASSUMED)
    return instance


def _with_rule(instance: Instance, rule: str) -> Instance:
    op = instance.call.op
    category = "broadcast" if rule == "broadcast" else op.category
    call = replace(instance.call, op=replace(op, rule=rule, category=category))
    return replace(instance, call=call, labels=RULES[rule](call, instance.outputs))


def shard_fault(instance: Instance) -> str | None:
    """How running the op in two shards goes wrong, or None if it matches running it whole.

    Raises `NotImplementedError` if the op cannot be run here.
    """
    small = instance.resized({label: 4 if n > 1 else 1 for label, n in instance.units.items()})
    if sum(tensor.nbytes for tensor in small.tensors) > _MOST_BYTES:
        raise NotImplementedError
    operands = [operand.detach() for operand in sample_operands(small.call, "cpu")]
    # Rounding in 16 bits would hide a small difference, or fake one.
    operands = [
        operand.double() if operand.is_floating_point() else operand for operand in operands
    ]
    for label, count in small.units.items():
        if count > 1 and label not in {*small.labels.whole, *small.labels.exchanges}:
            try:
                halves, whole = _in_halves(small, label, operands), _results(small.call, operands)
                torch.testing.assert_close(
                    halves, whole, equal_nan=True, check_dtype=False, rtol=1e-5, atol=1e-6
                )
                if [tuple(result.shape) for result in whole] != [t.shape for t in small.outputs]:
                    return f"{small.call} gives results of other shapes"
            except AssertionError:
                return f"{small.call} gives another result in two shards than whole"
            except NotImplementedError:
                raise
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                return f"{small.call} cannot run in shards ({first_line(error)})"
    return None


def _in_halves(instance: Instance, label: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Run the call in two shards along `label`, and combine their results."""
    labels, half = instance.labels, instance.resized({label: instance.units[label] // 2}).call
    summed = label not in labels.outputs[0]
    halves = [
        operand.chunk(2, dims.index(label))
        if label in dims
        else (operand, torch.zeros_like(operand) if summed and index in labels.addends else operand)
        for index, (operand, dims) in enumerate(zip(operands, labels.operands, strict=True))
    ]
    results = zip(*(_results(half, list(part)) for part in zip(*halves, strict=True)), strict=True)
    if summed:
        return [(first + second) / (1 + (label in labels.averaged)) for first, second in results]
    return [
        torch.cat(parts, dims.index(label))
        for parts, dims in zip(results, labels.outputs, strict=True)
    ]


def _results(call: Call, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(leaves(call.run(operand.clone() for operand in operands), torch.Tensor))
