"""The price of any op or collective on one device, and where that price came from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import exp, hypot, log
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Literal, NamedTuple

from harness.costs.attention_kernels import kernel_ratio
from harness.costs.cold import ColdStarts
from harness.costs.composite import kernels_of
from harness.costs.model.fit import Fit
from harness.costs.model.kinds import NOMINAL_ERROR, fit_rows, is_free, teaches, times_of
from harness.costs.model.profile import Profile, profile_of
from harness.costs.roofline import Cluster, Group, arithmetic_share, roofline_us
from harness.costs.rows import collective_row, spans_nodes
from harness.costs.topology import collective_us
from harness.measure.record import CostKey, Measurement
from harness.ops.composite_parts import is_known

if TYPE_CHECKING:
    from harness.measure.job import Job

Provenance = Literal["measured", "fitted", "datasheet"]
PROVENANCES: tuple[Provenance, ...] = ("measured", "fitted", "datasheet")

# Assumed standard deviations of the logarithm of a time.
_IMPORTED = 0.03  # a row that does not say how its samples spread
_DOUBTFUL = 0.1  # one that has too few samples, is flagged, or was extrapolated
_PER_E_FOLD = 0.06  # added for each factor of e between the op's size and the size that was timed
_ROOFLINE = 0.5
_BANDWIDTH_BOUND_BYTES = 2**25  # from about here on, NCCL uses the protocol of its largest calls
_OP_KINDS = ("gemm", "attention", "pointwise", "composite")
_SMALLEST_US = 1e-3  # so that prices can be divided by


class Estimate(NamedTuple):
    time_us: float
    provenance: Provenance
    uncertainty: float  # the standard deviation of the logarithm of the time


class CannotRun(Exception):
    """The op failed on this device, so nothing that needs it may be planned."""


class _Subject(NamedTuple):
    """What one fit is about. A user's own kernel has a fit to itself."""

    kind: str
    kernel: str

    @classmethod
    def of(cls, row: Measurement) -> "_Subject":
        return cls(row.shape.kind, row.key.impl if "@" in row.key.impl else "")


class CostModel:
    def __init__(
        self,
        cluster: Cluster,
        rows: Mapping[CostKey, Measurement],
        profile: bool | Profile = True,
        as_timed: bool = False,
    ) -> None:
        """`rows` are measurements of the cluster's own device, and of no other.

        `profile` says whether to use the device's shipped profile, or is one to use in its place.
        `as_timed` says that the step runs the very kernels of the rows, as `verify`'s does.
        """
        self.cluster, self.rows, self.as_timed = cluster, rows, as_timed
        self.profile = profile_of(cluster.device) if profile is True else profile or None
        self.slowdown = 1.0  # of matmuls under sustained load, over their time in a burst
        self.knows_slowdown = False
        self._lessons: dict[_Subject, list[Measurement]] = defaultdict(list)
        self._collectives: dict[tuple[str, tuple[int, ...]], Measurement] = {}
        for row in rows.values():
            if row.shape.kind == "sustained" and row.status == "measured" and not row.is_thin:
                self.slowdown, self.knows_slowdown = max(self.slowdown, row.scale), True
            elif row.shape.kind == "composite" and row.time_us and is_known(*row.shape[1:]):
                self._lessons[_Subject.of(row)].append(row)
            elif teaches(row, cluster.device.gpu):
                self._lessons[_Subject.of(row)].append(self._as_fitted(row)[0])
                if row.shape.kind == "collective":
                    self._collectives[row.shape[1:]] = row
        self._cold = None if cluster.device.gpu else ColdStarts(rows.values())
        self._fits: dict[_Subject, Fit | None] = {}
        self._known: dict[tuple[object, ...], Estimate] = {}

    def op(self, job: "Job") -> Estimate:
        """As it runs in training: under sustained load, and after other ops."""
        if job.key not in self._known:
            self._known[job.key] = self._in_training(query := job.record(), self.predict(query))
        return self._known[job.key]

    def without_op_rows(self) -> "CostModel":
        """What the profile alone says of ops, at the table's sustained slowdown."""
        if not any(row.time_us and row.shape.kind in _OP_KINDS for row in self.rows.values()):
            return self
        kept = {key: row for key, row in self.rows.items() if row.shape.kind == "sustained"}
        return CostModel(self.cluster, kept, self.profile or False)

    def kernel_ratio(self, job: "Job") -> float:
        """The time of the attention kernel that the job's row ran on, over the profile's kernel."""
        row = self.rows.get(job.key)
        return self._as_fitted(row)[1] if row and row.time_us else 1.0

    def _as_fitted(self, row: Measurement) -> tuple[Measurement, float]:
        """Attention on a kernel that the profile lacks is fitted as a multiple of the one it has.

        Gives the row with that kernel's time, and the multiple.
        """
        kind, name, _ = row.shape
        if kind != "attention":
            return row, 1.0
        fit = self.profile.fits.get(kind) if self.profile else None
        if row.key.impl == "eager":  # torch's pick, which a query cannot know
            row = replace(row, shape=row.shape._replace(name="sdpa"))
        elif fit and any(group.split()[0] == name for group in fit.groups):
            return row, 1.0
        ratio = kernel_ratio(self.cluster.device.architecture, name)
        return replace(row, time_us=row.time_us and row.time_us / ratio), ratio

    def _in_training(self, query: Measurement, price: Estimate) -> Estimate:
        if self._cold and price.time_us:
            row = self._row(query)
            cold_us = row.launch_us if row and row.time_us else self._cold.time_us(query)
            price = price._replace(time_us=price.time_us + (cold_us or 0))
        if self.slowdown > 1 and query.shape.kind in ("gemm", "attention", "composite"):
            slower = 1 + (self.slowdown - 1) * arithmetic_share(self.cluster.device, query)
            return price._replace(time_us=price.time_us * slower)
        return price

    def collective(self, kind: str, group: Group, size: float) -> Estimate:
        """`size` is the whole buffer, in bytes."""
        if (key := (kind, group, size)) not in self._known:
            self.prefetch(collectives=[key])
        return self._known[key]

    def prefetch(
        self, jobs: Iterable["Job"] = (), collectives: Iterable[tuple[str, Group, float]] = ()
    ) -> None:
        """Price many at once, which is far quicker than asking for them one by one."""
        queries = {job.key: job.record() for job in jobs if job.key not in self._known}
        rows = ((self.rows.get(key), query) for key, query in queries.items())
        runnable = [query for row, query in rows if not _cannot_run(row)]
        for query, price in zip(runnable, self.predict_all(runnable), strict=True):
            self._known[query.key] = self._in_training(query, price)
        keys = [key for key in dict.fromkeys(collectives) if key not in self._known]
        switched = [self._switched(*key) for key in keys]
        if self.cluster.topology == "switched":
            prices = map(self._in_training, switched, self.predict_all(switched))
            self._known.update(zip(keys, prices, strict=True))
        elif keys:
            for key, share in zip(keys, self._reached(switched), strict=True):
                time_us = collective_us(self.cluster, *key) / share
                self._known[key] = Estimate(time_us, "datasheet", _ROOFLINE)

    def _switched(self, kind: str, group: Group, size: float) -> Measurement:
        ranks, near = group.ranks, self.cluster.in_node(group)
        query = collective_row(kind, ranks, near, size)
        if kind == "send_recv" and ranks > 2 and query.shape[1:] not in self._collectives:
            return collective_row(kind, 2, 2 if near == ranks else 1, size)  # the worst pair
        return query

    def _reached(self, queries: list[Measurement]) -> list[float]:
        """The share of the datasheet's speed that the device's library reaches behind a switch.

        Only this ratio carries over to other wiring. No measured or fitted time does.
        """
        if self.profile is None:
            return [1.0] * len(queries)
        real = times_of(self.cluster, self.profile.fits.get("collective"), queries).time_us
        pairs = zip(roofline_us(self.cluster, queries), real.tolist(), strict=True)
        return [min(1.0, ideal_us / real_us) or 1.0 for ideal_us, real_us in pairs]

    def predict(self, query: Measurement) -> Estimate:
        """As it would be timed alone, in a burst."""
        return self.predict_all([query])[0]

    def predict_all(self, queries: Sequence[Measurement]) -> list[Estimate]:
        found, asked = {}, defaultdict(list)
        for at, query in enumerate(queries):
            if price := self._looked_up(query):
                found[at] = price
            else:
                asked[_Subject.of(query)].append(at)
        for subject, places in asked.items():
            fitted, ratios = zip(*(self._as_fitted(queries[at]) for at in places), strict=True)
            prices = self._modelled(subject, list(fitted))
            for at, price, ratio in zip(places, prices, ratios, strict=True):
                found[at] = price if ratio == 1 else price._replace(time_us=price.time_us * ratio)
        return [found[at] for at in range(len(queries))]

    def peak_tflops(self, dtype: str) -> float:
        """What MFU is a share of: without a datasheet, the best rate that was measured."""
        device = self.cluster.device
        rates = [row.flops / row.time_us / 1e6 for row in self.rows.values() if row.time_us]
        if device.nominal and any(rates):
            return max(rates)
        return device.fp32_tflops if dtype == "fp32" else device.tflops

    def _row(self, query: Measurement) -> Measurement | None:
        return self.rows.get(query.key) or self._collectives.get(query.shape[1:])

    def _looked_up(self, query: Measurement) -> Estimate | None:
        row = self._row(query)
        if row and _cannot_run(row) and query.shape.kind != "collective":
            raise CannotRun(f"{row.call}, {row.key.direction}: {row.note}")
        free = is_free(query, self.cluster.device.gpu)
        if row and row.time_us is not None and free and query.shape.kind != "collective":
            return Estimate(_SMALLEST_US, "measured", 0.0)  # a view's time is only its timer's
        if row and row.time_us is not None:
            measured = row.status == "measured"
            return Estimate(row.time_us, "measured" if measured else "fitted", _uncertainty(row))
        if free:
            return Estimate(
                0.0 if query.shape.kind == "collective" else _SMALLEST_US, "datasheet", 0.0
            )
        return None

    def _modelled(self, subject: _Subject, queries: list[Measurement]) -> list[Estimate]:
        if subject.kind == "composite":
            return list(self._composites(subject, queries))
        prices = self._from_fit(self._fit(subject), queries)
        if subject.kind == "collective" and self._collectives and self.cluster.device.gpu:
            return self._beyond_small_rows(queries, prices)
        return prices

    def _beyond_small_rows(
        self, queries: list[Measurement], prices: list[Estimate]
    ) -> list[Estimate]:
        """Small collectives show latency, not bandwidth, so they make no large one faster."""
        largest: dict[bool, int] = defaultdict(int)
        for shape in (row.shape for row in self._collectives.values()):
            largest[spans_nodes(shape)] = max(largest[spans_nodes(shape)], shape.sizes[2])
        beyond = [
            at
            for at, query in enumerate(queries)
            if 0 < largest[spans_nodes(query.shape)] < min(query.bytes / 4, _BANDWIDTH_BOUND_BYTES)
        ]
        if not beyond:
            return prices
        shipped = self.profile.fits.get("collective") if self.profile else None
        unaided = self._from_fit(shipped, [queries[at] for at in beyond])
        floors = dict(zip(beyond, unaided, strict=True))
        return [max(price, floors.get(at, price)) for at, price in enumerate(prices)]

    def _from_fit(self, fit: Fit | None, queries: list[Measurement]) -> list[Estimate]:
        if fit is None and self.profile is None:
            error = NOMINAL_ERROR if self.cluster.device.nominal else _ROOFLINE
            times = roofline_us(self.cluster, queries)
            return [Estimate(max(time_us, _SMALLEST_US), "datasheet", error) for time_us in times]
        # The last bits depend on what else is in the batch, and a second run must plan the same.
        columns = (each.astype("float32").tolist() for each in times_of(self.cluster, fit, queries))
        return [
            Estimate(time_us, "fitted" if fitted else "datasheet", uncertainty)
            for time_us, uncertainty, fitted in zip(*columns, strict=True)
        ]

    def _composites(self, subject: _Subject, queries: list[Measurement]) -> Iterator[Estimate]:
        """The sums of their kernels, corrected as such sums were for other sizes of each op."""
        rows, errors = self._lessons.get(subject, []), defaultdict(list)
        sums = list(self._summed([*rows, *queries]))
        for row, price in zip(rows, sums, strict=False):
            errors[row.op, row.dtype, row.key[1:]].append(log((row.time_us or 1) / price.time_us))
        for query, price in zip(queries, sums[len(rows) :], strict=True):
            if found := errors[query.op, query.dtype, query.key[1:]]:
                doubt = hypot(pstdev(found), _DOUBTFUL)
                price = Estimate(price.time_us * exp(fmean(found)), "fitted", doubt)
            yield price

    def _summed(self, ops: list[Measurement]) -> Iterator[Estimate]:
        """Each under the provenance that most of its time has."""
        kernels = [list(kernels_of(op)) for op in ops]
        prices = iter(self.predict_all([kernel for own in kernels for _, kernel in own]))
        for own in kernels:
            times = [(runs * (price := next(prices)).time_us, price) for runs, _ in own]
            time_us = max(sum(time for time, _ in times), _SMALLEST_US)
            fitted = sum(time for time, price in times if price.provenance != "datasheet")
            uncertainty = sum(time * price.uncertainty for time, price in times) / time_us
            # No ratio of other types' times stands in for a product in FP8.
            known = fitted > time_us / 2 and all(kernel.dtype != "fp8" for _, kernel in own)
            yield Estimate(time_us, "fitted" if known else "datasheet", uncertainty)

    def _fit(self, subject: _Subject) -> Fit | None:
        """Only the kinds that are asked for are fitted."""
        if subject not in self._fits:
            fit = (
                self.profile.fits.get(subject.kind) if self.profile and not subject.kernel else None
            )
            if rows := self._lessons.get(subject):
                fit = _fitted(self.cluster, tuple(sorted(rows, key=lambda row: row.key)), fit)
            self._fits[subject] = fit
        return self._fits[subject]


# A run plans again after each round of measuring, which leaves most kinds' rows as they were.
_fitted = lru_cache(maxsize=16)(fit_rows)


def _cannot_run(row: Measurement | None) -> bool:
    return bool(row and row.status == "failed" and not row.timed_out)


def _uncertainty(row: Measurement) -> float:
    noise = row.error
    if noise is None:
        noise = _DOUBTFUL if row.samples else _IMPORTED
    if row.status != "measured":
        return hypot(noise, _DOUBTFUL + _PER_E_FOLD * log(max(row.scale, 1)))
    return hypot(noise, _DOUBTFUL * bool(row.flags))
