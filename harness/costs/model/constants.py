"""Fit a law's constants, and each variant's factors, to measured times."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import exp

import numpy as np

from harness.costs.model.law import Law, Level, Terms
from harness.costs.model.ops import Array, Ops, Variant

_SOURCE = Level(lambda each: (each.source,), 0.3)
_RATES = ("arithmetic", "memory", "link")
_NO_DATASHEET = 2.0  # the width of a rate's prior, where the rate that it multiplies is nominal
_MOST_FACTORS = 400  # the rarest labels beyond these are left to the residual
_SCATTER = 0.08  # of a measurement about its law; misses far beyond it count less and less
_INDEPENDENT_ROWS = 300
_FEW_ROWS = 100
_ALL, _ALL_WIDTH = "all", 0.2  # the label that every op carries
_STEPS = 30


@dataclass(frozen=True)
class Constants:
    values: Mapping[str, float]
    # By label: the logarithms of the factors on the fixed time and on the busy time.
    factors: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def log_time(self, law: Law, ops: Ops, terms: Terms) -> Array:
        found = [
            [self.factors.get(label, (0, 0)) for label in labels(law, each)]
            for each in ops.variants
        ]
        fixed, busy = np.exp(np.sum(found, axis=1))[ops.which].T
        return np.log(terms.fixed_us * fixed + terms.busy_us * busy)


def usual(law: Law) -> Constants:
    return Constants({name: prior.usual for name, prior in law.priors.items()})


def labels(law: Law, variant: Variant) -> list[str]:
    levels = enumerate((*law.levels, _SOURCE))
    return [*(" ".join((str(index), *level.label(variant))) for index, level in levels), _ALL]


def fit_constants(
    law: Law, start: Constants, ops: Ops, log_times: Array, weights: Array
) -> Constants:
    """The most probable constants, with log-normal priors centred on `start`.

    Levenberg-Marquardt on the normal equations: the factors' derivatives are known, and a general
    solver that does not use them takes seconds over a few hundred factors.
    """
    names, (free, member) = list(law.priors), _free_labels(law, ops)
    # A law's misses are alike from row to row, so a thousand rows do not outvote the priors.
    weights = weights / (1 + weights.sum() / _INDEPENDENT_ROWS)
    nominal = ops.cluster.device.nominal
    widths = [
        _NO_DATASHEET if nominal and name in _RATES else law.priors[name].width for name in names
    ]
    if law.anchored and len(ops) < _FEW_ROWS:
        # They cannot tell the constants apart, and a card that is slow is usually slow throughout.
        free, member = {**free, _ALL: _ALL_WIDTH}, np.hstack([member, np.ones((len(ops), 1))])
    precision = np.array([*widths, *free.values(), *free.values()]) ** -2.0
    # A factor's prior is Student's t: one op that is ten times slower says little about the rest.
    is_factor = np.arange(len(precision)) >= len(names)
    held = [[start.factors.get(label, (0, 0)) for label in labels(law, v)] for v in ops.variants]
    before = np.sum(held, axis=1)[ops.which].T

    def values(shift: Array) -> dict[str, float]:
        return {name: start.values[name] * exp(by) for name, by in zip(names, shift, strict=False)}

    def parts(shift: Array) -> tuple[Array, Array]:
        terms = law.terms(values(shift), ops)
        fixed, busy = np.exp(before + shift[len(names) :].reshape(2, -1) @ member.T)
        return terms.fixed_us * fixed, terms.busy_us * busy

    def misses(shift: Array) -> Array:
        return log_times - np.log(np.add(*parts(shift)))

    def loss(shift: Array, miss: Array) -> float:
        """Pseudo-Huber: a square near the law, and a straight line far from it."""
        squares = precision * shift**2
        prior = np.where(is_factor, 2 * np.log1p(squares / 3), squares / 2)
        return float(weights @ np.hypot(1, miss / _SCATTER) + prior.sum())

    shift, damping = np.zeros(len(precision)), 1.0
    miss = misses(shift)
    for _ in range(_STEPS):
        nudges = 1e-4 * np.eye(len(names), len(shift))
        slopes = np.array([(miss - misses(shift + nudge)) / 1e-4 for nudge in nudges]).T
        fixed, busy = parts(shift)
        share = (fixed / (fixed + busy))[:, None]
        root = np.sqrt(weights / np.hypot(1, miss / _SCATTER)) / _SCATTER
        jacobian = np.hstack([slopes, member * share, member * (1 - share)]) * root[:, None]
        firmness = precision * np.where(is_factor, 4 / (3 + precision * shift**2), 1)
        normal, pull = jacobian.T @ jacobian, jacobian.T @ (root * miss) - firmness * shift
        old = loss(shift, miss)
        while damping < 1e6:
            step = np.linalg.solve(normal + np.diag(firmness + damping), pull)
            tried = shift + np.clip(step, -1.5, 1.5)
            if loss(tried, new_miss := misses(tried)) < old:
                shift, miss, damping = tried, new_miss, damping / 4
                break
            damping = 8 * damping + 1
        if old - loss(shift, miss) < 2e-4 * old:
            break

    factors = dict.fromkeys((x for v in ops.variants for x in labels(law, v)), (0.0, 0.0))
    factors.update(start.factors)
    for label, (fixed_by, busy_by) in zip(free, shift[len(names) :].reshape(2, -1).T, strict=True):
        factors[label] = factors[label][0] + fixed_by, factors[label][1] + busy_by
    return Constants(values(shift), factors)


def _free_labels(law: Law, ops: Ops) -> tuple[dict[str, float], Array]:
    """The labels whose factors are fitted, with their widths, and which ops carry each."""
    carried = [labels(law, each) for each in ops.variants]
    rows = np.bincount(ops.which, minlength=len(carried)).tolist()
    counts, widths = Counter[str](), {}
    for index, level in enumerate((*law.levels, _SOURCE)):
        here = Counter[str]()
        for own, count in zip(carried, rows, strict=True):
            here[own[index]] += count
        if level is _SOURCE:  # the unnamed source is the one that the others are brought to
            del here[f"{index} "]
        elif law.anchored:  # the commonest label is the law itself
            del here[here.most_common(1)[0][0]]
        counts += here
        widths.update(dict.fromkeys(here, level.width))
    columns = {label: at for at, (label, _) in enumerate(counts.most_common(_MOST_FACTORS))}
    member = np.zeros((len(carried), len(columns)))
    for row, own in zip(member, carried, strict=True):
        row[[columns[label] for label in own if label in columns]] = 1
    return {label: widths[label] for label in columns}, member[ops.which]
