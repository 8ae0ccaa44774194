"""Ops on their own, over a grid of sizes. Each point is a graph of one node."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product, zip_longest
from math import prod
from typing import Any

from pydantic import ValidationError

from harness.errors import OpError, suggest
from harness.graph.arguments import torch_dtype
from harness.graph.builder import assemble, declared_input
from harness.graph.categories import check_uses
from harness.graph.fusion.resizing import region_at
from harness.graph.graph import Node
from harness.graph.swept_ops import SweptOp, swept_ops
from harness.ops.call import TensorType, leaves, short_dtype
from harness.ops.registry import Module, Registry, short_name
from harness.spec.fields import MAX_SWEEP_POINTS
from harness.spec.schema import GraphSpec, Spec
from harness.spec.source import Key, Problem

_BATCH = 512
_ON_META = "A reference takes the sweep's inputs and args, and has to run on meta tensors too."


@dataclass(frozen=True)
class Point:
    sweep: int  # its index in the spec
    values: Mapping[str, Any]  # of the grid's names, and the dtype
    node: Node


def point_count(spec: Spec, swept: Iterable[SweptOp]) -> int:
    """The points of the sweeps' grids. Raises if they are too many."""
    count = sum(prod(map(float, map(len, grid.values()))) for _, grid in _grids(spec, swept))
    if count > MAX_SWEEP_POINTS:
        cause = f"{count:,.15g} points are over the limit of {MAX_SWEEP_POINTS:,}."
        raise spec.error(("sweeps",), cause, "Use fewer values in the grids.")
    return int(count)


def sweep_points(spec: Spec, swept: Sequence[SweptOp] | None = None) -> list[Point]:
    batches = point_batches(spec, swept_ops(spec) if swept is None else swept)
    return in_order(chain.from_iterable(batches))


def in_order(points: Iterable[Point]) -> list[Point]:
    return sorted(points, key=lambda point: point.sweep)


def point_batches(spec: Spec, swept: Sequence[SweptOp]) -> Iterator[list[Point]]:
    """The grids' points, made a batch at a time, since each takes a millisecond or two.

    The sweeps take turns, so the first batch tries them all.
    """
    point_count(spec, swept)
    problems: dict[Key, Problem] = {}
    turns = zip_longest(*(_points(spec, *sweep, problems) for sweep in _grids(spec, swept)))
    points = filter(None, chain.from_iterable(turns))
    while (batch := list(islice(points, max(_BATCH, len(swept))))) or problems:
        if problems:
            raise spec.source.error(problems.values())
        check_uses(spec, (point.node.instance for point in batch))
        yield batch


def _grids(spec: Spec, swept: Iterable[SweptOp]) -> Iterator[tuple[SweptOp, dict[str, Any]]]:
    for swept_op in swept:
        if not swept_op.at_model_shapes:
            sweep = spec.sweeps[swept_op.sweep]
            yield swept_op, sweep.grid | {"dtype": sweep.dtype or [spec.train.dtype]}


def _points(
    spec: Spec, swept: SweptOp, grid: Mapping[str, Any], problems: dict[Key, Problem]
) -> Iterator[Point]:
    """One sweep's points, up to the first that has a problem, which is added to `problems`."""
    sweep = spec.sweeps[swept.sweep]
    used = set(leaves((sweep.inputs, sweep.args), str)) - {"dtype"}
    for name in sorted(sweep.grid.keys() - used):
        key: Key = "sweeps", swept.sweep, "grid", name
        remedy = "Use it alone as a size or an argument, not in arithmetic, or remove it."
        problems[key] = Problem(key, "nothing uses this name.", remedy)
    for chosen in product(*grid.values()):
        values = dict(zip(grid, chosen, strict=True))
        try:
            yield Point(swept.sweep, values, _node(spec, swept, values))
        except OpError as error:
            key = "sweeps", swept.sweep
            problems[key] = Problem(key, error.cause, error.remedy)
            return


def _node(spec: Spec, swept: SweptOp, values: Mapping[str, Any]) -> Node:
    """The node of one point of a sweep, with the grid's `values` filled in."""
    sweep, entry, op = spec.sweeps[swept.sweep], swept.entry, swept.op
    operands = swept.region.call.operands if swept.region else ()
    tensors: dict[str, dict[str, Any]] = {}

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return [filled(element) for element in value]
        return values.get(value, value) if isinstance(value, str) else value

    def argument(value: Any, parameter: str) -> Any:
        """Declare tensors. A list is a shape, a list of lists several; a table may add a dtype."""
        if isinstance(value, list) and value and isinstance(value[0], list | dict):
            return [argument(element, parameter) for element in value]
        if not isinstance(value, list | dict):
            return value
        written = value if isinstance(value, dict) else {"shape": value}
        shape = filled(written.get("shape"))
        for name in leaves(shape, str):
            raise OpError(f"{name!r} is not in the grid.", suggest(name, sweep.grid))
        indices = isinstance(op.domain.get(parameter), list)
        usual = {"dtype": "int64" if indices else values["dtype"]}
        if swept.region and (like := swept.region.call.named.get(parameter)) in operands:
            own_dtype = like.dtype != torch_dtype(spec.train.dtype)
            usual |= {"dtype": short_dtype(like.dtype)} if own_dtype else {}
            usual |= {} if like.requires_grad else {"requires_grad": False}
        tensors[name := f"input {len(tensors)}"] = usual | written | {"shape": shape}
        return name

    # Inputs skip the parameters that args name, as a gather's `dim` between its two tensors.
    parameters = [*(p for p in op.params if p not in sweep.args), *[""] * len(sweep.inputs)]
    inputs = [argument(filled(v), p) for v, p in zip(sweep.inputs, parameters, strict=False)]
    args = {
        key: argument(value, key) if isinstance(value, dict) else filled(value)
        for key, value in sweep.args.items()
    }
    for position, parameter in enumerate(op.params):
        if parameter in args and position < len(inputs) and not isinstance(entry, Module):
            inputs.insert(position, args.pop(parameter))
    title = swept.name if swept.region else entry.name
    name = f"{title}({', '.join(f'{key}={value}' for key, value in values.items())})"[:500]
    ops = [{"name": name, "op": entry.name, "inputs": inputs, "args": args}]
    try:
        written = GraphSpec.model_validate({"inputs": tensors, "ops": ops})
    except ValidationError as error:
        first = error.errors()[0]
        raise OpError(
            f"{name}: {first['input']!r} in an input is not valid: {first['msg'].lower()}.",
            "Write a shape as a list of positive sizes and names from the grid.",
        ) from None
    dtype = torch_dtype(values["dtype"])
    if swept.region:
        given = written.inputs.items()
        types = [declared_input(key, tensor, dtype, None, ())[0].type for key, tensor in given]
        names = (p for p in op.params if p not in sweep.args)
        scalars = {
            parameter: filled(value)
            for parameter, value in (*zip(names, sweep.inputs, strict=False), *sweep.args.items())
            if not isinstance(swept.region.call.named.get(parameter), TensorType)
        }
        instance = region_at(swept.name, swept.region, types, scalars)
        return Node(name, swept.name, instance, tuple(tensors), (name,))
    graph, problems = assemble(written, Registry({short_name(entry.name): entry}, {}), dtype)
    for problem in problems:
        raise OpError(problem.cause, _ON_META if sweep.reference else problem.remedy)
    return replace(graph.nodes[0], op=swept.name)
