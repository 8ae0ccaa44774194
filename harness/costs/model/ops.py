"""Ops of one kind as columns of numbers, so that a million cost little more than one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from harness.costs.device import Device
from harness.costs.roofline import Cluster, peak_rates
from harness.costs.rows import ITEM_BYTES, spans_nodes
from harness.measure.record import Measurement

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
# What the laws' usual constants take off a large matmul's peak: `throttle` and `arithmetic`.
_USUAL_LOSS = 1.12 / 0.9


class Variant(NamedTuple):
    """What tells ops of equal sizes apart."""

    name: str
    direction: str
    impl: str
    dtype: str
    # A collective's "RANKS/RANKS_PER_NODE"; "transfer" or "host" for an op off the device;
    # "node" or "network" for a dispatch, whose direction is its phase.
    place: str
    build: tuple[str, str] = ("", "")  # attention is compiled for each head size, and each mask
    source: str = ""  # who measured it, while a profile is built

    @property
    def group(self) -> str:
        return " ".join(
            filter(None, (self.name, self.direction, self.impl, self.dtype, self.place))
        )

    @property
    def fused(self) -> str:
        return "eager" if self.impl == "eager" else "fused"


@dataclass(frozen=True)
class Ops:
    cluster: Cluster
    variants: tuple[Variant, ...]
    which: Indices  # each op's variant
    numbers: Array  # a column for each op: the five properties below, then its sizes

    @classmethod
    def of(cls, cluster: Cluster, rows: Sequence[Measurement], sources: Sequence[str] = ()) -> Self:
        variants: dict[Variant, int] = {}
        which, numbers = [], []
        for row, source in zip(rows, sources or [""] * len(rows), strict=True):
            which.append(
                variants.setdefault(_variant(row, cluster.device.gpu, source), len(variants))
            )
            arithmetic, memory = peak_rates(cluster.device, row)
            arithmetic *= 1 if row.dtype == "fp32" else _unusual_share(cluster.device)
            item_bytes = ITEM_BYTES.get(row.dtype, 4)
            numbers.append((row.flops, row.bytes, arithmetic, memory, item_bytes, *row.shape.sizes))
        return cls(cluster, tuple(variants), np.array(which), np.array(numbers, float).T)

    def __len__(self) -> int:
        return len(self.which)

    def __getitem__(self, chosen: Indices | slice) -> Self:
        return replace(self, which=self.which[chosen], numbers=self.numbers[:, chosen])

    def by_op(self, values: Sequence[object]) -> NDArray:
        """Expand a value for each variant into a value for each op."""
        return np.asarray(values)[self.which]

    @property
    def flops(self) -> Array:
        return self.numbers[0]

    @property
    def bytes(self) -> Array:
        return self.numbers[1]

    @property
    def flops_per_us(self) -> Array:
        return self.numbers[2]

    @property
    def bytes_per_us(self) -> Array:
        return self.numbers[3]

    @property
    def item_bytes(self) -> Array:
        return self.numbers[4]

    @property
    def sizes(self) -> Array:
        return np.maximum(self.numbers[5:], 1)

    @property
    def last_size(self) -> Array:
        """Each op's last size, which unlike `sizes` may be zero: attention's `causal`, or `sms`."""
        return self.numbers[-1]


def _unusual_share(device: Device) -> float:
    """The share of its peak that the device's best matmul reaches, over the usual share."""
    best = device.tflops if device.capped else device.best_tflops
    return _USUAL_LOSS * best / device.tflops if best else 1


def _variant(row: Measurement, gpu: bool, source: str) -> Variant:
    kind, name, sizes = row.shape
    if kind == "collective":
        return Variant(name, "", "", "", f"{sizes[0]}/{sizes[1]}", source=source)
    if kind == "dispatch":
        tier = "network" if spans_nodes(row.shape) else "node"
        return Variant(name, row.op, "", "", tier, source=source)
    if row.op == "F.rms_norm":  # one kernel, where others' eager "rms_norm" may be six
        name = row.op
    # A GPU runs both 16-bit types on the same units. A CPU may be 50 times slower in one.
    dtype = "half" if gpu and row.dtype in ("bf16", "fp16") else row.dtype
    place = row.category if row.category in ("transfer", "host") else ""
    build = (str(sizes[4]), str(sizes[5])) if kind == "attention" else ("", "")
    return Variant(name, row.key.direction, row.key.impl, dtype, place, build, source)
