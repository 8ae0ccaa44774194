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

# Keys of [plan] that ask for a named layout: `_NAMED` at any value, `_UNUSED` at a degree above 1.
_NAMED = ("dp", "tp", "micro_batch", "zero", "sp", "zero_group", "recompute_layers", "stage_layers")
_UNUSED = ("pp", "vpp", "cp", *FOLDED_DEGREES)


class MeshChoice(NamedTuple):
    """A mesh and a number of micro-batches to solve for."""

    mesh: Mesh  # of devices
    micro_batches: int
    kept: frozenset[str]  # the tensors that the user placed


def wanted(spec: Spec, graph: Graph) -> bool:
    """Whether to shard this graph op by op.

    One device leaves nothing to choose, and a trainer has only the named layouts.
    """
    pins = spec.plan
    unsupported = [key for key in _UNUSED if 1 not in (getattr(pins, key) or [1])]
    if pins.per_op and unsupported:
        cause = f"per-op sharding has no {unsupported[0]}, and per_op = true asks for it."
        raise spec.error(("plan", unsupported[0]), cause, "Remove one of the two.")
    named = (
        unsupported or any(getattr(pins, key) for key in _NAMED) or spec.train.framework != "other"
    )
    by_default = not (graph.has_layouts or named)
    return spec.mesh.devices > 1 and (by_default if pins.per_op is None else pins.per_op)


def mesh_choices(
    spec: Spec, graph: Graph, cluster: Cluster, named: Layout | None
) -> list[MeshChoice]:
    """The meshes and micro-batch counts to try, the likeliest to win first."""
    kept = frozenset[str]()
    if graph.placed:
        kept = frozenset(tensor.name for tensor in graph.inputs if tensor.shard)
        kept |= {block.carry for block in graph.blocks if block.shard is not None}
    meshes, batch = _meshes(spec, graph, cluster, named), graph.batch
    if graph.placed:
        counts = [1]
    elif named:
        # A pipeline's stages become more replicas, each with fewer micro-batches.
        count = named.micro_batches(graph)
        counts = [count // gcd(count, named.pp)]
        if not spec.plan.micro_batch:
            counts.append(1)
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
    spec_axes = {
        axis: size for axis, size in (spec.mesh.axes or {}).items() if size > 1 or graph.placed
    }
    if graph.placed:
        return [Mesh(tuple(spec_axes), tuple(spec_axes.values()))]
    if pins.dp or pins.tp:
        inner_sizes = [
            n for n in pins.tp or divisors(devices) if devices // n in (pins.dp or [devices // n])
        ]
    else:
        inner_sizes = [named.tp if named else 1, 1]
        if cluster.topology in ("mesh2d", "torus2d"):
            inner_sizes.append(cluster.grid[1])
        elif devices > cluster.node_size and devices % cluster.node_size == 0:
            inner_sizes.append(cluster.node_size)
        elif not spec_axes:
            inner_sizes.append(min(n for n in divisors(devices) if n * n >= devices))
    axes_by_sizes = (
        {tuple(spec_axes.values()): tuple(spec_axes)}
        if spec_axes and not (pins.dp or pins.tp)
        else {}
    )
    for size in inner_sizes:
        if size in (1, devices):
            axes_by_sizes.setdefault((devices,), ("all",))
        else:
            axes_by_sizes.setdefault((devices // size, size), ("outer", "inner"))
    return [Mesh(axes_by_sizes[sizes], sizes) for sizes in sorted(axes_by_sizes, key=len)]


def base_of(graph: Graph, mesh_choice: MeshChoice) -> Sharded | None:
    """The sharding to start from: as the user placed the graph, or else data parallel.

    None if the graph cannot be split into that many micro-batches.
    """
    mesh, count = mesh_choice.mesh, mesh_choice.micro_batches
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
    if any(collective.axis == MICRO for move in moves for collective in move.forward):
        return None
    return base
