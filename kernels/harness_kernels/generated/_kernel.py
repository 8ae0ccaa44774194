"""A region's two kernels, behind an autograd function."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd import once_differentiable
from .._tiles import Tiling
from . import _cache, _program
from ._program import Program
from ._region import Declined, Region, Shape, TensorMeta
from ._source import KernelSource, source_of
from ._sums import Sum, sums_of


def draw_seed(device: torch.device) -> Tensor:
    """A seed from the device's generator, which checkpointing restores and CUDA graphs capture."""
    return torch.randint(2**62, (1,), device=device)


class KernelPass:
    """A region's forward or backward kernel. Nothing here needs Triton until it runs."""

    def __init__(self, name: str, program: Program) -> None:
        self.name, self.program, self.draws = name, program, program.draws
        self.reads = {load.tensor for load in program.loads}
        self.writes = {store.tensor for store, _ in program.stores}

    @cached_property
    def source(self) -> KernelSource:
        return source_of(self.program, self.name)

    @cached_property
    def _tilings(self) -> tuple[Tiling, ...]:
        grid = self.source.grid
        return tuple(Tiling(grid.programs(tile), *tile) for tile in grid.tiles)

    @cached_property
    def _launch(self) -> Callable[..., Any]:
        from .._launch import launch

        row_tiles = self.source.grid.row_tiles
        return partial(launch, STEPS=row_tiles) if row_tiles > 1 else launch

    @cached_property
    def _sums(self) -> list[Sum]:
        return sums_of(self.source.partials)

    def run(self, tensors: dict[str, Any], device: torch.device) -> None:
        """Launch on `tensors`, which it reads and writes by name. Its partial sums join them."""
        if not self.writes:
            return
        source = self.source
        for name, partials in source.partials.items():
            tensors[name] = torch.empty(partials.shape, dtype=partials.dtype, device=device)
        kernel = _cache.load(source.name, source.text)
        args = [tensors[name] for name in source.tensors]
        self._launch(kernel, self._tilings, args, source.numbers)
        for add, names in self._sums:
            add(*[tensors[name] for name in names])


class _Backward(NamedTuple):
    """A backward pass, with the gradients to allocate for it and those to return."""

    kernel: KernelPass
    operands: list[str]  # the names of the outputs' gradients, then of what forward saved
    allocated: list[tuple[str, TensorMeta, bool]]  # name, metadata, and whether to zero it
    returned: list[str]  # for each input


class RegionKernel:
    """A region's two kernels, called with tensors that match the region's inputs.

    The constructor raises `Declined` if one kernel cannot compute the region.
    """

    def __init__(self, region: Region, name: str = "fused") -> None:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"the kernel's name {name!r} is not an identifier")
        self.region, self.name = region, name
        self.inputs = [region.meta(op_id) for op_id in region.inputs]
        self.outputs = [region.meta(op_id).packed() for op_id in region.outputs]
        self.forward = KernelPass(f"{name}_forward", _program.forward(region))
        self.backward = KernelPass(f"{name}_backward", _program.backward(region))
        self.operands = [*_names("in", self.inputs), *_names("out", self.outputs), "seed"]
        self._backwards: dict[tuple[Shape | None, ...], _Backward | None] = {}

    @cached_property
    def saved(self) -> tuple[int, ...]:
        """The inputs that backward recomputes from."""
        return tuple(n for n in range(len(self.inputs)) if f"in{n}" in self.backward.reads)

    @cached_property
    def unwritten(self) -> frozenset[int]:
        """The inputs that want a gradient, for which backward need not write one of its own."""
        wanting = (n for n, meta in enumerate(self.inputs) if meta.requires_grad)
        return frozenset(n for n in wanting if f"grad_in{n}" not in self.backward.writes)

    @property
    def reads_all(self) -> bool:
        """Whether forward reads every input in full.

        If not, backward must zero the input's gradient before it writes a part of it.
        """
        return not self.forward.program.gaps

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = [(tensor.shape, tensor.dtype, tensor.stride()) for tensor in tensors]
        if given != [(meta.shape, meta.dtype, meta.strides) for meta in self.inputs]:
            raise ValueError(f"{self.name} was generated for {self.inputs}, not for {given}")
        return self.unchecked(*tensors)

    def unchecked(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Call the kernel on tensors that are known to match the region's inputs."""
        if len(devices := {tensor.device for tensor in tensors}) != 1:
            names = sorted(map(str, devices))
            raise ValueError(f"{self.name} needs tensors on one device, not on {names}")
        return _Function.apply(self, *tensors)

    def backward_for(self, grads: tuple[Tensor | None, ...]) -> _Backward | None:
        """The pass that reads gradients with these strides, if there is one."""
        strides = tuple([None if grad is None else grad.stride() for grad in grads])
        if strides not in self._backwards:
            try:
                self._backwards[strides] = self._backward(_program.backward(self.region, strides))
            except Declined:
                self._backwards[strides] = None
        return self._backwards[strides]

    def _backward(self, program: Program) -> _Backward:
        kernel, allocated = KernelPass(self.backward.name, program), []
        names = _names("grad_in", self.inputs)
        for name, meta in zip(names, self.inputs, strict=True):
            if meta.requires_grad and not program.sizes:
                allocated.append((name, meta.packed(), True))
            elif name in kernel.writes:
                allocated.append((name, meta.packed(), name.removeprefix("grad_") in program.gaps))
        operands = [*_names("grad_out", self.outputs), "seed", *(f"in{n}" for n in self.saved)]
        returned = [program.shared.get(name, name) for name in names]
        return _Backward(kernel, operands, allocated, returned)


def _new(meta: TensorMeta, device: torch.device) -> Tensor:
    return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)


def _names(prefix: str, metas: list[TensorMeta]) -> list[str]:
    return [f"{prefix}{number}" for number in range(len(metas))]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: RegionKernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        device = inputs[0].device
        seed = draw_seed(device) if kernel.forward.draws else None
        outputs = [_new(meta, device) for meta in kernel.outputs]
        tensors = dict(zip(kernel.operands, (*inputs, *outputs, seed), strict=True))
        kernel.forward.run(tensors, device)
        ctx.kernel, ctx.device = kernel, device
        ctx.save_for_backward(seed, *[inputs[number] for number in kernel.saved])
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, kernel.outputs, strict=True)
        ctx.mark_non_differentiable(*[output for output, meta in pairs if not meta.requires_grad])
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kernel, device = ctx.kernel, ctx.device
        if (backward := kernel.backward_for(grads)) is None:  # lay them out as the outputs are
            pairs = zip(grads, kernel.outputs, strict=True)
            grads = tuple(None if g is None else _new(meta, device).copy_(g) for g, meta in pairs)
            backward = kernel.backward_for(grads)
        tensors = dict(zip(backward.operands, grads + ctx.saved_tensors, strict=True))
        for name, meta, cleared in backward.allocated:
            tensors[name] = _new(meta, device).zero_() if cleared else _new(meta, device)
        backward.kernel.run(tensors, device)
        return None, *map(tensors.get, backward.returned)
