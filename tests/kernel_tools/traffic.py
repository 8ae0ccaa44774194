"""Count the bytes that a call moves: Triton's loads and stores, and torch's operands and results.

    with count_traffic() as traffic:
        harness_kernels.swiglu(gate, up)
    assert traffic.moved_bytes(full_elements=gate.numel()) == 3 * gate.nbytes

Triton's are seen one by one in its interpreter, which also stops an access outside the arguments.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


@dataclass(frozen=True)
class Access:
    """All of one launch's reads, or all of its writes, of one tensor."""

    name: str  # of the kernel's parameter; empty for a torch op
    written: bool
    elements: int  # that the tensor holds, not counting a broadcast's repeats
    bytes: int  # of every access
    distinct_bytes: int  # counting each address once


@dataclass(frozen=True)
class Launch:
    name: str
    triton: bool
    accesses: list[Access]


@dataclass
class Traffic:
    launches: list[Launch] = field(default_factory=list)
    _partials: set[int] = field(default_factory=set)

    def moved_bytes(self, full_elements: int) -> int:
        """Every access to a tensor of at least `full_elements`, and smaller tensors once.

        Partial sums, which are the parameters with "partial" in their name, are left out,
        and so are the launches that add them up.
        """
        return sum(
            each.bytes if each.elements >= full_elements else each.distinct_bytes
            for launch in self.launches
            for each in launch.accesses
            if "partial" not in each.name
        )


@contextmanager
def count_traffic() -> Iterator[Traffic]:
    """Record each interpreted Triton launch, and each torch op that would be a launch on a GPU."""
    traffic, operands = Traffic(), []
    execute = GridExecutor.__call__
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def launch(executor: Any, *args: Any, **kwargs: Any) -> None:
        named = dict(zip(executor.arg_names, args, strict=False)) | kwargs
        operands[:] = [
            _Operand(name, x)
            for name, value in named.items()
            for x in tree_leaves(value)
            if isinstance(x, Tensor) and x.numel()
        ]
        with _disable_current_modes():  # the interpreter's own torch calls are not the kernel's
            execute(executor, *args, **kwargs)
        accesses = [access for operand in operands for access in operand.accesses()]
        if all("partial" in access.name for access in accesses if not access.written):
            accesses = [replace(access, name="partials") for access in accesses]  # their total
        traffic.launches.append(Launch(executor.fn.__name__, True, accesses))
        traffic._partials = {_storage(x.tensor) for x in operands if "partial" in x.name}

    def note(pointers: Any, mask: Any, written: bool) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            # Interleaved views, such as the halves of a chunk, overlap: take the nearest start.
            owners = [x for x in operands if x.start <= low and high < x.end]
            assert owners, "an access outside every argument"
            max(owners, key=lambda x: x.start).addresses[written].append(addresses)

    def counted_load(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        note(pointers, mask, written=False)
        return load(builder, pointers, mask, *rest)

    def counted_store(builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        note(pointers, mask, written=True)
        return store(builder, pointers, value, mask, *rest)

    with (
        mock.patch.object(GridExecutor, "__call__", launch),
        mock.patch.object(InterpreterBuilder, "create_masked_load", counted_load),
        mock.patch.object(InterpreterBuilder, "create_masked_store", counted_store),
        _TorchOps(traffic),
    ):
        yield traffic


def count_passes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Traffic]:
    """The traffic of "forward" and of "backward", on copies of `args` that are no leaves."""
    args = tuple(x.clone() if isinstance(x, Tensor) else x for x in args)
    with count_traffic() as forward:
        outputs = [x for x in _tensors(function(*args, **kwargs)) if x.requires_grad]
    upstream = [torch.randn_like(x) for x in outputs]
    with count_traffic() as backward:
        torch.autograd.grad(outputs, [x for x in _tensors(args) if x.requires_grad], upstream)
    return {"forward": forward, "backward": backward}


class _Operand:
    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor, self.start = name, tensor, tensor.data_ptr()
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        self.end = self.start + (last + 1) * tensor.itemsize
        self.addresses: dict[bool, list[np.ndarray]] = {False: [], True: []}

    def accesses(self) -> Iterator[Access]:
        for written, parts in self.addresses.items():
            if parts:
                every, size = np.concatenate(parts), self.tensor.itemsize
                counts = every.size * size, np.unique(every).size * size
                yield Access(self.name, written, _elements(self.tensor), *counts)


class _TorchOps(TorchDispatchMode):
    """Takes an op to be one launch that reads each operand and writes each result once."""

    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self.traffic = traffic

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        if op.is_view or "empty" in name or name == "_unsafe_view":
            return result
        read = _tensors((args, kwargs))
        if name.endswith("_like") or name.startswith("new_"):
            read = []
        elif name in ("copy_", "fill_", "zero_"):
            read = read[1:]
        label, written = "", _tensors(result)
        if read and all(_storage(x) in self.traffic._partials for x in read):
            label = "partials"  # they are being added up, or their sum is being rounded
            self.traffic._partials.update(map(_storage, written))
        else:  # memory that held partials may be used again
            self.traffic._partials.difference_update(map(_storage, written))
        accesses = [_whole(label, x, False) for x in read] + [
            _whole(label, x, True) for x in written
        ]
        self.traffic.launches.append(Launch(name, False, accesses))
        return result


def _whole(name: str, tensor: Tensor, written: bool) -> Access:
    size = _elements(tensor) * tensor.itemsize
    return Access(name, written, _elements(tensor), size, size)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _elements(tensor: Tensor) -> int:
    sizes = [n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not n]
    return torch.Size(sizes).numel()
