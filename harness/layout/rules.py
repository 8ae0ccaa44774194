"""Why a trainer cannot run a layout."""

from collections.abc import Iterator

from harness.graph.graph import Graph
from harness.layout.layout import SCHEDULES, Layout
from harness.layout.stages import layers_of
from harness.spec.framework import Framework

_AXES = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}


def refusals(framework: Framework, graph: Graph, layout: Layout) -> list[str]:
    return [f"{framework.name} {reason}" for _, reason in broken(framework, graph, layout)]


def broken(framework: Framework, graph: Graph, layout: Layout) -> Iterator[tuple[str, str]]:
    """Each rule that it breaks, with the key to blame."""
    yield from broken_by_degrees(framework, graph, layout)
    yield from broken_by_schedule(framework, graph, layout)
    if layout.vpp > 1 and layout.micro_batches(graph) % layout.pp:
        yield "vpp", "interleaves only a number of micro-batches that is a multiple of pp"
    yield from broken_by_savings(framework, layout)


def broken_by_degrees(
    framework: Framework, graph: Graph, layout: Layout
) -> Iterator[tuple[str, str]]:
    for axis, name in _AXES.items():
        if getattr(layout, axis) > 1 and axis not in framework.axes:
            yield axis, f"has no {name} parallelism"
    if layout.tp > 1 and graph.tp_divides:
        if layout.sp not in framework.sp:
            yield "sp", "has no sequence parallelism" if layout.sp else "needs sp with tp"
        elif graph.experts and framework.experts_need_sp and not layout.sp:
            yield "sp", "needs sp for experts under tp"
        if layout.tp > graph.kv_heads and not framework.tp_above_kv_heads:
            yield "tp", f"needs tp to divide the {graph.kv_heads} kv heads"
        if layout.ep > 1 and layout.ep % layout.tp and framework.ep_covers_tp:
            yield "ep", "needs ep to be a multiple of tp"
    if layout.pp > 1 and graph.sizes.get("tied_embeddings") and not framework.tied_with_pp:
        yield "pp", "cannot tie the embeddings across pipeline stages"
    if framework.fills_pipeline and layout.micro_batches(graph) < layout.pp:
        yield "pp", "needs at least as many micro-batches as pipeline stages"


def broken_by_schedule(
    framework: Framework, graph: Graph, layout: Layout
) -> Iterator[tuple[str, str]]:
    if layout.pp > 1 and layout.schedule not in framework.schedules:
        yield "schedule", f"has no {SCHEDULES[layout.schedule]} schedule"
    uneven = len(set(layout.stage_layers or ())) > 1 or layers_of(graph) % layout.chunks
    if uneven and not framework.uneven_stages:
        yield "pp", "needs as many layers in every stage"


def broken_by_savings(framework: Framework, layout: Layout) -> Iterator[tuple[str, str]]:
    if layout.zero not in framework.zero:
        yield "zero", f"has no ZeRO-{layout.zero}"
    elif layout.pp > 1 and layout.zero not in framework.zero_with_pp:
        yield "zero", f"cannot run ZeRO-{layout.zero} in a pipeline"
    elif layout.zero_group and layout.zero not in framework.hybrid_zero:
        yield "zero_group", f"has no hybrid sharding under ZeRO-{layout.zero}"
    if layout.recompute not in framework.recompute:
        yield "recompute", f"has no {layout.recompute} recompute"
    elif layout.recompute_layers and not framework.partial_recompute:
        yield "recompute_layers", "cannot recompute only so many layers of a stage"
