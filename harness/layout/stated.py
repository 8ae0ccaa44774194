"""The layout that a run states, whether or not the search would offer it."""

from dataclasses import replace
from typing import Any

from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.layout.pins import stage_problems
from harness.layout.rules import impossible
from harness.layout.stages import stages_by_weights
from harness.spec.schema import Spec


def stated_layout(spec: Spec) -> Layout:
    """What a run leaves out is the plainest setting, and dp takes the devices that are left."""
    given: dict[str, Any] = {
        key: pinned[0]
        for key, pinned in spec.plan
        if isinstance(pinned, list) and key not in ("stage_layers", "recompute_modules")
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
    modules = spec.plan.modules
    usual = "selective" if modules else "full" if layout.recompute_layers else "none"
    return replace(
        layout,
        dp=dp,
        vpp=vpp,
        sp=layout.sp and layout.tp > 1,
        schedule="interleaved" if vpp > 1 and plain == "1f1b" else plain,
        zero_group=layout.zero_group if hybrid else None,
        recompute=(recompute := given.get("recompute", usual)),
        recompute_modules=modules if recompute == "selective" else None,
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
    for key, cause in impossible(spec.framework, graph, layout):
        raise spec.error(("plan", key), f"{key} = {getattr(layout, key)} {cause}.", "Correct it.")
    if problems := list(stage_problems(graph, spec.plan)):
        raise spec.source.error(problems)
    if layout.pp > 1 and not layout.stage_layers and spec.framework.stages == "weights":
        return replace(layout, stage_layers=stages_by_weights(graph, layout.chunks))
    return layout
