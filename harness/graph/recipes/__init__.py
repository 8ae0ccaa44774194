"""Training recipes, each a rewrite of the graph. What comes later knows only the result."""

from dataclasses import replace

from harness.graph.graph import Graph
from harness.graph.quantised import Quantised
from harness.graph.recipes.freezing import freeze
from harness.graph.recipes.fused_loss import with_fused_loss
from harness.graph.recipes.lora import with_adapters
from harness.graph.recipes.precision import as_in_checkpoint, in_base_dtype, in_fp8
from harness.graph.recipes.projections import hidden_matrices
from harness.graph.recipes.spelled_norms import with_spelled_norms
from harness.graph.recipes.whole_logits import with_whole_logits
from harness.spec.schema import Spec


def apply_recipes(
    spec: Spec, graph: Graph, tp: int = 1, checkpoint: Quantised | None = None
) -> Graph:
    """Apply the spec's recipes. `tp` is the most shards that a weight's features will have."""
    train = spec.train
    if train.optimizer == "muon" and train.offload != "none":
        cause = "Muon's update is matmuls, which a host would take minutes over."
        raise spec.error(("train", "offload"), cause, "Remove it, or use another optimizer.")
    if spec.framework.spells_out_norms and spec.kernels in (None, "eager"):
        graph = with_spelled_norms(graph)
    if train.frozen:
        graph = freeze(spec, graph, train.frozen)
    if train.lora:
        graph = with_adapters(spec, graph, train.lora)
    if train.base_dtype not in (None, train.dtype):
        graph = in_base_dtype(spec, graph, tp, checkpoint)
    elif checkpoint and not train.base_dtype:
        graph = as_in_checkpoint(spec, graph, tp, checkpoint)
    if train.matmul_dtype:
        graph = in_fp8(spec, graph)
    if train.optimizer == "muon" and not hidden_matrices(graph):
        warning = "Muon updates only projections, and none is trained here, so AdamW updates all."
        graph = replace(graph, warnings=(*graph.warnings, warning))
    if train.loss == "fused":
        return with_fused_loss(spec, graph)
    return with_whole_logits(graph) if spec.framework.gathers_logits else graph
