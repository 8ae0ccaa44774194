"""Assemble a graph from written ops, in whatever order they were written."""

import heapq
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

import torch

from harness.errors import OpError, suggest
from harness.graph.arguments import (
    Ref,
    constant,
    construct,
    keywords,
    make_call,
    may_name_tensor,
    positional,
    torch_dtype,
)
from harness.graph.graph import Block, Graph, Input, Node
from harness.graph.overwriting import Overwrites
from harness.ops.call import TensorType, leaves
from harness.ops.infer import infer
from harness.ops.registry import Module, Registry
from harness.spec.schema import BlockSpec, GraphSpec, InputSpec, OpSpec
from harness.spec.source import Key, Problem

Scope = MutableMapping[str, Any]  # what each written name stands for: tensors or a constant
Entries = list[tuple[Key, OpSpec | BlockSpec]]


def assemble(
    written: GraphSpec, registry: Registry, dtype: torch.dtype
) -> tuple[Graph, list[Problem]]:
    """The graph, and all its problems. The problems' keys are relative to `[model]`."""
    builder = _Builder(registry, dtype)
    scope: Scope = {}
    for name, tensor in written.inputs.items():
        scope[name] = builder.declare(name, tensor, None, ("inputs", name))
    entries: Entries = [(("blocks", index), block) for index, block in enumerate(written.blocks)]
    entries += [(("ops", index), op) for index, op in enumerate(written.ops)]
    builder.add_all(entries, scope, None)
    graph = Graph(tuple(builder.inputs), tuple(builder.nodes), builder.types)
    return replace(graph, warnings=tuple(builder.overwrites.warnings[:10])), builder.problems


class _UpstreamError(Exception):
    """An input comes from an op whose problem is already reported."""


@dataclass(frozen=True)
class _Failed:
    """Stands in a scope for an op whose problem is already reported."""


def declared_input(
    name: str, tensor: InputSpec, dtype: torch.dtype, block: Block | None, key: Key
) -> tuple[Input, list[Problem]]:
    """The input, and its problems. `dtype` is the default for an input that names none."""
    dtype, problems = torch_dtype(tensor.dtype) if tensor.dtype else dtype, []
    trained = dtype.is_floating_point and tensor.requires_grad is not False
    if tensor.requires_grad and not trained:
        cause = "only floating-point tensors have gradients."
        problems.append(Problem((*key, "requires_grad"), cause, "Remove it."))
    tensor_type = TensorType(tuple(tensor.shape), dtype, None, trained)
    usage: Any = "parameter" if tensor.parameter or block else "data"
    return Input(name, tensor_type, usage, tensor.shard, block, (*key, "shard")), problems


class _Builder:
    def __init__(self, registry: Registry, dtype: torch.dtype) -> None:
        self.registry, self.dtype = registry, dtype
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.types: dict[str, TensorType] = {}
        self.problems: list[Problem] = []
        self.weights: set[str] = set()
        self.overwrites = Overwrites()
        self.borrowed: set[str] = set()  # blocks' outputs, whose names another block may reuse

    def declare(self, name: str, tensor: InputSpec, block: Block | None, key: Key) -> Ref:
        declared, problems = declared_input(name, tensor, self.dtype, block, key)
        self.problems += problems
        self.inputs.append(declared)
        if declared.usage == "parameter":
            self.weights.add(name)
        return self._define(name, declared.type)

    def add_all(self, entries: Entries, scope: Scope, block: Block | None) -> None:
        """Add ops and blocks in dependency order, and record a problem for each that fails."""
        unique: dict[str, tuple[Key, OpSpec | BlockSpec]] = {}
        for key, entry in entries:
            if entry.name in unique or (entry.name in scope and entry.name not in self.borrowed):
                cause = f"duplicate name {entry.name!r}."
                self.problems.append(Problem((*key, "name"), cause, "Give each its own name."))
            else:
                unique[entry.name] = key, entry
        get = partial(self._get, scope=scope, pending=unique)
        for name in self._in_order(unique, scope):
            key, entry = unique[name]
            try:
                if isinstance(entry, BlockSpec):
                    self._add_block(entry, key, scope, get)
                else:
                    self._add_op(entry, key, scope, block, get)
            except (_UpstreamError, OpError) as error:
                scope[name] = _Failed()
                if isinstance(entry, BlockSpec):
                    scope.setdefault(entry.output, _Failed())
                if isinstance(error, OpError):
                    self.problems.append(Problem(key, f"{name!r}: {error.cause}", error.remedy))
        for name in unique:  # those in a cycle
            scope.setdefault(name, _Failed())

    def _in_order(
        self, entries: Mapping[str, tuple[Key, OpSpec | BlockSpec]], known: Scope
    ) -> Iterator[str]:
        """The entries' names, each after those that it reads, and otherwise in written order."""
        # Outside a block, its output goes by the block's name or by its own.
        owners = {b.output: name for name, (_, b) in entries.items() if isinstance(b, BlockSpec)}
        owners |= {name: name for name in entries}
        sorter: TopologicalSorter[str] = TopologicalSorter()
        for name, (_, entry) in entries.items():
            read = (
                owners.get(text, owners.get(text.rpartition(".")[0]))
                for text in _reads(entry)
                if text in owners or text not in known
            )
            sorter.add(name, *filter(None, read))
        try:
            sorter.prepare()
        except CycleError as error:
            cycle = error.args[1]
            shown = " -> ".join(cycle if len(cycle) < 12 else [*cycle[:9], "...", cycle[-1]])
            remedy = "An op cannot depend on its own result; to repeat ops, use a block."
            self.problems.append(Problem(entries[cycle[0]][0], f"a cycle: {shown}.", remedy))
        position = {name: index for index, name in enumerate(entries)}
        ready: list[tuple[int, str]] = []
        while sorter.is_active():
            for name in sorter.get_ready():
                heapq.heappush(ready, (position[name], name))
            yield (name := heapq.heappop(ready)[1])
            sorter.done(name)

    def _get(self, name: str, scope: Scope, pending: Mapping[str, Any]) -> Any:
        value = scope.get(name, scope.get(name.rpartition(".")[0]))
        if isinstance(value, _Failed):
            raise _UpstreamError
        if name in scope:
            return value
        # Each suggestion reads every name, so only the first few problems get one.
        remedy = suggest(name, [*scope, *pending] if len(self.problems) < 3 else [])
        raise OpError(f"unknown tensor {name!r}.", remedy)

    def _define(self, name: str, tensor_type: TensorType) -> Ref:
        if name in self.types:
            raise OpError(f"duplicate name {name!r}.", "Give each its own name.")
        self.types[name] = tensor_type
        return Ref(name, tensor_type)

    def _add_op(
        self, op: OpSpec, key: Key, scope: Scope, block: Block | None, get: Callable[[str], Any]
    ) -> None:
        name = f"{block.name}.{op.name}" if block else op.name
        entry, args = self.registry.find(op.op), positional(op.inputs, get)
        if (folded := constant(entry.name, args, op.args)) is not None:
            scope[op.name] = folded
            return
        weights = {}
        if isinstance(entry, Module):
            kwargs = construct(entry, op.args, args, self.dtype)
            weights = {k: v for k, v in kwargs.items() if isinstance(v, torch.Tensor)}
        else:
            kwargs = keywords(entry, op.args, lambda text: get(text) if text in scope else None)
        for unknown in op.shard.keys() - weights.keys():
            remedy = suggest(unknown, weights) if weights else "Shard its inputs instead."
            raise OpError(f"{entry.name} has no parameter {unknown!r} to shard.", remedy)
        for part, weight in weights.items():
            ref = self._define(f"{name}.{part}", TensorType.of(weight))
            kwargs[part] = scope[f"{op.name}.{part}"] = ref
            usage: Any = "parameter" if weight.requires_grad else "buffer"
            self.weights.add(ref.name)
            shard = op.shard.get(part, {})
            self.inputs.append(
                Input(ref.name, ref.type, usage, shard, block, (*key, "shard", part))
            )

        function = entry.op if isinstance(entry, Module) else entry
        if args and isinstance(args[0], tuple) and function.params[:1] not in ((), ("tensors",)):
            remedy = "Name one tensor; one of an op's several outputs is NAME.0, NAME.1, ..."
            raise OpError(f"{entry.name} is given several tensors as its first input.", remedy)
        call, refs = make_call(function, args, kwargs)
        instance = infer(call)
        several = len(instance.outputs) > 1
        outputs = tuple(
            self._define(f"{name}.{index}" if several else name, output_type)
            for index, output_type in enumerate(instance.outputs)
        )
        result = (outputs if several else outputs[0]) if outputs else instance.constant
        scope[op.name] = tuple(result) if isinstance(result, tuple) else result
        for index, value in enumerate(outputs or leaves(result, int)):
            scope[f"{op.name}.{index}"] = value
        inputs, output_names = (tuple(ref.name for ref in tensors) for tensors in (refs, outputs))
        node = Node(name, entry.name, instance, inputs, output_names, block, declared_role=op.role)
        self.overwrites.add(node, self.weights)
        self.nodes.append(node)
        if call.in_place and isinstance(op.inputs[0], str):  # later readers see what it wrote
            scope[op.inputs[0]] = outputs[0]

    def _add_block(
        self, written: BlockSpec, key: Key, outer: Scope, get: Callable[[str], Any]
    ) -> None:
        first = _one_tensor(get(written.input), written.input)
        prefix = f"{written.name}."
        block = Block(written.name, written.count, first.name, "", written.shard, (*key, "shard"))
        # Later repeats pass a gradient back even if the first need not.
        carry_type = replace(first.type, requires_grad=first.type.dtype.is_floating_point)
        scope: Scope = ChainMap({written.input: self._define(block.carry, carry_type)}, outer)
        for name, tensor in written.parameters.items():
            scope[name] = self.declare(prefix + name, tensor, block, (*key, "parameters", name))
        self.add_all([((*key, "ops", i), op) for i, op in enumerate(written.ops)], scope, block)
        last = _one_tensor(self._get(written.output, scope, {}), written.output)
        if not last.name.startswith(prefix):
            raise OpError(f"its output {written.output!r} is outside it.", "Name one of its ops.")
        repeatable = (last.type.shape, last.type.dtype) == (carry_type.shape, carry_type.dtype)
        if written.count > 1 and not repeatable:
            raise OpError(
                f"it takes {carry_type} but gives {last.type}, so it cannot repeat.",
                "Make its output the shape and dtype of its input.",
            )
        object.__setattr__(block, "output", last.name)  # its nodes hold it already
        outer[written.name] = self._define(written.name, last.type)
        if written.output not in outer or written.output in self.borrowed:
            self.borrowed.add(written.output)
            outer[written.output] = outer[written.name]


def _one_tensor(value: Any, name: str) -> Ref:
    if not isinstance(value, Ref):
        raise OpError(f"{name!r} is not one tensor.", f"Name one output, as in '{name}.0'.")
    return value


def _reads(entry: OpSpec | BlockSpec) -> Iterator[str]:
    """The names that an op or a block may read from outside itself."""
    if isinstance(entry, OpSpec):
        named = [value for key, value in entry.args.items() if may_name_tensor(key)]
        yield from leaves((entry.inputs, named), str)
        return
    local_names = {op.name for op in entry.ops} | set(entry.parameters)
    yield entry.input
    for op in entry.ops:
        yield from (
            text for text in _reads(op) if not {text, text.rpartition(".")[0]} & local_names
        )
