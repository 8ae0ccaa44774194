"""The layout that a run states, whether or not the search would offer it."""

from dataclasses import replace
from typing import Any

from harness.graph.graph import Graph
from harness.plan.layout import Layout
from harness.plan.pins import stage_problems
from harness.plan.placing import expert_axes
from harness.plan.stages import counts_by_weights, layers_of
from harness.spec.schema import Spec

_LISTED = (
    "tp",
    "pp",
    "cp",
    "ep",
    "vpp",
    "zero",
    "zero_group",
    "sp",
    "recompute",
    "recompute_layers",
    "micro_batch",
    "schedule",
)


def stated_layout(spec: Spec) -> Layout:
    """What a run leaves out is the plainest setting, and dp takes the devices that are left."""
    given: dict[str, Any] = {
        key: getattr(spec.plan, key)[0] for key in _LISTED if getattr(spec.plan, key)
    }
    layout, devices = Layout(**given), spec.mesh.devices
    others = layout.tp * layout.pp * layout.cp
    dp = spec.plan.dp[0] if spec.plan.dp else max(devices // others, 1)
    if dp * others != devices:
        cause = f"dp × tp × pp × cp is {dp} × {layout.tp} × {layout.pp} × {layout.cp}, but the mesh has {devices} devices."
        raise spec.error(
            ("plan", "dp"), cause, "Correct the degrees, or nodes and devices_per_node."
        )
    vpp = layout.vpp if layout.pp > 1 else 1
    plain = "1f1b" if layout.schedule == "interleaved" or layout.pp == 1 else layout.schedule
    return replace(
        layout,
        dp=dp,
        vpp=vpp,
        sp=layout.sp and layout.tp > 1,
        schedule="interleaved" if vpp > 1 and plain == "1f1b" else plain,
        zero_group=layout.zero_group
        if (layout.zero_group or dp * layout.cp) < dp * layout.cp
        else None,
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
    heads, layers = graph.sizes.get("heads", 1), layers_of(graph) if graph.tp_divides else 0
    faults = [
        ("tp", heads % layout.tp, f"does not divide the model's {heads} heads"),
        (
            "pp",
            layout.pp > 1 and layout.chunks > layers + 2 * bool(layers),
            f"makes {layout.chunks} stages of {layers} layers",
        ),
        (
            "cp",
            layout.cp > 1 and (not layers or graph.seq % layout.cp),
            f"does not divide seq = {graph.seq}",
        ),
        (
            "ep",
            (graph.experts or 1) % layout.ep,
            f"does not divide the model's {graph.experts} experts",
        ),
        ("ep", expert_axes(layout) is None, "does not divide dp × tp × cp"),
        ("zero_group", layout.dp * layout.cp % (layout.zero_group or 1), "does not divide dp × cp"),
        (
            "micro_batch",
            graph.batch % (layout.dp * layout.micro_batch),
            f"and dp do not divide the batch of {graph.batch}",
        ),
        (
            "stage_layers",
            len(layout.stage_layers or range(layout.chunks)) != layout.chunks,
            "are not pp × vpp stages",
        ),
    ]
    for key, wrong, cause in faults:
        if wrong:
            raise spec.error(
                ("plan", key), f"{key} = {getattr(layout, key)} {cause}.", "Correct it."
            )
    if problems := list(stage_problems(graph, spec.plan)):
        raise spec.source.error(problems)
    if layout.pp > 1 and not layout.stage_layers and spec.framework.stages == "weights":
        return replace(layout, stage_layers=counts_by_weights(graph, layout.chunks))
    return layout
