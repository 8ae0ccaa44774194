"""Ops on their own, over a grid of sizes. Each point is a graph of one node."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from typing import Any

from pydantic import ValidationError

from harness.errors import OpError, suggest
from harness.graph.arguments import torch_dtype
from harness.graph.builder import assemble
from harness.graph.categories import check_uses, registry_of
from harness.graph.graph import Node
from harness.ops.call import leaves
from harness.ops.registry import Module, Registry
from harness.spec.fields import MAX_SWEEP_POINTS
from harness.spec.schema import GraphSpec, Spec, SweepSpec
from harness.spec.source import Problem


@dataclass(frozen=True)
class Point:
    sweep: int  # its index in the spec
    values: Mapping[str, Any]  # of the grid's names, and the dtype
    node: Node


def sweep_points(spec: Spec) -> list[Point]:
    grids = [sweep.grid | {"dtype": sweep.dtype or [spec.train.dtype]} for sweep in spec.sweeps]
    if (count := sum(prod(map(float, map(len, g.values()))) for g in grids)) > MAX_SWEEP_POINTS:
        cause = f"{count:,.15g} points are over the limit of {MAX_SWEEP_POINTS:,}."
        raise spec.error(("sweeps",), cause, "Use fewer values in the grids.")
    registry, points, problems = registry_of(spec), [], []
    for index, (sweep, grid) in enumerate(zip(spec.sweeps, grids, strict=True)):
        used = set(leaves((sweep.inputs, sweep.args), str)) - {"dtype"}
        for name in sorted(sweep.grid.keys() - used):
            key = "sweeps", index, "grid", name
            remedy = "Use it alone as a size or an argument, not in arithmetic, or remove it."
            problems.append(Problem(key, "nothing uses this name.", remedy))
        # With a problem, the other sweeps are only tried.
        for chosen in islice(product(*grid.values()), 1 if problems else None):
            values = dict(zip(grid, chosen, strict=True))
            try:
                points.append(Point(index, values, _node(sweep, values, registry)))
            except OpError as error:
                problems.append(Problem(("sweeps", index), error.cause, error.remedy))
                break
    if problems:
        raise spec.source.error(problems)
    check_uses(spec, (point.node.instance for point in points))
    return points


def _node(sweep: SweepSpec, values: Mapping[str, Any], registry: Registry) -> Node:
    """The node of one point of a sweep, with the grid's `values` filled in."""
    entry = registry.find(sweep.op)
    op = entry.op if isinstance(entry, Module) else entry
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
        dtype = "int64" if indices else values["dtype"]
        tensors[name := f"input {len(tensors)}"] = {"dtype": dtype} | written | {"shape": shape}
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
    name = f"{entry.name}({', '.join(f'{key}={value}' for key, value in values.items())})"[:500]
    ops = [{"name": name, "op": sweep.op, "inputs": inputs, "args": args}]
    try:
        written = GraphSpec.model_validate({"inputs": tensors, "ops": ops})
    except ValidationError as error:
        first = error.errors()[0]
        raise OpError(
            f"{name}: {first['input']!r} in an input is not valid: {first['msg'].lower()}.",
            "Write a shape as a list of positive sizes and names from the grid.",
        ) from None
    graph, problems = assemble(written, registry, torch_dtype(values["dtype"]))
    for problem in problems:
        raise OpError(problem.cause, problem.remedy)
    return graph.nodes[0]
