"""The estimated time of any op or collective on one device, and where the estimate came from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import exp, hypot, log
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Literal, NamedTuple

from harness.costs.attention_kernels import kernel_ratio
from harness.costs.cold import ColdStarts
from harness.costs.composite import kernels_of
from harness.costs.model.dispatch import usual_sms
from harness.costs.model.expert_block import grouped_gemms
from harness.costs.model.fit import Fit
from harness.costs.model.fit_cache import cached_fit
from harness.costs.model.fit_names import fit_name, plain_name
from harness.costs.model.kinds import NOMINAL_ERROR, is_fittable, is_free, times_of
from harness.costs.model.profile import Profile, profile_of
from harness.costs.roofline import Cluster, Group, arithmetic_share, roofline_us
from harness.costs.rows import (
    Dispatch,
    collective_row,
    dispatch_row,
    is_brief_traced_call,
    spans_nodes,
)
from harness.costs.topology import collective_us
from harness.measure.record import CostKey, Measurement
from harness.ops.composite_parts import is_known

if TYPE_CHECKING:
    from harness.measure.job import Job

Provenance = Literal["measured", "fitted", "datasheet"]
PROVENANCES: tuple[Provenance, ...] = ("measured", "fitted", "datasheet")

# Assumed standard deviations of the logarithm of a time.
_IMPORTED = 0.03  # a row that does not say how its samples spread
_UNRELIABLE = 0.1  # a row that has too few samples, is flagged, or was extrapolated
_PER_E_FOLD = 0.06  # added for each factor of e between the op's size and the size that was timed
_ROOFLINE = 0.5
_BANDWIDTH_BOUND_BYTES = 2**25  # from about here on, NCCL uses the protocol of its largest calls
_COMPUTE_KINDS = ("gemm", "grouped_gemm", "attention", "composite")
_OP_KINDS = (*_COMPUTE_KINDS, "expert_block", "scan", "pointwise")
_SMALLEST_US = 1e-3  # so that estimates can be divided by


class Estimate(NamedTuple):
    time_us: float
    provenance: Provenance
    uncertainty: float  # the standard deviation of the logarithm of the time


class CannotRun(Exception):
    """The op failed on this device, so nothing that needs it may be planned."""


class _FitKey(NamedTuple):
    """Which fit a row belongs to: a named one, or a separate one for a user's own kernel."""

    name: str
    kernel: str

    @classmethod
    def of(cls, row: Measurement, gpu: bool) -> "_FitKey":
        return cls(fit_name(row, gpu), row.key.impl if "@" in row.key.impl else "")


class CostModel:
    """Estimates times from measured rows, else from fits to them, else from the datasheet."""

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
        self._rows_to_fit: dict[_FitKey, list[Measurement]] = defaultdict(list)
        self._collectives: dict[tuple[str, tuple[int, ...]], Measurement] = {}
        gpu = cluster.device.gpu
        for row in rows.values():
            if row.shape.kind == "sustained" and row.status == "measured" and not row.is_thin:
                self.slowdown, self.knows_slowdown = max(self.slowdown, row.scale), True
            elif row.shape.kind == "composite" and row.time_us and is_known(*row.shape[1:]):
                self._rows_to_fit[_FitKey.of(row, gpu)].append(row)
            elif is_fittable(row, gpu) and not (self.profile and is_brief_traced_call(row)):
                self._rows_to_fit[_FitKey.of(row, gpu)].append(self._on_profile_kernel(row)[0])
                if row.shape.kind == "collective":
                    self._collectives[row.shape[1:]] = row
        self._cold = None if gpu else ColdStarts(rows.values())
        self._fits: dict[_FitKey, Fit | None] = {}
        self._modelled_shapes: dict[Fit | None, dict[object, Estimate]] = defaultdict(dict)
        self._estimates: dict[tuple[object, ...], Estimate] = {}

    def op(self, job: "Job") -> Estimate:
        """The job's time as it runs in training: under sustained load, and after other ops."""
        if job.key not in self._estimates:
            self._estimates[job.key] = self.in_training(query := job.record(), self.predict(query))
        return self._estimates[job.key]

    def without_op_rows(self) -> "CostModel":
        """A cost model that knows ops from the profile alone, at the table's sustained slowdown."""
        if not any(row.time_us and row.shape.kind in _OP_KINDS for row in self.rows.values()):
            return self
        kept = {key: row for key, row in self.rows.items() if row.shape.kind == "sustained"}
        return CostModel(self.cluster, kept, self.profile or False)

    def kernel_ratio(self, job: "Job") -> float:
        """The time of the attention kernel that the job's row ran on, over the profile's kernel."""
        row = self.rows.get(job.key)
        return self._on_profile_kernel(row)[1] if row and row.time_us else 1.0

    def _on_profile_kernel(self, row: Measurement) -> tuple[Measurement, float]:
        """The row with its time converted to the profile's attention kernel, and their ratio.

        Attention on a kernel that the profile lacks is fitted as a multiple of the one it has.
        """
        kind, name, _ = row.shape
        if kind != "attention":
            return row, 1.0
        fit = self.profile.fits.get(fit_name(row, True)) if self.profile else None
        if row.key.impl == "eager":  # torch's pick, which a query cannot know
            row = replace(row, shape=row.shape._replace(name="sdpa"))
        elif fit and any(group.split()[0] == name for group in fit.groups):
            return row, 1.0
        ratio = kernel_ratio(self.cluster.device.architecture, name)
        return replace(row, time_us=row.time_us and row.time_us / ratio), ratio

    def in_training(self, query: Measurement, estimate: Estimate) -> Estimate:
        """Add to an estimate a CPU's cold-cache penalty, and a GPU's sustained slowdown."""
        if self._cold and estimate.time_us:
            row = self._row(query)
            cold_us = row.launch_us if row and row.time_us else self._cold.time_us(query)
            estimate = estimate._replace(time_us=estimate.time_us + (cold_us or 0))
        if self.slowdown > 1 and query.shape.kind in _COMPUTE_KINDS:
            slower = 1 + (self.slowdown - 1) * arithmetic_share(self.cluster.device, query)
            return estimate._replace(time_us=estimate.time_us * slower)
        return estimate

    def collective(self, kind: str, group: Group, size: float) -> Estimate:
        """The time of a collective in training. `size` is the whole buffer, in bytes."""
        if (key := (kind, group, size)) not in self._estimates:
            self.prefetch(collectives=[key])
        return self._estimates[key]

    def dispatch(
        self, dispatcher: str, group: Group, tokens: int, hidden: int, top_k: int, combine: bool
    ) -> Estimate:
        """The time of one dispatch, or one combine, by "deepep" or "hybridep".

        Each of a rank's `tokens` rows of bf16 goes to `top_k` uniformly chosen experts.
        """
        if (key := (dispatcher, group, tokens, hidden, top_k, combine)) not in self._estimates:
            sms = usual_sms(dispatcher, self.cluster.device)
            sizes = Dispatch(group.ranks, self.cluster.in_node(group), tokens, hidden, top_k, sms)
            query = dispatch_row(dispatcher, "combine" if combine else "dispatch", "bf16", sizes)
            self._estimates[key] = self.predict(query)
        return self._estimates[key]

    def prefetch(
        self, jobs: Iterable["Job"] = (), collectives: Iterable[tuple[str, Group, float]] = ()
    ) -> None:
        """Estimate many times at once, which is far quicker than asking for them one by one."""
        queries = {job.key: job.record() for job in jobs if job.key not in self._estimates}
        rows = ((self.rows.get(key), query) for key, query in queries.items())
        runnable = [query for row, query in rows if not _cannot_run(row)]
        for query, estimate in zip(runnable, self.predict_all(runnable), strict=True):
            self._estimates[query.key] = self.in_training(query, estimate)
        keys = [key for key in dict.fromkeys(collectives) if key not in self._estimates]
        switched = [self._switched_query(*key) for key in keys]
        if self.cluster.topology == "switched":
            estimates = map(self.in_training, switched, self.predict_all(switched))
            self._estimates.update(zip(keys, estimates, strict=True))
        elif keys:
            for key, share in zip(keys, self._achieved_shares(switched), strict=True):
                time_us = collective_us(self.cluster, *key) / share
                self._estimates[key] = Estimate(time_us, "datasheet", _ROOFLINE)

    def _switched_query(self, kind: str, group: Group, size: float) -> Measurement:
        """The query for this collective's time if the devices were behind a switch."""
        ranks, per_node = group.ranks, self.cluster.in_node(group)
        query = collective_row(kind, ranks, per_node, size)
        if kind == "send_recv" and ranks > 2 and query.shape[1:] not in self._collectives:
            return collective_row(kind, 2, 2 if per_node == ranks else 1, size)  # the worst pair
        return query

    def _achieved_shares(self, queries: list[Measurement]) -> list[float]:
        """The share of the datasheet's speed that the device's library reaches behind a switch.

        Only this ratio carries over to other wiring. No measured or fitted time does.
        """
        if self.profile is None:
            return [1.0] * len(queries)
        real = times_of(self.cluster, self.profile.fits.get("collective"), queries).time_us
        pairs = zip(roofline_us(self.cluster, queries), real.tolist(), strict=True)
        return [min(1.0, ideal_us / real_us) or 1.0 for ideal_us, real_us in pairs]

    def predict(self, query: Measurement) -> Estimate:
        """The query's time as it would be measured alone, in a burst."""
        return self.predict_all([query])[0]

    def predict_all(self, queries: Sequence[Measurement]) -> list[Estimate]:
        by_index, to_model = {}, defaultdict(list)
        for index, query in enumerate(queries):
            if estimate := self._looked_up(query):
                by_index[index] = estimate
            else:
                to_model[_FitKey.of(query, self.cluster.device.gpu)].append(index)
        for fit_key, indices in to_model.items():
            fitted, ratios = zip(
                *(self._on_profile_kernel(queries[index]) for index in indices), strict=True
            )
            estimates = self._modelled(fit_key, list(fitted))
            for index, estimate, ratio in zip(indices, estimates, ratios, strict=True):
                by_index[index] = (
                    estimate if ratio == 1 else estimate._replace(time_us=estimate.time_us * ratio)
                )
        return [by_index[index] for index in range(len(queries))]

    def peak_tflops(self, dtype: str) -> float:
        """The peak rate that MFU is a share of. Without a datasheet, the best rate measured."""
        device = self.cluster.device
        rows = self.rows.values() if device.nominal else ()
        rates = [row.flops / row.time_us / 1e6 for row in rows if row.time_us]
        if any(rates):
            return max(rates)
        return device.fp32_tflops if dtype == "fp32" else device.tflops

    def _row(self, query: Measurement) -> Measurement | None:
        return self.rows.get(query.key) or self._collectives.get(query.shape[1:])

    def _looked_up(self, query: Measurement) -> Estimate | None:
        """The estimate if no model is needed: the table has the op's time, or the op is free."""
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
            moves_data = query.shape.kind in ("collective", "dispatch")
            return Estimate(0.0 if moves_data else _SMALLEST_US, "datasheet", 0.0)
        return None

    def _modelled(self, fit_key: _FitKey, queries: list[Measurement]) -> list[Estimate]:
        if fit_key.name == "composite":
            return list(self._composites(fit_key, queries))
        fit = self._fit(fit_key) or self._fit(fit_key._replace(name=plain_name(fit_key.name)))
        estimates = self._from_fit(fit, queries)
        if fit_key.name == "collective" and self._collectives and self.cluster.device.gpu:
            return self._beyond_small_rows(queries, estimates)
        return estimates

    def _beyond_small_rows(
        self, queries: list[Measurement], estimates: list[Estimate]
    ) -> list[Estimate]:
        """Keep collectives far larger than any measured one from beating the profile's time.

        Small collectives show latency, not bandwidth, so they must make no large one faster.
        """
        largest: dict[bool, int] = defaultdict(int)
        for shape in (row.shape for row in self._collectives.values()):
            largest[spans_nodes(shape)] = max(largest[spans_nodes(shape)], shape.sizes[2])
        beyond = [
            index
            for index, query in enumerate(queries)
            if 0 < largest[spans_nodes(query.shape)] < min(query.bytes / 4, _BANDWIDTH_BOUND_BYTES)
        ]
        if not beyond:
            return estimates
        shipped = self.profile.fits.get("collective") if self.profile else None
        unaided = self._from_fit(shipped, [queries[index] for index in beyond])
        floors = dict(zip(beyond, unaided, strict=True))
        return [
            max(estimate, floors.get(index, estimate)) for index, estimate in enumerate(estimates)
        ]

    def _from_fit(self, fit: Fit | None, queries: list[Measurement]) -> list[Estimate]:
        # A dispatch has no roofline but its law.
        if fit is None and self.profile is None and queries[0].shape.kind != "dispatch":
            error = NOMINAL_ERROR if self.cluster.device.nominal else _ROOFLINE
            times = roofline_us(self.cluster, queries)
            return [Estimate(max(time_us, _SMALLEST_US), "datasheet", error) for time_us in times]
        # Calls that differ, as in how their leading dimensions split the rows, often cost alike.
        keys = [(q.op, q.key[1:], q.dtype, q.shape, q.flops, q.bytes) for q in queries]
        known = self._modelled_shapes[fit]
        if new := {
            key: query for key, query in zip(keys, queries, strict=True) if key not in known
        }:
            modelled = times_of(self.cluster, fit, list(new.values()))
            # The last bits depend on the rest of the batch, and a second run must plan the same.
            columns = (column.astype("float32").tolist() for column in modelled)
            for key, time_us, uncertainty, fitted in zip(new, *columns, strict=True):
                known[key] = Estimate(time_us, "fitted" if fitted else "datasheet", uncertainty)
        return [known[key] for key in keys]

    def _composites(self, fit_key: _FitKey, queries: list[Measurement]) -> Iterator[Estimate]:
        """Composite ops as sums of kernels, corrected by such sums' errors at measured sizes."""
        rows, errors = self._rows_to_fit.get(fit_key, []), defaultdict(list)
        sums = list(self._summed([*rows, *queries]))
        for row, estimate in zip(rows, sums, strict=False):
            errors[row.op, row.dtype, row.key[1:]].append(
                log((row.time_us or 1) / estimate.time_us)
            )
        for query, estimate in zip(queries, sums[len(rows) :], strict=True):
            if log_ratios := errors[query.op, query.dtype, query.key[1:]]:
                uncertainty = hypot(pstdev(log_ratios), _UNRELIABLE)
                estimate = Estimate(
                    estimate.time_us * exp(fmean(log_ratios)), "fitted", uncertainty
                )
            yield estimate

    def _summed(self, ops: list[Measurement]) -> Iterator[Estimate]:
        """Each op as the sum of its kernels, under the provenance that most of its time has."""
        kernels = [list(kernels_of(op)) for op in ops]
        estimates = iter(
            self.predict_all([kernel for op_kernels in kernels for _, kernel in op_kernels])
        )
        for op_kernels in kernels:
            times = [
                (runs * (estimate := next(estimates)).time_us, estimate) for runs, _ in op_kernels
            ]
            time_us = max(sum(time for time, _ in times), _SMALLEST_US)
            fitted = sum(time for time, estimate in times if estimate.provenance != "datasheet")
            uncertainty = sum(time * estimate.uncertainty for time, estimate in times) / time_us
            # No ratio of other types' times stands in for a matmul in FP8.
            known = fitted > time_us / 2 and all(
                kernel.dtype != "fp8" or estimate.provenance != "datasheet"
                for (_, kernel), (_, estimate) in zip(op_kernels, times, strict=True)
            )
            yield Estimate(time_us, "fitted" if known else "datasheet", uncertainty)

    def _fit(self, fit_key: _FitKey) -> Fit | None:
        """The fit for this key, made on first use so that only the kinds asked for are fitted."""
        if fit_key not in self._fits:
            fit = (
                self.profile.fits.get(fit_key.name) if self.profile and not fit_key.kernel else None
            )
            if rows := [*self._rows_to_fit.get(fit_key, []), *self._within_blocks(fit_key)]:
                fit = cached_fit(self.cluster, tuple(sorted(rows, key=lambda row: row.key)), fit)
            self._fits[fit_key] = fit
        return self._fits[fit_key]

    def _within_blocks(self, fit_key: _FitKey) -> list[Measurement]:
        """For a grouped GEMM's fit, the rows that the table's expert blocks imply."""
        of_blocks = fit_key._replace(name=fit_key.name.replace("grouped_gemm", "expert_block"))
        blocks = self._rows_to_fit.get(of_blocks) if of_blocks != fit_key else None
        if not (blocks and (fit := self._fit(of_blocks))):
            return []
        dense = self._fit(fit_key._replace(name=fit_key.name.removeprefix("grouped_")))
        return grouped_gemms(self.cluster, blocks, fit, dense)


def _cannot_run(row: Measurement | None) -> bool:
    return bool(row and row.status == "failed" and not row.timed_out)


def _uncertainty(row: Measurement) -> float:
    """The standard deviation of the logarithm of a stored row's time."""
    noise = row.error
    if noise is None:
        noise = _UNRELIABLE if row.samples else _IMPORTED
    if row.status != "measured":
        return hypot(noise, _UNRELIABLE + _PER_E_FOLD * log(max(row.scale, 1)))
    return hypot(noise, _UNRELIABLE if row.flags else 0.0)
