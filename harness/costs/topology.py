"""Collectives on devices that are wired only to their neighbours: rings, 2-D meshes and tori.

Ranks count along the rows of a grid. Every group of a mesh axis communicates at once, so groups
that interleave share links. A step lasts for its longest message's hops, plus the time of the
busiest link or the busiest node's network.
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
    return tuple(each._replace(closed=False) for each in leg(*group, cluster.devices, node, 1))


def collective_us(cluster: Cluster, kind: str, group: Group, size: float) -> float:
    """At the datasheet's rates. `size` is the whole buffer, in bytes."""
    found = legs(cluster, group)
    if not found:
        return 0.0
    if kind == "send_recv":
        return _send_us(cluster, found, size)
    if kind == "all_to_all":
        return sum(_step_us(cluster, leg, "all", size / leg.ranks) for leg in found)
    if kind in ("broadcast", "reduce"):  # pipelined along the line, so its bytes count once
        return sum(
            _step_us(cluster, leg, "next", size)
            + (leg.ranks - 2) * _step_us(cluster, leg, "next", 0)
            for leg in found
        )
    scatter_us = min(_scatter_us(cluster, order, size) for order in (found, found[::-1]))
    return scatter_us * (2 if kind == "all_reduce" else 1)


def _scatter_us(cluster: Cluster, order: tuple[Leg, ...], size: float) -> float:
    """A ring on each leg in turn, each on what the last left. An all-gather is its mirror image."""
    total = 0.0
    for leg in order:
        size /= leg.ranks
        total += (leg.ranks - 1) * _step_us(cluster, leg, "ring", size)
    return total


def _send_us(cluster: Cluster, found: tuple[Leg, ...], size: float) -> float:
    """Each rank to the next. The last of a row goes back to the start of the row below."""
    if len(found) == 1:
        return _step_us(cluster, found[0], "next", size)
    row, column = found
    hops, crossings, _, _ = _traffic(row, "ring" if row.closed else "all")
    # The nodes at the start of a row send both along it and down.
    leaving = 2 * row.stride if row.run else column.run and min(row.stride, column.lines)
    traffic = hops + 1, crossings + bool(column.run), row.stride, leaving
    return _time_us(cluster, traffic, size)


def _step_us(cluster: Cluster, leg: Leg, pattern: str, message: float) -> float:
    return _time_us(cluster, _traffic(leg, pattern), message)


def _time_us(cluster: Cluster, traffic: tuple[int, int, float, float], message: float) -> float:
    hops, crossings, on_link, from_node = traffic
    latency_us = hops * cluster.device.link_latency_us + crossings * NETWORK_HOP_US
    link_us = on_link / (cluster.device.link_gb_per_s * 1e3)
    return latency_us + message * max(link_us, from_node / (cluster.inter_node_gbps / 8 * 1e3))


@lru_cache(maxsize=4096)
def _traffic(leg: Leg, pattern: str) -> tuple[int, int, float, float]:
    """The most hops and node boundaries of a message, and messages on a link and out of a node.

    Each rank sends to the "next", to the next in a "ring", or to "all" of its group.
    """
    ranks, stride, closed, run, lines = leg
    span = ranks * stride
    if closed and pattern != "next":  # every link has the same load
        hops = stride * (ranks // 2 if pattern == "all" else 1)
        # To all by the shorter way; what goes to the far side is halved between the two ways.
        load = stride * (ranks * ranks // 4 / 2 if pattern == "all" else 1)
        leaving = load * (2 if pattern == "all" else 1) * lines
        return hops, run and -(-hops // run), load, run and leaving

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
        return hops, 0, load, 0
    step = gcd(run, span)
    starts = np.arange(0, span, step)  # where in a group's span a node can begin
    backward = 0 if pattern == "next" else over(starts)
    leaving = float((backward + over((starts + run) % span)).max()) * lines
    return hops, min(-(-hops // run), -(-(span - step) // run)), load, leaving
