"""A group of ops as one function of tensors and sizes, and as one fused op."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import torch

from harness.graph.fusion.domains import valid_domains
from harness.graph.fusion.fused_op import FusedOp, Member, compose_labels
from harness.ops.call import Call, TensorType, map_leaves
from harness.ops.instance import Instance, Saved
from harness.ops.registry import FUSED, builtin
from harness_kernels.generated import (
    Builder,
    Declined,
    Generated,
    RegionKernel,
    TensorMeta,
    covers,
    name_of,
)

# More would not fit in registers: a thread holds eight elements or more of each at once.
MOST_TENSORS = 12
_NAMED_OPS = 3


@dataclass(frozen=True)
class Slot:
    """Stands for an argument of a composition or, numbered after those, a call's result.

    Its repr is hashed into kernel names that cost tables store: rename neither it nor `at`.
    """

    at: int


@dataclass(frozen=True)
class Composition:
    """A region's eager ops as one function, of its tensors and then the sizes its views need."""

    name: str
    calls: tuple[tuple[Callable[..., Any], Any, Any], ...] = field(compare=False)
    outputs: tuple[int, ...] = field(compare=False)

    def __call__(self, *arguments: Any) -> Any:
        values = list(arguments)
        for function, args, kwargs in self.calls:
            result = function(*_filled(args, values), **{k: _filled(v, values) for k, v in kwargs})
            values += result if isinstance(result, tuple | list) else [result]
        results = tuple(values[slot] for slot in self.outputs)
        return results if len(results) > 1 else results[0]


def _filled(value: Any, values: list[Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_filled(element, values) for element in value)
    return values[value.at] if isinstance(value, Slot) else value


@cache
def _generated(composition: Composition) -> Generated:
    return Generated(composition, composition.name)


@lru_cache(maxsize=2**16)
def fusable(instance: Instance) -> bool:
    """Whether the generator knows this call. Its neighbours may still keep it out of a region."""
    call, count = instance.call, len(instance.call.operands)
    if call.op.category not in ("elementwise", "broadcast", "reshape") or call.op.kernel:
        return False
    if call.in_place or not covers(call.op.function) or len(instance.outputs) > MOST_TENSORS:
        return False
    outputs = tuple(range(count, len(instance.tensors)))
    try:
        _describe([Member(instance, tuple(range(count)), outputs)], call.operands)
    except Declined:
        return False
    return True


@lru_cache(maxsize=2**12)
def compose(
    members: tuple[Member, ...], operands: tuple[TensorType, ...], outputs: tuple[int, ...]
) -> Instance | None:
    """The members as one generated op, or None if one kernel cannot do them in the fewest bytes."""
    types = [*operands, *(output for member in members for output in member.instance.outputs)]
    if len(operands) + len(outputs) > MOST_TENSORS:
        return None
    if any(types[tensor].extent != types[tensor].numel for tensor in outputs):
        return None  # later ops were told of gaps or repeats that a new tensor would not have
    try:
        builder, values = _describe(members, operands)
        kernel = RegionKernel(builder.region(values[tensor] for tensor in outputs))
    except Declined:
        return None
    if not kernel.reads_all:
        return None

    composition, arguments, sizes = _composition(members, len(operands), outputs)
    names = tuple(f"x{number}" for number in range(len(operands)))
    domains = zip(names, valid_domains(members, operands), strict=True)
    op = FusedOp(
        FUSED + composition.name,
        composition,
        "elementwise",
        "fused",
        params=(*names, *arguments),
        random=kernel.forward.program.draws,
        domain={name: domain for name, domain in domains if domain},
        saves=tuple(names[number] for number in kernel.saved),
        passes_gradient=bool(kernel.unwritten) and not kernel.backward.writes,
        kernel=partial(_generated, composition),
        labels=compose_labels(members, range(len(operands)), outputs, sizes),
        linear_in=frozenset(i for i in range(len(operands)) if _is_linear(members, i, outputs)),
    )
    call, saved = Call(op, (*operands, *arguments.values()), {}), Saved(kernel.saved)
    output_types, aliases = tuple(types[tensor] for tensor in outputs), (None,) * len(outputs)
    return Instance(
        call, output_types, aliases, op.labels, saved, saved, handed_on=kernel.unwritten
    )


def _is_linear(members: Sequence[Member], operand: int, outputs: Sequence[int]) -> bool:
    """Whether a partial sum can pass from this operand to all the outputs."""
    sums = {operand}
    for member in members:
        if any(chosen := [tensor in sums for tensor in member.inputs]):
            if not member.instance.is_linear_in(chosen):
                return False
            sums.update(member.outputs)
    return sums.issuperset(outputs)


def _describe(members: Sequence[Member], operands: Sequence[TensorType]) -> tuple[Builder, Any]:
    """Describe the members to a `Builder`. Returns it, and its value for each tensor."""

    def meta_of(tensor: TensorType) -> TensorMeta:
        return TensorMeta(tensor.shape, tensor.dtype, tensor.layout, tensor.requires_grad)

    builder = Builder()
    values = [builder.input(meta_of(operand)) for operand in operands]
    for instance, inputs, _ in members:
        args, kwargs = instance.call.fill(values[tensor] for tensor in inputs)
        results = [meta_of(output) for output in instance.outputs]
        values += builder.call(instance.call.op.function, args, kwargs, results)
    return builder, values


def _composition(
    members: Sequence[Member], count: int, outputs: Sequence[int]
) -> tuple[Composition, dict[str, Any], dict[str, tuple[int, slice]]]:
    """The members' `Composition`, its size arguments, and the result dimensions that those give."""
    sized_calls = [_with_whole_sizes(member.instance) for member in members]
    lifted = sum(len(_size_names(call)) for call, _ in sized_calls)
    arguments: dict[str, Any] = {}
    sizes, calls, identity = {}, [], [f"{count} {outputs}"]

    def slot(tensor: int) -> int:
        return tensor if tensor < count else tensor + lifted

    for member, (call, part) in zip(members, sized_calls, strict=True):
        for name in _size_names(call):
            identity.append(_without_sizes(call.named[name]))
            key, position = f"size{len(arguments)}", count + len(arguments)
            arguments[key], call = call.named[name], call.with_args(**{name: Slot(position)})
            if part:
                sizes[key] = member.outputs[0], part
        args, kwargs = call.fill(Slot(slot(tensor)) for tensor in member.inputs)
        calls.append((call.op.function, args, tuple(kwargs.items())))
        identity.append(f"{call.op.name} {args} {kwargs}")
    computing = (
        member.instance.call.op.function for member in members if not member.instance.is_view
    )
    words = [*dict.fromkeys(map(name_of, computing))][:_NAMED_OPS]
    digest = hashlib.sha256("\n".join(identity).encode()).hexdigest()[:8]
    name = "_".join([*words, digest])
    return Composition(name, tuple(calls), tuple(map(slot, outputs))), arguments, sizes


def _with_whole_sizes(instance: Instance) -> tuple[Call, slice | None]:
    """The call with its sizes spelled out, and the dimensions of its result that they are.

    A -1 would hide a size that limits sharding, and `squeeze` would drop one that is cut to 1.
    """
    call, shape = instance.call, instance.outputs[0].shape
    if call.op.function in (torch.squeeze, torch.Tensor.squeeze):
        return Call(builtin().op("torch.reshape"), (call.operands[0], shape), {}), slice(None)
    for name, dims in instance.labels.sizes.items():
        first = call.get("dim") % call.operands[0].ndim if name == "sizes" else 0
        part = slice(first, first + len(dims))
        return call.with_args(**{name: shape[part]}), part
    return call, None


def _size_names(call: Call) -> list[str]:
    """The call's arguments that depend on tensor sizes. They are no part of a kernel's name."""
    function = name_of(call.op.function)
    if function in ("view", "reshape", "expand", "unflatten", "split", "narrow", "getitem"):
        return [name for name in list(call.named)[1:] if name != "dim"]
    return []


def _without_sizes(value: Any) -> str:
    """A size argument's repr, with its numbers blanked out."""
    unbounded = map_leaves(value, slice, lambda s: (s.start is None, s.stop is None, str(s.step)))
    return repr(
        map_leaves(unbounded, int, lambda number: number if isinstance(number, bool) else 0)
    )
