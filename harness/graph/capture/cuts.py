"""A captured model's graph at a job's batch, with its sizes and packed ops cut for a layout."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from harness.graph.capture.dimensions import Dim, Packing
from harness.graph.capture.experts import with_routing
from harness.graph.capture.model import Captured
from harness.graph.capture.weights import Relaid
from harness.graph.family import Cuts, padded
from harness.graph.graph import Graph, Input, Node
from harness.ops import packed
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.labels import Dims, Labels, numbered
from harness.ops.registry import Op, builtin
from harness.ops.rules import RULES, Outputs, rule
from harness.spec.schema import Spec


def graph_for(spec: Spec, captured: Captured, batch: int, cuts: Cuts) -> Graph:
    graph, split = captured.graph, captured.split
    factors = dict.fromkeys(captured.batch_dims, Fraction(batch, graph.batch))
    sizes: dict[str, Any] = {"batch": batch, "expert_imbalance": spec.train.expert_imbalance}
    if split:
        growing = {"vocab": split.vocabulary, "kv_heads": split.kv_heads}
        sizes |= {"kv_heads": graph.kv_heads} if split.kv_heads else {}
        for name, dim in split.vocabulary[:1]:
            sizes["vocab"] = graph.types[name].shape[dim]
        tables = {name for name, _ in split.vocabulary} & {w.name for w in graph.parameters}
        sizes["tied_embeddings"] = any(len(graph.readers[name]) > 1 for name in tables)
        for size, grown in padded(sizes, cuts).items():
            factors |= dict.fromkeys(growing[size], Fraction(grown, sizes[size]))
    graph = _resized(graph, {dim: factor for dim, factor in factors.items() if factor != 1})
    if split and captured.packings:
        sizes["is_packed"] = True
        graph = _in_groups(graph, captured, cuts.tp) if cuts.tp > 1 else graph
    graph = with_routing(spec, graph, cuts) if graph.experts else graph
    return replace(graph, batch=batch, sizes={**graph.sizes, **sizes}, captured=captured)


def _resized(graph: Graph, factors: Mapping[Dim, Fraction]) -> Graph:
    """The graph with each of these dimensions multiplied by its factor."""
    if not factors:
        return graph

    def scaled(name: str, tensor: TensorType) -> TensorType:
        sizes = (int(size * factors.get((name, dim), 1)) for dim, size in enumerate(tensor.shape))
        return tensor.resized(tuple(sizes))

    def resized(node: Node) -> Node:
        instance, labels = node.instance, node.instance.labels
        by_label: dict[str, set[Fraction | int]] = {}
        for name, dims in zip(
            node.inputs + node.outputs, labels.operands + labels.outputs, strict=True
        ):
            for dim, label in enumerate(dims):
                if label in instance.units:
                    by_label.setdefault(label, set()).add(factors.get((name, dim), 1))
        if all(len(found) == 1 for found in by_label.values()):
            units = {label: int(instance.units[label] * min(by)) for label, by in by_label.items()}
            return replace(node, instance=instance.resized(units))
        operands = map(scaled, node.inputs, instance.call.operands)  # attention, with more keys
        return replace(node, instance=infer(Call(instance.call.op, *instance.call.fill(operands))))

    return replace(
        graph,
        inputs=tuple(replace(t, type=scaled(t.name, t.type)) for t in graph.inputs),
        nodes=tuple(map(resized, graph.nodes)),
        types={name: scaled(name, tensor) for name, tensor in graph.types.items()},
    )


def _in_groups(graph: Graph, captured: Captured, groups: int) -> Graph:
    """The graph with its packed projections laid out so that each of `groups` ranks has a share."""
    assert captured.split
    packings = {packing.node.name: packing for packing in captured.packings}
    pieces = {name: (dim, sizes) for (name, dim), sizes in captured.split.pieces.items()}

    def relaid(weight: Input) -> Input:
        if weight.name not in pieces or weight.usage == "data":
            return weight
        formula = weight.formula or Relaid(weight.name.rpartition(".")[2])
        assert isinstance(formula, Relaid)
        return replace(weight, formula=replace(formula, packed=(*pieces[weight.name], groups)))

    nodes = (
        _grouped(n, packings[n.name], groups) if n.name in packings else n for n in graph.nodes
    )
    return replace(graph, inputs=tuple(map(relaid, graph.inputs)), nodes=tuple(nodes))


def _grouped(node: Node, packing: Packing, groups: int) -> Node:
    """The node as one of `ops/packed.py`. It keeps the aliases that a rank's call will have."""
    instance, dim = node.instance, packing.whole[1]
    operands, outputs = instance.call.operands, instance.outputs
    if instance.call.op.rule == "regroup":
        call = Call(_VIEW, (*operands, outputs[0].shape, dim, groups), {})
    elif packing.whole[0] in node.inputs:
        sizes = tuple(output.shape[dim] for output in outputs)
        call = Call(_SPLIT, (*operands, sizes, dim, groups), {})
    else:
        call = Call(_CAT, (operands, dim, groups), {})
    labels = RULES[call.op.rule](call, outputs)
    return replace(node, op=call.op.name, instance=replace(instance, call=call, labels=labels))


@rule
def in_groups(call: Call, outputs: Outputs) -> Labels:
    dims, dim = numbered(call.operands[0].ndim), call.get("dim")
    sizes: dict[str, Dims] = {"groups": (dims[dim],)}
    out = dims
    if call.op == _SPLIT:
        sizes["sizes"] = (dims[dim],) * len(outputs)
    if call.op == _VIEW:
        out = (*dims[:dim], None, dims[dim], *[None] * (outputs[0].ndim - dim - 2))
        sizes["shape"] = out
    return Labels((dims,) * len(call.operands), (out,) * len(outputs), sizes=sizes)


def _like(name: str, function: object, params: str) -> Op:
    changes = {"function": function, "rule": "in_groups", "params": tuple(params.split())}
    op = builtin().op(name)
    return replace(op, name=f"packed.{name.partition('.')[2]}", variadic=False, **changes)  # type: ignore[arg-type]


_SPLIT = _like("torch.split", packed.packed_split, "input sizes dim groups")
_CAT = _like("torch.cat", packed.packed_cat, "tensors dim groups")
_VIEW = _like("torch.reshape", packed.packed_view, "input shape dim groups")
