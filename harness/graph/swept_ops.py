"""What each sweep times: one of torch's ops, a fused region, or the user's reference function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.errors import OpError, nearest, suggest
from harness.graph.arguments import torch_dtype
from harness.graph.categories import registry_of
from harness.graph.fusion.examples import pattern_examples
from harness.graph.fusion.names import regions_by_name, shown_name
from harness.graph.graph import Graph
from harness.ops.instance import Instance
from harness.ops.registry import FUSED, Module, Op, Registry, short_name
from harness.spec.functions import UserFunction, user_function
from harness.spec.schema import Spec, SweepSpec
from harness.spec.source import Problem


@dataclass(frozen=True)
class Reference(Op):
    """A function of the user's, which their kernels are checked against and timed beside."""

    digest: str = field(kw_only=True)
    load: Callable[[], Any] = field(kw_only=True, compare=False)


class SweptOp(NamedTuple):
    sweep: int  # its index in the spec
    name: str  # for people
    entry: Op | Module
    region: Instance | None = None  # a call of it, if it is a fused region
    at_model_shapes: bool = False  # it has no grid, and is timed as the plan calls it

    @property
    def op(self) -> Op:
        return self.entry.op if isinstance(self.entry, Module) else self.entry


def swept_ops(spec: Spec, graph: Graph | None = None, loads_code: bool = True) -> list[SweptOp]:
    """The op of each sweep. `graph` is the spec's model.

    Without that, sweeps that may need the model are left out. So are references, unless it
    `loads_code`.
    """
    registry, swept, problems = registry_of(spec), [], []
    for index, sweep in enumerate(spec.sweeps):
        name = str(sweep.op or sweep.reference)
        if sweep.reference and loads_code:
            function = user_function(spec, ("sweeps", index, "reference"), name)
            swept.append(SweptOp(index, name, _reference(sweep, function)))
        elif sweep.op and (graph or not spec.model or not _may_need_model(sweep, registry)):
            try:
                swept.append(_named(spec, index, registry, graph))
            except OpError as error:
                problems.append(Problem(("sweeps", index), error.cause, error.remedy))
    if problems:
        raise spec.source.error(problems)
    return swept


def _has_shapes(sweep: SweepSpec) -> bool:
    return bool(sweep.inputs or sweep.args or sweep.grid or sweep.dtype)


def _may_need_model(sweep: SweepSpec, registry: Registry) -> bool:
    name = short_name(str(sweep.op))
    return not _has_shapes(sweep) if name in registry.entries else _is_like_a_region(name)


def _is_like_a_region(name: str) -> bool:
    return "." not in name.removeprefix(FUSED).partition(" at ")[0]


def _reference(sweep: SweepSpec, function: UserFunction) -> Reference:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function.load()(*args, **kwargs)

    params = tuple(f"input {index}" for index in range(len(sweep.inputs)))
    return Reference(
        str(sweep.reference),
        call,
        "elementwise",
        "whole",
        params,
        random=sweep.random,
        saves=params,  # the least that a backward reads
        digest=function.digest,
        load=function.load,
    )


def _named(spec: Spec, index: int, registry: Registry, graph: Graph | None) -> SweptOp:
    sweep = spec.sweeps[index]
    if short_name(name := str(sweep.op)) in registry.entries or not _is_like_a_region(name):
        swept = SweptOp(index, name, registry.find(name))
    else:
        region = _region(spec, name.removeprefix(FUSED), registry, graph)
        swept = SweptOp(index, shown_name(region.call.op.name, graph), region.call.op, region)
    if _has_shapes(sweep) or not graph:
        return swept
    if swept.op.name not in _op_names(graph):
        remedy = "Give it `inputs`, or name an op or a region that the model has."
        raise OpError(f"it has no inputs, and the model has no {swept.name} to take.", remedy)
    return swept._replace(at_model_shapes=True)


def _region(spec: Spec, name: str, registry: Registry, graph: Graph | None) -> Instance:
    """A call of the model's region of this name, or else of the hand-written kernel's."""
    regions = regions_by_name(pattern_examples(torch_dtype(spec.train.dtype)))
    regions |= regions_by_name(graph) if graph else {}
    if name in regions:
        return regions[name].instance
    shown = [shown_name(region, graph) for region in regions]
    if alike := [other for other in dict.fromkeys(shown) if other.startswith(f"{name} at ")]:
        raise OpError(f"{name!r} is any of several regions.", f"Use one of: {', '.join(alike)}.")
    is_op = not nearest(name, shown) and nearest(name, registry.entries)
    raise OpError(f"unknown op {name!r}.", suggest(name, registry.entries if is_op else shown))


def _op_names(graph: Graph) -> Iterator[str]:
    """Of the graph's ops, and then of its regions."""
    yield from (node.instance.call.op.name for node in graph.nodes)
    yield from (node.instance.call.op.name for node in regions_by_name(graph).values())
