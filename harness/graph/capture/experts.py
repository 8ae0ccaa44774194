"""The two ops that stand for sending tokens to their experts and back, and what replaces them.

How tokens travel depends on the layout. So a captured graph holds only these marks, and each
layout's graph has the `moe` family's balanced routing in their place.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.graph.arguments import Ref
from harness.graph.builder import assemble
from harness.graph.capture.editing import Editor
from harness.graph.family import Cuts, routing_part, routing_sizes
from harness.graph.graph import Graph, Node
from harness.ops.call import Call, short_dtype
from harness.ops.labels import Labels
from harness.ops.registry import Op, builtin
from harness.ops.rules import Outputs, rule
from harness.spec.schema import Spec

_TOKENS = "batch", "seq", None
_ROWS = "experts", "batch", None, None, None


def _dispatch(tokens: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Only the shapes: rows of [experts, batch, 1, capacity, hidden], and the way back."""
    batch, seq, top_k = choices.shape
    rows = tokens[None, :, None, :1].expand(experts, batch, 1, -(-seq * top_k // experts), -1)
    return rows.clone(memory_format=torch.contiguous_format), choices.clone()


def _combine(rows: Tensor, order: Tensor, weights: Tensor | None = None) -> Tensor:
    tokens = rows[0, :, 0, :1].expand(*order.shape[:2], -1).clone()
    return tokens if weights is None else tokens * weights[..., :1]


@rule
def dispatched(call: Call, outputs: Outputs) -> Labels:
    return Labels((_TOKENS, _TOKENS), (_ROWS, _TOKENS), sizes={"experts": ("experts",)})


@rule
def combined(call: Call, outputs: Outputs) -> Labels:
    return Labels((_ROWS, *[_TOKENS] * (len(call.operands) - 1)), (_TOKENS,))


DISPATCH = Op(
    "experts.dispatch", _dispatch, "embedding", "dispatched", ("input", "choices", "experts")
)
COMBINE = Op("experts.combine", _combine, "embedding", "combined", ("input", "order", "weights"))


def with_routing(spec: Spec, graph: Graph, cuts: Cuts) -> Graph:
    """The graph with the ops that route tokens under these cuts, in place of the marks."""
    editor, warnings = Editor(graph), dict[str, None]()
    routes: dict[str, tuple[Ref, dict[str, Any]]] = {}
    for node in graph.nodes:
        op, refs = node.instance.call.op, [editor.ref(name) for name in node.inputs]
        if op == DISPATCH:
            (batch, seq, hidden), top_k = refs[0].type.shape, refs[1].type.shape[-1]
            given = {"batch": batch, "seq": seq, "hidden": hidden, "top_k": top_k}
            sizes, raised = routing_sizes(
                spec, given | {"experts": node.instance.call.get("experts")}, cuts
            )
            warnings |= dict.fromkeys(raised)
            made = _insert(
                editor, node, "sent", dict(zip(("x", "top_experts"), refs, strict=True)), sizes
            )
            routes[node.outputs[1]] = made["order"], sizes
        elif op == COMBINE:
            order, sizes = routes[node.inputs[1]]
            inputs = {"x": refs[0], "order": order, "weights": refs[-1]}
            settings = {"hidden": refs[0].type.shape[-1], "is_weighted": len(refs) > 2}
            _insert(editor, node, "received", inputs, sizes | settings)
        else:
            editor.keep(node)
    imbalance = {"train.expert_imbalance": spec.train.expert_imbalance}
    return replace(
        editor.finish(),
        warnings=(*graph.warnings, *warnings),
        assumed={**graph.assumed, **imbalance},
        sizes={**graph.sizes, "top_k": sizes["top_k"]} if routes else graph.sizes,
    )


def _insert(
    editor: Editor, mark: Node, part: str, inputs: Mapping[str, Ref], sizes: dict[str, Any]
) -> dict[str, Ref]:
    """Add a part of the `moe` family. Its result takes the name of the mark's first output."""
    tensors = {
        name: {"shape": list(ref.type.shape), "dtype": short_dtype(ref.type.dtype)}
        | {"requires_grad": ref.type.requires_grad}
        for name, ref in inputs.items()
    }
    written, problems = assemble(routing_part(part, tensors, sizes), builtin(), torch.float32)
    assert not problems, problems
    names = {name: ref.name for name, ref in inputs.items()}
    names |= {node.name: f"{mark.name}.{node.name}" for node in written.nodes}
    names[written.nodes[-1].name] = mark.outputs[0]
    for node in _renamed(written, names):
        editor.types.update(zip(node.outputs, node.instance.outputs, strict=True))
        editor.keep(replace(node, block=mark.block))
    return {name: editor.ref(new) for name, new in names.items()}


def _renamed(graph: Graph, names: Mapping[str, str]) -> Iterator[Node]:
    for node in graph.nodes:
        inputs = tuple(names[name] for name in node.inputs)
        yield replace(node, name=names[node.name], inputs=inputs, outputs=(names[node.name],))
