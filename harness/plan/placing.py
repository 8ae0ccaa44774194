"""Lay a graph on the mesh of one layout."""

from collections.abc import Mapping

from harness.graph.build import padded_graph
from harness.graph.graph import DATA, SEQUENCE, TENSOR, Graph
from harness.plan.layout import Layout
from harness.shard.placement import Mesh
from harness.shard.propagate import placement_problems, propagate
from harness.shard.sharded import Sharded
from harness.spec.schema import Spec


def graph_key(graph: Graph, layout: Layout) -> Layout:
    """Only the settings that `graph_for` reads. `Layout()` stands for the spec's own graph."""
    return Layout() if graph.placed else Layout(tp=layout.tp)


def graph_for(spec: Spec, key: Layout) -> Graph:
    """The graph as the layouts with this `graph_key` run it."""
    return padded_graph(spec, key.tp)


def expert_axes(layout: Layout) -> dict[str, int] | None:
    """The ranks that the experts take of each axis, or None if `ep` cannot be laid out.

    They take ranks innermost first: all of tp under sp, all of cp, then an axis "ep" cut from dp.
    """
    axes = _expert_axes(layout)
    return None if layout.dp % axes.get("ep", 1) else axes


def _expert_axes(layout: Layout) -> dict[str, int]:
    axes, rest = {}, layout.ep
    for axis, ranks in (("tp", layout.tp if layout.sp else 1), ("cp", layout.cp)):
        if ranks > 1 and rest % ranks == 0:
            axes[axis], rest = ranks, rest // ranks
    return axes | ({"ep": rest} if rest > 1 else {})


def shard(spec: Spec, graph: Graph, layout: Layout) -> Sharded:
    """A micro-batch is one more shard of the batch, so the dp axis counts ranks × micro-batches."""
    if graph.placed:
        axes = spec.mesh.axes or {}
        mesh = Mesh(tuple(axes), tuple(axes.values()))
        if problems := placement_problems(graph, mesh):
            raise spec.source.error(problems)
        return propagate(graph, mesh)
    sizes: Mapping[str, int] = {"dp": graph.batch // layout.micro_batch, "tp": layout.tp}
    axes = {axis: size for axis, size in sizes.items() if size > 1}
    roles = {DATA: "dp", TENSOR: "tp"} | ({SEQUENCE: "tp"} if layout.sp else {})
    return propagate(graph, Mesh(tuple(axes), tuple(axes.values())), roles)
