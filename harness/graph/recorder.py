"""Record ATen calls, one after another, as the nodes of a graph."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness.errors import OpError
from harness.graph.arguments import Ref, make_call
from harness.graph.aten import Spelling, given_arguments, name_of, spellings
from harness.graph.aten_ops import UNKNOWN
from harness.graph.batch_ops import BATCH_EXPAND, BATCH_FULL, BATCH_INDEX
from harness.graph.graph import Graph, Input, Node
from harness.graph.memory import Memory
from harness.graph.trials import with_tried_rule
from harness.ops.call import map_leaves
from harness.ops.infer import infer
from harness.ops.instance import Instance
from harness.ops.registry import Op, Registry

_CASTS = ("to", "_to_copy", "type_as")
_FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}
_RESHAPES = ("unsqueeze", "view", "reshape", "slice")


@dataclass(frozen=True)
class CallModes:
    """The grad and autocast modes that a call runs under."""

    grad: bool = True
    autocast: torch.dtype | None = None


class Recorder:
    """Turns ATen calls into nodes, and tracks their types and aliases."""

    def __init__(self, registry: Registry, inputs: Iterable[Input]) -> None:
        self.registry, self.inputs = registry, tuple(inputs)
        self.types = {tensor.name: tensor.type for tensor in self.inputs}
        self.nodes: list[Node] = []
        self.path = ""  # of the module whose calls these are
        self._counts: Counter[str] = Counter()
        self._viewed: dict[str, str] = {}  # for a view, the tensor that it was taken of
        self._aranges: set[str] = set()  # tensors that hold 0, 1, 2, ... in some shape
        self._batch: Ref | None = None
        data = [tensor for tensor in self.inputs if tensor.usage == "data" and tensor.type.ndim]
        if data and (size := data[0].type.shape[0]) > 1:
            first = Ref(data[0].name, data[0].type)
            self._batch = self._add(BATCH_FULL, first, (size,), False, torch.bool)

    def call(self, target: Any, args: Any, kwargs: Any, modes: CallModes, shapes: Any) -> Any:
        """Record a call, and return its result as `Ref`s. `shapes` are its outputs' in export."""
        name, given = name_of(target), given_arguments(target, args, kwargs)
        given = map_leaves(given, Ref, lambda ref: Ref(ref.name, self.types[ref.name]))
        source = given.get("input")
        if not modes.grad:
            given = map_leaves(given, Ref, self._detached)
        result = self._shortcut(name, given) or self._mapped(target, given, modes, shapes)
        if not isinstance(result, Ref):
            return result
        counts = name == "arange" and given.keys() <= {"end", "dtype"}
        is_whole = name in _RESHAPES and source and source.type.numel == result.type.numel
        if counts or (is_whole and source and source.name in self._aranges):
            self._aranges.add(result.name)
        # A weight that is overwritten under no_grad goes on being trained.
        return source if source and not modes.grad and target._schema.is_mutable else result

    def call_op(self, op: Op, args: Any, kwargs: Any, modes: CallModes) -> tuple[Ref, ...]:
        """Record a call of one of the registry's ops."""
        arguments = map_leaves((args, kwargs), Ref, lambda ref: Ref(ref.name, self.types[ref.name]))
        args, kwargs = arguments if modes.grad else map_leaves(arguments, Ref, self._detached)
        call, refs = make_call(*self._autocast((op, args, kwargs), modes.autocast))
        return self._record(infer(call), refs)

    def graph(self, results: Sequence[str]) -> Graph:
        """The flat graph of the nodes that `results` need, and of those that overwrite an input."""
        inputs = (tensor.name for tensor in self.inputs)
        if not (nodes := Memory(self.nodes).needed(self.nodes, (*results, *inputs))):
            raise OpError(
                "forward returns no tensor that it computes.", "Return the loss or outputs."
            )
        return Graph(self.inputs, tuple(nodes), self.types, results=tuple(results))

    def _shortcut(self, name: str, given: dict[str, Any]) -> Ref | None:
        """Handle calls that do nothing, and those into which export wrote the batch size."""
        source: Any = given.get("input")
        if name == "alias" or (name == "detach" and not source.type.requires_grad):
            return source
        if name in _CASTS:
            dtype = given["other"].type.dtype if "other" in given else given.get("dtype")
            settings = {key: given[key] for key in ("copy", "memory_format") if key in given}
            cast = self._cast(source, dtype or source.type.dtype, **settings)
            copies = name == "_to_copy" and cast is source
            return self._add(self.registry.op("torch.clone"), cast) if copies else cast
        if name in ("expand", "expand_as"):
            size = given["other"].type.shape if "other" in given else given["size"]
            return self._expanded(source, size)
        if name == "repeat" and set(given["repeats"][1:]) <= {1}:
            shape = (1,) * (len(given["repeats"]) - source.type.ndim) + source.type.shape
            if shape[:1] == (1,) and self._leads_with_batch(given["repeats"]):
                spread = self._expanded(source, (given["repeats"][0], *shape[1:]))
                return self._add(self.registry.op("Tensor.contiguous"), spread)
        if name in ("rand", "randn") and self._leads_with_batch(given["size"]):
            dtype = given.get("dtype", torch.float32)
            blank = self._add(BATCH_FULL, self._batch, given["size"], 0, dtype)
            return self._add(self.registry.op(f"torch.{name}_like"), blank)
        if (fill := name.removeprefix("new_")) in _FILLS:
            size, value = given["size"], given.get("fill_value", _FILLS[fill])
            plain = torch.tensor(value).dtype if fill == "full" else torch.float32
            dtype = given.get("dtype", source.type.dtype if source else plain)
            if self._leads_with_batch(size):
                return self._add(BATCH_FULL, self._batch, size, value, dtype)
            if source:
                op = self.registry.op("torch.full")
                return self._add(op, size=size, fill_value=value, dtype=dtype)
        if name == "index" and len(given["indices"]) > 1 and all(given["indices"]):
            rows, *rest = given["indices"]
            whole = rows.type.shape[:1] == source.type.shape[:1] == (rows.type.numel,)
            leads = all(index.type.ndim <= rows.type.ndim for index in rest)
            if rows.name in self._aranges and whole and leads and rows.type.numel > 1:
                return self._add(BATCH_INDEX, source, tuple(rest), rows.type.ndim)
        return None

    def _mapped(self, target: Any, given: dict[str, Any], modes: CallModes, shapes: Any) -> Any:
        """Record the first translation of the call that gives the shapes that export found."""
        refusal = OpError(f"{target} gives other shapes here than it did in export.")
        for op, args, kwargs in spellings(self.registry, target, given):
            spelling = self._autocast((op, args, kwargs), modes.autocast)
            try:
                call, refs = make_call(*spelling)
                instance = infer(call)
            except OpError as error:
                refusal = error
                continue
            if shapes in (None, [output.shape for output in instance.outputs]):
                has_rule = op.category != UNKNOWN
                outputs = self._record(instance if has_rule else with_tried_rule(instance), refs)
                returns = target._schema.returns
                return (
                    outputs[0]
                    if [str(returned.type) for returned in returns] == ["Tensor"]
                    else outputs
                )
        raise refusal

    def _autocast(self, spelling: Spelling, dtype: torch.dtype | None) -> Spelling:
        """Insert autocast's casts: export records the region, but not the casts in it."""
        op, args, kwargs = spelling
        lowered = dict.fromkeys(("linear", "conv", "attention"), dtype)
        if not dtype or not (chosen := (lowered | {"loss": torch.float32}).get(op.category)):
            return spelling

        def cast(ref: Ref) -> Ref:
            eligible = ref.type.dtype in (torch.float32, torch.bfloat16, torch.float16)
            return self._cast(ref, chosen) if eligible else ref

        return op, map_leaves(args, Ref, cast), map_leaves(kwargs, Ref, cast)

    def _leads_with_batch(self, size: tuple[int, ...]) -> bool:
        return self._batch is not None and size[:1] == self._batch.type.shape

    def _expanded(self, source: Ref, size: tuple[int, ...]) -> Ref:
        spreads = len(size) > source.type.ndim or source.type.shape[:1] == (1,)
        if spreads and self._leads_with_batch(size):
            return self._add(BATCH_EXPAND, source, self._batch, size)
        return self._add(self.registry.op("Tensor.expand"), source, size)

    def _cast(self, source: Ref, dtype: torch.dtype, **settings: Any) -> Ref:
        if dtype == source.type.dtype and not settings:
            return source
        return self._add(self.registry.op("Tensor.to"), source, dtype, **settings)

    def _detached(self, ref: Ref) -> Ref:
        return self._add(self.registry.op("torch.detach"), ref) if ref.type.requires_grad else ref

    def _add(self, op: Op, *args: Any, **kwargs: Any) -> Ref:
        call, refs = make_call(op, args, kwargs)
        return self._record(infer(call), refs)[0]

    def _record(self, instance: Instance, refs: list[Ref]) -> tuple[Ref, ...]:
        call, count = instance.call, len(instance.outputs)
        name = self._name(call.op.name)
        outputs = (name,) if count == 1 else tuple(f"{name}.{index}" for index in range(count))
        inputs = tuple(ref.name for ref in refs)
        self.types |= zip(outputs, instance.outputs, strict=True)
        for output, alias in zip(outputs, instance.aliases, strict=True):
            if alias is not None:
                self._viewed[output] = inputs[alias]
        if call.in_place and instance.has_backward and not call.operands[0].requires_grad:
            for base in self._bases(inputs[0]):  # from now on, all of it has a gradient
                self.types[base] = replace(self.types[base], requires_grad=True)
        self.nodes.append(Node(name, call.op.name, instance, inputs, outputs))
        return tuple(Ref(output, self.types[output]) for output in outputs)

    def _name(self, op: str) -> str:
        """A new node's name: the module's path and the op, numbered from its second call there."""
        word = op.removeprefix("torch.").split(".")[:2][-1]  # without namespace and overload
        stem = f"{self.path}.{word}".removeprefix(".")
        while True:
            count = self._counts[stem]
            self._counts[stem] += 1
            if (name := f"{stem}#{count + 1}" if count else stem) not in self.types:
                return name

    def _bases(self, name: str) -> Iterator[str]:
        yield name
        while name in self._viewed:
            yield (name := self._viewed[name])
