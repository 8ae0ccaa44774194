"""The price of any op or collective on one device, and where that price came from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import hypot, log
from typing import TYPE_CHECKING, Literal, NamedTuple

from harness.costs.roofline import (
    DATASHEET,
    TYPICAL_GPU,
    Cluster,
    Group,
    collective_time_us,
    op_time_us,
)
from harness.measure.record import CostKey, Measurement

if TYPE_CHECKING:
    from harness.measure.job import Job

Provenance = Literal["measured", "fitted", "datasheet"]
PROVENANCES: tuple[Provenance, ...] = ("measured", "fitted", "datasheet")

# Assumed standard deviations of the logarithm of a time.
_ONE_SAMPLE = 0.1
_FITTED = 0.1
_PER_E_FOLD = 0.06  # added for each factor of e between the op's size and the size that was timed
_NOMINAL = 1.0
_SMALLEST_US = 1e-3


class Price(NamedTuple):
    time_us: float
    provenance: Provenance
    uncertainty: float


class CannotRun(Exception):
    """The op failed on this device, so nothing that needs it may be planned."""


class Prices:
    def __init__(
        self, cluster: Cluster, rows: Mapping[CostKey, Measurement], profile: bool = True
    ) -> None:
        """`rows` are measurements of the cluster's own device, and of no other."""
        self.cluster, self.rows = cluster, rows
        self.profile = TYPICAL_GPU if profile else DATASHEET
        self.slowdown = 1.0
        self._known: dict[CostKey, Price] = {}
        self._alike: dict[tuple[str, ...], list[tuple[float, Measurement]]] = defaultdict(list)
        for row in rows.values():
            if row.time_us is not None:
                roofline_us = self._roofline(row)
                self._alike[row.op, row.dtype, *row.key[1:]].append((roofline_us, row))

    def op(self, job: "Job") -> Price:
        if job.key not in self._known:
            self._known[job.key] = self.predict(job.record())
        return self._known[job.key]

    def collective(self, kind: str, group: Group, size: float) -> Price:
        time_us = collective_time_us(self.cluster, self.profile, kind, group, size)
        return Price(time_us, "datasheet", self.profile.uncertainty)

    def peak_tflops(self, dtype: str) -> float:
        """What MFU is a share of: without a datasheet, the best rate that was measured."""
        device = self.cluster.device
        rates = [row.flops / row.time_us / 1e6 for row in self.rows.values() if row.time_us]
        if device.nominal and any(rates):
            return max(rates)
        return device.fp32_tflops if dtype == "fp32" else device.tflops

    def predict_all(self, queries: Sequence[Measurement]) -> list[Price]:
        return [self.predict(query) for query in queries]

    def predict(self, query: Measurement) -> Price:
        row = self.rows.get(query.key)
        if row and row.status == "failed":
            raise CannotRun(f"{row.call}, {row.key.direction}: {row.note}")
        if row and row.time_us is not None:
            measured = row.status == "measured"
            return Price(row.time_us, "measured" if measured else "fitted", _uncertainty(row))
        if query.shape.kind == "collective":
            ranks, near, size = query.shape.sizes
            group = Group(ranks, max(self.cluster.node_size // near, 1) if near < ranks else 1)
            return self.collective(query.shape.name, group, size)
        roofline_us = self._roofline(query)
        if alike := self._alike.get((query.op, query.dtype, *query.key[1:])):
            # The same op at the nearest size: keep its distance from the roofline.
            near_us, row = min(alike, key=lambda each: abs(log(each[0] / roofline_us)))
            ratio = roofline_us / near_us
            uncertainty = hypot(_uncertainty(row), _FITTED + _PER_E_FOLD * abs(log(ratio)))
            return Price((row.time_us or 0) * ratio, "fitted", uncertainty)
        nominal = self.cluster.device.nominal
        return Price(roofline_us, "datasheet", _NOMINAL if nominal else self.profile.uncertainty)

    def _roofline(self, row: Measurement) -> float:
        time_us = op_time_us(self.cluster.device, self.profile, row)
        return max(time_us, _SMALLEST_US)


def _uncertainty(row: Measurement) -> float:
    noise = _ONE_SAMPLE if row.error is None else row.error
    if row.status == "measured":
        return noise
    return hypot(noise, _FITTED + _PER_E_FOLD * log(max(row.scale, 1)))
