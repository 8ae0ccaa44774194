"""A fused region at the shapes that a sweep gives it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from harness.errors import OpError
from harness.graph.fusion.fused_op import FusedOp
from harness.graph.fusion.names import arguments_text
from harness.ops.call import Call, TensorType, map_leaves
from harness.ops.infer import infer
from harness.ops.instance import Instance
from harness.ops.labels import Labels


def region_at(
    name: str, region: Instance, operands: Sequence[TensorType], scalars: Mapping[str, Any]
) -> Instance:
    """The region on other operands. Its other arguments stay, or follow the operands' sizes."""
    call, op = region.call, region.call.op
    assert isinstance(op, FusedOp)
    if len(operands) != len(call.operands) or scalars.keys() - set(op.params):
        remedy = "Give a shape for each tensor under `inputs`, and any others by name under `args`."
        raise OpError(f"{name} takes {arguments_text(call)}.", remedy)
    sizes = {}
    if [tensor.ndim for tensor in operands] == [tensor.ndim for tensor in call.operands]:
        growth = {
            label: Fraction(new, old)
            for dims, before, after in zip(op.labels.operands, call.operands, operands, strict=True)
            for label, old, new in zip(dims, before.shape, after.shape, strict=True)
            if label
        }
        for key, dims in op.labels.sizes.items():
            factors = (growth.get(label, 1) if label else 1 for label in dims)
            sizes[key] = map_leaves(call.get(key), int, partial(_grown, factors))
    else:  # its labels do not apply, so it cannot be timed at a smaller size first
        unlabelled = Labels(tuple((None,) * tensor.ndim for tensor in operands), ())
        op = replace(op, rule="whole", labels=unlabelled)
    given = {key: tuple(v) if isinstance(v, list) else v for key, v in scalars.items()}
    try:
        return infer(Call(op, *call.fill(operands)).with_args(**sizes | given))
    except OpError as error:
        remedy = f"It takes shapes like {arguments_text(call)}."
        raise OpError(error.cause.replace(op.name, name), remedy) from None


def _grown(factors: Iterator[Fraction | int], size: int) -> int:
    return max(int(size * next(factors)), 1)
