"""Ops that a spec declares under `[categories]`. The claim that one is like others is tested."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import torch

from harness.errors import OpError, suggest
from harness.graph.trials import shard_fault
from harness.ops.call import Call, TensorType, bind
from harness.ops.infer import infer
from harness.ops.instance import Instance
from harness.ops.registry import NAMESPACES, Op, Registry, builtin, look_up, short_name
from harness.spec.schema import Spec
from harness.spec.source import Key

_PROBE = TensorType((4, 4, 4), torch.float32)
# Ways to call an op that the spec declares but may not use. Those that torch accepts are checked.
_PROBES = [((_PROBE,), {}), ((_PROBE, _PROBE), {}), ((_PROBE,), {"dim": 1})]


def registry_of(spec: Spec) -> Registry:
    """The built-in ops with the spec's own."""
    base, declared = builtin(), {}
    is_imported = spec.model and (spec.model.module or spec.model.exported)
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
        for index, written in enumerate(map(_spelled, category.ops)):
            if is_imported and _is_custom(written):  # it exists once the model's code has run
                declared[written] = replace(like, name=written, declared=name)
                continue
            function = look_up(written)
            if function is None or not _computes_on_tensors(written):
                raise spec.error(
                    ("categories", name, "ops", index),
                    f"{written!r} is not one of torch's tensor ops.",
                    "Name an op under torch., torch.special., torch.linalg., F. or Tensor. With "
                    '`module`, also a custom op, as in "mylib::gelu".',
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
        fault = None
        with suppress(NotImplementedError):  # a kernel for GPUs alone is taken at its word
            fault = shard_fault(instance)
        if fault:
            names = [_spelled(name) for name in spec.categories[op.declared].ops]
            key: Key = "categories", op.declared, "ops", names.index(op.name)
            raise spec.error(
                key,
                f"{op.name} is not like {op.category}: {fault}.",
                'Choose a category that is true of it; "softmax" needs its `dim` whole.',
            )


def check_custom_ops(spec: Spec, instances: Iterable[Instance]) -> None:
    """Refuse a custom op under `[categories]` that the model never calls, as a misspelt one."""
    called = [name for instance in instances if _is_custom(name := instance.call.op.name)]
    for name, category in spec.categories.items():
        for index, written in enumerate(map(_spelled, category.ops)):
            if _is_custom(written) and written not in called:
                cause = f"the model calls no custom op {written!r}."
                raise spec.error(
                    ("categories", name, "ops", index), cause, suggest(written, called)
                )


def _spelled(name: str) -> str:
    """`mylib.gelu` for `mylib::gelu` or `torch.ops.mylib.gelu.default`."""
    return short_name(name.removeprefix("torch.ops.").replace("::", ".").removesuffix(".default"))


def _is_custom(name: str) -> bool:
    space, dot, _ = name.partition(".")
    return bool(dot) and space not in NAMESPACES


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
