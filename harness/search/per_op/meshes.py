"""Whether a graph is sharded op by op, and on which meshes."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from harness.costs.roofline import Cluster
from harness.graph.graph import DATA, Graph
from harness.layout.layout import FOLDED_DEGREES, MICRO, Layout
from harness.layout.space import divisors
from harness.shard.placement import Mesh
from harness.shard.propagate import propagate
from harness.shard.sharded import Move, Sharded
from harness.spec.schema import Spec

# Under [plan], these ask for a named layout; and so do the others, at a degree above 1.
_NAMED = ("dp", "tp", "micro_batch", "zero", "sp", "zero_group", "recompute_layers", "stage_layers")
_UNUSED = ("pp", "vpp", "cp", *FOLDED_DEGREES)


class MeshChoice(NamedTuple):
    mesh: Mesh  # of devices
    micro_batches: int
    kept: frozenset[str]  # the tensors that the user placed


def wanted(spec: Spec, graph: Graph) -> bool:
    """One device leaves nothing to choose, and a trainer's own layouts are the named ones."""
    pins = spec.plan
    others = [key for key in _UNUSED if 1 not in (getattr(pins, key) or [1])]
    if pins.per_op and others:
        cause = f"per-op sharding has no {others[0]}, and per_op = true asks for it."
        raise spec.error(("plan", others[0]), cause, "Remove one of the two.")
    named = others or any(getattr(pins, key) for key in _NAMED) or spec.train.framework != "other"
    usual = not (graph.tp_divides or named)
    return spec.mesh.devices > 1 and (usual if pins.per_op is None else pins.per_op)


def settings(spec: Spec, graph: Graph, cluster: Cluster, named: Layout | None) -> list[MeshChoice]:
    """The likeliest first."""
    kept = frozenset[str]()
    if graph.placed:
        kept = frozenset(each.name for each in graph.inputs if each.shard)
        kept |= {block.carry for block in graph.blocks if block.shard is not None}
    meshes, batch = _meshes(spec, graph, cluster, named), graph.batch
    if graph.placed:
        counts = [1]
    elif named:
        # A pipeline's stages become more replicas, each with fewer micro-batches.
        count = named.micro_batches(graph)
        counts = [count // gcd(count, named.pp), *[1] * (not spec.plan.micro_batch)]
    elif spec.plan.micro_batch:
        counts = [batch // gcd(batch, size * cluster.devices) for size in spec.plan.micro_batch]
    else:  # nothing named fits, so small micro-batches may be needed
        counts = [
            1,
            max(n for n in divisors(batch) if n <= max(1, batch // cluster.devices)),
            batch,
        ]
    return [MeshChoice(mesh, count, kept) for count in dict.fromkeys(counts) for mesh in meshes]


def _meshes(spec: Spec, graph: Graph, cluster: Cluster, named: Layout | None) -> list[Mesh]:
    devices, pins = cluster.devices, spec.plan
    own = {axis: size for axis, size in (spec.mesh.axes or {}).items() if size > 1 or graph.placed}
    if graph.placed:
        return [Mesh(tuple(own), tuple(own.values()))]
    if pins.dp or pins.tp:
        inner = [
            n for n in pins.tp or divisors(devices) if devices // n in (pins.dp or [devices // n])
        ]
    else:
        inner = [named.tp if named else 1, 1]
        if cluster.topology in ("mesh2d", "torus2d"):
            inner.append(cluster.grid[1])
        elif devices > cluster.node_size and devices % cluster.node_size == 0:
            inner.append(cluster.node_size)
        elif not own:
            inner.append(min(n for n in divisors(devices) if n * n >= devices))
    found = {tuple(own.values()): tuple(own)} if own and not (pins.dp or pins.tp) else {}
    for size in inner:
        flat = size in (1, devices)
        found.setdefault(
            *((devices,), ("all",)) if flat else ((devices // size, size), ("outer", "inner"))
        )
    return [Mesh(axes, sizes) for sizes, axes in sorted(found.items(), key=lambda e: len(e[0]))]


def base_of(graph: Graph, setting: MeshChoice) -> Sharded | None:
    """As the user placed it, or else data parallel. None if it cannot have those micro-batches."""
    mesh, count = setting.mesh, setting.micro_batches
    if graph.placed:
        return propagate(graph, mesh)
    if count > 1:
        mesh = Mesh((MICRO, *mesh.axes), (count, *mesh.sizes))
    axes, left = [], graph.batch
    for axis, size in zip(mesh.axes, mesh.sizes, strict=True):
        if left % size == 0:
            axes.append(axis)
            left //= size
    logical = tuple((DATA,) if axis in axes else () for axis in mesh.axes)
    base = propagate(replace(graph, placed=True), replace(mesh, logical=logical))
    moves = (instruction for instruction in base.instructions if isinstance(instruction, Move))
    return (
        None
        if any(each.axis == MICRO for instruction in moves for each in instruction.forward)
        else base
    )
