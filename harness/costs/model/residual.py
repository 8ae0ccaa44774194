"""A Gaussian process on a law's errors, as a weighted sum of bumps around a few centres."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.costs.model.ops import Array, Indices

GRID = 64  # centres lie on a grid this fine within a length, so that a profile can store them
_LENGTH_PRIOR_WEIGHT = 4.0  # a few hundred rows say little about a dozen lengths


@dataclass(frozen=True)
class Covariance:
    """The hyperparameters of the Gaussian process's covariance function."""

    lengths: Array  # the length scale of each feature
    signal: float = 0.1  # the residual's standard deviation
    noise: float = 0.03  # the part of it that no neighbour predicts
    shared: float = 0.5  # its correlation between variants


@dataclass(frozen=True)
class Residual:
    covariance: Covariance
    centres: Array  # features over their lengths, a row for each
    groups: Indices  # each centre's variant
    weights: Array
    errors: Array  # the mean size of the left-out errors around each centre

    @cached_property
    def _usual_error(self) -> float:
        return float(self.errors.mean())

    def at(self, features: Array, groups: Indices) -> tuple[Array, Array, Array]:
        """For each op: the residual, the errors nearby, and the nearest centre's correlation."""
        correlations = correlation(
            self.covariance, features / self.covariance.lengths, groups, self.centres, self.groups
        )
        return (
            correlations @ self.weights,
            nearby(correlations, self.errors, self._usual_error),
            correlations.max(axis=1),
        )


def correlation(
    covariance: Covariance, first: Array, groups: Indices, second: Array, others: Indices
) -> Array:
    """The correlation of each point of `first` with each of `second`.

    It is exponential in the distance, which allows the kinks that a change of GPU kernel makes.
    """
    correlations = _distance(first, second)
    np.exp(np.negative(correlations, out=correlations), out=correlations)
    return np.multiply(
        correlations, covariance.shared, out=correlations, where=groups[:, None] != others
    )


def nearby(correlations: Array, errors: Array, usual: float) -> Array:
    """The mean error of each point's closest neighbours, or the usual error where they are few."""
    close = correlations * correlations
    close *= close
    close *= close
    return (close @ errors + 2 * usual) / (close.sum(axis=1) + 2)


def _distance(first: Array, second: Array) -> Array:
    squares = first @ (-2 * second.T)
    squares += np.einsum("ij,ij->i", first, first)[:, None]
    squares += np.einsum("ij,ij->i", second, second)
    return np.sqrt(np.abs(squares, out=squares), out=squares)


def tune(
    start: Covariance, features: Array, groups: Indices, log_errors: Array, most_evaluations: int
) -> Covariance:
    """The covariance that makes the errors likeliest, under a log-normal prior around `start`."""
    from scipy.linalg import lapack
    from scipy.optimize import minimize

    apart, centred = groups[:, None] != groups, features - features.mean(axis=0)
    origin = np.log([*start.lengths, start.signal, start.noise, start.shared / (1 - start.shared)])

    prior_weight = np.array([_LENGTH_PRIOR_WEIGHT] * len(start.lengths) + [1.0] * 3)

    def covariance_at(shift: Array) -> Covariance:
        *lengths, signal, noise, odds = np.exp(origin + shift)
        return Covariance(np.array(lengths), signal, noise, odds / (1 + odds))

    def cost(shift: Array) -> tuple[float, Array]:
        covariance = covariance_at(shift)
        scaled = centred / covariance.lengths
        distance = _distance(scaled, scaled)
        matrix = np.exp(-distance) * np.where(apart, covariance.shared, 1) * covariance.signal**2
        factor, _ = lapack.dpotrf(
            matrix + covariance.noise**2 * np.eye(len(log_errors)), lower=True
        )
        inverse = lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        solved = inverse @ log_errors
        # The derivative of the cost along any change dK of the covariance is sum(slope * dK) / 2.
        slope = inverse - np.outer(solved, solved)
        whole = slope * matrix
        pull = whole / np.maximum(distance, 1e-4)
        along = pull.sum(axis=1) @ scaled**2 - np.sum(scaled * (pull @ scaled), axis=0)
        rest = (
            whole.sum(),
            covariance.noise**2 * slope.trace(),
            (1 - covariance.shared) * whole[apart].sum() / 2,
        )
        value = log_errors @ solved / 2 + np.log(factor.diagonal()).sum()
        return value + prior_weight @ shift**2, np.array([*along, *rest]) + 2 * prior_weight * shift

    bounds = [(-3, 3)] * len(origin)
    options = {"maxfun": most_evaluations, "ftol": 1e-4}
    result = minimize(cost, 0 * origin, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return covariance_at(result.x)


def interpolate(
    covariance: Covariance,
    features: Array,
    groups: Indices,
    log_errors: Array,
    weights: Array,
    most: int,
) -> tuple[Residual, Array, Array]:
    """Fit a residual with at most `most` centres.

    Also gives each row's leave-one-out error, and its correlation with each centre.
    """
    scaled = features / covariance.lengths
    exact = len(log_errors) <= most
    centres, owners = (scaled, groups) if exact else _centres(scaled, groups, most)
    correlations = correlation(covariance, scaled, groups, centres, owners)
    among = None if exact else correlation(covariance, centres, owners, centres, owners)
    noise = (covariance.noise / covariance.signal) ** 2 / weights
    solved, left_out = _solve(correlations, among, noise, log_errors)
    # A row that its neighbours contradict is probably a glitch, and should not bend them.
    surprise = np.abs(left_out) / (3 * np.median(np.abs(left_out)) + covariance.noise)
    if len(log_errors) > 50 and covariance.signal < 0.3:
        solved, left_out = _solve(correlations, among, noise * (1 + surprise**2), log_errors)
    errors = np.abs(left_out)
    if not exact:
        errors = nearby(correlations.T, errors, errors.mean())
    return Residual(covariance, centres, owners, solved, errors), left_out, correlations


def _solve(
    correlations: Array, among: Array | None, noise: Array, log_errors: Array
) -> tuple[Array, Array]:
    """The centres' weights, and each row's leave-one-out error."""
    from scipy.linalg import cholesky, lapack, solve_triangular

    if among is None:
        root = lapack.dtrtri(cholesky(correlations + np.diag(noise), check_finite=False))[0]
        solved = root @ (log_errors @ root)
        return solved, solved / np.einsum("ij,ij->i", root, root)
    # With fewer centres than rows it is a ridge regression, where leverage gives left-out errors.
    basis = correlations / np.sqrt(noise)[:, None]
    factor = cholesky(basis.T @ basis + among + 1e-3 * np.eye(len(among)), lower=True)
    whitened = solve_triangular(factor, basis.T, lower=True, check_finite=False)
    solved = solve_triangular(factor.T, whitened @ (log_errors / np.sqrt(noise)))
    leverage = np.einsum("ij,ij->j", whitened, whitened)
    return solved, (log_errors - correlations @ solved) / (1 - leverage)


def _centres(scaled: Array, groups: Indices, most: int) -> tuple[Array, Indices]:
    """The means of clusters that cover the rows evenly, each within one variant."""
    nearest, cluster, seeds = np.full(len(scaled), np.inf), np.zeros(len(scaled), int), [0]
    squares = np.einsum("ij,ij->i", scaled, scaled)
    for index in range(most):
        seed = seeds[-1]
        distance = squares - 2 * scaled @ scaled[seed] + squares[seed] + (groups != groups[seed])
        cluster[distance < nearest] = index
        nearest = np.minimum(nearest, distance)
        seeds.append(int(nearest.argmax()))
    used, cluster, counts = np.unique(cluster, return_inverse=True, return_counts=True)
    means = np.array([np.bincount(cluster, column) / counts for column in scaled.T]).T
    return np.round(means * GRID) / GRID, groups[np.array(seeds)[used]]
