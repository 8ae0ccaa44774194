"""Closed forms against every message of every step, routed over the links."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise, permutations

import pytest

from harness.costs.cost_model import CostModel
from harness.costs.device import Device, shipped
from harness.costs.roofline import NETWORK_HOP_US, Cluster, Group
from harness.costs.rows import collective_row
from harness.layout.layout import DEFAULT_ORDER
from harness.layout.orders import orders
from harness.spec.framework import Framework
from harness.spec.schema import MeshSpec
from support import command, small_llama, write_spec

TILE = Device("tile", 100, 100, 1024, 800, link_gb_per_s=50, link_latency_us=2)


def ways(start, end, length, wraps, halve):
    """The shortest ways along a line, each with its share of the message."""
    forward = (end - start) % length
    if not wraps or (length == 2 and not halve):
        steps = [end - start]
    elif 2 * forward == length:
        steps = [forward, -forward] if halve else [end - start]
    else:
        steps = [min(forward, forward - length, key=abs)]
    for step in steps:
        sign = 1 if step > 0 else -1
        yield [(start + sign * i) % length for i in range(abs(step) + 1)], sign, 1 / len(steps)


def step_us(cluster, messages, size, halve=False, one_way=False):
    """Messages go along their row, then their column, all at once."""
    (rows, columns), wraps = cluster.grid, cluster.topology != "mesh2d"
    links, nodes, slowest = Counter(), Counter(), 0
    for source, target in messages:
        (r0, c0), (r1, c1) = divmod(source, columns), divmod(target, columns)
        for across, east, share in ways(c0, c1, columns, wraps, halve):
            for down, south, part in ways(r0, r1, rows, wraps, halve):
                if one_way:  # a ring of two keeps its direction, too
                    across = [(c0 + i) % columns for i in range(len(across))]
                    down, east, south = [(r0 + i) % rows for i in range(len(down))], 1, 1
                hops = [(r0 * columns + a, r0 * columns + b, east) for a, b in pairwise(across)]
                hops += [(a * columns + c1, b * columns + c1, south) for a, b in pairwise(down)]
                latency = 0
                for a, b, direction in hops:
                    links[a, b, direction] += size * share * part
                    latency += TILE.link_latency_us
                    if a // cluster.node_size != b // cluster.node_size:
                        nodes[a // cluster.node_size] += size * share * part
                        latency += NETWORK_HOP_US
                slowest = max(slowest, latency)
    network_us = max(nodes.values(), default=0) / (cluster.inter_node_gbps / 8 * 1e3)
    return slowest + max(max(links.values()) / (TILE.link_gb_per_s * 1e3), network_us)


def groups_of(cluster, group):
    ranks, stride = group
    firsts = [rank for rank in range(cluster.devices) if rank // stride % ranks == 0]
    return [[first + stride * i for i in range(ranks)] for first in firsts]


def phases(cluster, group):
    """Each group's ranks by row, then by column."""
    for part in (0, 1):
        lines = {}
        for index, members in enumerate(groups_of(cluster, group)):
            for rank in members:
                lines.setdefault((index, divmod(rank, cluster.grid[1])[part]), []).append(rank)
        lines = list(lines.values())
        if len(lines[0]) > 1:
            span = (lines[0][1] - lines[0][0]) * len(lines[0])
            around = span == (cluster.devices if part else cluster.grid[1])
            yield lines, around and cluster.topology != "mesh2d"


def scatter_us(cluster, order, size):
    """Follows the pieces too: at the end each rank has its piece from every other."""
    total = 0
    for lines, closed in order:
        count = len(lines[0])
        rings = [each if closed else each[::2] + each[1::2][::-1] for each in lines]
        held = {(rank, piece): {rank} for ring in rings for rank in ring for piece in range(count)}
        size /= count
        for step in range(count - 1):
            sent = [
                (ring[i], ring[(i + 1) % count], (i - step - 1) % count)
                for ring in rings
                for i in range(count)
            ]
            for source, target, piece in sent:
                held[target, piece] |= held[source, piece]
            total += step_us(cluster, [each[:2] for each in sent], size, one_way=closed)
        assert all(held[rank, i] == set(ring) for ring in rings for i, rank in enumerate(ring))
    return total


def counted_us(cluster, kind, group, size):
    found = list(phases(cluster, group))
    if kind == "send_recv":
        pairs = [pair for members in groups_of(cluster, group) for pair in pairwise(members)]
        return step_us(cluster, pairs, size)
    if kind == "all_to_all":
        return sum(
            step_us(
                cluster,
                [pair for line in lines for pair in permutations(line, 2)],
                size / len(lines[0]),
                halve=True,
            )
            for lines, _ in found
        )
    best = min(scatter_us(cluster, order, size) for order in (found, found[::-1]))
    return best * (2 if kind == "all_reduce" else 1)


@pytest.mark.parametrize(
    ("topology", "rows", "columns", "node"),
    [("ring", 1, *each) for each in [(8, 8), (7, 7), (12, 4), (16, 2), (12, 3), (6, 1)]]
    + [
        (topology, *each)
        for topology in ("mesh2d", "torus2d")
        for each in [(4, 8, 32), (3, 5, 15), (4, 4, 8), (4, 8, 4), (6, 4, 4), (2, 2, 1), (8, 2, 4)]
    ],
)
def test_closed_forms_match_a_count_of_messages(topology, rows, columns, node):
    cluster = Cluster(TILE, rows * columns, node, 300, topology, columns)
    cost_model, checked = CostModel(cluster, {}, profile=False), 0
    for ranks in range(2, cluster.devices + 1):
        for stride in range(1, cluster.devices // ranks + 1):
            span = ranks * stride
            aligned = all(n % columns == 0 or columns % n == 0 for n in (stride, span))
            if cluster.devices % span or not aligned:
                continue
            for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"):
                for size in (64, 2**26):
                    group = Group(ranks, stride)
                    estimate = cost_model.collective(kind, group, size)
                    counted = counted_us(cluster, kind, group, size)
                    assert estimate.time_us == pytest.approx(counted), (kind, group, size)
                    checked += 1
    assert checked


def test_an_all_reduce_on_a_ring_is_the_textbooks():
    cost_model = CostModel(Cluster(TILE, 8, 8, 100, "ring"), {}, profile=False)
    estimate = cost_model.collective("all_reduce", Group(8, 1), 8e8)
    assert estimate.time_us == pytest.approx(2 * 7 * (2 + 1e8 / 50e3))


def test_a_group_that_follows_no_row_takes_a_line_through_them_all():
    def time_us(topology, columns):
        cost_model = CostModel(Cluster(TILE, 24, 24, 100, topology, columns), {})
        return cost_model.collective("all_reduce", Group(4, 2), 2**20).time_us

    assert time_us("torus2d", 6) == time_us("mesh2d", 24)


def test_times_from_behind_a_switch_do_not_pose_as_a_rings():
    switched, group = Cluster(shipped()["h100-sxm-80gb"], 8, 8, 3200), Group(4, 2)
    ring, row = replace(switched, topology="ring"), collective_row("all_reduce", 4, 4, 2**28)
    rows = {row.key: replace(row, time_us=1.0, status="measured")}
    assert CostModel(switched, rows).collective("all_reduce", group, 2**28).time_us == 1.0
    estimate = CostModel(ring, rows).collective("all_reduce", group, 2**28)
    assert estimate == CostModel(ring, {}).collective("all_reduce", group, 2**28)
    assert estimate.provenance == "datasheet"
    # Two rings share each link.
    alone = CostModel(switched, {}).collective("all_reduce", group, 2**28)
    assert estimate.time_us == pytest.approx(2 * alone.time_us, rel=0.02)


@pytest.mark.parametrize(
    ("mesh", "grid"),
    [
        ({"axes": {"x": 32, "y": 8}}, (32, 8)),
        ({"axes": {"a": 2, "b": 4, "c": 8}}, (8, 8)),
        ({"nodes": 64, "devices_per_node": 4}, (16, 16)),
        ({"devices_per_node": 8}, (2, 4)),
        ({"nodes": 3, "devices_per_node": 8}, (6, 4)),
        ({"devices_per_node": 16, "grid": [2, 8]}, (2, 8)),
        ({}, (1, 1)),
    ],
)
def test_the_grid(mesh, grid):
    assert Cluster.of(MeshSpec(topology="torus2d", **mesh), TILE).grid == grid


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ({"topology": "ring", "grid": [2, 4]}, "a ring mesh has no grid"),
        ({"topology": "mesh2d", "grid": [3, 4]}, "does not hold the mesh's 8 devices"),
        ({"topology": "torus"}, "torus2d"),
    ],
)
def test_a_bad_topology_is_refused(mesh, cause):
    outcome = command("validate", write_spec(**small_llama(mesh={"nodes": 1, **mesh})))
    assert outcome.status == 2
    assert cause in outcome.err


def orders_of(cluster, degrees):
    return list(orders(cluster, dict.fromkeys(DEFAULT_ORDER, 1) | degrees, Framework()))


def test_orders_are_offered_only_where_they_change_a_time():
    grid = Cluster(TILE, 32, 32, 100, "mesh2d", 8)
    assert orders_of(replace(grid, topology="switched"), {"tp": 4, "dp": 8}) == [DEFAULT_ORDER]
    assert orders_of(grid, {"dp": 32}) == [DEFAULT_ORDER]
    first, second = orders_of(grid, {"tp": 4, "dp": 8})
    assert first == DEFAULT_ORDER
    assert second.index("dp") < second.index("tp")
    # On a square, rows are as good as columns.
    assert orders_of(Cluster(TILE, 16, 16, 100, "mesh2d", 4), {"tp": 4, "dp": 4}) == [DEFAULT_ORDER]
