"""Which layouts are legal. The search, `[plan]`'s errors, runs tables and exports all ask here.

A rule gives a `Fault` with the knob to blame. `value_fault` is what the search asks of one knob,
`impossible` what no trainer could run, and `unsupported` what one trainer cannot.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from harness.graph.graph import Graph
from harness.layout.layout import SCHEDULES, Layout
from harness.layout.mesh import expert_ranks
from harness.spec.framework import Framework

_PARALLELISMS = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}
_IN_ROUNDS = ("interleaved", "zero_bubble")  # torch's Interleaved1F1B and InterleavedZeroBubble


class Fault(NamedTuple):
    knob: str
    reason: str  # follows "tp = 3", or for `unsupported` the trainer's name


# Why a trainer's config cannot express a layout, in phrases that follow the trainer's name. The
# search asks about one option at a time. So a reason may tie the ZeRO option to the degrees, and a
# pipeline or a recompute option to pp. It may not read the micro-batch or the order of ranks.
ConfigRefusals = Callable[[Layout], Iterable[str]]


def no_refusals(layout: Layout) -> Iterable[str]:
    return ()


def most_stages(graph: Graph) -> int:
    return 1 if graph.obstacle("pp") else len(graph.layers)


def divided_sizes(graph: Graph, devices: int) -> dict[str, dict[str, int]]:
    """For each knob that is a degree, the sizes that it must divide, by their names."""
    mesh, batch = {"the mesh's devices": devices}, {"train.global_batch": graph.batch}
    return {
        "tp": {f"model.{name}": size for name, size in graph.tp_divides.items()} | mesh,
        "pp": mesh,
        "dp": mesh | batch,
        "cp": mesh | {"half of train.seq": graph.layer_seq // 2},  # a ring takes shards in pairs
        "ep": {"model.experts": graph.experts or 1} | mesh,
        "etp": mesh,
        "zero_group": mesh,
        "micro_batch": batch,
    }


def value_fault(graph: Graph, devices: int, knob: str, value: int) -> str | None:
    """Why the search cannot give a degree this value, whatever the other knobs are."""
    if value == 1:
        return None
    if knob in (*_PARALLELISMS, "etp") and (why := graph.obstacle(knob.replace("etp", "ep"))):
        return why
    if knob == "pp" and value > most_stages(graph):
        return f"is more than the model's {most_stages(graph)} layers"
    if knob == "cp" and graph.layer_seq % 2:
        return f"needs an even train.seq, and that is {graph.layer_seq}"
    for name, size in divided_sizes(graph, devices)[knob].items():
        if size % value:
            return f"does not divide {name} ({size})"
    if knob == "tp" and not graph.splits_by(value):
        return f"neither divides model.kv_heads ({graph.kv_heads}) nor is a multiple of it"
    return None


def impossible(framework: Framework, graph: Graph, layout: Layout) -> Iterator[Fault]:
    """What rules out even the layout of a real run, which may pad sizes as no search does."""
    layers = len(graph.layers)
    for knob in ("tp", "pp", "cp"):
        if getattr(layout, knob) > 1 and (why := graph.obstacle(knob)):
            yield Fault(knob, why)
    for name, size in graph.tp_divides.items():
        if size % layout.tp and (name == "heads" or not graph.family):  # a family pads the others
            shown = f"{size} heads" if name == "heads" else f"{name} of {size}"
            yield Fault("tp", f"does not divide the model's {shown}")
    # A trainer that shares out weights leaves its last stages empty if the layers run out.
    if layout.chunks > (2 * layers if framework.stages == "weights" else layers) + 2:
        yield Fault("pp", f"makes {layout.chunks} stages of {layers} layers")
    if graph.layer_seq % layout.cp:
        yield Fault("cp", f"does not divide seq = {graph.layer_seq}")
    if (graph.experts or 1) % layout.ep:
        yield Fault("ep", f"does not divide the model's {graph.experts} experts")
    if layout.tp % (layout.etp or 1):
        yield Fault("etp", f"does not divide tp = {layout.tp}")
    elif graph.experts and layout.etp not in (None, layout.tp) and not layout.sp:
        yield Fault("etp", "is below tp, which needs sp")
    elif (ranks := layout.tp * layout.cp * layout.dp // expert_ranks(layout).etp) % layout.ep:
        yield Fault("ep", f"does not divide the {ranks:,} ranks that can hold different experts")
    if layout.dp * layout.cp % (layout.zero_group or 1):
        yield Fault("zero_group", "does not divide dp × cp")
    if graph.batch % (layout.dp * layout.micro_batch):
        yield Fault("micro_batch", f"and dp do not divide the batch of {graph.batch}")
    if layout.stage_layers and len(layout.stage_layers) != layout.chunks:
        yield Fault("stage_layers", "are not pp × vpp stages")


def refusals(framework: Framework, graph: Graph, layout: Layout) -> list[str]:
    """`unsupported`, as sentences."""
    return [f"{framework.name} {fault.reason}" for fault in unsupported(framework, graph, layout)]


def unsupported(framework: Framework, graph: Graph, layout: Layout) -> Iterator[Fault]:
    """Each of the trainer's rules that the layout breaks. The search asks the four parts apart."""
    yield from unsupported_degrees(framework, graph, layout)
    yield from unsupported_pipeline(framework, graph, layout, layout.micro_batches(graph))
    yield from unsupported_zero(framework, layout)
    yield from unsupported_recompute(framework, layout)


def unsupported_degrees(framework: Framework, graph: Graph, layout: Layout) -> Iterator[Fault]:
    for knob, name in _PARALLELISMS.items():
        if getattr(layout, knob) > 1 and knob not in framework.axes:
            yield Fault(knob, f"has no {name} parallelism")
    if framework.orders and _used(layout, layout.order) not in (
        _used(layout, o) for o in framework.orders
    ):
        yield Fault("pp", f"cannot order its ranks as {', '.join(layout.order)}")
    if layout.tp > 1 and graph.tp_divides:
        if layout.sp not in framework.sp:
            yield Fault("sp", "has no sequence parallelism" if layout.sp else "needs sp with tp")
        elif graph.experts and framework.experts_need_sp and not layout.sp:
            yield Fault("sp", "needs sp for experts under tp")
        if layout.tp > graph.kv_heads and not framework.tp_above_kv_heads:
            yield Fault("tp", f"needs tp to divide the {graph.kv_heads} kv heads")
        if layout.ep > 1 and layout.ep % layout.tp and framework.ep_covers_tp:
            yield Fault("ep", "needs ep to be a multiple of tp")
    if graph.experts and not framework.folds_experts:
        if (experts := expert_ranks(layout)).cp not in (1, layout.cp):
            yield Fault("ep", "needs ep to take in all of cp")
        if layout.tp not in (experts.etp, experts.tp):
            yield Fault("etp", "needs etp to be tp, or else 1 with ep a multiple of tp")
    if layout.pp > 1 and graph.sizes.get("tied_embeddings") and not framework.tied_with_pp:
        yield Fault("pp", "cannot tie the embeddings across pipeline stages")


def unsupported_pipeline(
    framework: Framework, graph: Graph, layout: Layout, micro_batches: int
) -> Iterator[Fault]:
    if framework.fills_pipeline and micro_batches < layout.pp:
        yield Fault("pp", "needs at least as many micro-batches as pipeline stages")
    if layout.pp > 1 and layout.schedule not in framework.schedules:
        yield Fault("schedule", f"has no {SCHEDULES[layout.schedule]} schedule")
    uneven = len(set(layout.stage_layers or ())) > 1 or len(graph.layers) % layout.chunks
    if uneven and not framework.uneven_stages:
        yield Fault("pp", "needs as many layers in every stage")
    if not framework.runs_in_rounds:
        if layout.vpp > 1 and micro_batches % layout.pp:
            reason = "interleaves only a number of micro-batches that is a multiple of pp"
            yield Fault("vpp", reason)
    elif layout.schedule in _IN_ROUNDS and not has_equal_rounds(layout.pp, micro_batches):
        reason = "runs micro-batches // pp rounds, which must divide the micro-batches"
        yield Fault("vpp" if layout.vpp > 1 else "schedule", reason)


def has_equal_rounds(pp: int, micro_batches: int) -> bool:
    """In torch's looped schedules, 4 ranks take 10 micro-batches in 2 rounds, but not 9."""
    return micro_batches % max(micro_batches // pp, 1) == 0


def unsupported_zero(framework: Framework, layout: Layout) -> Iterator[Fault]:
    if layout.zero not in framework.zero:
        yield Fault("zero", f"has no ZeRO-{layout.zero}")
    elif layout.pp > 1 and layout.zero not in framework.zero_with_pp:
        yield Fault("zero", f"cannot run ZeRO-{layout.zero} in a pipeline")
    elif layout.zero_group and layout.zero not in framework.hybrid_zero:
        yield Fault("zero_group", f"has no hybrid sharding under ZeRO-{layout.zero}")


def unsupported_recompute(framework: Framework, layout: Layout) -> Iterator[Fault]:
    if layout.recompute not in framework.recompute:
        yield Fault("recompute", f"has no {layout.recompute} recompute")
    elif layout.recompute_layers and not framework.partial_recompute:
        yield Fault("recompute_layers", "cannot recompute only so many layers of a stage")


def _used(layout: Layout, order: Sequence[str]) -> list[str]:
    return [dimension for dimension in order if getattr(layout, dimension) > 1]
