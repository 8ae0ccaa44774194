"""What one rank's trace holds. Times are in microseconds, on that rank's own clock."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

MATMULS = frozenset(f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm"))


class Input(NamedTuple):
    """One argument of an op, as `record_shapes` gives it. Older traces lack the last two fields."""

    dims: tuple[Any, ...]  # of a list of tensors, a tuple for each
    type: str  # such as c10::BFloat16, Scalar or TensorList
    strides: tuple[Any, ...] = ()
    value: str = ""  # of a scalar or a list of them


class Collective(NamedTuple):
    kind: str  # as the cost table names it, such as all_gather; empty if the trace does not say
    bytes: int | None = None  # of the whole buffer
    ranks: int | None = None
    members: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Op:
    """A range of time on a thread of the host: an op, or an annotation."""

    name: str
    start_us: float
    end_us: float
    is_annotation: bool
    inputs: tuple[Input, ...]  # empty without `record_shapes`
    collective: Collective | None  # of `record_param_comms`, `nccl:*` and `gloo:*`
    parent: "Op | None" = field(default=None, repr=False)
    kernels: tuple["Kernel", ...] = ()  # that it launched itself, and not through an op within it

    @property
    def kernel_us(self) -> float:
        return sum(kernel.duration_us for kernel in self.kernels if not kernel.is_copy)

    def and_parents(self) -> Iterator["Op"]:
        op: Op | None = self
        while op:
            yield op
            op = op.parent


@dataclass(eq=False, slots=True)
class Kernel:
    """Work on the device."""

    name: str
    start_us: float
    duration_us: float
    is_copy: bool  # a memcpy or a memset
    collective: Collective | None
    launched_us: float | None = None  # None if it was launched before the trace began

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


@dataclass(frozen=True)
class Trace:
    path: Path
    device: str | None  # as its driver names it
    rank: int | None
    world_size: int | None
    steps: tuple[Op, ...]  # its `ProfilerStep#N`
    ops: tuple[Op, ...] = field(repr=False)  # in the order of their starts, as are the kernels
    kernels: tuple[Kernel, ...] = field(repr=False)  # none, if it ran on a CPU or on the dry GPU
