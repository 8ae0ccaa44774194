"""A region's two kernels, behind an autograd function."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _cache, _program
from ._program import Program
from ._region import Declined, Kind, Region, Shape
from ._source import Source, source_of


def draw_seed(device: torch.device) -> Tensor:
    """From the device's own generator, which checkpointing restores and CUDA graphs capture."""
    return torch.randint(2**62, (1,), device=device)


class Pass:
    """One direction. Nothing here needs Triton until it runs."""

    def __init__(self, name: str, program: Program) -> None:
        self.name, self.program = name, program
        self.reads = {load.tensor for load in program.loads}
        self.writes = {store.tensor for store, _ in program.stores}

    @cached_property
    def source(self) -> Source:
        return source_of(self.program, self.name)

    @cached_property
    def _tilings(self) -> tuple[Any, ...]:
        from .._launch import Tiling

        grid = self.source.grid
        return tuple(Tiling(grid.programs(tile), *tile) for tile in grid.tiles)

    def run(self, tensors: Mapping[str, Any], device: torch.device) -> None:
        if not self.writes:
            return
        from .._launch import launch

        source, steps = self.source, self.source.grid.steps
        shares = {
            name: torch.empty(each.shape, dtype=each.dtype, device=device)
            for name, each in source.partials.items()
        }
        args = [shares[name] if name in shares else tensors[name] for name in source.tensors]
        constants: dict[str, Any] = {"STEPS": steps} if steps > 1 else {}
        kernel = _cache.load(source.name, source.text)
        launch(kernel, self._tilings, *args, *source.numbers, **constants)
        for name, each in source.partials.items():
            total = shares[name].sum(each.summed)
            tensors[each.tensor].as_strided(total.shape, each.strides, each.offset).copy_(total)


class Kernel:
    """Call it with tensors of the region's kinds. Raises `Declined` if one kernel will not do."""

    def __init__(self, region: Region, name: str = "fused") -> None:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"the kernel's name {name!r} is not an identifier")
        self.region, self.name = region, name
        self.inputs = [region.kind(at) for at in region.inputs]
        self.outputs = [region.kind(at).packed() for at in region.outputs]
        self.forward = Pass(f"{name}_forward", _program.forward(region))
        self.backward = Pass(f"{name}_backward", _program.backward(region))
        self._backwards: dict[tuple[Shape | None, ...], Pass | None] = {}

    @cached_property
    def saved(self) -> tuple[int, ...]:
        """The inputs that backward recomputes from."""
        return tuple(n for n in range(len(self.inputs)) if f"in{n}" in self.backward.reads)

    @cached_property
    def unwritten(self) -> frozenset[int]:
        """The inputs that want a gradient, for which backward need not write one of its own."""
        wanting = (n for n, kind in enumerate(self.inputs) if kind.requires_grad)
        return frozenset(n for n in wanting if f"grad_in{n}" not in self.backward.writes)

    @property
    def reads_all(self) -> bool:
        """If not, backward has to clear an input's gradient before it writes a part of it."""
        return not self.forward.program.gaps

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = [(each.shape, each.dtype, each.stride()) for each in tensors]
        if given != [kind[:3] for kind in self.inputs]:
            raise ValueError(f"{self.name} was generated for {self.inputs}, not for {given}")
        if len(devices := {str(each.device) for each in tensors}) != 1:
            raise ValueError(f"{self.name} needs tensors on one device, not on {sorted(devices)}")
        return _Function.apply(self, *tensors)

    def backward_for(self, grads: tuple[Tensor | None, ...]) -> Pass | None:
        """The pass that reads gradients with these strides, if there is one."""
        strides = tuple(None if each is None else each.stride() for each in grads)
        if strides not in self._backwards:
            try:
                found = Pass(self.backward.name, _program.backward(self.region, strides))
            except Declined:
                found = None
            self._backwards[strides] = found
        return self._backwards[strides]


def _new(kind: Kind, device: torch.device) -> Tensor:
    return torch.empty_strided(kind.shape, kind.strides, dtype=kind.dtype, device=device)


def _named(prefix: str, tensors: Any) -> dict[str, Any]:
    return {f"{prefix}{number}": each for number, each in enumerate(tensors)}


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        device = inputs[0].device
        seed = draw_seed(device) if kernel.forward.program.draws else None
        outputs = tuple(_new(kind, device) for kind in kernel.outputs)
        kernel.forward.run(_named("in", inputs) | _named("out", outputs) | {"seed": seed}, device)
        ctx.kernel, ctx.device = kernel, device
        ctx.save_for_backward(seed, *(inputs[number] for number in kernel.saved))
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, kernel.outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, kind in pairs if not kind.requires_grad))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kernel, device = ctx.kernel, ctx.device
        if (run := kernel.backward_for(grads)) is None:  # lay them out as the outputs are
            pairs = zip(grads, kernel.outputs, strict=True)
            grads = tuple(None if g is None else _new(kind, device).copy_(g) for g, kind in pairs)
            run = kernel.backward_for(grads)
        seed, *saved = ctx.saved_tensors
        tensors = {f"in{number}": each for number, each in zip(kernel.saved, saved, strict=True)}
        tensors |= _named("grad_out", grads) | {"seed": seed}
        kinds = _named("grad_in", kernel.inputs)
        for name, kind in kinds.items():
            if kind.requires_grad and not run.program.sizes:
                tensors[name] = _new(kind.packed(), device).zero_()
            elif name in run.writes:
                tensors[name] = _new(kind.packed(), device)
                if name.removeprefix("grad_") in run.program.gaps:
                    tensors[name].zero_()
        run.run(tensors, device)
        return None, *(tensors.get(run.program.shared.get(name, name)) for name in kinds)
