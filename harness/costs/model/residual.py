"""A Gaussian process on what a law misses, as a weighted sum of bumps around a few centres."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.costs.model.ops import Array, Indices

GRID = 64  # centres lie on a grid this fine within a length, so that a profile can store them
_FIRMNESS = 4.0  # of the lengths' prior: a few hundred rows say little about a dozen lengths


@dataclass(frozen=True)
class Kernel:
    lengths: Array
    signal: float = 0.1  # the residual's standard deviation
    noise: float = 0.03  # the part of it that no neighbour predicts
    shared: float = 0.5  # its correlation between variants


@dataclass(frozen=True)
class Residual:
    kernel: Kernel
    centres: Array  # features over their lengths, a row for each
    groups: Indices  # each centre's variant
    weights: Array
    errors: Array  # the mean size of the left-out errors around each centre

    @cached_property
    def _usual_error(self) -> float:
        return float(self.errors.mean())

    def at(self, features: Array, groups: Indices) -> tuple[Array, Array, Array]:
        """The residual, the errors nearby, and the likeness of the nearest centre."""
        like = likeness(
            self.kernel, features / self.kernel.lengths, groups, self.centres, self.groups
        )
        return like @ self.weights, nearby(like, self.errors, self._usual_error), like.max(axis=1)


def likeness(
    kernel: Kernel, first: Array, groups: Indices, second: Array, others: Indices
) -> Array:
    """Exponential in the distance, which allows the kinks that a change of GPU kernel makes."""
    like = _distance(first, second)
    np.exp(np.negative(like, out=like), out=like)
    return np.multiply(like, kernel.shared, out=like, where=groups[:, None] != others)


def nearby(like: Array, errors: Array, usual: float) -> Array:
    """A mean over the closest neighbours, or the usual error where they are few."""
    close = like * like
    close *= close
    close *= close
    return (close @ errors + 2 * usual) / (close.sum(axis=1) + 2)


def _distance(first: Array, second: Array) -> Array:
    squares = first @ (-2 * second.T)
    squares += np.einsum("ij,ij->i", first, first)[:, None]
    squares += np.einsum("ij,ij->i", second, second)
    return np.sqrt(np.abs(squares, out=squares), out=squares)


def tune(start: Kernel, features: Array, groups: Indices, misses: Array, steps: int) -> Kernel:
    """The kernel under which the misses are likeliest, with a log-normal prior around `start`."""
    from scipy.linalg import lapack
    from scipy.optimize import minimize

    apart, centred = groups[:, None] != groups, features - features.mean(axis=0)
    origin = np.log([*start.lengths, start.signal, start.noise, start.shared / (1 - start.shared)])

    firmness = np.array([_FIRMNESS] * len(start.lengths) + [1.0] * 3)

    def kernel_at(shift: Array) -> Kernel:
        *lengths, signal, noise, odds = np.exp(origin + shift)
        return Kernel(np.array(lengths), signal, noise, odds / (1 + odds))

    def cost(shift: Array) -> tuple[float, Array]:
        kernel = kernel_at(shift)
        scaled = centred / kernel.lengths
        distance = _distance(scaled, scaled)
        covariance = np.exp(-distance) * np.where(apart, kernel.shared, 1) * kernel.signal**2
        factor, _ = lapack.dpotrf(covariance + kernel.noise**2 * np.eye(len(misses)), lower=True)
        inverse = lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        solved = inverse @ misses
        # The derivative of the cost along any change dK of the covariance is sum(slope * dK) / 2.
        slope = inverse - np.outer(solved, solved)
        whole = slope * covariance
        pull = whole / np.maximum(distance, 1e-4)
        along = pull.sum(axis=1) @ scaled**2 - np.sum(scaled * (pull @ scaled), axis=0)
        rest = (
            whole.sum(),
            kernel.noise**2 * slope.trace(),
            (1 - kernel.shared) * whole[apart].sum() / 2,
        )
        value = misses @ solved / 2 + np.log(factor.diagonal()).sum()
        return value + firmness @ shift**2, np.array([*along, *rest]) + 2 * firmness * shift

    bounds = [(-3, 3)] * len(origin)
    options = {"maxfun": steps, "ftol": 1e-4}
    found = minimize(cost, 0 * origin, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return kernel_at(found.x)


def interpolate(
    kernel: Kernel, features: Array, groups: Indices, misses: Array, weights: Array, most: int
) -> tuple[Residual, Array, Array]:
    """Also gives each row's error when it is left out, and the likeness of its nearest centre."""
    scaled = features / kernel.lengths
    exact = len(misses) <= most
    centres, owners = (scaled, groups) if exact else _centres(scaled, groups, most)
    like = likeness(kernel, scaled, groups, centres, owners)
    among = None if exact else likeness(kernel, centres, owners, centres, owners)
    noise = (kernel.noise / kernel.signal) ** 2 / weights
    solved, left_out = _solve(like, among, noise, misses)
    # A row that its neighbours contradict is probably a glitch, and should not bend them.
    surprise = np.abs(left_out) / (3 * np.median(np.abs(left_out)) + kernel.noise)
    if len(misses) > 50 and kernel.signal < 0.3:
        solved, left_out = _solve(like, among, noise * (1 + surprise**2), misses)
    errors = np.abs(left_out)
    if not exact:
        errors = nearby(like.T, errors, errors.mean())
    return Residual(kernel, centres, owners, solved, errors), left_out, like


def _solve(like: Array, among: Array | None, noise: Array, misses: Array) -> tuple[Array, Array]:
    from scipy.linalg import cholesky, lapack, solve_triangular

    if among is None:
        root = lapack.dtrtri(cholesky(like + np.diag(noise), check_finite=False))[0]
        solved = root @ (misses @ root)
        return solved, solved / np.einsum("ij,ij->i", root, root)
    # With fewer centres than rows it is a ridge regression, where leverage gives left-out errors.
    basis = like / np.sqrt(noise)[:, None]
    factor = cholesky(basis.T @ basis + among + 1e-3 * np.eye(len(among)), lower=True)
    whitened = solve_triangular(factor, basis.T, lower=True, check_finite=False)
    solved = solve_triangular(factor.T, whitened @ (misses / np.sqrt(noise)))
    leverage = np.einsum("ij,ij->j", whitened, whitened)
    return solved, (misses - like @ solved) / (1 - leverage)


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
