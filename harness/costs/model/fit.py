"""A law with its constants and its residual: one device's model of one kind of op."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from harness.costs.model.constants import Constants, fit_constants, labels, usual
from harness.costs.model.law import Law
from harness.costs.model.ops import Array, Indices, Ops
from harness.costs.model.residual import Covariance, Residual, interpolate, nearby, tune

Z90 = 1.645  # a 90 % interval reaches so many standard deviations either way
MOST_CENTRES = 2000
_LAW_ROWS = 2000  # more add time and no accuracy to a dozen constants
_RESIDUAL_ROWS = 12_000
_TUNING_ROWS = 40, 200, 900  # the least to tune on; then a sample's least and most
_PRIOR_ROWS = 4  # the law's own error counts as so many rows
_GAP = 0.1


class LogTime(NamedTuple):
    """The logarithms of estimated times, and two parts of their standard deviation."""

    log_time: Array
    near: Array  # the error where there are measurements
    far: Array  # the error added by distance from the measurements


@dataclass(frozen=True, eq=False)
class Fit:
    law: Law
    constants: Constants
    residual: Residual
    groups: tuple[str, ...]  # the variants that were measured, the commonest first
    families: frozenset[str]
    box: Array  # the least and the greatest of each feature
    spread: float  # turns nearby errors into a standard deviation, so that 90 % intervals hold
    under: "Fit | None" = None  # the profile that this corrects
    kept: float = 1.0  # how much of that profile's residual holds here

    def estimate(self, ops: Ops) -> LogTime:
        return self._estimate(ops)[0]

    def _estimate(self, ops: Ops) -> tuple[LogTime, Array]:
        """The estimates, and the residual's part of them."""
        terms = self.law.terms(self.constants.values, ops)
        features = np.array(terms.features()).T
        residual, errors, closest = self.residual.at(features, _codes(self.law, self.groups, ops))
        log_time = self.constants.log_time(self.law, ops, terms) + residual
        beyond = np.maximum(np.maximum(self.box[0] - features, features - self.box[1]), 0)
        far = np.hypot(self.law.drift * np.sqrt(beyond.max(axis=1)), self._unseen(ops))
        if self.under:
            below, its_residual = self.under._estimate(ops)
            log_time += self.kept * its_residual
            # Where the profile was measured, only the correction is an extrapolation.
            far = np.minimum(far, np.hypot(below.far, (log_time - below.log_time) / 2))
        near = self.spread * _scatter(self.residual.covariance, errors, closest)
        return LogTime(log_time, near, far), residual

    def _unseen(self, ops: Ops) -> Array:
        """The uncertainty from labels never measured, whose factors are known only by priors."""
        variances = [
            sum(
                level.width**2
                for level, label in zip(self.law.levels, labels(self.law, variant), strict=False)
                if label not in self.constants.factors
            )
            for variant in ops.variants
        ]
        if not self.law.anchored:  # two factors go through any two rows, and prove nothing
            seen = dict(zip(self.groups, np.bincount(self.residual.groups).tolist(), strict=False))
            for index, variant in enumerate(ops.variants):
                if rows := seen.get(variant.group):
                    variances[index] += (self.law.levels[-1].width / (1 + rows**2 / 2)) ** 2
        return np.sqrt(ops.by_op(variances))


def fit(
    law: Law,
    ops: Ops,
    log_times: Array,
    weights: Array,
    under: Fit | None = None,
    centres: int = MOST_CENTRES,
    start: Constants | None = None,
) -> Fit:
    """Fit the law's constants, then a residual to what they miss, then the intervals' width.

    `under` is the profile's fit, if these rows correct one. Without it, `start` may give constants
    that are likelier than the usual ones.
    """
    chosen = _sample(len(ops), _RESIDUAL_ROWS)
    ops, log_times, weights = ops[chosen], log_times[chosen], weights[chosen]
    start = under.constants if under else start or usual(law)
    under_residual = under._estimate(ops)[1] if under else np.zeros(len(ops))
    law_rows = _sample(len(ops), _LAW_ROWS, ops.which)
    constants = fit_constants(
        law, start, ops[law_rows], (log_times - under_residual)[law_rows], weights[law_rows]
    )
    terms = law.terms(constants.values, ops)
    features = np.array(terms.features()).T
    log_errors = log_times - under_residual - constants.log_time(law, ops, terms)
    # Other software has other quirks. Regress on the profile's, starting from all of them.
    slope = (under_residual @ log_errors) / (under_residual @ under_residual + 0.03)
    lost = float(np.clip(-slope, 0, 1))
    log_errors += lost * under_residual
    glitches = np.where(log_errors > law.glitch, log_errors, 0)
    log_errors -= glitches

    counts: dict[str, int] = {}
    for variant, count in zip(ops.variants, np.bincount(ops.which), strict=False):
        counts[variant.group] = counts.get(variant.group, 0) + count
    groups = tuple(sorted(counts, key=lambda group: -counts[group]))
    codes = _codes(law, groups, ops)
    covariance = _covariance(law, features, codes, log_errors, ops.cluster.device.gpu)
    residual, left_out, correlations = interpolate(
        covariance, features, codes, log_errors, weights, centres
    )

    # Sources differ, and a later query comes from none of them: their factors count as error.
    anonymous = replace(
        ops, variants=tuple(variant._replace(source="") for variant in ops.variants)
    )
    left_out = left_out + glitches + constants.log_time(law, ops, terms)
    left_out -= constants.log_time(law, anonymous, terms)
    residual, spread = _calibrated(law, residual, left_out, correlations)
    families = frozenset(map(law.family, ops.variants)) | (under.families if under else frozenset())
    box = np.array([features.min(axis=0), features.max(axis=0)])
    return Fit(law, constants, residual, groups, families, box, spread, under, 1 - lost)


def _covariance(
    law: Law, features: Array, codes: Indices, log_errors: Array, gpu: bool
) -> Covariance:
    """The residual's covariance: tuned if a GPU has enough rows, and else the law's usual one."""
    least, usual_rows, most = _TUNING_ROWS
    size = max(2 * float(np.abs(log_errors).mean()), 0.05)
    start = Covariance(np.array(law.lengths, float), size, size / 4, law.shared)
    if len(log_errors) < least or not gpu:
        return start
    sample = _sample(len(log_errors), int(np.clip(len(log_errors) // 5, usual_rows, most)))
    reach = 4 * np.quantile(np.abs(log_errors), 0.8) + 0.01  # a glitch must not set the lengths
    return tune(
        start, features[sample], codes[sample], np.clip(log_errors[sample], -reach, reach), 20
    )


def _calibrated(
    law: Law, residual: Residual, left_out: Array, correlations: Array
) -> tuple[Residual, float]:
    """Scale the errors until nine in ten of the rows, each left out, lie in their intervals."""
    rows = len(left_out)
    # The constants saw every row, so left-out errors are too small, and far too small in a few.
    floor = _PRIOR_ROWS / (_PRIOR_ROWS + rows**1.5 / 2) * law.error / 2
    residual = replace(residual, errors=np.hypot(residual.errors, floor))
    if len(residual.errors) == rows:
        np.fill_diagonal(correlations, 0)
    errors = nearby(correlations, residual.errors, float(residual.errors.mean()))
    ratios = np.abs(left_out) / _scatter(residual.covariance, errors, correlations.max(axis=1))
    seen = float(np.quantile(ratios, 0.9)) / Z90 * (1 + len(law.priors) / (rows + 20))
    return residual, (rows * seen + 3 * _PRIOR_ROWS * 1.25) / (rows + 3 * _PRIOR_ROWS)


def _scatter(covariance: Covariance, errors: Array, closest: Array) -> Array:
    """The errors nearby, and part of the residual that the nearest centre leaves unexplained."""
    return np.sqrt(errors**2 + _GAP * covariance.signal**2 * np.abs(1 - closest**2))


def _codes(law: Law, groups: tuple[str, ...], ops: Ops) -> Indices:
    """The index in `groups` of each op's variant."""
    other = 0 if law.anchored else -1
    names = [variant.group for variant in ops.variants]
    return ops.by_op([groups.index(name) if name in groups else other for name in names])


def _sample(rows: int, most: int, which: Indices | None = None) -> Indices:
    """The indices of a fixed random sample. With `which`, a rare variant keeps some rows."""
    order = np.random.default_rng(0).permutation(rows)
    chosen = [order[:most]]
    if which is not None and rows > most:
        chosen += [order[which[order] == variant][:20] for variant in np.unique(which)]
    return np.unique(np.concatenate(chosen))
