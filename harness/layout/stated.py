"""The layout that a run states, whether or not the search would offer it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.layout.mesh import expert_axes
from harness.layout.pins import stage_problems
from harness.layout.stages import counts_by_weights, layers_of
from harness.spec.schema import Spec


def stated_layout(spec: Spec) -> Layout:
    """What a run leaves out is the plainest setting, and dp takes the devices that are left."""
    given: dict[str, Any] = {
        key: pinned[0]
        for key, pinned in spec.plan
        if isinstance(pinned, list) and key != "stage_layers"
    }
    layout, devices = Layout(**given), spec.mesh.devices
    others = layout.tp * layout.pp * layout.cp
    dp = spec.plan.dp[0] if spec.plan.dp else max(devices // others, 1)
    if dp * others != devices:
        degrees = f"{dp} × {layout.tp} × {layout.pp} × {layout.cp}"
        cause = f"dp × tp × pp × cp is {degrees}, but the mesh has {devices} devices."
        blamed = next(key for key in ("dp", "tp", "pp", "cp") if key in given)
        if blamed != "dp":
            cause = f"tp × pp × cp is {others}, which does not divide the mesh's {devices} devices."
        raise spec.error(("plan", blamed), cause, "Correct the degrees, or the nodes.")
    hybrid = layout.zero and layout.zero_group != dp * layout.cp
    vpp = layout.vpp if layout.pp > 1 else 1
    plain = "1f1b" if layout.schedule == "interleaved" or layout.pp == 1 else layout.schedule
    return replace(
        layout,
        dp=dp,
        vpp=vpp,
        sp=layout.sp and layout.tp > 1,
        schedule="interleaved" if vpp > 1 and plain == "1f1b" else plain,
        zero_group=layout.zero_group if hybrid else None,
        recompute=given.get("recompute", "full" if layout.recompute_layers else "none"),
        stage_layers=tuple(spec.plan.stage_layers) if spec.plan.stage_layers else None,
    )


def with_whole_micro_batches(spec: Spec, layout: Layout) -> Spec:
    """A batch that does not divide takes as long as the next one that does."""
    unit, batch = layout.dp * layout.micro_batch, spec.train.global_batch
    if not (spec.model and (spec.model.family or spec.model.hf_config)):
        return spec
    train = spec.train.model_copy(update={"global_batch": -(-(batch or unit) // unit) * unit})
    return spec.model_copy(update={"train": train})


def completed(spec: Spec, graph: Graph, layout: Layout) -> Layout:
    """With the stages that its trainer would make, or an error if no trainer could run it."""
    for key, cause in _faults(spec, graph, layout):
        raise spec.error(("plan", key), f"{key} = {getattr(layout, key)} {cause}.", "Correct it.")
    if problems := list(stage_problems(graph, spec.plan)):
        raise spec.source.error(problems)
    if layout.pp > 1 and not layout.stage_layers and spec.framework.stages == "weights":
        return replace(layout, stage_layers=counts_by_weights(graph, layout.chunks))
    return layout


def _faults(spec: Spec, graph: Graph, layout: Layout) -> Iterator[tuple[str, str]]:
    heads, layers = graph.sizes.get("heads", 1), layers_of(graph)
    for key in ("tp", "pp", "cp"):
        if getattr(layout, key) > 1 and not graph.tp_divides:
            yield key, "needs a transformer family"
    if heads % layout.tp:
        yield "tp", f"does not divide the model's {heads} heads"
    # A trainer that shares out weights leaves its last stages empty if the layers run out.
    if layout.chunks > (2 * layers if spec.framework.stages == "weights" else layers) + 2:
        yield "pp", f"makes {layout.chunks} stages of {layers} layers"
    if graph.seq % layout.cp:
        yield "cp", f"does not divide seq = {graph.seq}"
    if (graph.experts or 1) % layout.ep:
        yield "ep", f"does not divide the model's {graph.experts} experts"
    if expert_axes(layout) is None:
        yield "ep", "is no divisor of dp, even times all of cp and, under sp, all of tp"
    if layout.dp * layout.cp % (layout.zero_group or 1):
        yield "zero_group", "does not divide dp × cp"
    if graph.batch % (layout.dp * layout.micro_batch):
        yield "micro_batch", f"and dp do not divide the batch of {graph.batch}"
    if layout.stage_layers and len(layout.stage_layers) != layout.chunks:
        yield "stage_layers", "are not pp × vpp stages"
