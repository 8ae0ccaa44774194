"""Collectives on devices that are wired only to their neighbours: rings, 2-D meshes and tori.

Ranks count along the rows of a grid. Every group of a mesh axis communicates at once, so groups
that interleave share links. A round of messages lasts for its longest message's hops, plus the time
of the busiest link or the busiest node's network.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.roofline import NETWORK_HOP_US, Cluster, Group


class Leg(NamedTuple):
    """The part of a group that lies along one row or one column."""

    ranks: int
    stride: int  # in hops, which is also the number of groups that interleave
    closed: bool  # it goes all the way round a line whose ends are joined
    run: int  # devices of the line in one node; 0 if no group leaves its node
    lines: int  # that pass through one node, and share its network


class _LinkLoad(NamedTuple):
    """The worst case of one round of messages."""

    hops: int  # of the longest message
    crossings: int  # the most node boundaries that a message crosses
    on_link: float  # messages on the busiest link
    from_node: float  # messages out of the busiest node


def legs(cluster: Cluster, group: Group) -> tuple[Leg, ...]:
    (ranks, stride), (rows, columns) = group, cluster.grid
    wraps, node = cluster.topology != "mesh2d", cluster.node_size
    # A node is a patch of the grid. One that is no rectangle counts as the pieces of its rows.
    tall, wide = (node // columns, columns) if node % columns == 0 else (1, gcd(node, columns))

    def leg(ranks: int, stride: int, length: int, run: int, lines: int) -> Iterator[Leg]:
        span = ranks * stride
        leaves = cluster.devices > node and length > run and run % span
        if ranks > 1:
            yield Leg(ranks, stride, wraps and span == length, run if leaves else 0, lines)

    if rows == 1 or columns % (ranks * stride) == 0:
        return (*leg(ranks, stride, columns, *((node, 1) if rows == 1 else (wide, tall))),)
    if stride % columns == 0:
        return (*leg(ranks, stride // columns, rows, tall, wide),)
    if columns % stride == 0 and ranks % (across := columns // stride) == 0:
        return (
            *leg(across, stride, columns, wide, tall),
            *leg(ranks // across, 1, rows, tall, wide),
        )
    # It follows neither rows nor columns, so it takes the one path that snakes through them all.
    return tuple(snake._replace(closed=False) for snake in leg(*group, cluster.devices, node, 1))


def collective_us(cluster: Cluster, kind: str, group: Group, size: float) -> float:
    """A collective's time at the datasheet's rates. `size` is the whole buffer, in bytes."""
    group_legs = legs(cluster, group)
    if not group_legs:
        return 0.0
    if kind == "send_recv":
        return _send_us(cluster, group_legs, size)
    if kind == "all_to_all":
        return sum(_round_us(cluster, leg, "all", size / leg.ranks) for leg in group_legs)
    if kind in ("broadcast", "reduce"):  # pipelined along the line, so its bytes count once
        return sum(
            _round_us(cluster, leg, "next", size)
            + (leg.ranks - 2) * _round_us(cluster, leg, "next", 0)
            for leg in group_legs
        )
    scatter_us = min(_scatter_us(cluster, order, size) for order in (group_legs, group_legs[::-1]))
    return scatter_us * (2 if kind == "all_reduce" else 1)


def _scatter_us(cluster: Cluster, order: tuple[Leg, ...], size: float) -> float:
    """The time of a reduce-scatter, or of an all-gather, which is its mirror image.

    A ring runs on each leg in turn, on the shard that the leg before left.
    """
    total = 0.0
    for leg in order:
        size /= leg.ranks
        total += (leg.ranks - 1) * _round_us(cluster, leg, "ring", size)
    return total


def _send_us(cluster: Cluster, group_legs: tuple[Leg, ...], size: float) -> float:
    """The time for each rank to send to the next. A row's last sends to the next row's first."""
    if len(group_legs) == 1:
        return _round_us(cluster, group_legs[0], "next", size)
    row, column = group_legs
    hops, crossings, _, _ = _link_load(row, "ring" if row.closed else "all")
    # The nodes at the start of a row send both along it and down.
    leaving = 2 * row.stride if row.run else column.run and min(row.stride, column.lines)
    load = _LinkLoad(hops + 1, crossings + bool(column.run), row.stride, leaving)
    return _time_us(cluster, load, size)


def _round_us(cluster: Cluster, leg: Leg, pattern: str, message: float) -> float:
    return _time_us(cluster, _link_load(leg, pattern), message)


def _time_us(cluster: Cluster, load: _LinkLoad, message: float) -> float:
    hops, crossings, on_link, from_node = load
    latency_us = hops * cluster.device.link_latency_us + crossings * NETWORK_HOP_US
    link_us = on_link / (cluster.device.link_gb_per_s * 1e3)
    return latency_us + message * max(link_us, from_node / (cluster.inter_node_gbps / 8 * 1e3))


@lru_cache(maxsize=4096)
def _link_load(leg: Leg, pattern: str) -> _LinkLoad:
    """The load of a round in which each rank of the leg sends by `pattern`.

    It sends to the "next", to the next in a "ring", or to "all" of its group.
    """
    ranks, stride, closed, run, lines = leg
    span = ranks * stride
    if closed and pattern != "next":  # every link has the same load
        hops = stride * (ranks // 2 if pattern == "all" else 1)
        # To all by the shorter way; what goes to the far side is halved between the two ways.
        load = stride * (ranks * ranks // 4 / 2 if pattern == "all" else 1)
        leaving = load * (2 if pattern == "all" else 1) * lines
        return _LinkLoad(hops, run and -(-hops // run), load, run and leaving)

    def over(cut: NDArray[np.int64]) -> NDArray[np.int64]:
        """Messages that go one way between the devices at `cut` - 1 and `cut`."""
        if pattern != "all":
            return np.minimum(np.minimum(cut, span - cut), stride)
        left, ahead = np.divmod(cut, stride)  # so many groups have one more rank on the left
        return ahead * (left + 1) * (ranks - left - 1) + (stride - ahead) * left * (ranks - left)

    # Without a link from its last rank to its first, a ring goes out by the even ranks and comes
    # back by the odd ones.
    hops = stride * {"next": 1, "ring": min(2, ranks - 1), "all": ranks - 1}[pattern]
    load = float(over(np.array([span // 2]))[0])
    if not run:
        return _LinkLoad(hops, 0, load, 0)
    spacing = gcd(run, span)
    starts = np.arange(0, span, spacing)  # where in a group's span a node can begin
    backward = 0 if pattern == "next" else over(starts)
    leaving = float((backward + over((starts + run) % span)).max()) * lines
    return _LinkLoad(hops, min(-(-hops // run), -(-(span - spacing) // run)), load, leaving)
