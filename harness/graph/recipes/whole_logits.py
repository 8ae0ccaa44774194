"""A loss that reads whole rows of logits, so that tp must gather them."""

from dataclasses import replace

from harness.graph.graph import Graph, Node
from harness.graph.recipes.fused_loss import back_to_head, private_tensors
from harness.graph.recipes.rewriting import Rewriter, rewritten


def with_whole_logits(graph: Graph) -> Graph:
    private = private_tensors(graph)
    losses = (node for node in graph.nodes if node.instance.call.op.name == "F.cross_entropy")
    heads = (private.get(back_to_head(loss, private)[0][-1].inputs[0]) for loss in losses)
    rewrites = {head: _with_whole_rows for head in heads if head}
    return rewritten(graph, graph.inputs, rewrites) if rewrites else graph


def _with_whole_rows(writer: Rewriter, head: Node) -> None:
    """A slice of the whole row copies nothing, and no op can split what it slices."""
    [logits] = head.outputs
    writer.keep(replace(head, outputs=(shards := f"{logits}.shards",)))
    width = writer.types[shards].shape[-1]
    writer.add(
        head, f"{head.name}.whole", "torch.narrow", writer.ref(shards), -1, 0, width, out=logits
    )
