"""The job that a stored measurement came from, so that it can be taken again."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from harness.errors import OpError
from harness.graph.arguments import torch_dtype
from harness.graph.fusion import fuse
from harness.graph.graph import Graph, Input, Node
from harness.measure.job import Job
from harness.measure.record import Measurement
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.instance import Instance
from harness.ops.registry import Registry, builtin
from harness.shard.sharded import Compute


def recipe_of(region: Compute, eager: Mapping[str, Node]) -> str:
    """JSON of a fused region's ops and its shard's size, as its signature holds only a hash."""
    numbers: dict[str, int] = {}

    def numbered(names: Sequence[str]) -> list[int]:
        return [numbers.setdefault(name, len(numbers)) for name in names]

    instructions = [
        [node.instance.call.signature, numbered(node.inputs), numbered(node.outputs)]
        for node in map(eager.__getitem__, region.node.replaces)
    ]
    outputs = numbered(region.node.outputs)
    return json.dumps({"steps": instructions, "outputs": outputs, "units": region.instance.units})


def job_of(row: Measurement, registry: Registry) -> Job | None:
    """The job that gave the row. None if it was imported, or only its own spec can load it."""
    if row.key.impl not in ("eager", "triton", "compile"):
        return None
    try:
        instances = (
            _regions(row.recipe, registry)
            if row.recipe
            else [_instance(row.key.signature, registry)]
        )
    except (OpError, ValueError, TypeError, LookupError, AttributeError):
        return None
    backward = row.key.direction == "backward"
    jobs = (Job(instance, backward, row.key.impl, recipe=row.recipe) for instance in instances)
    return next((job for job in jobs if job.key == row.key), None)


def _instance(signature: str, registry: Registry) -> Instance:
    name, args, kwargs = json.loads(signature)
    return infer(Call(registry.op(name), _decode(args), {k: _decode(v) for k, v in kwargs.items()}))


def _regions(recipe: str, registry: Registry) -> list[Instance]:
    """Fuse the ops again, in a graph where something reads each of the region's outputs."""
    data, nodes, types = json.loads(recipe), list[Node](), dict[str, TensorType]()

    def add(instance: Instance, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        read, made = (tuple(map(str, names)) for names in (inputs, outputs))
        nodes.append(Node(f"n{len(nodes)}", instance.call.op.name, instance, read, made))
        types.update(zip(read + made, instance.tensors, strict=True))

    for signature, inputs, outputs in data["steps"]:
        add(_instance(signature, registry), inputs, outputs)
    for name in map(str, data["outputs"]):
        add(infer(Call(builtin().op("torch.sum"), (types[name],), {})), [name], [f"sum of {name}"])
    given = types.keys() - {name for node in nodes for name in node.outputs}
    graph = Graph(tuple(Input(name, types[name], "data") for name in given), tuple(nodes), types)
    return [node.instance.resized(data["units"]) for node in fuse(graph).nodes if node.replaces]


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "slice" in value:
        return slice(*value["slice"])
    if "shape" in value:
        shape, strides = _decode(value["shape"]), _decode(value.get("strides"))
        return TensorType(shape, torch_dtype(value["dtype"]), strides, value.get("grad", False))
    constant = getattr(torch, value["constant"].removeprefix("torch."), ...)
    return constant if isinstance(constant, torch.dtype | torch.memory_format) else ...
