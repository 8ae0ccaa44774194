"""One layer's forward and backward, with each tensor freed after its last use.

Every layer has an autograd graph of its own, so that weights can be gathered, activations
recomputed and gradients reduced between one layer's backward and the next.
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
from harness.verify.comm import MeshComm
from harness.verify.deferred_matmul import PendingGradient, run_deferring
from harness.verify.interpreter import Interpreter, with_gradient_divided

Tensors = dict[str, Tensor]


class LayerAutograd:
    """What every pass through a segment shares: its instructions, and which are recomputed.

    `kept` names the tensors that outlive the segment.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        segment: Segment,
        rerun: Collection[Instruction],
        kept: Collection[str],
    ) -> None:
        self.interpreter = interpreter
        self.instructions = _with_last_uses(segment.instructions, kept)
        self.recomputed: set[str] = set()
        rerun_instructions, rerun = [], set(rerun)
        for instruction in segment.instructions:
            if instruction in rerun or (
                self._is_view(instruction) and instruction.inputs[0] in self.recomputed
            ):
                rerun_instructions.append(instruction)
                self.recomputed.update(instruction.outputs)
        self.rerun_instructions = dict(_with_last_uses(rerun_instructions, ()))
        self.checkpointed = {
            name for instruction in rerun_instructions for name in instruction.inputs
        } - self.recomputed
        in_place = (
            op for op in rerun_instructions if isinstance(op, Compute) and op.instance.call.in_place
        )
        self.overwritten = {instruction.inputs[0] for instruction in in_place} & self.checkpointed
        self.seeds = {
            instruction: zlib.crc32(instruction.node.name.encode())
            for instruction in segment.instructions
            if isinstance(instruction, Compute) and _is_random(instruction)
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

    def seed(self, instruction: Instruction, comm: MeshComm, seed: int) -> None:
        """Seed a random op, so that it draws the same numbers when rerun, and on its replicas."""
        assert isinstance(instruction, Compute)
        coordinates = zip(comm.mesh.axes, comm.coordinate, strict=True)
        distinct = (index for axis, index in coordinates if axis not in instruction.same_seed)
        self.generator.manual_seed(hash((self.seeds[instruction], seed, *distinct)) % 2**63)

    def _is_view(self, instruction: Instruction) -> bool:
        if isinstance(instruction, Compute):
            return instruction.instance.is_view and bool(instruction.outputs)
        placements = self.interpreter.sharded.placements
        return placements[instruction.inputs[0]] == placements[instruction.outputs[0]]


@dataclass(eq=False)
class _SavedTensor:
    """A tensor that autograd saved. One that is recomputed is None until then."""

    tensor: Tensor | None = None


@dataclass(eq=False)
class LayerPass:
    """One micro-batch's forward and backward through one layer."""

    autograd: LayerAutograd
    comm: MeshComm
    seed: int
    gradients: Tensors  # of the tensors that pass between layers, by key
    anchor: Tensor  # an empty leaf, through which the layer's inputs require gradients
    defers: bool  # whether the weights' gradients come in a pass of their own
    _end: Tensor | None = None
    _checkpoints: Tensors = field(default_factory=dict)
    _saved: dict[Instruction, list[_SavedTensor]] = field(default_factory=dict)
    _views: dict[str, list[tuple[_SavedTensor, tuple[Any, ...]]]] = field(default_factory=dict)
    _pending: list[PendingGradient] = field(default_factory=list)

    def enter(self, tensor: Tensor, key: str) -> Tensor:
        """Make a tensor an input of this layer. Backward adds its gradient to `gradients[key]`."""
        return _Enter.apply(self.anchor, tensor, self.gradients, key)

    def forward(self, values: Tensors, outputs_by_key: Mapping[str, str]) -> Tensors:
        """Run the layer, emptying `values`. Returns the tensors that `outputs_by_key` names."""
        autograd = self.autograd
        for instruction, dropped in autograd.instructions:
            if autograd.rerun_instructions:
                self._checkpoint(instruction, values)
                with saved_tensors_hooks(self._pack_hook(instruction, values), _unpack):
                    self._run(instruction, values)
            else:
                self._run(instruction, values)
            for name in dropped:
                del values[name]
        results = {key: values[name] for key, name in outputs_by_key.items()}
        if trained := {key: tensor for key, tensor in results.items() if tensor.requires_grad}:
            self._end = _Leave.apply(self.gradients, tuple(trained), *trained.values())
        values.clear()
        return {key: tensor.detach() for key, tensor in results.items()}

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
        if instruction in self.autograd.seeds:
            self.autograd.seed(instruction, self.comm, self.seed)
        interpreter = self.autograd.interpreter
        if (
            self.defers
            and isinstance(instruction, Compute)
            and instruction in self.autograd.deferred
        ):
            action, factors = interpreter.actions[instruction], self.autograd.deferred[instruction]
            # The action sees the weight detached, so it cannot scale that gradient itself.
            copies = interpreter.gradient_sync.copies(instruction, factors.weight)
            tensors[factors.weight] = with_gradient_divided(tensors[factors.weight], copies)
            output = run_deferring(
                lambda operands: action(operands, self.comm)[0],
                instruction.instance.call,
                factors,
                tensors,
                self.anchor,
                self._pending,
            )
            outputs = [output]
        else:
            outputs = interpreter.actions[instruction](tensors, self.comm)
        values.update(zip(instruction.outputs, outputs, strict=True))

    def _checkpoint(self, instruction: Instruction, values: Tensors) -> None:
        needed = self.autograd.checkpointed.intersection(instruction.inputs)
        for name in needed.difference(self._checkpoints):
            overwritten = name in self.autograd.overwritten
            self._checkpoints[name] = values[name].clone() if overwritten else values[name]

    def _pack_hook(
        self, instruction: Instruction, values: Tensors
    ) -> Callable[[Tensor], _SavedTensor]:
        """The instruction's pack hook. Autograd keeps the hook, so it must hold no tensor."""
        if instruction in self.autograd.rerun_instructions:
            slots = self._saved[instruction] = list[_SavedTensor]()
            return lambda _: _appended(slots, _SavedTensor())
        recomputed = {
            _storage_address(values[name]): name
            for name in instruction.inputs
            if name in self.autograd.recomputed
        }
        views = {name: self._views.setdefault(name, []) for name in recomputed.values()}

        def pack(tensor: Tensor) -> _SavedTensor:
            if (name := recomputed.get(_storage_address(tensor))) is None:
                return _SavedTensor(tensor.detach())
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            return _appended(views[name], (_SavedTensor(), geometry))[0]

        return pack

    def _recompute(self) -> None:
        values, self._checkpoints = self._checkpoints, {}
        for instruction, dropped in self.autograd.rerun_instructions.items():
            slots = self._saved.pop(instruction)

            def pack(tensor: Tensor, slots: list[_SavedTensor] = slots) -> None:
                slots.pop(0).tensor = tensor.detach()

            with saved_tensors_hooks(pack, _unpack) if slots else nullcontext():
                self._run(instruction, values)
            for name in instruction.outputs:
                views = self._views.pop(name, [])
                while views:
                    slot, geometry = views.pop()
                    slot.tensor = values[name].detach().as_strided(*geometry)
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
    """A layer's end, where backward starts.

    It takes the outputs' gradients out of `gradients`, so no caller holds them while backward runs.
    """

    @staticmethod
    def forward(ctx: Any, gradients: Tensors, keys: tuple[str, ...], *tensors: Tensor) -> Tensor:
        ctx.gradients, ctx.keys = gradients, keys
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Any, ...]:
        return None, None, *(ctx.gradients.pop(key, None) for key in ctx.keys)


def _with_last_uses(
    instructions: Collection[Instruction], kept: Collection[str]
) -> list[tuple[Instruction, list[str]]]:
    """Each instruction, with the tensors that no later instruction needs."""
    last = {
        name: instruction
        for instruction in instructions
        for name in instruction.inputs + instruction.outputs
    }
    dropped: dict[Instruction, list[str]] = {instruction: [] for instruction in instructions}
    for name in last.keys() - set(kept):
        dropped[last[name]].append(name)
    return list(dropped.items())


def _is_random(instruction: Compute) -> bool:
    return instruction.instance.call.op.random or bool(
        instruction.node.instance.call.get("dropout_p")
    )


def _cuda_generator(device: torch.device) -> torch.Generator:
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _appended(items: list[Any], item: Any) -> Any:
    items.append(item)
    return item


def _unpack(slot: _SavedTensor) -> Tensor:
    assert slot.tensor is not None
    return slot.tensor
