"""What a measurement is. This imports no torch, so reading a table is quick."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Status = Literal["measured", "fitted", "skipped", "failed"]


class CostKey(NamedTuple):
    """Within one device and one set of software versions."""

    signature: str  # the op, its local shapes, strides, dtypes and arguments
    direction: str  # "forward" or "backward"
    impl: str


@dataclass(frozen=True)
class Measurement:
    key: CostKey
    op: str
    call: str  # the signature, for people
    category: str
    dtype: str
    flops: float
    bytes: float
    status: Status
    time_us: float | None = None  # the median on the device; None if skipped or failed
    spread: float | None = None  # the samples' robust standard deviation, over their median
    samples: int = 0
    launch_us: float | None = None  # the host's time to issue it, on a GPU
    scale: float = 1.0  # how many times larger the op is than what was timed
    budget_s: float = 0.0  # of the run that took it; a larger one may do better
    note: str = ""
    samples_us: tuple[float, ...] = field(default=(), compare=False)  # not stored


@dataclass(frozen=True)
class Machine:
    """The device that this process measures on."""

    name: str  # as its driver gives it
    torch_device: str
    memory_bytes: int
    software: Mapping[str, str]

    @property
    def gpu(self) -> bool:
        return self.torch_device != "cpu"
