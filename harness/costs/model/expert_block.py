"""The law for one rank's fused expert block: two grouped GEMMs, and the kernels around them.

No plan runs such a block. It is how grouped GEMMs are usually measured, so it is fitted to learn
what share of its time is theirs.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.costs.model.fit import Fit
from harness.costs.model.grouped_gemm import GROUPED_GEMM, grouped_terms
from harness.costs.model.law import Level, Prior, Terms, Values
from harness.costs.model.ops import Array, Ops
from harness.costs.roofline import Cluster
from harness.measure.record import CostKey, Measurement, Shape

_WIDE_BYTES = 2  # a GEMM's result has 16 bits, whatever its operands have
# A block this much slower than its law ran on a kernel that the library's tuner picked badly.
_MISTUNED = 1.3


def _skewed(ops: Ops) -> Array:
    return ops.by_op([float(variant.name == "skewed") for variant in ops.variants])


def _rows(values: Values, ops: Ops) -> Array:
    """The rows that the busiest rank gets. Skew averages out over a rank's experts."""
    tokens, _, _, experts, top_k, ep = ops.sizes
    local = experts / ep
    excess = values["skew"] * np.log(ep) ** values["skew_ranks"] / local ** values["skew_experts"]
    rows = tokens * top_k / ep * (1 + _skewed(ops) * excess)
    most = tokens * np.minimum(local, top_k)  # a token picks an expert only once
    return np.minimum(rows, most)


def _gemms(ops: Ops, rows: Array) -> list[Ops]:
    """The block's grouped GEMMs: gate and up together, then down."""
    _, hidden, ffn, experts, _, ep = ops.sizes
    groups, gemms = np.minimum(experts / ep, np.ceil(rows)), []
    for n, k in ((2 * ffn, hidden), (hidden, ffn)):
        moved = ops.item_bytes * (rows + groups * n) * k + _WIDE_BYTES * rows * n
        work = [2 * rows * n * k, moved, *ops.numbers[2:5]]
        gemms.append(replace(ops, numbers=np.array([*work, groups, rows / groups, n, k])))
    return gemms


def _terms(values: Values, ops: Ops) -> Terms:
    tokens, hidden, ffn, experts, top_k, ep = ops.sizes
    rows, skewed = _rows(values, ops), _skewed(ops)
    gemms_us = sum(grouped_terms(values, gemm, skewed).busy_us for gemm in _gemms(ops, rows))
    # Each is in passes at the memory's rate. Rows are gathered before the GEMMs and added up
    # after; the activation reads gate and up; every token of the group is routed, and written.
    permuted = values["permutation"] * rows * hidden * (2 * ops.item_bytes + _WIDE_BYTES)
    activated = values["activation"] * rows * ffn * (2 * _WIDE_BYTES + ops.item_bytes)
    written = values["output"] * tokens * hidden * _WIDE_BYTES
    around_us = (permuted + activated + written) / ops.bytes_per_us
    around_us += tokens * top_k * values["routing_ns"] / 1e3
    fixed, busy = 2 * values["launch_us"] + values["around_us"], gemms_us + around_us

    def features() -> list[Array]:
        sizes = [fixed + busy, tokens, hidden, ffn, experts / ep, ep, rows * ep / experts]
        return [*np.log(sizes), gemms_us / busy, skewed * np.log(2 * ep), skewed * np.log(top_k)]

    return Terms(fixed, busy, features)


def grouped_gemms(
    cluster: Cluster, blocks: Sequence[Measurement], block_fit: Fit, dense_fit: Fit | None
) -> list[Measurement]:
    """Rows for the GEMMs of the balanced blocks, each with its share of the block's time.

    A fit can give the other kernels too much of it. So no GEMM is taken to be faster than
    `dense_fit` makes one with all of its rows and a single weight.
    """
    if not (blocks := [block for block in blocks if block.shape.name == "balanced"]):
        return []
    ops, values, rows = Ops.of(cluster, blocks), block_fit.constants.values, []
    whole = _terms(values, ops)
    slowdowns = np.array([block.time_us for block in blocks]) / (whole.fixed_us + whole.busy_us)
    usable = np.flatnonzero(slowdowns <= _MISTUNED * np.median(slowdowns))
    for gemms in _gemms(ops, _rows(values, ops)):
        terms = grouped_terms(values, gemms)
        times_us = (terms.fixed_us + terms.busy_us) * slowdowns
        if dense_fit:
            times_us = np.maximum(times_us, np.exp(dense_fit.estimate(_as_dense(gemms)).log_time))
        all_sizes = np.rint(gemms.sizes).astype(int).T.tolist()
        for index in usable:
            block, sizes = blocks[index], tuple(all_sizes[index])
            gemm = replace(
                block,
                key=CostKey(f"grouped_mm{sizes} of {block.call}", "forward", "eager"),
                shape=Shape("grouped_gemm", "matmul", sizes),
                flops=float(gemms.flops[index]),
                bytes=float(gemms.bytes[index]),
                time_us=float(times_us[index]),
            )
            rows.append(gemm)
    return rows


def _as_dense(gemms: Ops) -> Ops:
    groups, m, n, k = gemms.sizes
    moved = gemms.bytes - gemms.item_bytes * (groups - 1) * n * k
    numbers = [gemms.flops, moved, *gemms.numbers[2:5], np.ones_like(m), groups * m, n, k]
    variants = tuple(variant._replace(name="matmul", impl="eager") for variant in gemms.variants)
    return replace(gemms, variants=variants, numbers=np.array(numbers))


EXPERT_BLOCK = replace(
    GROUPED_GEMM,
    terms=_terms,
    priors={
        **GROUPED_GEMM.priors,
        "around_us": Prior(18.0, 0.7),
        "permutation": Prior(1.2, 0.5),
        "activation": Prior(1.3, 0.2),
        "output": Prior(1.5, 0.8),
        "routing_ns": Prior(0.2, 1.0),
        "skew": Prior(2.0, 0.5),
        "skew_ranks": Prior(1.0, 0.3),
        "skew_experts": Prior(0.5, 0.3),
    },
    levels=(Level(lambda variant: (variant.group,), 0.05),),
    lengths=(6, 8, 4, 4, 6, 6, 6, 1.5, 4, 4),
    error=0.3,
    glitch=np.log(_MISTUNED),
)
