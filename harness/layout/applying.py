"""Which layouts `harness.parallelize` can apply to a module."""

from collections.abc import Iterator

from harness.graph.graph import Graph
from harness.layout.layout import Layout


def why_not_applied(graph: Graph, layout: Layout) -> Iterator[str]:
    """What the layout has that `parallelize` lacks."""
    if layout.sharded or graph.placed:
        yield "a sharding chosen op by op"
        return
    for knob in ("pp", "cp", "ep"):
        if getattr(layout, knob) > 1:
            yield f"{knob} = {getattr(layout, knob)}"
    if layout.tp > 1 and layout.sp:
        yield "sp"
    if layout.tp > 1 and graph.experts:
        yield "tp within experts"


def is_applied_as_planned(graph: Graph, fuses: bool, layout: Layout) -> bool:
    """`parallelize` runs ZeRO-1 as ZeRO-2, which FSDP2 has, and fuses no kernels under tp."""
    differs = layout.zero == 1 or (fuses and layout.tp > 1)
    return not differs and not any(why_not_applied(graph, layout))
