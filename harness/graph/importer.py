"""Convert a `module`, or a `torch.export` program, to the ops that a spec would write."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from harness.errors import InputError, OpError
from harness.graph.arguments import Ref, torch_dtype
from harness.graph.builder import declared_input
from harness.graph.capture.tracer import Tracer
from harness.graph.exporting import (
    DATA_DEPENDENT,
    WRAPPED,
    export_module,
    from_module,
    load_program,
    quiet,
    wrapped,
)
from harness.graph.graph import Graph, Input, batch_of
from harness.graph.multi_head import plain_attention
from harness.graph.recorder import CallModes, Recorder
from harness.ops.call import TensorType, leaves, map_leaves
from harness.ops.registry import Registry
from harness.spec.code import loader
from harness.spec.fields import MAX_OPS
from harness.spec.schema import ModelSpec, Spec


def import_model(spec: Spec, model: ModelSpec, registry: Registry) -> Graph:
    """The flat graph of the spec's `module` or `exported` program."""
    declared = list(_declared(spec, model))
    types = {tensor.name: tensor.type for tensor in declared}

    def read(module: torch.nn.Module, device: str) -> Graph:
        transformers = sys.modules.get("transformers.modeling_utils")
        kinds = transformers.PreTrainedModel if transformers else ()
        failure = None
        if device == "meta" and any(isinstance(child, kinds) for child in module.modules()):
            try:
                return _traced(spec, module, declared, registry)
            except InputError:
                raise
            except Exception as error:  # export may still follow it, or say better why not
                failure = error if isinstance(error, OpError) else None
        try:
            return _convert(export_module(spec, module, types, device), declared, registry)
        except (InputError, OpError) as error:
            raise failure or error from None

    try:
        if not model.module:
            return _convert(load_program(spec, model.exported or ""), declared, registry)
        registry = replace(registry, define_custom_ops=loader(spec, model.module))
        return from_module(spec, model.module, read)
    except OpError as error:
        key = "model", "module" if model.module else "exported"
        raise spec.error(key, error.cause, error.remedy) from None


def _traced(
    spec: Spec, module: torch.nn.Module, declared: list[Input], registry: Registry
) -> Graph:
    """A module that holds a transformers model is taken at that library's seams."""
    from harness.graph.capture.seams import seams

    wrapper = wrapped(spec, module, [tensor.name for tensor in declared])
    tracer = Tracer(module, registry, batch_of(declared))
    with quiet(), seams(tracer), plain_attention(module):
        return tracer.trace(declared, lambda tensors: wrapper(*tensors))


def _declared(spec: Spec, model: ModelSpec) -> Iterator[Input]:
    dtype = torch_dtype(spec.train.dtype)
    for name, tensor in model.inputs.items():
        declared, problems = declared_input(name, tensor, dtype, None, ("inputs", name))
        for key, cause, remedy in problems:
            raise spec.error(("model", *key), cause, remedy)
        yield declared


def _convert(program: ExportedProgram, declared: list[Input], registry: Registry) -> Graph:
    parts = [x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule)]
    if sum(node.op == "call_function" for x in parts for node in x.graph.nodes) > MAX_OPS:
        raise OpError(f"it has over {MAX_OPS:,} ops.", "Import fewer layers, or use a family.")
    values = list(_arguments(program, declared))
    recorder = Recorder(registry, dict.fromkeys(leaves(values, Input)))
    refs = map_leaves(values, Input, lambda tensor: Ref(tensor.name, tensor.type))
    result = _interpret(program.graph_module, refs, recorder, CallModes())
    for failure in leaves(result, OpError):
        raise failure
    return recorder.graph([ref.name for ref in leaves(result, Ref)])


def _arguments(program: ExportedProgram, declared: list[Input]) -> Iterator[Any]:
    """An `Input` or a constant for each of the program's arguments."""
    placeholders = program.graph.find_nodes(op="placeholder")
    entries = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    weights, remaining = (
        _weights(program, entries, {tensor.name for tensor in declared}),
        iter(declared),
    )
    for node, entry in entries.items():
        value = node.meta.get("val", getattr(entry.arg, "value", None))
        if node in weights:
            yield weights[node]
        elif isinstance(value, torch.Tensor):
            tensor_type = TensorType(_sizes(value), value.dtype, None, value.requires_grad)
            yield next(remaining, None) or Input(node.name, tensor_type, "data")
        else:
            yield int(value) if isinstance(value, torch.SymInt) else value


def _weights(program: ExportedProgram, entries: dict[Any, Any], data: set[str]) -> dict[Any, Input]:
    """Parameters, buffers and constants, by placeholder. Tied ones share an `Input`.

    Export lists a tied weight under each of its names and reads it under one. Shared memory alone
    proves nothing: in a file, all meta tensors have the same.
    """
    stored = program.state_dict | program.constants
    weights, owners = {}, dict[object, Input]()
    for node, entry in sorted(entries.items(), key=lambda pair: not pair[0].users):
        if isinstance(tensor := stored.get(entry.target), torch.Tensor):
            usage: Any = "parameter" if entry.kind == InputKind.PARAMETER else "buffer"
            tensor_type = TensorType.of(tensor if usage == "parameter" else tensor.detach())
            name = _unwrapped(entry.target)
            weight = Input(f"self.{name}" if name in data else name, tensor_type, usage)
            memory = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor_type
            owner = owners.setdefault(memory, weight)
            weights[node] = weight if node.users else owner
    return weights


def _interpret(module: Any, arguments: Sequence[Any], recorder: Recorder, modes: CallModes) -> Any:
    """Record an FX graph's calls.

    A failed call's value is its error, raised only if it is needed.
    """
    values: dict[torch.fx.Node, Any] = {}
    remaining = iter(arguments)
    for node in module.graph.nodes:
        args, kwargs = map_leaves((node.args, dict(node.kwargs)), torch.fx.Node, values.__getitem__)
        if node.op == "output":
            return args[0]
        if node.op == "placeholder":
            values[node] = next(remaining)
        elif node.op == "get_attr":
            values[node] = getattr(module, node.target)
        else:
            stack = list((node.meta.get("nn_module_stack") or {}).values())
            recorder.path = _unwrapped(stack[-1][0]) if stack else ""
            try:
                values[node] = _evaluate(node, args, kwargs, recorder, modes)
            except OpError as error:
                if hasattr(node.target, "_schema") and node.target._schema.is_mutable:
                    raise
                values[node] = error


def _evaluate(node: Any, args: Any, kwargs: Any, recorder: Recorder, modes: CallModes) -> Any:
    name, schema = node.target.__name__, getattr(node.target, "_schema", None)
    if name == "wrap_with_set_grad_enabled":
        return _interpret(args[1], args[2:], recorder, replace(modes, grad=args[0]))
    if name == "wrap_with_autocast":
        dtype = (args[1] or torch.get_autocast_dtype(args[0])) if args[2] else None
        return _interpret(args[4], args[5:], recorder, replace(modes, autocast=dtype))
    if name == "getitem" and isinstance(args[0], tuple):
        return args[0][args[1]]
    if schema and not schema.returns and not schema.is_mutable:  # an assertion
        return None
    for failure in leaves((args, kwargs), OpError):
        raise failure
    if not schema and not any(leaves((args, kwargs), Ref)):  # arithmetic on sizes
        return node.target(*args, **kwargs)
    place = f"{node.target} in {recorder.path or 'forward'}"
    if not schema:
        raise OpError(f"{place} holds a graph of its own.", "Write it with plain tensor ops.")
    value = node.meta.get("val")
    try:
        if name.startswith("sym_") and isinstance(value, torch.SymInt | int):
            return int(value)
        shapes = [_sizes(tensor) for tensor in leaves(value, torch.Tensor)]
    except RuntimeError:  # a size that has no example value
        shapes = []
    if not shapes and value is not None:
        raise OpError(f"{place} makes a size or a number from a tensor's values.", DATA_DEPENDENT)
    try:
        return recorder.call(node.target, args, kwargs, modes, shapes or None)
    except OpError as error:
        remedy = "Replace it: an op has to run on meta tensors, and on random values."
        raise OpError(f"cannot import {place}: {error.cause}", remedy) from None


def _sizes(tensor: torch.Tensor) -> tuple[int, ...]:
    """The tensor's shape, with each dynamic size at its example value."""
    return tuple(int(size) for size in tensor.shape)


def _unwrapped(path: str) -> str:
    return path.removeprefix(WRAPPED).removeprefix(".")
