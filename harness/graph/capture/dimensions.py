"""Which of a graph's dimensions are sharded together, going by the labels of its ops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from harness.graph.capture.editing import function_of
from harness.graph.graph import Graph, Node
from harness.ops.kinds import kind_of
from harness.ops.labels import Dims

Dim = tuple[str, int]  # a tensor's name, and one of its dimensions


class Packing(NamedTuple):
    """A node that takes a dimension apart into several projections, or joins them in one."""

    node: Node
    whole: Dim
    parts: tuple[Dim, ...]


class Classes:
    """Disjoint sets of dimensions."""

    def __init__(self, start: "Classes | None" = None) -> None:
        self._parents: dict[Dim, Dim] = dict(start._parents) if start else {}

    def find(self, dim: Dim) -> Dim:
        root = dim
        while (parent := self._parents.get(root, root)) != root:
            root = parent
        if root != dim:
            self._parents[dim] = root
        return root

    def join(self, dims: Sequence[Dim]) -> None:
        for dim in dims[1:]:
            self._parents[self.find(dim)] = self.find(dims[0])


class Dimensions:
    """The classes of dimensions that labels tie together, and the ops that need one of them whole.

    `tied` keeps packed projections apart, and grouped keys apart from their queries. `linked` joins
    those too, as tensor parallelism does.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.tied = graph, Classes()
        self.needed_whole: list[tuple[Dim, Node]] = []
        self.made_whole: list[tuple[Dim, Node]] = []
        self.grouped: list[tuple[Dim, Dim]] = []  # the heads of attention's queries, and its keys'
        self.packings = {packing.node: packing for packing in _packings(graph)}
        for node in graph.nodes:
            self._add(node)
        for block in graph.blocks:
            for names in ((block.input, block.carry), (block.carry, block.output, block.name)):
                for dim in range(graph.types[block.carry].ndim):
                    self.tied.join([(name, dim) for name in names])
        self.linked = Classes(self.tied)
        for dims in (*self.grouped, *((p.whole, *p.parts) for p in self.packings.values())):
            self.linked.join(dims)

    def members(self, classes: Classes) -> dict[Dim, list[Dim]]:
        found = defaultdict(list)
        for name, tensor in self.graph.types.items():
            for dim in range(tensor.ndim):
                found[classes.find((name, dim))].append((name, dim))
        return found

    def size(self, dim: Dim) -> int:
        return self.graph.types[dim[0]].shape[dim[1]]

    def _add(self, node: Node) -> None:
        labels, call = node.instance.labels, node.instance.call
        is_ring = kind_of(node.instance).runs_as_ring(node.instance)
        whole = labels.whole - ({"keys"} if is_ring else set())
        packing, by_label = self.packings.get(node), defaultdict(list)
        packed = (packing.whole, *packing.parts) if packing else ()
        tensors = zip(node.inputs + node.outputs, labels.operands + labels.outputs, strict=True)
        for index, (name, dims) in enumerate(tensors):
            for dim, label in enumerate(dims):
                if (name, dim) in packed or (index in labels.unread and not label):
                    continue
                if label and label not in whole and not _is_packed(label, dims, name, packing):
                    by_label[label].append((name, dim))
                elif self.size((name, dim)) > 1:
                    is_read = index < len(node.inputs)
                    (self.needed_whole if is_read else self.made_whole).append(((name, dim), node))
        if call.op.category == "attention" and len(labels.operands[0]) > 2:
            query, key, value = ((name, len(labels.operands[0]) - 3) for name in node.inputs[:3])
            heads = by_label[labels.operands[0][-3] or ""]
            if key in heads and self.size(key) < self.size(query):
                heads[:] = [dim for dim in heads if dim not in (key, value)]
                by_label["grouped heads"] = [key, value]
                self.grouped.append((query, key))
        for together in by_label.values():
            self.tied.join(together)


def _is_packed(label: str, dims: Dims, name: str, packing: Packing | None) -> bool:
    """Whether this is the label that a packed view gives its count of projections."""
    if not packing or packing.node.instance.call.op.rule != "regroup":
        return False
    return label == packing.node.instance.labels.operands[0][packing.whole[1]]


def _packings(graph: Graph) -> Iterator[Packing]:
    for node in graph.nodes:
        call, function = node.instance.call, function_of(node)
        if function in ("split", "chunk", "cat", "concat") and call.op.rule == "along":
            dim = call.get("dim") % call.operands[0].ndim
            splits = function in ("split", "chunk")
            [whole], parts = (node.inputs, node.outputs) if splits else (node.outputs, node.inputs)
            if len({graph.types[name].ndim for name in (whole, *parts)}) == 1:
                yield Packing(node, (whole, dim), tuple((name, dim) for name in parts))
        elif call.op.rule == "regroup" and call.operands[0].ndim:
            before, after = call.operands[0].shape, node.instance.outputs[0].shape
            dim = len(before) - 1
            apart = len(after) > len(before) and prod(after[dim:]) == before[dim]
            if apart and after[:dim] == before[:dim] and _is_picked(graph, node.outputs[0], dim):
                projections = ((node.outputs[0], dim + 1),) * after[dim]
                yield Packing(node, (node.inputs[0], dim), projections)


def _is_picked(graph: Graph, name: str, dim: int) -> bool:
    """Whether all that reads the tensor takes one index of this dimension, as `qkv.unbind` does."""

    def picks(reader: Node) -> bool:
        labels, [source, *_] = reader.instance.labels, reader.instance.call.operands
        if reader.instance.call.op.rule == "permute":
            moved = labels.outputs[0].index(labels.operands[0][dim])
            return _is_picked(graph, reader.outputs[0], moved)
        narrows = reader.outputs and reader.instance.outputs[0].ndim < source.ndim
        return bool(narrows) and reader.instance.is_view and not labels.operands[0][dim]

    readers = graph.readers.get(name, [])
    return graph.types[name].shape[dim] > 1 and bool(readers) and all(picks(r) for r, _ in readers)
