"""An op that stands for several, and its labels, which follow from theirs."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.ops.call import Call, TensorType
from harness.ops.instance import Instance
from harness.ops.labels import Dims, Labels
from harness.ops.registry import Op
from harness.ops.rules import rule


class Member(NamedTuple):
    """One op of a fused group. Tensors are numbered within the group, the group's inputs first."""

    instance: Instance
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class FusedOp(Op):
    """An op that stands for several. It carries its labels, so a call resizes without a graph."""

    labels: Labels = field(kw_only=True, compare=False)


@rule
def fused(call: Call, outputs: tuple[TensorType, ...]) -> Labels:
    assert isinstance(call.op, FusedOp)
    return call.op.labels


def wire(
    calls: Sequence[tuple[Instance, Sequence[str], Sequence[str]]], inputs: Sequence[str]
) -> tuple[tuple[Member, ...], dict[str, int]]:
    """Number the tensors of (instance, inputs, outputs), so that equal groups compare equal."""
    numbers = {name: number for number, name in enumerate(inputs)}
    for _, _, outputs in calls:
        numbers |= {name: len(numbers) + index for index, name in enumerate(outputs)}
    members = (
        Member(instance, *(tuple(numbers[name] for name in names) for names in tensors))
        for instance, *tensors in calls
    )
    return tuple(members), numbers


def compose_labels(
    members: Sequence[Member],
    inputs: Sequence[int],
    outputs: Sequence[int],
    sizes: Mapping[str, tuple[int, slice]],
) -> Labels:
    """The labels of a fused group.

    Dimensions that any member ties together share a label, unless a member needs one of them whole.
    `sizes` says which dimensions of which tensor each size argument gives.
    """
    parents: dict[Hashable, Hashable] = {}
    ranks: dict[int, int] = defaultdict(int)

    def find(key: Hashable) -> Hashable:
        while (parent := parents.get(key, key)) != key:
            key = parent
        return key

    for position, member in enumerate(members):
        labels = member.instance.labels
        labelled = zip(
            member.inputs + member.outputs, labels.operands + labels.outputs, strict=True
        )
        for index, (tensor, dims) in enumerate(labelled):
            ranks[tensor] = len(dims)
            for dim, label in enumerate(() if index in labels.unread else dims):
                tie = ("label", position, label) if label and label not in labels.whole else None
                parents[find((tensor, dim))] = find(tie)
    names: dict[Hashable, str | None] = {find(None): None}

    def name(key: Hashable) -> str | None:
        return names.setdefault(find(key), f"d{len(names) - 1}")

    def dims_of(tensor: int) -> Dims:
        return tuple(name((tensor, dim)) for dim in range(ranks[tensor]))

    # Only a loss, which ends its group, reduces.
    last, last_position = members[-1].instance.labels, len(members) - 1
    read = {
        tensor
        for member in members
        for index, tensor in enumerate(member.inputs)
        if index not in member.instance.labels.unread
    }
    return Labels(
        tuple(dims_of(t) if t in read else (None,) * ranks[t] for t in inputs),
        tuple(map(dims_of, outputs)),
        exchanges={
            shared: count
            for label, count in last.exchanges.items()
            if (shared := name(("label", last_position, label)))
        },
        averaged=frozenset(
            filter(None, (name(("label", last_position, label)) for label in last.averaged))
        ),
        sizes={key: dims_of(tensor)[part] for key, (tensor, part) in sizes.items()},
        unread=frozenset(index for index, tensor in enumerate(inputs) if tensor not in read),
    )
