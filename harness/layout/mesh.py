"""The device mesh of a layout: its axes, their groups of ranks, and the graph that lies on it."""

from functools import lru_cache
from math import ceil, gcd, prod
from typing import Any, NamedTuple

from harness.costs.roofline import Group
from harness.graph.family import UNCUT, Cuts, padded
from harness.graph.graph import (
    CONTEXT,
    DATA,
    EXPERT,
    EXPERT_TENSOR,
    SEQUENCE,
    TENSOR,
    ULYSSES,
    Graph,
)
from harness.layout.layout import MICRO, Layout, default_etp
from harness.shard.placement import Mesh
from harness.shard.propagate import placement_problems, propagate
from harness.shard.sharded import Sharded
from harness.spec.knobs import KNOBS
from harness.spec.schema import Spec


class Axis(NamedTuple):
    """An axis of the mesh: all of tp, cp or dp, or the part of one that the experts take."""

    name: str
    ranks: int
    stride: int  # among the ranks of its dimension
    logical: tuple[str, ...]  # the names that stand for it in a family's shards


class ExpertRanks(NamedTuple):
    """How the experts lie on the ranks, as under Megatron's parallel folding."""

    etp: int  # the ranks of tp that each hold a slice of the same experts
    # The ranks of each dimension that hold different experts. Their product is `ep`.
    tp: int
    cp: int
    dp: int


def expert_ranks(layout: Layout) -> ExpertRanks:
    """The slices take the innermost ranks. The experts take what they can of tp, cp and then dp."""
    etp = layout.etp or default_etp(layout.tp, layout.sp, layout.ep)
    tp = gcd(layout.ep, layout.tp // etp)
    cp = gcd(layout.ep // tp, layout.cp)
    return ExpertRanks(etp, tp, cp, layout.ep // (tp * cp))


def knob_values(graph: Graph, layout: Layout) -> dict[str, Any]:
    """Each knob's value, with its default in place of None where it has one."""
    defaults = {"zero_group": layout.dp * layout.cp}
    defaults["etp"] = expert_ranks(layout).etp if graph.experts else 1
    values = {knob: getattr(layout, knob) for knob in KNOBS}
    return values | {knob: values[knob] or default for knob, default in defaults.items()}


def dimension_of(axis: str) -> str:
    """The parallel dimension that a mesh axis is, or is a part of."""
    return "dp" if axis == "ep" else axis.partition(".")[0]


def splits_data(axis: str) -> bool:
    """Whether an axis's ranks see different tokens, and so sum their weights' gradients."""
    return dimension_of(axis) in ("dp", "cp")


def axes_of(layout: Layout) -> tuple[Axis, ...]:
    """The axes inside "dp", outermost first. Those of one rank are left out.

    A dimension that the experts use in several ways has an axis for each, such as "cp.ep" for the
    ranks that hold different experts and "cp.dp" for those that hold the same.
    """
    return _axes_of(layout.tp, layout.cp, layout.sp, expert_ranks(layout))


@lru_cache(maxsize=2**12)
def _axes_of(tp: int, cp: int, sp: bool, experts: ExpertRanks) -> tuple[Axis, ...]:
    tensor = (TENSOR, SEQUENCE) if sp else (TENSOR,)
    parts = {  # of each dimension, innermost first
        "cp": [
            ("ep", experts.cp, (CONTEXT, EXPERT)),
            ("dp", cp // experts.cp, (CONTEXT,)),
        ],
        "tp": [
            ("etp", experts.etp, (*tensor, EXPERT_TENSOR)),
            ("ep", experts.tp, (*tensor, EXPERT)),
            ("dp", tp // (experts.etp * experts.tp), tensor),
        ],
    }
    axes = [Axis("ep", experts.dp, 1, (DATA, EXPERT))] if experts.dp > 1 else []
    for dimension, own in parts.items():
        used, stride, position = [part for part in own if part[1] > 1], 1, len(axes)
        for part, ranks, logical in used:
            name = f"{dimension}.{part}" if len(used) > 1 else dimension
            axes.insert(position, Axis(name, ranks, stride, logical))
            stride *= ranks
    return tuple(axes)


def mesh_of(spec: Spec, graph: Graph, layout: Layout) -> Mesh:
    """A micro-batch is one more shard of the batch, so the dp axis counts ranks × micro-batches."""
    if graph.placed:
        written = spec.mesh.axes or {}
        mesh = Mesh(tuple(written), tuple(written.values()))
        if problems := placement_problems(graph, mesh):
            raise spec.source.error(problems)
        return mesh
    if max(graph.experts, 1) % layout.ep:
        cause = f"ep = {layout.ep} does not divide the model's {graph.experts} experts."
        raise spec.error(("plan", "ep"), cause, "Use a divisor of them, or 1.")
    axes, shards = axes_of(layout), graph.batch // (layout.micro_batch * expert_ranks(layout).dp)
    if shards > 1:
        axes = (Axis("dp", shards, 1, (DATA,)), *axes)
    names, sizes, _, logical = zip(*axes, strict=True) if axes else ((), (), (), ())
    if spec.framework.ulysses:
        logical = tuple((*own, ULYSSES) if CONTEXT in own else own for own in logical)
    return Mesh(names, sizes, logical)


def shard(spec: Spec, graph: Graph, layout: Layout) -> Sharded:
    return propagate(graph, mesh_of(spec, graph, layout))


def groups_of(graph: Graph, mesh: Mesh, layout: Layout) -> dict[str, Group]:
    """The ranks that communicate along each axis of the mesh."""
    if graph.placed:
        sizes = [1 if axis == MICRO else n for axis, n in zip(mesh.axes, mesh.sizes, strict=True)]
        return {axis: Group(sizes[i], prod(sizes[i + 1 :])) for i, axis in enumerate(mesh.axes)}
    groups = {
        axis.name: Group(axis.ranks, axis.stride * layout.stride(dimension_of(axis.name)))
        for axis in axes_of(layout)
    }
    return groups | {"dp": Group(layout.dp, layout.stride("dp"))}


def cuts_of(graph: Graph, layout: Layout) -> Cuts:
    """What `padded_graph` needs for this layout. Layouts that can share a graph get equal cuts."""
    if graph.placed or not (graph.tp_divides or graph.experts):
        return UNCUT
    # Each shard of a sequence picks its experts alone, unless the ranks of an expert gather them.
    routing_shards = layout.cp * layout.tp // expert_ranks(layout).etp if graph.experts else 1
    ep = min(layout.ep, ceil(graph.sizes.get("expert_imbalance", 1)))
    cuts = Cuts(layout.tp, layout.cp * (layout.tp if layout.sp else 1), routing_shards, ep)
    # Packed projections, and the blocks of 4-bit weights, are laid out to fit the shards.
    packed = graph.sizes.get("is_packed") or any(weight.packed > 1 for weight in graph.parameters)
    if not (packed or padded(graph.sizes, cuts)):
        return Cuts(routing_shards=routing_shards, ep=ep)
    return cuts if graph.layer_seq % cuts.seq_shards else cuts._replace(seq_shards=1)
