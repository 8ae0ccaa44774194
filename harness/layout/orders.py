"""The ways that the parallel axes can lie on a cluster's devices."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import permutations

from harness.costs.roofline import Cluster, Group
from harness.costs.topology import collective_us
from harness.layout.layout import DEFAULT_ORDER
from harness.spec.framework import Framework

Order = tuple[str, ...]  # innermost first
_SIZES = (0, 2**30)  # a time is linear in the size, so two sizes tell two groups apart


def orders(cluster: Cluster, degrees: Mapping[str, int], framework: Framework) -> Sequence[Order]:
    """Of the trainer's orders of ranks, one for each way that their communication can be timed."""
    known = tuple(map(tuple, framework.orders or permutations(DEFAULT_ORDER)))
    if cluster.topology == "switched" and DEFAULT_ORDER in known:
        return [DEFAULT_ORDER]  # which keeps the busiest groups within nodes
    return _distinct(cluster, tuple(degrees[axis] for axis in DEFAULT_ORDER), known)


@lru_cache(maxsize=4096)
def _distinct(
    cluster: Cluster, sizes: tuple[int, ...], known: tuple[Order, ...]
) -> Sequence[Order]:
    degrees = dict(zip(DEFAULT_ORDER, sizes, strict=True))
    found: dict[tuple[float, ...], Order] = {}
    for order in known:
        used = [axis for axis in order if degrees[axis] > 1]
        if {"cp", "dp"} <= set(used) and abs(used.index("cp") - used.index("dp")) > 1:
            continue  # gradients are summed over these two as one group
        strides, stride = {}, 1
        for axis in order:
            strides[axis], stride = stride, stride * degrees[axis]
        stride = min((strides[axis] for axis in ("cp", "dp") if axis in used), default=1)
        both = Group(degrees["cp"] * degrees["dp"], stride)
        groups = {axis: Group(degrees[axis], strides[axis]) for axis in DEFAULT_ORDER}
        uses = [("all_reduce", group) for group in (both, groups["tp"], groups["dp"])]
        uses += [("all_to_all", both), ("send_recv", groups["cp"]), ("send_recv", groups["pp"])]
        if cluster.topology == "switched":
            times: Iterable[float] = (cluster.in_node(group) for _, group in uses)
        else:
            times = (collective_us(cluster, *use, size) for use in uses for size in _SIZES)
        found.setdefault(tuple(times), order)
    return tuple(found.values())
