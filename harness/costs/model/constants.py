"""Fit a law's constants, and each variant's factors, to measured times."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import exp, log

import numpy as np
from numpy.typing import NDArray

from harness.costs.model.law import Law, Level, Terms
from harness.costs.model.ops import Array, Ops, Variant

_SOURCE = Level(lambda variant: (variant.source,), 0.3)
_RATES = ("arithmetic", "memory", "link")
_NO_DATASHEET = 2.0  # the width of a rate's prior, where the rate that it multiplies is nominal
_MOST_FACTORS = 400  # the rarest labels beyond these are left to the residual
_SCATTER = 0.08  # of a measurement about its law; errors far beyond it count less and less
_INDEPENDENT_ROWS = 300
_FEW_ROWS = 100
_ALL, _ALL_WIDTH = "all", 0.2  # the label that every op carries
_MOST_EVALUATIONS = 60
_DIFFERENCE = 1e-4  # of a constant's logarithm, for a slope by finite differences


@dataclass(frozen=True)
class Constants:
    """A law's fitted constants, and the factors that its variants' labels carry."""

    values: Mapping[str, float]
    # By label: the logarithms of the factors on the fixed time and on the busy time.
    factors: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def log_time(self, law: Law, ops: Ops, terms: Terms) -> Array:
        log_factors = [
            [self.factors.get(label, (0, 0)) for label in labels(law, variant)]
            for variant in ops.variants
        ]
        fixed, busy = np.exp(np.sum(log_factors, axis=1))[ops.which].T
        return np.log(terms.fixed_us * fixed + terms.busy_us * busy)

    def scaled(self, factor: float) -> "Constants":
        """These constants with every op's busy time multiplied by `factor`."""
        fixed, busy = self.factors.get(_ALL, (0, 0))
        return Constants(self.values, {**self.factors, _ALL: (fixed, busy + log(factor))})


def usual(law: Law) -> Constants:
    """The law's constants before any measurement: the centres of their priors."""
    return Constants({name: prior.usual for name, prior in law.priors.items()})


def labels(law: Law, variant: Variant) -> list[str]:
    """The variant's label at each of the law's levels, then its source's, then the common one."""
    levels = enumerate((*law.levels, _SOURCE))
    return [*(" ".join((str(index), *level.label(variant))) for index, level in levels), _ALL]


def fit_constants(
    law: Law, start: Constants, ops: Ops, log_times: Array, weights: Array
) -> Constants:
    """The most probable constants and factors, with priors centred on `start`."""
    names, (free, member) = list(law.priors), _free_labels(law, ops)
    # A law's errors are alike from row to row, so a thousand rows do not outvote the priors.
    weights = weights / (1 + weights.sum() / _INDEPENDENT_ROWS)
    nominal = ops.cluster.device.nominal
    widths = [
        _NO_DATASHEET if nominal and name in _RATES else law.priors[name].width for name in names
    ]
    if law.anchored and len(ops) < _FEW_ROWS:
        # Few rows cannot tell the constants apart, and a slow card is usually slow throughout.
        free, member = {**free, _ALL: _ALL_WIDTH}, np.hstack([member, np.ones((len(ops), 1))])
    # The unknowns are shifts of logarithms: the constants', the fixed factors', the busy factors'.
    prior_widths = np.array([*widths, *free.values(), *free.values()])
    is_factor = np.arange(len(prior_widths)) >= len(names)
    start_factors = [
        [start.factors.get(label, (0, 0)) for label in labels(law, variant)]
        for variant in ops.variants
    ]
    before = np.sum(start_factors, axis=1)[ops.which].T

    def values(shift: Array) -> dict[str, float]:
        return {
            name: start.values[name] * exp(log_factor)
            for name, log_factor in zip(names, shift, strict=False)
        }

    def parts(shift: Array) -> tuple[Array, Array]:
        terms = law.terms(values(shift), ops)
        fixed, busy = np.exp(before + shift[len(names) :].reshape(2, -1) @ member.T)
        return terms.fixed_us * fixed, terms.busy_us * busy

    def errors(shift: Array) -> Array:
        return np.log(np.add(*parts(shift))) - log_times

    def slopes(shift: Array) -> Array:
        """The errors' Jacobian: by differences for the constants, and exact for the factors."""
        error, offsets = errors(shift), _DIFFERENCE * np.eye(len(names), len(shift))
        of_constants = np.array([errors(shift + offset) - error for offset in offsets]).T
        fixed, busy = parts(shift)
        share = (fixed / (fixed + busy))[:, None]
        return np.hstack([of_constants / _DIFFERENCE, member * share, member * (1 - share)])

    shift = _most_probable(errors, slopes, weights, prior_widths, is_factor)
    factors = dict.fromkeys(
        (label for variant in ops.variants for label in labels(law, variant)), (0.0, 0.0)
    )
    factors.update(start.factors)
    for label, (fixed_by, busy_by) in zip(free, shift[len(names) :].reshape(2, -1).T, strict=True):
        factors[label] = factors[label][0] + fixed_by, factors[label][1] + busy_by
    return Constants(values(shift), factors)


def _most_probable(
    errors: Callable[[Array], Array],
    slopes: Callable[[Array], Array],
    weights: Array,
    prior_widths: Array,
    is_factor: NDArray[np.bool_],
) -> Array:
    """The shifts that minimise a robust loss on the rows' errors plus their priors' penalty.

    The solver's unknowns are the shifts over their priors' widths. Its residuals are the rows'
    errors, and then those unknowns.
    """
    from scipy import sparse  # here, so that a plan with no table does not import SciPy
    from scipy.optimize import least_squares

    def residuals(unknowns: Array) -> Array:
        return np.concatenate([errors(unknowns * prior_widths) / _SCATTER, unknowns])

    def jacobian(unknowns: Array) -> sparse.csr_matrix:
        # Sparse, or SciPy takes an SVD of it: seconds over a few hundred factors.
        of_rows = sparse.csr_matrix(slopes(unknowns * prior_widths) * prior_widths / _SCATTER)
        return sparse.vstack([of_rows, sparse.identity(len(unknowns), format="csr")], "csr")

    def loss(squares: Array) -> Array:
        """Each squared residual's loss and its derivatives. A zero second one only reweights."""
        of_rows, of_priors = np.split(squares, [len(weights)])
        # A row's loss is pseudo-Huber: quadratic near the law, and linear far from it. A factor's
        # prior is Student's t: one op that is ten times slower says little about the rest.
        root = np.sqrt(1 + of_rows)
        value = 2 * weights * root, np.where(is_factor, 4 * np.log1p(of_priors / 3), of_priors)
        derivative = weights / root, np.where(is_factor, 4 / (3 + of_priors), 1)
        return np.array([np.concatenate(value), np.concatenate(derivative), np.zeros_like(squares)])

    start = np.zeros_like(prior_widths)
    solution = least_squares(
        residuals, start, jacobian, loss=loss, ftol=2e-4, max_nfev=_MOST_EVALUATIONS
    )
    return solution.x * prior_widths


def _free_labels(law: Law, ops: Ops) -> tuple[dict[str, float], Array]:
    """The labels whose factors are fitted, with their widths, and which ops carry each."""
    carried = [labels(law, variant) for variant in ops.variants]
    rows = np.bincount(ops.which, minlength=len(carried)).tolist()
    counts, widths = Counter[str](), {}
    for index, level in enumerate((*law.levels, _SOURCE)):
        level_counts = Counter[str]()
        for variant_labels, count in zip(carried, rows, strict=True):
            level_counts[variant_labels[index]] += count
        if level is _SOURCE:  # the unnamed source is the one that the others are brought to
            del level_counts[f"{index} "]
        elif law.anchored:  # the commonest label is the law itself
            del level_counts[level_counts.most_common(1)[0][0]]
        counts += level_counts
        widths.update(dict.fromkeys(level_counts, level.width))
    columns = {label: column for column, (label, _) in enumerate(counts.most_common(_MOST_FACTORS))}
    member = np.zeros((len(carried), len(columns)))
    for row, variant_labels in zip(member, carried, strict=True):
        row[[columns[label] for label in variant_labels if label in columns]] = 1
    return {label: widths[label] for label in columns}, member[ops.which]
