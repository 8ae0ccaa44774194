"""Dimension labels, as an einsum writes them. All sharding follows from these."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

Dims = tuple[str | None, ...]  # None: never split, because it is needed whole or is broadcast


@dataclass(frozen=True)
class Labels:
    """Splitting every dimension with one label into n parts splits the op into n calls.

    Dimensions with one label may differ in size, as query and key heads do. When the outputs
    lack the label, each call gives a partial sum.
    """

    operands: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    whole: frozenset[str] = frozenset()  # may be resized for timing, but not sharded
    exchanges: Mapping[str, int] = field(default_factory=dict)  # see `exchanged_over`
    exchanged_over: Dims = ()  # per index of these, shards swap `exchanges` fp32 statistics
    averaged: frozenset[str] = frozenset()  # the calls' results combine as a mean
    sizes: Mapping[str, Dims] = field(default_factory=dict)  # arguments that hold sizes
    addends: frozenset[int] = frozenset()  # operands that a partial sum must count only once
    unread: frozenset[int] = frozenset()  # operands whose values the op never reads


def numbered(ndim: int, without: Iterable[int] = ()) -> Dims:
    """Labels `d0`, `d1`, ... for each dimension, and None for those in `without`."""
    left_out = {dim % ndim for dim in without} if ndim else set()
    return tuple(None if dim in left_out else f"d{dim}" for dim in range(ndim))


def aligned(shape: tuple[int, ...], full: tuple[int, ...], labels: Dims) -> Dims:
    """The labels of a tensor that broadcasts to `full`: dimensions line up from the right."""
    pairs = zip(reversed(shape), reversed(full), reversed(labels), strict=False)
    matched = [label if size == target else None for size, target, label in pairs]
    return (None,) * (len(shape) - len(matched)) + tuple(reversed(matched))


def leading(ndim: int) -> Dims:
    """Labels that let only the first dimension be split."""
    return numbered(ndim, range(1, ndim))
