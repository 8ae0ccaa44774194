"""Fit the measurements of one kind of op, and estimate times from such a fit."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.model.attention import ATTENTION
from harness.costs.model.collective import COLLECTIVE, as_largest_measured
from harness.costs.model.constants import Constants, usual
from harness.costs.model.dispatch import DISPATCH, HYBRID_EP
from harness.costs.model.expert_block import EXPERT_BLOCK
from harness.costs.model.fit import MOST_CENTRES, Fit, fit
from harness.costs.model.fit_names import fit_name
from harness.costs.model.fp8_gemm import FP8_GEMM
from harness.costs.model.gemm import GEMM, forward_matmuls
from harness.costs.model.grouped_gemm import GROUPED_GEMM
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
    "gemm fp8": FP8_GEMM,
    "gemm fp8_block": FP8_GEMM,
    "grouped_gemm": GROUPED_GEMM,
    "expert_block": EXPERT_BLOCK,
    "dispatch": DISPATCH,
    "dispatch hybridep": HYBRID_EP,
}
NOMINAL_ERROR = 1.0  # of a time on a device with no datasheet and no measurement
_UNRELIABLE_WEIGHT = 0.1  # of a row that is flagged, or was itself extrapolated
_CHUNK = 512  # queries at a time, which keeps their correlations in the cache


class Times(NamedTuple):
    time_us: Array
    uncertainty: Array
    fitted: NDArray[np.bool_]


@cache
def law_of(name: str, gpu: bool = True) -> Law:
    """The law of the fit of this name: its own, or else its kind's."""
    kind = name.split()[0]
    law = LAWS.get(name, LAWS[kind])
    return law if gpu or kind in ("collective", "dispatch") else on_cpu(law, SIZE_COUNTS[kind])


def is_fittable(row: Measurement, gpu: bool) -> bool:
    """Whether a law can be fitted to the row: it has a time, and is not free."""
    timed = row.time_us is not None and 0 < row.time_us < np.inf
    return timed and row.shape.kind in LAWS and not is_free(row, gpu)


def is_free(op: Measurement, gpu: bool) -> bool:
    """Whether the op launches nothing: a collective of one rank, or a GPU op that does no work."""
    if op.shape.kind in ("collective", "dispatch"):
        return op.shape.sizes[0] == 1
    return gpu and not (op.flops or op.bytes)


def fit_rows(
    cluster: Cluster,
    rows: Sequence[Measurement],
    under: Fit | None = None,
    sources: Sequence[str] = (),
    centres: int = MOST_CENTRES,
    start: Constants | None = None,
) -> Fit:
    """Fit a law to `rows`, all of one fit. `under` is the profile's fit that they correct."""
    law = law_of(fit_name(rows[0], cluster.device.gpu), cluster.device.gpu)
    ops, owners, shares = _parts(rows[0].shape.kind, Ops.of(cluster, rows, sources))
    times = np.array([row.time_us for row in rows], float)
    weights = np.array(
        [_UNRELIABLE_WEIGHT if row.flags or row.status == "fitted" else 1 for row in rows]
    )
    # A backward's time is divided between its two matmuls as they were expected to divide it.
    expected = _times(law, under, ops).time_us if len(ops) > len(rows) else np.ones(len(ops))
    times = expected * (times / np.bincount(owners, expected * shares))[owners]
    return fit(law, ops, np.log(times), weights[owners], under, centres, start)


def times_of(cluster: Cluster, kind_fit: Fit | None, queries: Sequence[Measurement]) -> Times:
    """Estimate `queries`, which are of one fit. With no fit, the law has its usual constants."""
    kind, gpu, chunks = queries[0].shape.kind, cluster.device.gpu, []
    law = kind_fit.law if kind_fit else law_of(fit_name(queries[0], gpu), gpu)
    for start in range(0, len(queries), _CHUNK):
        chunk = queries[start : start + _CHUNK]
        ops, owners, shares = _parts(kind, Ops.of(cluster, chunk))
        time_us, uncertainty, fitted = _times(law, kind_fit, ops)
        total = np.bincount(owners, time_us * shares)
        uncertainty = np.bincount(owners, time_us * shares * uncertainty) / total
        chunks.append((total, uncertainty, fitted[: len(chunk)]))
    return Times(*map(np.concatenate, zip(*chunks, strict=True)))


def _parts(kind: str, ops: Ops) -> tuple[Ops, Indices, Array]:
    if kind in ("gemm", "grouped_gemm"):
        return forward_matmuls(ops)
    return ops, np.arange(len(ops)), np.ones(len(ops))


def _times(law: Law, kind_fit: Fit | None, ops: Ops) -> Times:
    error = NOMINAL_ERROR if ops.cluster.device.nominal else law.error
    if kind_fit is None:
        terms = law.terms(usual(law).values, ops)
        none_fitted = np.zeros(len(ops), bool)
        return Times(terms.fixed_us + terms.busy_us, np.full(len(ops), error), none_fitted)
    if law is COLLECTIVE:
        ops = as_largest_measured(ops, kind_fit.constants.factors)
    log_time, near, far = kind_fit.estimate(ops)
    fitted = ops.by_op([law.family(variant) in kind_fit.families for variant in ops.variants])
    uncertainty = np.hypot(near, far)
    return Times(np.exp(log_time), np.maximum(uncertainty, error * ~fitted), fitted)
