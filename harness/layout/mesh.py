"""Lay a graph on the mesh of one layout."""

from math import ceil

from harness.graph.build import padded_graph
from harness.graph.family import Cuts, padded
from harness.graph.graph import CONTEXT, DATA, EXPERT, EXPERT_TENSOR, SEQUENCE, TENSOR, Graph
from harness.layout.layout import Layout
from harness.shard.placement import Mesh
from harness.shard.propagate import placement_problems, propagate
from harness.shard.sharded import Sharded
from harness.spec.schema import Spec


def graph_key(graph: Graph, layout: Layout) -> Layout:
    """Only the settings that `graph_for` reads. `Layout()` stands for the spec's own graph.

    Its `cp` counts the shards of a sequence that route alone, whichever axes make them.
    """
    if graph.placed or not graph.tp_divides:
        return Layout()
    key = Layout(tp=layout.tp, sp=layout.sp, cp=layout.cp)
    if graph.experts and "tp" in _expert_axes(layout):
        key = Layout(tp=layout.tp, cp=layout.cp * layout.tp)
    ep = min(layout.ep, ceil(graph.sizes.get("expert_imbalance", 1)))
    packed = any(each.packed > 1 for each in graph.parameters)  # in blocks that fit its shards
    if not (packed or padded(graph.sizes, _cuts(key))):
        return Layout(cp=key.cp if graph.experts else 1, ep=ep)
    ragged = graph.seq % _cuts(key).seq_shards > 0
    cp = key.cp if ragged or graph.experts else 1
    return Layout(tp=key.tp, sp=key.sp and ragged, cp=cp, ep=ep)


def graph_for(spec: Spec, key: Layout) -> Graph:
    """The graph as the layouts with this `graph_key` run it."""
    return padded_graph(spec, **_cuts(key)._asdict())


def _cuts(key: Layout) -> Cuts:
    return Cuts(key.tp, key.cp * (key.tp if key.sp else 1), key.cp, key.ep)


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
    if max(graph.experts, 1) % layout.ep:
        cause = f"ep = {layout.ep} does not divide the model's {graph.experts} experts."
        raise spec.error(("plan", "ep"), cause, "Use a divisor of them, or 1.")
    experts = _expert_axes(layout)
    ep = experts.get("ep", 1)
    dp = graph.batch // (layout.micro_batch * ep)
    sizes = {"dp": dp, "ep": ep, "cp": layout.cp, "tp": layout.tp}
    axes = {axis: size for axis, size in sizes.items() if size > 1}
    roles = {
        DATA: ("dp", "ep"),
        CONTEXT: ("cp",),
        TENSOR: ("tp",),
        SEQUENCE: ("tp",) * layout.sp,
        EXPERT: tuple(experts),
        EXPERT_TENSOR: ("tp",) * ("tp" not in experts),
    }
    return propagate(graph, Mesh(tuple(axes), tuple(axes.values())), roles)
