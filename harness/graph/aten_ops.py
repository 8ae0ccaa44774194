"""The ops that only imported models have, and their rules."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch

from harness.graph.arguments import Ref
from harness.ops.call import Call, leaves
from harness.ops.labels import Labels, aligned, leading, numbered
from harness.ops.registry import Op, Registry
from harness.ops.rules import Outputs, rule

UNKNOWN = "other"  # the category of an op that has no rule

# ATen ops that follow one of the registry's rules. Those that torch tags pointwise need no entry.
_LIKE = {
    name: (category, rule_name)
    for category, rule_name, names in (
        ("broadcast", "broadcast", "copy empty_like fill native_dropout normal rsub uniform zero"),
        ("elementwise", "channels", "feature_dropout"),
        ("layernorm", "by_sample", "instance_norm"),
        ("reduction", "along", "cummax cummin diff logcumsumexp slice_scatter"),
        ("reduction", "reduce", "linalg_vector_norm var_mean std_mean"),
        ("reshape", "outer_dims", "view_as_complex view_as_real"),
        ("pool", "pool", "upsample_nearest1d upsample_nearest2d upsample_nearest3d"),
        ("pool", "pool", "upsample_linear1d upsample_bilinear2d upsample_trilinear3d"),
        ("pool", "pool", "upsample_bicubic2d"),
    )
    for name in names.split()
}


def as_aten(
    registry: Registry, target: Any, given: dict[str, Any]
) -> tuple[Op, tuple[Any, ...], dict[str, Any]]:
    """The op as it was exported, with its arguments."""
    schema, operands = target._schema, list(leaves(given, Ref))
    name = schema.name.removeprefix("aten::").removesuffix("_")
    plain = ("broadcast", "broadcast") if torch.Tag.pointwise in target.tags else (UNKNOWN, "whole")
    category, rule_name = _LIKE.get(name, plain) if operands else ("elementwise", "whole")
    defaults = {
        "input" if argument.name == "self" else argument.name: argument.default_value
        for argument in schema.arguments
        if not argument.kwarg_only
    }
    domain: dict[str, Any] = {"*": "unit"}
    if category == UNKNOWN:
        # Zero is a valid offset, length and index. Indices may also spread as far as is safe.
        safe = range(max(1, min(operands[0].type.shape, default=1)))
        domain = {"*": range(1), "index": safe, "indices": safe}
    written = schema.arguments[0].alias_info if schema.arguments else None
    is_aten = target.namespace == "aten"
    op = Op(
        str(target).removesuffix(".default"),
        partial(_call_aten, str(target), None if is_aten else registry.define_custom_ops),
        category,
        rule_name,
        tuple(defaults),
        random=torch.Tag.nondeterministic_seeded in target.tags,
        factory=not operands,
        in_place=bool(written and written.is_write),
        domain=domain,
        count_flops=_counted_flops if category == UNKNOWN else None,
    )
    if isinstance(like := registry.entries.get(op.name), Op):  # under [categories]
        op = replace(op, category=like.category, rule=like.rule, declared=like.declared)
    args = tuple(given.get(key, default) for key, default in defaults.items())
    return op, args, {key: value for key, value in given.items() if key not in defaults}


def _call_aten(name: str, define: Callable[[], None] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Call an op by name, since an overload cannot be pickled. `define` registers a custom one."""
    space, op, _ = name.split(".")
    if define and not hasattr(getattr(torch.ops, space), op):
        define()
    function = attrgetter(name)(torch.ops)
    if name == "aten.histc.default" and args[0].is_cpu:  # only GPUs count integers
        return function(args[0].double(), *args[1:]).to(args[0].dtype)
    return function(*args, **kwargs)


@lru_cache(maxsize=4096)
def _counted_flops(call: Call) -> int:
    operands = [operand.on_meta().detach() for operand in call.operands]
    from torch.utils.flop_counter import FlopCounterMode  # which loads Triton

    with FlopCounterMode(display=False) as counter:
        call.run(operands, "meta")
    return counter.get_total_flops()


@rule
def by_sample(call: Call, outputs: Outputs) -> Labels:
    """Rule for ops that can be split only along the batch."""
    source, *weights = call.operands
    dims = leading(source.ndim)
    return Labels((dims, *((None,) * weight.ndim for weight in weights)), (dims,))


@rule
def outer_dims(call: Call, outputs: Outputs) -> Labels:
    """Rule for views of complex numbers as pairs, and back."""
    tensors = call.operands[0], outputs[0]
    shared = min(tensor.ndim for tensor in tensors)
    source, out = (numbered(tensor.ndim, range(shared, tensor.ndim)) for tensor in tensors)
    return Labels((source,), (out,))


@rule
def indexed(call: Call, outputs: Outputs) -> Labels:
    """`x[:, i, j]`: adjacent tensors of indices, whose dimensions stand in for those indexed."""
    source, *indices = call.operands
    first = len(call.get("index")) - len(indices)
    dims = numbered(source.ndim, range(first, first + len(indices)))
    picked = tuple(f"i{dim}" for dim in range(max(index.ndim for index in indices)))
    sizes = outputs[0].shape[first : first + len(picked)]
    operands = (aligned(index.shape, sizes, picked) for index in indices)
    return Labels((dims, *operands), (dims[:first] + picked + dims[first + len(indices) :],))


@rule
def einsum(call: Call, outputs: Outputs) -> Labels:
    written, arrow, result = "".join(call.get("equation").split()).partition("->")
    if not arrow:
        once = (
            letter for letter, count in Counter(written).items() if letter.isalpha() and count == 1
        )
        result = "..." + "".join(sorted(once))

    def spelled(term: str, ndim: int) -> list[str]:
        before, _, after = term.partition("...")
        return [*before, *map(str, range(len(before + after) - ndim, 0)), *after]

    tensors = (*call.operands, *outputs)
    terms = [
        spelled(t, x.ndim) for t, x in zip([*written.split(","), result], tensors, strict=True)
    ]
    diagonal = {label for term in terms for label in term if term.count(label) > 1}
    *operands, out = (
        tuple(
            None if size == 1 or label in diagonal else label
            for label, size in zip(term, tensor.shape, strict=True)
        )
        for term, tensor in zip(terms, tensors, strict=True)
    )
    return Labels(tuple(operands), (out,))


EINSUM = Op(
    "torch.einsum",
    torch.einsum,
    "linear",
    "einsum",
    ("equation", "operands"),
    linear="one",
    count_flops=_counted_flops,
)
