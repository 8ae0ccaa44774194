"""Low-rank adapters beside projections, as PEFT adds them. Every other weight is frozen."""

from dataclasses import replace
from functools import partial

from harness.errors import suggest
from harness.graph.graph import Graph, Input, Node
from harness.graph.recipes.freezing import matches
from harness.graph.recipes.projections import Projection, projections
from harness.graph.recipes.rewriting import Rewriter, rewritten, untrained
from harness.ops.call import TensorType
from harness.spec.schema import LoraSpec, Spec

_SCALE = 0.5  # alpha over the rank, whose value changes no cost
_ALL = "all-linear"  # PEFT's name for the default


def with_adapters(spec: Spec, graph: Graph, lora: LoraSpec) -> Graph:
    """The graph with an adapter on each target, except the projections that `frozen` names."""
    chosen = _chosen(spec, list(projections(graph)), lora.targets or [_ALL])
    if spec.train.frozen:
        chosen = [projection for projection in chosen if projection.weight.type.requires_grad]
    if not chosen:
        cause = "`frozen` names every target." if spec.train.frozen else "no projection to adapt."
        remedy = "Adapters need a linear layer, or a matmul with a weight, outside `frozen`."
        raise spec.error(("train", "lora"), cause, remedy)
    pairs = {
        projection.node: (projection, *_adapter(projection, lora.rank)) for projection in chosen
    }
    inputs = [
        untrained(tensor) if tensor.usage == "parameter" else tensor for tensor in graph.inputs
    ]
    inputs += (weight for _, *weights in pairs.values() for weight in weights)
    graph = rewritten(
        graph, inputs, {node: partial(_adapt, *adapter) for node, adapter in pairs.items()}
    )
    if lora.targets:
        return graph
    return replace(graph, assumed={**graph.assumed, "train.lora.targets": _names(chosen)})


def _chosen(spec: Spec, candidates: list[Projection], targets: list[str]) -> list[Projection]:
    def named(projection: Projection, target: str) -> bool:
        if target == _ALL:
            return projection.inner
        return (
            matches(f"{target}.$", f"{projection.module}.$") or target == projection.node.short_name
        )

    for target in targets:
        if (
            candidates
            and target != _ALL
            and not any(named(projection, target) for projection in candidates)
        ):
            near, known = suggest(target, _names(candidates)), ", ".join(_names(candidates)[:24])
            remedy = near if near.startswith("Use") else f"{near} The model has {known}."
            raise spec.error(("train", "lora", "targets"), f"no projection {target!r}.", remedy)
    return [
        projection
        for projection in candidates
        if any(named(projection, target) for target in targets)
    ]


def _names(candidates: list[Projection]) -> list[str]:
    return list(dict.fromkeys(projection.module.rpartition(".")[2] for projection in candidates))


def _adapter(projection: Projection, rank: int) -> tuple[Input, Input]:
    """LoRA's A and B: the weight with one side narrowed to `rank`, sharded as the other side is."""
    weight, weight_type = projection.weight, projection.weight.type

    def narrowed(letter: str, dim: int) -> Input:
        shape = (*weight_type.shape[:dim], rank, *weight_type.shape[dim + 1 :])
        return replace(
            weight,
            name=f"{projection.module}.lora_{letter}.weight",
            type=TensorType(shape, weight_type.dtype, None, True),
            shard={
                axis: shard_dim
                for axis, shard_dim in weight.shard.items()
                if shard_dim % weight_type.ndim != dim
            },
        )

    input_dim, output_dim = weight_type.ndim - 1, weight_type.ndim - 2
    if projection.transposed:
        input_dim, output_dim = output_dim, input_dim
    return narrowed("A", output_dim), narrowed("B", input_dim)


def _adapt(projection: Projection, a: Input, b: Input, writer: Rewriter, node: Node) -> None:
    name, op = node.name, node.instance.call.op
    matmul = "torch.matmul" if op.rule == "matmul" else op.name  # which takes no bias first
    writer.keep(replace(node, outputs=(base := f"{name}.base_layer",)))
    low = writer.add(node, f"{name}.lora_A", matmul, *map(writer.ref, (projection.input, a.name)))
    update = writer.add(node, f"{name}.lora_B", matmul, low, writer.ref(b.name))
    scaled = writer.add(node, f"{name}.lora_scaled", "torch.mul", update, _SCALE)
    writer.add(
        node, f"{name}.lora_added", "torch.add", writer.ref(base), scaled, out=node.outputs[0]
    )
