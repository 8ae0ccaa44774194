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
