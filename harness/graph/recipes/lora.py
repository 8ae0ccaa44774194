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
    """A projection that `frozen` names gets none."""
    chosen = _chosen(spec, list(projections(graph)), lora.targets or [_ALL])
    if spec.train.frozen:
        chosen = [each for each in chosen if each.weight.type.requires_grad]
    if not chosen:
        cause = "`frozen` names every target." if spec.train.frozen else "no projection to adapt."
        remedy = "Adapters need a linear layer, or a matmul with a weight, outside `frozen`."
        raise spec.error(("train", "lora"), cause, remedy)
    pairs = {each.node: (each, *_adapter(each, lora.rank)) for each in chosen}
    inputs = [untrained(each) if each.usage == "parameter" else each for each in graph.inputs]
    inputs += (weight for _, *weights in pairs.values() for weight in weights)
    graph = rewritten(graph, inputs, {node: partial(_adapt, *each) for node, each in pairs.items()})
    if lora.targets:
        return graph
    return replace(graph, assumed={**graph.assumed, "train.lora.targets": _names(chosen)})


def _chosen(spec: Spec, found: list[Projection], targets: list[str]) -> list[Projection]:
    def named(each: Projection, target: str) -> bool:
        if target == _ALL:
            return each.inner
        return matches(f"{target}.$", f"{each.module}.$") or target == each.node.short_name

    for target in targets:
        if found and target != _ALL and not any(named(each, target) for each in found):
            near, known = suggest(target, _names(found)), ", ".join(_names(found)[:24])
            remedy = near if near.startswith("Use") else f"{near} The model has {known}."
            raise spec.error(("train", "lora", "targets"), f"no projection {target!r}.", remedy)
    return [each for each in found if any(named(each, target) for target in targets)]


def _names(found: list[Projection]) -> list[str]:
    return list(dict.fromkeys(each.module.rpartition(".")[2] for each in found))


def _adapter(projection: Projection, rank: int) -> tuple[Input, Input]:
    """Each is the weight with one side narrowed to the rank, sharded as the other side is."""
    weight, kind = projection.weight, projection.weight.type

    def narrowed(letter: str, dim: int) -> Input:
        shape = (*kind.shape[:dim], rank, *kind.shape[dim + 1 :])
        return replace(
            weight,
            name=f"{projection.module}.lora_{letter}.weight",
            type=TensorType(shape, kind.dtype, None, True),
            shard={axis: at for axis, at in weight.shard.items() if at % kind.ndim != dim},
        )

    inputs, outputs = (kind.ndim - 1, kind.ndim - 2)[:: -1 if projection.transposed else 1]
    return narrowed("A", outputs), narrowed("B", inputs)


def _adapt(projection: Projection, a: Input, b: Input, writer: Rewriter, node: Node) -> None:
    name, op = node.name, node.instance.call.op
    product = "torch.matmul" if op.rule == "matmul" else op.name  # which takes no bias first
    writer.keep(replace(node, outputs=(base := f"{name}.base_layer",)))
    low = writer.add(node, f"{name}.lora_A", product, *map(writer.ref, (projection.input, a.name)))
    update = writer.add(node, f"{name}.lora_B", product, low, writer.ref(b.name))
    scaled = writer.add(node, f"{name}.lora_scaled", "torch.mul", update, _SCALE)
    writer.add(
        node, f"{name}.lora_added", "torch.add", writer.ref(base), scaled, out=node.outputs[0]
    )
