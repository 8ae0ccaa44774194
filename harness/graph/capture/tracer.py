"""Record a module's calls as it runs on meta tensors, and make a flat graph of them.

Unlike `torch.export`, this lets `seams.py` put one op in place of a part of the model, and a
repeated call costs almost nothing. Calls are first only noted. Those that the result needs then go
to the `Recorder`, which has to run torch with autograd on.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from harness.errors import OpError
from harness.graph.arguments import Ref
from harness.graph.capture.weights import Relaid
from harness.graph.exporting import DATA_DEPENDENT
from harness.graph.graph import Graph, Input
from harness.graph.recorder import CallModes, Recorder
from harness.ops.call import TensorType, leaves, map_leaves
from harness.ops.registry import Op, Registry
from harness.spec.fields import MAX_OPS

aten = torch.ops.aten
_READS_VALUES = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
_SIZED_BY_VALUES = ("nonzero", "nonzero_numpy", "masked_select", "_unique2", "argwhere", "bincount")
_CPU = torch.device("cpu")
_LARGEST_LITERAL = 2**16  # values


@dataclass(frozen=True)
class _Slot:
    """One value of a tensor. Writing over the tensor gives it a new one."""

    number: int
    storage: int


class _Event(NamedTuple):
    target: Any  # an ATen op, or one of the registry's
    args: Any
    kwargs: Any
    outputs: list[_Slot]
    shapes: list[tuple[int, ...]]
    modes: CallModes
    path: str


def _literal(values: Any, dtype: torch.dtype, device: Any = None) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


LITERAL = Op("torch.tensor", _literal, "elementwise", "whole", ("data", "dtype"), factory=True)


class Tracer(TorchDispatchMode):
    def __init__(self, module: torch.nn.Module, registry: Registry, batch: int) -> None:
        super().__init__()
        self.module, self.registry, self.batch = module, registry, batch
        self.warnings: dict[str, None] = {}
        self._events: list[_Event] = []
        self._slots: dict[int, _Slot] = {}  # by the tensor's id
        self._alive: list[Tensor] = []  # so that no id or storage is used twice
        self._inputs: dict[_Slot, Input] = {}
        self._relaid: dict[str, Tensor] = {}
        self._replaced: set[_Slot] = set()
        self._results: dict[str, list[TensorType] | TensorType] = {}
        self._paths: dict[int, list[str]] = defaultdict(list)  # several, of a shared module
        for path, child in module.named_modules(remove_duplicate=False):
            self._paths[id(child)].append(path)
        self._stack = [""]
        self._is_paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def trace(self, data: list[Input], run: Callable[[list[Tensor]], Any]) -> Graph:
        """The graph of what `run` does with meta tensors for `data`. Raises what `run` raises."""
        tensors = [self._declare(tensor.type.on_meta(), tensor) for tensor in data]
        self._declare_weights({tensor.name for tensor in data})
        with self._running():
            result = run(tensors)
        fields = vars(result) if is_dataclass(result) else result
        results = [self._slot(tensor) for tensor in leaves(fields, Tensor)]
        return self._graph(results)

    def call(self, op: Op | str, *args: Any, **kwargs: Any) -> Any:
        """Note one call of an op of the registry, whatever torch's own ops it is made of."""
        op = self.registry.op(op) if isinstance(op, str) else op
        kwargs = {key: value for key, value in kwargs.items() if value is not None}
        with self.paused():
            result = self._result(op.name, op.function, args, kwargs)
            self._note(op, args, kwargs, result)
        return result

    def data(self, graph_input: Input) -> Tensor:
        """One more input, whose shape was not known before the model ran."""
        with self.paused():
            return self._declare(graph_input.type.on_meta(), graph_input)

    def relaid(
        self, owner: torch.nn.Module, name: str, formula: Relaid, shape: Any = None
    ) -> Tensor:
        """A weight that the graph holds in place of one of `owner`'s parameters."""
        name = f"{self._paths[id(owner)][0]}.{name}".removeprefix(".")
        if name not in self._relaid:
            source = getattr(owner, formula.source)
            with self.paused():
                shape = shape or formula.arranged(source).shape
                weight_type = TensorType(tuple(shape), source.dtype, None, source.requires_grad)
                weight = Input(name, weight_type, "parameter", formula=formula)
                self._relaid[name] = self._declare(weight_type.on_meta(), weight)
                self._replaced.add(self._slot(source))
        return self._relaid[name]

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._is_paused:
            return func(*args, **kwargs)
        if name in _READS_VALUES:
            return func(*map_leaves(args, Tensor, partial(self._value, name)), **kwargs)
        masks = name == "index" and any(i.dtype == torch.bool for i in leaves(args[1], Tensor))
        if name in _SIZED_BY_VALUES or masks or func is aten.where.default:
            raise self._depends_on_values(name)
        if name in ("to", "_to_copy") and args[0].is_meta and _CPU in (*args[1:], *kwargs.values()):
            return self._value("to", args[0])
        if name == "embedding":  # a padding row changes no cost, but would keep the table whole
            args = args[:2]
        run = partial(func, *args, **kwargs)
        result = run() if func._schema.is_mutable else self._result(str(func), func, args, kwargs)
        self._note(func, args, kwargs, result)
        return result

    def _result(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """The call's result. Meta kernels are slow, so each distinct call runs once."""
        key = repr((name, map_leaves((args, kwargs), Tensor, _described)))
        if (known := self._results.get(key)) is not None:
            return map_leaves(known, TensorType, TensorType.on_meta)
        result = function(*args, **kwargs)
        made, given = (
            list(leaves(result, Tensor)),
            set(map(_storage, leaves((args, kwargs), Tensor))),
        )
        if made and all(tensor.is_meta and _storage(tensor) not in given for tensor in made):
            self._results[key] = map_leaves(result, Tensor, lambda t: TensorType.of(t.detach()))
        return result

    def _note(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        if len(self._events) > MAX_OPS:
            busiest = Counter(event.path for event in self._events).most_common(1)[0][0]
            cause = f"it has over {MAX_OPS:,} ops, the most of them in {busiest or 'forward'}."
            raise OpError(cause, "Import fewer layers, or write a loop over tokens as one op.")
        tensors = list(leaves(result, Tensor))
        if tensors or (getattr(target, "_schema", None) and target._schema.is_mutable):
            args, kwargs = map_leaves((args, kwargs), Tensor, self._slot)
            # Inside an autograd.Function both modes are off, and its result has a gradient.
            grad = torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
            autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
            outputs, shapes = list(map(self._new_slot, tensors)), [tuple(t.shape) for t in tensors]
            modes = CallModes(grad, autocast)
            self._events.append(
                _Event(target, args, kwargs, outputs, shapes, modes, self._stack[-1])
            )

    def _new_slot(self, tensor: Tensor) -> _Slot:
        self._alive.append(tensor)
        self._slots[id(tensor)] = slot = _Slot(len(self._alive), _storage(tensor))
        return slot

    def _slot(self, tensor: Tensor) -> _Slot:
        """The tensor's slot. One that no op has made is a literal, or else a buffer."""
        if id(tensor) in self._slots:
            return self._slots[id(tensor)]
        if not tensor.is_meta and 0 < tensor.numel() <= _LARGEST_LITERAL:
            with self.paused():
                self._note(LITERAL, (tensor.tolist(), tensor.dtype), {}, tensor)
        else:
            name = f"{self._stack[-1]}.tensor#{len(self._inputs)}".removeprefix(".")
            self._declare(
                tensor, Input(name, replace(TensorType.of(tensor), requires_grad=False), "buffer")
            )
        return self._slots[id(tensor)]

    def _declare(self, tensor: Tensor, graph_input: Input) -> Tensor:
        self._inputs[self._new_slot(tensor)] = graph_input
        return tensor

    def _declare_weights(self, taken: set[str]) -> None:
        for path, child in self.module.named_modules():
            held = (*child._parameters.items(), *child._buffers.items(), *vars(child).items())
            for attribute, tensor in held:
                if isinstance(tensor, Tensor) and id(tensor) not in self._slots:
                    name = f"{path}.{attribute}".removeprefix(".")
                    is_parameter = attribute in child._parameters
                    tensor_type = TensorType.of(tensor if is_parameter else tensor.detach())
                    usage: Any = "parameter" if is_parameter else "buffer"
                    self._declare(
                        tensor, Input(f"self.{name}" if name in taken else name, tensor_type, usage)
                    )

    @contextmanager
    def _running(self) -> Iterator[None]:
        def enter(child: torch.nn.Module, _: Any) -> None:
            paths = self._paths.get(id(child)) or self._stack[-1:]
            inside = (path for path in paths if path.startswith(f"{self._stack[-1]}."))
            self._stack.append(next(inside, paths[0]))

        def leave(*_: Any) -> None:
            self._stack.pop()

        def tensor(data: Any, *, device: Any = None, **kwargs: Any) -> Tensor:
            """On the meta device, torch would drop the values unseen."""
            if any(True for _ in leaves(data, Tensor)):
                return make(data, device=device, **kwargs)
            return make(data, **kwargs).to(device or "cpu")

        hooks, make = torch.nn.modules.module, torch.tensor
        with ExitStack() as stack:
            stack.enter_context(hooks.register_module_forward_pre_hook(enter))
            stack.enter_context(hooks.register_module_forward_hook(leave))
            stack.enter_context(patch.object(torch, "tensor", tensor))
            for flag in ("_is_compiling_flag", "_is_exporting_flag"):  # so models skip their checks
                stack.enter_context(patch.object(torch.compiler, flag, True))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())  # `linear` stays one op
            stack.enter_context(self)
            yield

    def _needed(self, results: list[_Slot]) -> list[_Event]:
        wanted, storages, kept = set(results), {slot.storage for slot in results}, []
        for event in reversed(self._events):
            operands = list(leaves((event.args, event.kwargs), _Slot))
            writes = not isinstance(event.target, Op) and event.target._schema.is_mutable
            if not wanted.isdisjoint(event.outputs) or (writes and operands[0].storage in storages):
                kept.append(event)
                wanted.update(operands)
                storages.update(slot.storage for slot in operands)
        return kept[::-1]

    def _value(self, op: str, tensor: Tensor) -> Tensor:
        """The values of a tensor that no sample or weight affects, computed on the CPU."""
        if not tensor.is_meta:
            return tensor
        values: dict[_Slot, Tensor] = {}
        try:
            for event in self._needed([self._slot(tensor)]):
                args, kwargs = map_leaves((event.args, event.kwargs), _Slot, values.__getitem__)
                args, kwargs = map_leaves((args, kwargs), torch.device, lambda _: _CPU)
                function = event.target.function if isinstance(event.target, Op) else event.target
                values.update(
                    zip(event.outputs, leaves(function(*args, **kwargs), Tensor), strict=True)
                )
            return values[self._slot(tensor)]
        except KeyError:
            raise self._depends_on_values(op) from None

    def _depends_on_values(self, op: str) -> OpError:
        place = f"aten.{op} in {self._stack[-1] or 'forward'}"
        return OpError(f"{place} makes a size or a number from a tensor's values.", DATA_DEPENDENT)

    def _graph(self, results: list[_Slot]) -> Graph:
        events = self._needed(results)
        read = {slot for event in events for slot in leaves((event.args, event.kwargs), _Slot)}
        if shared := read & self._replaced:
            raise OpError(f"{self._inputs[shared.pop()].name} is read outside its own module too.")
        inputs = {
            slot: tensor
            for slot, tensor in self._inputs.items()
            if slot not in self._replaced and (slot in read or tensor.usage != "buffer")
        }
        recorder = Recorder(self.registry, inputs.values())
        refs = {slot: Ref(tensor.name, tensor.type) for slot, tensor in inputs.items()}
        for event in events:
            recorder.path = event.path
            refs.update(zip(event.outputs, _recorded(recorder, event, refs), strict=True))
        graph = recorder.graph([refs[slot].name for slot in results])
        return replace(graph, warnings=tuple(self.warnings))


def _recorded(recorder: Recorder, event: _Event, refs: Mapping[_Slot, Ref]) -> list[Ref]:
    args, kwargs = map_leaves((event.args, event.kwargs), _Slot, refs.__getitem__)
    try:
        if isinstance(event.target, Op):
            return list(recorder.call_op(event.target, args, kwargs, event.modes))
        result = recorder.call(event.target, args, kwargs, event.modes, event.shapes or None)
        return list(leaves(result, Ref))
    except OpError as error:
        place = (
            f"{getattr(event.target, '_schema', event.target).name} in {event.path or 'forward'}"
        )
        remedy = "Replace it: an op has to run on meta tensors, and on random values."
        raise OpError(f"cannot import {place}: {error.cause}", remedy) from None


def _described(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_meta


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
