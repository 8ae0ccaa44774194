"""The ways to run one op on one mesh axis. All of them follow from its labels."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.ops.instance import Instance
from harness.shard.placement import PARTIAL, WHOLE


class Strategy(NamedTuple):
    """One way to run an op on one mesh axis.

    It holds the state that each operand must have, and those that outputs and gradients are left
    in. A state is the dimension that is split, `WHOLE` (Replicate) or `PARTIAL`.
    """

    label: str | None  # the label that is split
    operands: tuple[int, ...]
    outputs: tuple[int, ...]
    gradients: tuple[int, ...]


def replicated(instance: Instance) -> Strategy:
    operands = (WHOLE,) * len(instance.call.operands)
    return Strategy(None, operands, (WHOLE,) * len(instance.outputs), operands)


def split(instance: Instance, label: str) -> Strategy:
    """The strategy that shards every dimension with this label."""
    labels = instance.labels
    lacking = WHOLE if label in labels.exchanges else PARTIAL
    outputs = tuple(dims.index(label) if label in dims else lacking for dims in labels.outputs)
    operands, gradients = [], []
    for index, dims in enumerate(labels.operands):
        if label in dims:
            operand = gradient = dims.index(label)
        elif PARTIAL in outputs and index in labels.addends:
            operand, gradient = PARTIAL, WHOLE
        else:  # every shard uses it, so each has a part of its gradient
            operand, gradient = WHOLE, PARTIAL
        operands.append(operand)
        gradients.append(gradient)
    return Strategy(label, tuple(operands), outputs, tuple(gradients))


def passing(instance: Instance, partial: Sequence[bool]) -> Strategy | None:
    """The strategy that passes partial sums through an op, if it is linear in those operands."""
    if not instance.is_linear_in(partial):
        return None
    operands = tuple(PARTIAL if is_sum else WHOLE for is_sum in partial)
    gradients = tuple(WHOLE if is_sum else PARTIAL for is_sum in partial)
    return Strategy(None, operands, (PARTIAL,) * len(instance.outputs), gradients)


def continuing(
    instance: Instance, states: Sequence[int], ranks: int, units: Mapping[str, int]
) -> Iterator[Strategy]:
    """The strategies that keep something of the operands' states, then the replicated one."""
    labels = instance.labels
    held = (dims[state] for dims, state in zip(labels.operands, states, strict=True) if state >= 0)
    for label in filter(None, dict.fromkeys(held)):
        if label in units and label not in labels.whole and units[label] % ranks == 0:
            yield split(instance, label)
    if PARTIAL in states and (through := passing(instance, [s == PARTIAL for s in states])):
        yield through
    yield replicated(instance)
