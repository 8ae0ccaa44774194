"""RMSNorm as transformers' models write it: eight ops, most of them in fp32."""

import torch

from harness.graph.graph import Graph, Node
from harness.graph.recipes.rewriting import Rewriter, rewritten


def with_spelled_norms(graph: Graph) -> Graph:
    norms = (node for node in graph.nodes if node.instance.call.op.name == "F.rms_norm")
    rewrites = {node: _spell for node in norms if len(node.inputs) == 2}
    return rewritten(graph, graph.inputs, rewrites) if rewrites else graph


def _spell(writer: Rewriter, node: Node) -> None:
    source, weight = map(writer.ref, node.inputs)
    name, dtype = node.name, writer.types[node.inputs[0]].dtype
    if dtype != torch.float32:
        source = writer.add(node, f"{name}.upcast", "Tensor.float", source)
    squares = writer.add(node, f"{name}.squares", "torch.pow", source, 2)
    mean = writer.add(node, f"{name}.mean", "torch.mean", squares, -1, keepdim=True)
    eps = node.instance.call.get("eps") or torch.finfo(dtype).eps
    padded = writer.add(node, f"{name}.padded", "torch.add", mean, eps)
    scale = writer.add(node, f"{name}.scale", "torch.rsqrt", padded)
    normed = writer.add(node, f"{name}.normed", "torch.mul", source, scale)
    if dtype != torch.float32:
        normed = writer.add(node, f"{name}.downcast", "Tensor.to", normed, dtype)
    writer.add(node, name, "torch.mul", normed, weight, out=node.outputs[0])
