"""One unit's forward and backward, each tensor freed after its last use.

Every unit has an autograd graph of its own, so that weights can be gathered, activations
recomputed and gradients reduced between one unit's backward and the next.
"""

import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from harness.program.deferral import deferred_factors
from harness.shard.sharded import Compute, Instruction, Segment
from harness.verify.deferred_matmul import PendingGradient, run_deferring
from harness.verify.interpreter import Interpreter, with_gradient_divided
from harness.verify.links import Links

Tensors = dict[str, Tensor]


class Routine:
    """The instructions of a segment. `kept` are the tensors that outlast it."""

    def __init__(
        self,
        interpreter: Interpreter,
        segment: Segment,
        rerun: Collection[Instruction],
        kept: Collection[str],
    ) -> None:
        self.interpreter, self.instructions = interpreter, _lines(segment.instructions, kept)
        self.remade: set[str] = set()
        again, rerun = [], set(rerun)
        for instruction in segment.instructions:
            if instruction in rerun or (
                self._is_view(instruction) and instruction.inputs[0] in self.remade
            ):
                again.append(instruction)
                self.remade.update(instruction.outputs)
        self.again = dict(_lines(again, ()))
        self.held = {name for instruction in again for name in instruction.inputs} - self.remade
        changed = (s for s in again if isinstance(s, Compute) and s.instance.call.in_place)
        self.overwritten = {instruction.inputs[0] for instruction in changed} & self.held
        self.seeds = {
            instruction: zlib.crc32(instruction.node.name.encode())
            for instruction in segment.instructions
            if isinstance(instruction, Compute) and _draws(instruction)
        }
        self.deferred = {
            instruction: factors
            for instruction in segment.instructions
            if isinstance(instruction, Compute)
            if (factors := deferred_factors(interpreter.sharded.graph, instruction.node))
        }
        device = torch.device(interpreter.device)
        on_cpu = device.type == "cpu"
        self.generator = torch.default_generator if on_cpu else _cuda_generator(device)

    def seed(self, instruction: Instruction, links: Links, seed: int) -> None:
        """An op draws the same numbers when it is rerun, and on ranks with the same values."""
        assert isinstance(instruction, Compute)
        places = zip(links.mesh.axes, links.at, strict=True)
        own = (at for axis, at in places if axis not in instruction.same_seed)
        self.generator.manual_seed(hash((self.seeds[instruction], seed, *own)) % 2**63)

    def _is_view(self, instruction: Instruction) -> bool:
        if isinstance(instruction, Compute):
            return instruction.instance.is_view and bool(instruction.outputs)
        at = self.interpreter.sharded.placements
        return at[instruction.inputs[0]] == at[instruction.outputs[0]]


@dataclass(eq=False)
class _Box:
    """Holds what autograd saved, once it has been made again."""

    tensor: Tensor | None = None


@dataclass(eq=False)
class Pass:
    """One micro-batch through one unit."""

    routine: Routine
    links: Links
    seed: int
    gradients: Tensors  # between units, by their tensors' keys
    anchor: Tensor  # what the unit's inputs hang from
    splits: bool  # whether the weights' gradients come in a pass of their own
    _end: Tensor | None = None
    _held: Tensors = field(default_factory=dict)
    _boxes: dict[Instruction, list[_Box]] = field(default_factory=dict)
    _views: dict[str, list[tuple[_Box, tuple[Any, ...]]]] = field(default_factory=dict)
    _pending: list[PendingGradient] = field(default_factory=list)

    def enter(self, tensor: Tensor, key: str) -> Tensor:
        return _Enter.apply(self.anchor, tensor, self.gradients, key)

    def forward(self, values: Tensors, leaving: Mapping[str, str]) -> Tensors:
        """Uses up `values`. Returns the tensors that are `leaving`, by their keys."""
        routine = self.routine
        for instruction, dropped in routine.instructions:
            if routine.again:
                self._hold(instruction, values)
                with saved_tensors_hooks(self._packer(instruction, values), _unpack):
                    self._run(instruction, values)
            else:
                self._run(instruction, values)
            for name in dropped:
                del values[name]
        results = {key: values[name] for key, name in leaving.items()}
        if trained := {key: each for key, each in results.items() if each.requires_grad}:
            self._end = _Leave.apply(self.gradients, tuple(trained), *trained.values())
        values.clear()
        return {key: each.detach() for key, each in results.items()}

    def backward(self) -> None:
        if (end := self._end) is not None:
            self._end = None
            self._recompute()
            torch.autograd.backward(end, end)

    def weights_backward(self) -> None:
        while self._pending:
            self._pending.pop().accumulate()

    def _run(self, instruction: Instruction, values: Tensors) -> None:
        tensors = [values[name] for name in instruction.inputs]
        if instruction in self.routine.seeds:
            self.routine.seed(instruction, self.links, self.seed)
        interpreter = self.routine.interpreter
        if (
            self.splits
            and isinstance(instruction, Compute)
            and instruction in self.routine.deferred
        ):
            action, factors = interpreter.actions[instruction], self.routine.deferred[instruction]
            # The action sees the weight detached, so it cannot scale that gradient itself.
            copies = interpreter.summing.copies(instruction, factors.weight)
            tensors[factors.weight] = with_gradient_divided(tensors[factors.weight], copies)
            output = run_deferring(
                lambda operands: action(operands, self.links)[0],
                instruction.instance.call,
                factors,
                tensors,
                self.anchor,
                self._pending,
            )
            outputs = [output]
        else:
            outputs = interpreter.actions[instruction](tensors, self.links)
        values.update(zip(instruction.outputs, outputs, strict=True))

    def _hold(self, instruction: Instruction, values: Tensors) -> None:
        routine = self.routine
        for name in routine.held.intersection(instruction.inputs).difference(self._held):
            self._held[name] = values[name].clone() if name in routine.overwritten else values[name]

    def _packer(self, instruction: Instruction, values: Tensors) -> Callable[[Tensor], _Box]:
        """Autograd keeps this function, so it must hold no tensor."""
        if instruction in self.routine.again:
            boxes = self._boxes[instruction] = list[_Box]()
            return lambda _: _listed(boxes, _Box())
        remade = {_memory(values[n]): n for n in instruction.inputs if n in self.routine.remade}
        views = {name: self._views.setdefault(name, []) for name in remade.values()}

        def pack(tensor: Tensor) -> _Box:
            if (name := remade.get(_memory(tensor))) is None:
                return _Box(tensor.detach())
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            return _listed(views[name], (_Box(), place))[0]

        return pack

    def _recompute(self) -> None:
        values, self._held = self._held, {}
        for instruction, dropped in self.routine.again.items():
            boxes = self._boxes.pop(instruction)

            def pack(tensor: Tensor, boxes: list[_Box] = boxes) -> None:
                boxes.pop(0).tensor = tensor.detach()

            with saved_tensors_hooks(pack, _unpack) if boxes else nullcontext():
                self._run(instruction, values)
            for name in instruction.outputs:
                views = self._views.pop(name, [])
                while views:
                    box, place = views.pop()
                    box.tensor = values[name].detach().as_strided(*place)
            for name in dropped:
                del values[name]


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, tensor: Tensor, gradients: Tensors, key: str) -> Tensor:
        ctx.gradients, ctx.key = gradients, key
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        earlier = ctx.gradients.get(ctx.key)
        ctx.gradients[ctx.key] = gradient if earlier is None else earlier + gradient
        return None, None, None, None


class _Leave(torch.autograd.Function):
    """Backward starts here, and so no caller holds the gradients for as long as it runs."""

    @staticmethod
    def forward(ctx: Any, gradients: Tensors, keys: tuple[str, ...], *tensors: Tensor) -> Tensor:
        ctx.gradients, ctx.keys = gradients, keys
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Any, ...]:
        return None, None, *(ctx.gradients.pop(key, None) for key in ctx.keys)


def _lines(
    instructions: Collection[Instruction], kept: Collection[str]
) -> list[tuple[Instruction, list[str]]]:
    """Each instruction, with the tensors that nothing after it needs."""
    last = {
        name: instruction
        for instruction in instructions
        for name in instruction.inputs + instruction.outputs
    }
    dropped: dict[Instruction, list[str]] = {instruction: [] for instruction in instructions}
    for name in last.keys() - set(kept):
        dropped[last[name]].append(name)
    return list(dropped.items())


def _draws(instruction: Compute) -> bool:
    return instruction.instance.call.op.random or bool(
        instruction.node.instance.call.get("dropout_p")
    )


def _cuda_generator(device: torch.device) -> torch.Generator:
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _listed(items: list[Any], item: Any) -> Any:
    items.append(item)
    return item


def _unpack(box: _Box) -> Tensor:
    assert box.tensor is not None
    return box.tensor
