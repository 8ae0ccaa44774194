"""Keep the dimensions apart that model code merges into the batch, as in `x.view(-1, hidden)`.

A merged dimension can be sharded only by its outermost part. Apart, the sequence and the heads can
be sharded too. The values are the same, since the ops in between treat every row alike.
"""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from harness.errors import OpError
from harness.graph.arguments import Ref, make_call
from harness.graph.capture.editing import Editor, function_of
from harness.graph.graph import Graph, Node
from harness.ops.infer import infer
from harness.ops.registry import builtin

Shape = tuple[int, ...]
_DIM_ARGUMENTS = ("dim", "dims", "dim0", "dim1")
_RULES = ("broadcast", "cast", "along", "reduce", "gather", "one_hot", "layer_norm", "linear")
_ALSO = ("matmul", "expand", "getitem", "permute", "stack", "pad")


def unflattened(graph: Graph, batch: int) -> Graph:
    rewriter = _Unflattener(graph, batch)
    for node in graph.nodes:
        rewriter.rewrite(node)
    for name in graph.results:
        rewriter.merge(graph.nodes[-1], name)
    return rewriter.editor.finish()


class _Unflattener:
    def __init__(self, graph: Graph, batch: int) -> None:
        self.graph, self.batch, self.editor = graph, batch, Editor(graph)
        # For a tensor whose first dimension is held apart: the sizes of that, and the tensor so.
        self.apart: dict[str, tuple[Shape, Ref]] = {}
        self.merged: set[str] = set()  # those of them that some op has needed as they were

    def rewrite(self, node: Node) -> None:
        if node.instance.call.op.rule == "regroup" and self._reshaped(node):
            return
        if any(name in self.apart for name in node.inputs):
            with suppress(OpError):
                if self._by_rows(node):
                    return
            for name in node.inputs:
                self.merge(node, name)
        self.editor.keep(node)

    def merge(self, beside: Node, name: str) -> None:
        """Make the tensor as the model had it, for an op that needs it so."""
        if name in self.apart and name not in self.merged:
            self.merged.add(name)
            shape = -1, *self.graph.types[name].shape[1:]
            merged = self.editor.add(beside, "torch.reshape", self.apart[name][1], shape)
            self.editor.substitute([name], merged)

    def _reshaped(self, node: Node) -> bool:
        [name], [result], [target] = node.inputs, node.outputs, node.instance.outputs
        source = self.apart[name][1] if name in self.apart else self.editor.ref(name)
        if node.instance.call.in_place or source.type.dtype != target.dtype or not target.ndim:
            return False
        leading = self._leading(source.type.shape, target.shape[0])
        if name not in self.apart and (not leading or self._only_for_losses(result)):
            return False
        shape = (*leading, *target.shape[1:]) if leading else target.shape
        if not node.instance.is_view:  # the model's reshape copies
            [source] = self.editor.add(node, "Tensor.contiguous", source)
        if shape != source.type.shape:
            [source] = self.editor.add(node, "torch.reshape", source, shape)
        if leading:
            self.apart[result] = leading, source
        else:
            self.editor.substitute([result], [source])
        return True

    def _leading(self, shape: Shape, rows: int) -> Shape:
        """The batch and the dimensions after it, if those multiply to `rows`."""
        fitting = (
            shape[:count] for count in range(2, len(shape) + 1) if prod(shape[:count]) == rows
        )
        return next(fitting, ()) if shape[:1] == (self.batch,) != (rows,) else ()

    def _only_for_losses(self, name: str) -> bool:
        readers = self.graph.readers.get(name, [])
        return all(reader.instance.call.op.category == "loss" for reader, _ in readers)

    def _by_rows(self, node: Node) -> bool:
        """Add the op on tensors whose rows are apart, if it treats all its rows alike."""
        call, labels = node.instance.call, node.instance.labels
        first = next(index for index, name in enumerate(node.inputs) if name in self.apart)
        leading, rows = self.apart[node.inputs[first]][0], labels.operands[first][0]
        if call.op.rule not in (*_RULES, *_ALSO) or not rows or call.op.declared:
            return False
        if not node.outputs or any(dims[:1] != (rows,) for dims in labels.outputs):
            return False
        refs = []
        for name, dims in zip(node.inputs, labels.operands, strict=True):
            if rows in dims[1:]:
                return False
            if dims[:1] != (rows,):
                self.merge(node, name)
                refs.append(self.editor.ref(name))
                continue
            own, ref = self.apart.get(name) or ((), self.editor.ref(name))
            if own != leading:
                shape = *leading, *self.graph.types[name].shape[1:]
                [ref] = self.editor.add(node, "torch.reshape", ref, shape)
            refs.append(ref)
        changed = call.with_args(**_arguments(node, leading, call.operands[first].ndim))
        is_product = function_of(node) in ("mm", "bmm")
        op = builtin().op("torch.matmul") if is_product else call.op
        new, _ = make_call(op, *changed.fill(refs))
        instance = infer(new)
        shapes = [(*leading, *output.shape[1:]) for output in node.instance.outputs]
        if [output.shape for output in instance.outputs] != shapes:
            return False
        inputs = tuple(ref.name for ref in refs)
        self.editor.append(replace(node, op=op.name, instance=instance, inputs=inputs))
        self.apart |= {name: (leading, self.editor.ref(name)) for name in node.outputs}
        return True


def _arguments(node: Node, leading: Shape, ndim: int) -> dict[str, Any]:
    """The arguments that change when the first dimension becomes `leading`."""
    call, more = node.instance.call, len(leading) - 1

    def shifted(dim: int) -> int:
        return dim + more if dim > 0 else dim

    given = {name: call.named[name] for name in _DIM_ARGUMENTS if call.named.get(name) is not None}
    changed: dict[str, Any] = {
        name: shifted(value) if isinstance(value, int) else tuple(map(shifted, value))
        for name, value in given.items()
    }
    if call.op.rule == "permute" and "dims" in changed:
        changed["dims"] = (*range(more + 1), *(dim % ndim + more for dim in given["dims"][1:]))
    if call.op.rule == "expand":
        changed["size"] = (*leading, *call.get("size")[1:])
    if call.op.rule == "getitem":
        if not isinstance(index := call.get("index"), tuple):
            raise OpError("it picks rows.")
        changed["index"] = (*[slice(None)] * more, *index)
    return changed
