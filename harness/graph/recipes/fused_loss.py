"""The head and its cross-entropy as one op, which never holds all the logits."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from harness.graph.graph import Graph, Node
from harness.graph.recipes.projections import MatmulOperands, matmul_operands, readers_of
from harness.graph.recipes.rewriting import Rewrite, Rewriter, rewritten
from harness.spec.schema import Spec

_DEFAULTS = {"ignore_index": -100, "reduction": "mean"}
_COPIES = ("to", "type", "float", "contiguous", "getitem")  # harmless if they keep the shape


def with_fused_loss(spec: Spec, graph: Graph) -> Graph:
    private = private_tensors(graph)  # which can be left out with their reader
    rewrites: dict[Node, Rewrite] = {}
    for loss in graph.nodes:
        if (settings := _settings(loss)) is None:
            continue
        between, cap, scale = back_to_head(loss, private)
        head = private.get(between[-1].inputs[0])
        operands = matmul_operands(head) if head and head.block is loss.block else None
        if not (head and operands) or graph.types[operands.weight].ndim != 2:
            continue
        if scale != 1 and operands.bias:
            continue
        rows, target = graph.types[operands.input].shape[:-1], loss.inputs[1]
        while graph.types[target].shape != rows and _function(private.get(target)) == "regroup":
            between.append(private[target])
            target = private[target].inputs[0]
        rewrites |= dict.fromkeys([head, *between], Rewriter.drop)
        rewrites[loss] = partial(_fuse, operands, target, scale, settings | {"cap": cap or None})
    if not rewrites:
        raise spec.error(
            ("train", "loss"),
            "the model has no plain cross-entropy that alone reads a linear head's logits.",
            'Use loss = "plain". Class weights, smoothing and an adapter on the head need it.',
        )
    return rewritten(graph, graph.inputs, rewrites)


def private_tensors(graph: Graph) -> dict[str, Node]:
    """The tensors that only one op reads, each with the op that makes it."""
    readers = readers_of(graph)
    return {name: node for name, node in graph.producers.items() if len(readers[name]) == 1}


def _settings(node: Node) -> dict[str, Any] | None:
    """The node's non-default arguments, if it is a cross-entropy that the fused op covers."""
    call = node.instance.call
    if call.op.name != "F.cross_entropy" or len(node.inputs) > 2:
        return None
    given = dict(list(call.named.items())[2:])
    plain = not any(value for name, value in given.items() if name not in _DEFAULTS)
    if (
        not plain
        or [operand.ndim for operand in call.operands] != [2, 1]
        or call.get("reduction") == "none"
    ):
        return None
    return {
        name: given[name]
        for name, default in _DEFAULTS.items()
        if given.get(name, default) != default
    }


def _function(node: Node | None) -> str:
    if node is None:
        return ""
    op = node.instance.call.op
    return op.rule if op.rule == "regroup" else op.name.rpartition(".")[2]


def back_to_head(loss: Node, private: Mapping[str, Node]) -> tuple[list[Node], float, float]:
    """The loss and the ops before it that keep each row of logits; their soft cap or 0; and their
    scale before that.
    """
    chain, cap, scale = [loss], 0.0, 1.0
    while node := private.get(chain[-1].inputs[0]):
        before, after, function = (
            node.instance.tensors[0],
            node.instance.outputs[0],
            _function(node),
        )
        if (function == "regroup" and before.shape[-1:] == after.shape[-1:]) or (
            function in _COPIES and before.shape == after.shape and len(node.inputs) == 1
        ):
            chain.append(node)
        elif not cap and scale == 1 and (bounding := _soft_cap(node, private)):
            chain, cap = chain + bounding, float(node.instance.call.get("other"))
        elif (
            function in ("mul", "div")
            and isinstance(by := node.instance.call.get("other"), int | float)
            and by
        ):
            chain, scale = [*chain, node], scale * (by if function == "mul" else 1 / by)
        else:
            break
    return chain, cap, scale


def _soft_cap(last: Node, private: Mapping[str, Node]) -> list[Node]:
    """The ops of `cap * tanh(x / cap)` that end at `last`, last first; or none."""
    middle = private.get(last.inputs[0]) if last.inputs else None
    first = private.get(middle.inputs[0]) if middle and middle.inputs else None
    if not (middle and first) or [*map(_function, (last, middle, first))] != ["mul", "tanh", "div"]:
        return []
    cap = last.instance.call.get("other")
    same = isinstance(cap, int | float) and cap == first.instance.call.get("other")
    return [last, middle, first] if same else []


def _fuse(
    operands: MatmulOperands,
    target: str,
    scale: float,
    settings: dict[str, Any],
    writer: Rewriter,
    loss: Node,
) -> None:
    source, weight, bias, targets = map(
        writer.ref, (operands.input, operands.weight, operands.bias, target)
    )
    if scale != 1:
        source = writer.add(loss, f"{loss.name}.scaled", "torch.mul", source, scale)
    if operands.transposed:
        weight = writer.add(loss, f"{loss.name}.weight", "torch.t", weight)
    if writer.types[target].shape != (rows := writer.types[operands.input].shape[:-1]):
        targets = writer.add(loss, f"{loss.name}.by_row", "torch.reshape", targets, rows)
    fused, [out] = "recipe.linear_cross_entropy", loss.outputs
    writer.add(loss, loss.name, fused, source, weight, targets, bias=bias, out=out, **settings)
