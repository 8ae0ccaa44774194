"""Find what tensor parallelism splits: a projection by its columns, then another by its rows.

A class of dimensions is split if it runs from the one to the other, and no op in between needs it
whole. That gives the heads, an MLP's width and an expert's. The vocabulary is split as well.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from harness.graph.capture.dimensions import Dim, Dimensions, Packing
from harness.graph.folding import MIXING
from harness.graph.graph import Graph, Node
from harness.ops.kinds import flops

Pieces = dict[Dim, tuple[int, ...]]  # the sizes of the projections that a dimension packs


class TensorSplit(NamedTuple):
    dims: list[Dim]  # all that tp splits
    vocabulary: list[Dim]  # those of them that are padded if tp does not divide them
    kv_heads: list[Dim]  # and those that are repeated
    pieces: Pieces
    divides: dict[str, int]  # the sizes that tp must divide, by their names
    left_whole: list[tuple[Node, Node]]  # projections, each with an op that needs its result whole


def tensor_split(graph: Graph, dimensions: Dimensions) -> TensorSplit:
    return _Finder(graph, dimensions).find()


class _Finder:
    def __init__(self, graph: Graph, dimensions: Dimensions) -> None:
        self.graph, self.dimensions, self.root = graph, dimensions, dimensions.linked.find
        self.members = dimensions.members(dimensions.linked)
        self.blockers: dict[Dim, list[Node]] = defaultdict(list)
        for dim, node in dimensions.needed_whole:
            self.blockers[self.root(dim)].append(node)
        self.pieces = self._pieces()
        self.columns: dict[Dim, list[Node]] = defaultdict(list)  # the projections that make a class
        self.rows: set[Dim] = set()  # the classes that a projection sums over
        for node, dim, is_column in _projected(graph):
            if is_column:
                self.columns[self.root(dim)].append(node)
            else:
                self.rows.add(self.root(dim))
        self.taken: dict[str, Dim] = {}  # the class that is split of each tensor

    def find(self) -> TensorSplit:
        graph, tied = self.graph, self.dimensions.tied
        stream = {block.carry for block in graph.blocks}
        stream |= {t.name for t in graph.inputs if t.usage == "data" and not t.formula}
        mixers = [node for node in graph.nodes if node.instance.call.op.category in MIXING]
        mixed = {name for node in mixers for name in node.outputs}

        def holds(root: Dim, names: set[str]) -> bool:
            return any(name in names for name, _ in self.members[root])

        inner = [root for root in self.columns if not holds(root, stream)]
        paired = (root for root in inner if root in self.rows and root not in self.blockers)
        # Where two classes meet in one weight, heads come first, and then the more local class.
        ordered = sorted(paired, key=lambda root: (not holds(root, mixed), len(self.members[root])))
        chosen = [root for root in ordered if self._take(root)]
        for root in inner:
            chosen += self._around_norm(root)
        vocabulary = [root for root in self._vocabulary() if chosen and self._take(root)]

        packed = {tied.find(dim) for p in self.dimensions.packings.values() for dim in p.parts}
        keys = {tied.find(key) for _, key in self.dimensions.grouped} - packed
        keys -= {tied.find(query) for query, _ in self.dimensions.grouped}
        dims = [dim for root in chosen for dim in self.members[root]]
        kv_heads = [dim for dim in dims if tied.find(dim) in keys]
        if len({self.dimensions.size(key) for _, key in self.dimensions.grouped}) > 1:
            kv_heads = []  # layers that differ in them would each need their own number of copies
        divides: dict[str, int] = {}
        for root in chosen:
            name = "heads" if holds(root, mixed) else "ffn"
            sizes = (
                self.dimensions.size(dim) for dim in {*self.members[root]}.difference(kv_heads)
            )
            divides[name] = gcd(divides.get(name, 0), *sizes)
        padded = [dim for root in vocabulary for dim in self.members[root]]
        left_whole = [
            (node, self.blockers[root][0])
            for root in inner
            if root in self.blockers and root not in (*chosen, *vocabulary)
            for node in self.columns[root]
            if self.taken.keys().isdisjoint(node.inputs)
        ]
        left_whole.sort(key=lambda pair: -flops(pair[0].instance) * pair[0].count)
        pieces = {dim: self.pieces[tied.find(dim)] for dim in dims if tied.find(dim) in self.pieces}
        return TensorSplit(dims + padded, padded, kv_heads, pieces, divides, left_whole)

    def _take(self, root: Dim) -> bool:
        """Split this class, unless one of its tensors would be split twice."""
        names = [name for name, _ in self.members[root]]
        divisible = gcd(*map(self.dimensions.size, self.members[root])) > 1
        if not divisible or len(set(names)) < len(names) or not self.taken.keys().isdisjoint(names):
            return False
        self.taken |= dict.fromkeys(names, root)
        return True

    def _around_norm(self, root: Dim) -> list[Dim]:
        """Split a class that only a norm needs whole, if what follows the norm can be split too.

        The norm's input is then gathered. Returns the classes that this adds.
        """
        norms = self.blockers.get(root, [])
        if not norms or any(node.instance.call.op.category != "layernorm" for node in norms):
            return []
        normed = {self.root((n.outputs[0], n.instance.outputs[0].ndim - 1)) for n in norms}
        new = [after for after in normed if after not in self.taken.values()]
        if all(
            after in self.rows and after not in self.blockers and self._take(after) for after in new
        ):
            return [*new, root] if self._take(root) else new
        return []

    def _vocabulary(self) -> list[Dim]:
        """The rows of the largest table that tokens are looked up in, and a head of that size."""
        graph, weights = self.graph, {weight.name for weight in self.graph.parameters}
        constants = {tensor.name for tensor in graph.inputs if tensor.formula}
        tables = [
            (node.inputs[1], 0)
            for node in graph.nodes
            if node.instance.call.op.rule == "embedding" and node.inputs[1] in weights
            if node.inputs[0] not in constants and not node.block
        ]
        rows = max(map(self.dimensions.size, tables), default=0)
        heads = [root for root in self.columns if root not in self.rows]
        roots = dict.fromkeys(map(self.root, (*tables, *heads)))
        found = [
            root
            for root in roots
            if root not in self.blockers
            if {*map(self.dimensions.size, self.members[root])} == {rows}
        ]
        has_head = any(self.dimensions.size(root) == rows for root in heads)
        return found if has_head else []

    def _pieces(self) -> Pieces:
        """What each packed class holds. One that is packed in two ways is needed whole."""
        tied, packings = self.dimensions.tied, self.dimensions.packings.values()
        first = {tied.find(packing.whole): packing for packing in reversed(packings)}

        def pieces(dim: Dim, size: int, outer: tuple[Dim, ...] = ()) -> tuple[int, ...]:
            root = tied.find(dim)
            if root not in first or root in outer:
                return (size,)
            return of_parts(first[root], (*outer, root))

        def of_parts(packing: Packing, outer: tuple[Dim, ...]) -> tuple[int, ...]:
            node, whole, parts = packing
            is_view = node.instance.call.op.rule == "regroup"
            each = self.dimensions.size(whole) // len(parts)
            sizes = [each if is_view else self.dimensions.size(part) for part in parts]
            return tuple(
                n
                for part, size in zip(parts, sizes, strict=True)
                for n in pieces(part, size, outer)
            )

        found = {root: of_parts(packing, (root,)) for root, packing in first.items()}
        members = self.dimensions.members(tied)
        for packing in packings:
            root = tied.find(packing.whole)
            circular = root in map(tied.find, packing.parts)
            regrouped = len({*map(self.dimensions.size, members[root])}) > 1
            if circular or regrouped or of_parts(packing, (root,)) != found[root]:
                self.blockers[self.root(root)].append(packing.node)
        return found


def _projected(graph: Graph) -> Iterator[tuple[Node, Dim, bool]]:
    """The dimensions of each matmul's weight, and whether each is one of its result's too."""
    weights = {weight.name for weight in graph.parameters}
    for node in graph.nodes:
        labels = node.instance.labels
        if node.inputs and weights.issuperset(node.inputs):  # a weight's cast or its transpose
            weights.update(node.outputs)
        elif node.instance.call.op.category == "linear":
            pairs = list(zip(node.inputs, labels.operands, strict=True))
            given = {label for name, dims in pairs if name not in weights for label in dims}
            for name, dims in pairs:
                for dim, label in enumerate(dims if name in weights and len(dims) > 1 else ()):
                    if label and (label in given) != (label in labels.outputs[0]):
                        yield node, (name, dim), label not in given
