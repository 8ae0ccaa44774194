"""Fit the measurements of one kind of op, and estimate times from such a fit."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.model.attention import ATTENTION
from harness.costs.model.collective import COLLECTIVE
from harness.costs.model.constants import usual
from harness.costs.model.fit import MOST_CENTRES, Fit, fit
from harness.costs.model.gemm import GEMM, forward_matmuls
from harness.costs.model.law import Law
from harness.costs.model.ops import Array, Indices, Ops
from harness.costs.model.pointwise import POINTWISE, SCAN, on_cpu
from harness.costs.roofline import Cluster
from harness.costs.rows import SIZE_COUNTS
from harness.measure.record import Measurement

LAWS = {
    "gemm": GEMM,
    "attention": ATTENTION,
    "scan": SCAN,
    "pointwise": POINTWISE,
    "collective": COLLECTIVE,
}
NOMINAL_ERROR = 1.0  # of a time on a device with no datasheet and no measurement
_UNRELIABLE_WEIGHT = 0.1  # of a row that is flagged, or was itself extrapolated
_CHUNK = 512  # queries at a time, which keeps their correlations in the cache


class Times(NamedTuple):
    time_us: Array
    uncertainty: Array
    fitted: NDArray[np.bool_]


@cache
def law_of(kind: str, gpu: bool) -> Law:
    return LAWS[kind] if gpu or kind == "collective" else on_cpu(LAWS[kind], SIZE_COUNTS[kind])


def is_fittable(row: Measurement, gpu: bool) -> bool:
    """Whether a law can be fitted to the row: it has a time, and is not free."""
    timed = row.time_us is not None and 0 < row.time_us < np.inf
    return timed and row.shape.kind in LAWS and not is_free(row, gpu)


def is_free(op: Measurement, gpu: bool) -> bool:
    """Whether the op launches nothing: a collective of one rank, or a GPU op that does no work."""
    if op.shape.kind == "collective":
        return op.shape.sizes[0] == 1
    return gpu and not (op.flops or op.bytes)


def fit_rows(
    cluster: Cluster,
    rows: Sequence[Measurement],
    under: Fit | None = None,
    sources: Sequence[str] = (),
    centres: int = MOST_CENTRES,
) -> Fit:
    """Fit a law to `rows`, all of one kind. `under` is the profile's fit that they correct."""
    law = law_of(rows[0].shape.kind, cluster.device.gpu)
    ops, owners, shares = _parts(rows[0].shape.kind, Ops.of(cluster, rows, sources))
    times = np.array([row.time_us for row in rows], float)
    weights = np.array(
        [_UNRELIABLE_WEIGHT if row.flags or row.status == "fitted" else 1 for row in rows]
    )
    # A backward's time is divided between its two matmuls as they were expected to divide it.
    expected = _times(law, under, ops).time_us if len(ops) > len(rows) else np.ones(len(ops))
    times = expected * (times / np.bincount(owners, expected * shares))[owners]
    return fit(law, ops, np.log(times), weights[owners], under, centres)


def times_of(cluster: Cluster, kind_fit: Fit | None, queries: Sequence[Measurement]) -> Times:
    """Estimate `queries`, which are of one kind. With no fit, the law has its usual constants."""
    kind = queries[0].shape.kind
    law, chunks = law_of(kind, cluster.device.gpu), []
    for start in range(0, len(queries), _CHUNK):
        chunk = queries[start : start + _CHUNK]
        ops, owners, shares = _parts(kind, Ops.of(cluster, chunk))
        time_us, uncertainty, fitted = _times(law, kind_fit, ops)
        total = np.bincount(owners, time_us * shares)
        uncertainty = np.bincount(owners, time_us * shares * uncertainty) / total
        chunks.append((total, uncertainty, fitted[: len(chunk)]))
    return Times(*map(np.concatenate, zip(*chunks, strict=True)))


def _parts(kind: str, ops: Ops) -> tuple[Ops, Indices, Array]:
    return forward_matmuls(ops) if kind == "gemm" else (ops, np.arange(len(ops)), np.ones(len(ops)))


def _times(law: Law, kind_fit: Fit | None, ops: Ops) -> Times:
    error = NOMINAL_ERROR if ops.cluster.device.nominal else law.error
    if kind_fit is None:
        terms = law.terms(usual(law).values, ops)
        none_fitted = np.zeros(len(ops), bool)
        return Times(terms.fixed_us + terms.busy_us, np.full(len(ops), error), none_fitted)
    log_time, near, far = kind_fit.estimate(ops)
    fitted = ops.by_op([law.family(variant) in kind_fit.families for variant in ops.variants])
    uncertainty = np.hypot(near, far)
    return Times(np.exp(log_time), np.maximum(uncertainty, error * ~fitted), fitted)
