"""Describe a Python function as a region, by watching the torch calls that it makes."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ._kernel import RegionKernel
from ._lower import Builder, Value, covers, name_of
from ._region import Declined, Region, TensorMeta

_TRANSPOSES = (Tensor.T, Tensor.mT)


class Generated:
    """A function of tensors that runs as one kernel forward, and one backward.

    It is traced once for each combination of shapes, strides, dtypes and other arguments.
    """

    def __init__(self, function: Callable[..., Any], name: str = "fused") -> None:
        self.function, self.name = function, name
        self._traced: dict[tuple[Any, ...], tuple[RegionKernel, bool]] = {}

    def __call__(self, *args: Any) -> Any:
        kernel, single = self._trace(args)
        outputs = kernel.unchecked(*[arg for arg in args if isinstance(arg, Tensor)])
        return outputs[0] if single else outputs

    def kernel(self, *args: Any) -> RegionKernel:
        """The kernel that these arguments would run. They may be meta tensors."""
        return self._trace(args)[0]

    def _trace(self, args: Sequence[Any]) -> tuple[RegionKernel, bool]:
        # By repr, because Python holds 1, 1.0 and True equal, and torch does not.
        key = tuple(
            (x.shape, x.dtype, x.stride(), x.requires_grad) if isinstance(x, Tensor) else repr(x)
            for x in args
        )
        if (traced := self._traced.get(key)) is None:
            region, single = trace(self.function, args)
            traced = self._traced[key] = RegionKernel(region, self.name), single
        return traced


def trace(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Region, bool]:
    """The region, and whether the function returns a lone tensor."""
    watcher = _Watcher()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        # Hide the trace from the caller's hooks: checkpointing counts the tensors that are saved.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        stand_ins = [watcher.input(arg) if isinstance(arg, Tensor) else arg for arg in args]
        with watcher, warnings.catch_warnings(action="ignore"):
            result = function(*stand_ins)
    outputs = result if isinstance(result, tuple | list) else [result]
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise Declined("the function must return a tensor, or a tuple of tensors")
    return watcher.builder.region(map(watcher.value, outputs)), isinstance(result, Tensor)


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.builder = Builder()
        self.values: dict[Tensor, Value] = {}

    def input(self, tensor: Tensor) -> Tensor:
        # The first meta op costs seconds of imports, and tensors for the interpreter are small.
        if tensor.is_cpu and tensor.numel() <= 2**20:
            stand_in = tensor.detach()
        else:
            shape, dtype, strides, _ = TensorMeta.of(tensor)
            stand_in = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if tensor.requires_grad:
            stand_in.requires_grad_()
        self.values[stand_in] = self.builder.input(TensorMeta.of(tensor))
        return stand_in

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            raise Declined("every tensor must be an argument of the function, or come from one")
        return self.values[tensor]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__self__", None) in _TRANSPOSES:
            function, args = (
                (torch.permute, (args[0], tuple(reversed(range(args[0].ndim)))))
                if function.__self__ is Tensor.T
                else (torch.transpose, (args[0], -2, -1))
            )
        if name_of(function) in ("get", "size", "dim", "numel", "len", "is_floating_point"):
            return function(*args, **kwargs)
        if not covers(function) or kwargs.get("inplace") or "out" in kwargs:
            raise Declined(f"{name_of(function)} is not an out-of-place elementwise op or a view")
        values, named = tree_map_only(Tensor, self.value, (args, kwargs))
        result = function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        results = self.builder.call(
            function, values, named, [TensorMeta.of(tensor) for tensor in tensors]
        )
        self.values.update(zip(tensors, results, strict=True))
        return result
