"""What a measurement is. This imports no torch, so reading a table is quick."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, NamedTuple

# A "dry" row ran on the dry GPU. It has no time, and no table takes it.
Status = Literal["measured", "fitted", "skipped", "failed", "dry"]
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
# Notes that more than one stage acts on.
OUT_OF_BUDGET = "the budget ran out"
DIFFERS = "differs from torch"
HUNG = "it hung"
THIN = "thin"  # the flag of a GPU's row that has too few samples
LEAST_SAMPLES = 3  # whose spread says anything of their median's error
DRY_GPU = "HARNESS_DRY_GPU"  # the variable that is set in a process on the dry GPU
LONGEST_COLD_US = 20_000  # beyond this, what a CPU's cold caches add is lost in the noise


class CostKey(NamedTuple):
    """What identifies a row, within one device and one set of software versions."""

    signature: str  # the op, its local shapes, strides, dtypes and arguments
    direction: str  # "forward" or "backward"
    impl: str  # a function of the user's has "@" and a hash of its source after its name

    @property
    def impl_name(self) -> str:
        return self.impl.rpartition("@")[0] or self.impl


class Shape(NamedTuple):
    """An op as the cost model sees it, whether it was timed here or imported.

    | kind       | name                           | sizes                                         |
    |------------|--------------------------------|-----------------------------------------------|
    | gemm       | "matmul" or "conv"             | batch, m, n, k of the forward matmul          |
    | attention  | the back end                   | batch, heads, kv_heads, seq, head_dim, causal |
    | scan       | the function                   | batch, seq, heads, width, state, chunk        |
    | pointwise  | the function, such as rms_norm | rows, cols                                    |
    | collective | such as all_reduce             | ranks, ranks_per_node, bytes                  |
    | composite  | the function                   | those that `ops.composite_parts` takes apart  |
    | sustained  | "matmul"                       | none; `scale` is its time over its burst time |

    A grouped_gemm has a gemm's sizes, with its groups as the batch. An expert_block is named by
    its routing, and has tokens, hidden, ffn, experts, top_k and ep. A dispatch is named by its
    dispatcher, and has the sizes of `costs.rows.Dispatch`.
    """

    kind: str
    name: str
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Measurement:
    """One row of the cost table. Without a time, it is a query to the cost model."""

    key: CostKey
    op: str
    call: str  # the signature, for people
    category: str
    dtype: str
    shape: Shape
    flops: float  # executed, in this direction
    bytes: float  # the least that it moves
    status: Status = "skipped"
    time_us: float | None = None  # the median on the device; None if skipped or failed
    spread: float | None = None  # the samples' robust standard deviation, over their median
    samples: int = 0
    # What starting it takes besides: on a GPU the host's time, on a CPU that of filling the caches.
    launch_us: float | None = None
    peak_bytes: int | None = None  # allocated during the call, beyond its inputs
    clock_mhz: int | None = None
    flags: str = ""  # "noisy", "throttled" and "thin", with a space between
    scale: float = 1.0  # how many times larger the op is than what was timed
    budget_s: float = 0.0  # of the run that took it; a larger one may do better
    note: str = ""
    recipe: str = ""  # JSON that rebuilds an op which the registry does not hold
    samples_us: tuple[float, ...] = field(default=(), compare=False)  # not stored

    def without_times(self) -> "Measurement":
        """What may be kept of a row from the dry GPU: that it ran, and its memory."""
        if self.time_us is None:
            return self
        about = self.key, self.op, self.call, self.category, self.dtype, self.shape
        return Measurement(*about, self.flops, self.bytes, "dry", peak_bytes=self.peak_bytes)

    @property
    def shown_call(self) -> str:
        """`call`, without the hash in a generated kernel's name."""
        return re.sub(r"^(fused\.\w+)_[0-9a-f]{8}(?=\()", r"\1", self.call)

    @property
    def lacks_cold_start(self) -> bool:
        """Whether a CPU's row is short enough to need a cold-cache time, and has none."""
        short = self.status == "measured" and 0 < (self.time_us or 0) <= LONGEST_COLD_US
        return short and self.launch_us is None

    @property
    def timed_out(self) -> bool:
        """Whether it hung, which unlike another failure does not show that the op cannot run."""
        return self.status == "failed" and self.note.startswith(HUNG)

    @property
    def falls_back(self) -> bool:
        """Whether the op timed out, and the cost model estimates it instead.

        Never for a user's own kernel, which must not hang.
        """
        return self.timed_out and "@" not in self.key.impl

    @property
    def is_thin(self) -> bool:
        """Whether a GPU's row has too few samples.

        Older rows have no flag, and imported ones may give no count.
        """
        return THIN in self.flags or 0 < self.samples < LEAST_SAMPLES

    @property
    def error(self) -> float | None:
        """The median's relative standard error. None if the samples are too few to say."""
        return (
            None
            if self.spread is None or self.samples < LEAST_SAMPLES
            else median_error(self.spread, self.samples)
        )


def spread_of(times: Sequence[float]) -> float:
    """The median absolute deviation over the median, scaled to a normal distribution's."""
    middle = median(times)
    return 1.4826 * median(abs(time - middle) for time in times) / middle if middle else 0.0


def median_error(spread: float, samples: int) -> float:
    """The relative standard error of a median, which is 1.2533 times that of a mean."""
    return float(1.2533 * spread / samples**0.5)


class Chip(NamedTuple):
    """What a GPU's driver says of it, from which its rates follow if it has no datasheet."""

    capability: str  # such as "9.0" or, under ROCm, "gfx942"
    processors: int
    clock_mhz: float
    memory_gb_per_s: float


@dataclass(frozen=True)
class Machine:
    """The device that this process measures on."""

    name: str  # as its driver gives it
    torch_device: str
    memory_bytes: int
    software: Mapping[str, str]
    conditions: tuple[str, ...] = ()  # why it is not a healthy device of its name
    fp8: bool = False  # it has units for FP8 matmuls
    chip: Chip | None = None
    dry: bool = False  # it is the dry GPU, whose times and values mean nothing
    fault: str = ""  # why torch cannot run on it

    @property
    def gpu(self) -> bool:
        return self.torch_device != "cpu"
