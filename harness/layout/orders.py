"""The ways that the parallel axes can lie on a cluster's devices."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import permutations

from harness.costs.roofline import Cluster, Group
from harness.costs.topology import collective_us
from harness.layout.layout import DEFAULT_ORDER

_SIZES = (0, 2**30)  # a time is linear in the size, so two sizes tell two groups apart


def orders(cluster: Cluster, degrees: Mapping[str, int]) -> list[tuple[str, ...]]:
    """Innermost first. The default leads, and the rest are those that would be priced apart."""
    if cluster.topology == "switched":
        return [DEFAULT_ORDER]
    return list(_orders(cluster, tuple(degrees.get(axis, 1) for axis in DEFAULT_ORDER)))


@lru_cache(maxsize=4096)
def _orders(cluster: Cluster, sizes: tuple[int, ...]) -> tuple[tuple[str, ...], ...]:
    degrees = dict(zip(DEFAULT_ORDER, sizes, strict=True))
    found: dict[tuple[float, ...], tuple[str, ...]] = {}
    for order in permutations(DEFAULT_ORDER):
        if abs(order.index("cp") - order.index("dp")) > 1:
            continue  # gradients are summed over these two as one group
        strides, stride = {}, 1
        for axis in order:
            strides[axis], stride = stride, stride * degrees[axis]
        both = Group(degrees["cp"] * degrees["dp"], min(strides["cp"], strides["dp"]))
        groups = {axis: Group(degrees[axis], strides[axis]) for axis in DEFAULT_ORDER}
        uses = [("all_reduce", each) for each in (both, groups["tp"], groups["dp"])]
        uses += [("all_to_all", both), ("send_recv", groups["cp"]), ("send_recv", groups["pp"])]
        times = (collective_us(cluster, *use, size) for use in uses for size in _SIZES)
        found.setdefault(tuple(times), order)
    return tuple(found.values())
