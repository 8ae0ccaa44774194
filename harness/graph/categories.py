"""Ops that a spec declares under `[categories]`. The claim that one is like others is tested."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import torch

from harness.errors import OpError, first_line, suggest
from harness.ops.call import Call, TensorType, bind, leaves
from harness.ops.infer import infer
from harness.ops.instance import Instance
from harness.ops.registry import Op, Registry, builtin, look_up, short_name
from harness.ops.samples import sample_operands
from harness.spec.schema import Spec
from harness.spec.source import Key

_PROBE = TensorType((4, 4, 4), torch.float32)
# Ways to call an op that the spec declares but may not use. Those that torch accepts are checked.
_PROBES = [((_PROBE,), {}), ((_PROBE, _PROBE), {}), ((_PROBE,), {"dim": 1})]


def registry_of(spec: Spec) -> Registry:
    """The built-in ops with the spec's own."""
    base, declared = builtin(), {}
    likes = {
        op.category: op
        for op in reversed([*base.entries.values()])
        if isinstance(op, Op) and op.rule == base.rules[op.category]
        if op.category not in ("transfer", "optimizer")
    }
    for name, category in spec.categories.items():
        if category.like not in likes:
            cause = f"no built-in category {category.like!r}."
            raise spec.error(("categories", name, "like"), cause, suggest(category.like, likes))
        like = likes[category.like]
        for index, written in enumerate(map(short_name, category.ops)):
            function = look_up(written)
            if function is None or not _computes_on_tensors(written):
                raise spec.error(
                    ("categories", name, "ops", index),
                    f"{written!r} is not one of torch's tensor ops.",
                    "Name an op under torch., torch.special., torch.linalg., F. or Tensor.",
                )
            declared[written] = op = Op(
                written,
                function,
                like.category,
                like.rule,
                ("input", "dim") if like.rule in ("reduce", "along", "regroup") else like.params,
                in_place=written.endswith("_"),
                domain={"*": "unit"} if like.rule == "broadcast" else like.domain,
                declared=name,
            )
            for args, kwargs in _PROBES:
                with suppress(OpError):
                    check_uses(spec, [infer(Call(op, *bind(op, args, kwargs)))])
    return replace(base, entries={**base.entries, **declared})


def check_uses(spec: Spec, instances: Iterable[Instance]) -> None:
    """Refuse a declared op that gives another result in shards than whole."""
    for instance in dict.fromkeys(instance for instance in instances if instance.call.op.declared):
        op = instance.call.op
        if fault := _fault(instance):
            names = [short_name(name) for name in spec.categories[op.declared].ops]
            key: Key = "categories", op.declared, "ops", names.index(op.name)
            raise spec.error(
                key,
                f"{op.name} is not like {op.category}: {fault}.",
                'Choose a category that is true of it; "softmax" needs its `dim` whole.',
            )


def _computes_on_tensors(name: str) -> bool:
    """Whether `name` is plain tensor arithmetic, unlike `torch.load` or `Tensor.apply_`."""
    space, _, function = name.rpartition(".")
    if function.startswith("_") or space.partition(".")[0] not in ("torch", "Tensor", "F"):
        return False
    if space == "F" and getattr(look_up(name), "__module__", "") == "torch.nn.functional":
        return True
    prefix = space.partition(".")[2]
    packet = getattr(torch.ops.aten, f"{prefix}_{function}".lstrip("_"), None)
    schemas = [
        getattr(packet, overload)._schema for overload in getattr(packet, "overloads", list)()
    ]
    return any(
        "Tensor" in str(schema.arguments[0].type) and "Tensor" in str(schema.returns[0].type)
        for schema in schemas
        if schema.arguments and schema.returns and not function.startswith(("resize", "set"))
    )


def _fault(instance: Instance) -> str | None:
    """How running the op in two shards goes wrong, or None if it matches running it whole."""
    small = instance.resized({label: 4 if n > 1 else 1 for label, n in instance.units.items()})
    operands = [operand.detach() for operand in sample_operands(small.call, "cpu")]
    # Rounding in 16 bits would hide a small difference, or fake one.
    operands = [
        operand.double() if operand.is_floating_point() else operand for operand in operands
    ]
    for label, count in small.units.items():
        if count > 1 and label not in {*small.labels.whole, *small.labels.exchanges}:
            try:
                torch.testing.assert_close(
                    _in_halves(small, label, operands),
                    _results(small.call, operands),
                    equal_nan=True,
                    check_dtype=False,
                )
            except AssertionError:
                return f"{small.call} gives another result in two shards than whole"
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
