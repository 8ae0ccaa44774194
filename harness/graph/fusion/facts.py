"""What fusion must know about a graph's tensors: their readers, aliases and possible shards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from harness.graph.graph import Graph, Node
from harness.ops.infer import infer
from harness.ops.instance import Instance
from harness.ops.registry import builtin


class Facts:
    """Each tensor's producer, readers and shardable dimensions, and the nodes that cannot fuse."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = graph.producers
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in dict.fromkeys(node.inputs):
                self.readers[name].append(node)
        self.carried = {name for block in graph.blocks for name in (block.input, block.output)}
        # The out-of-place form of each in-place op that could be replaced by it unnoticed.
        self.pure: dict[Node, Instance] = {}
        # Nodes that have to stay as they are.
        self.pinned: set[Node] = set()
        # The dimensions that some layout may shard, going by the shards of the graph's inputs.
        self.split: dict[str, set[int]] = defaultdict(set)
        self._follow_memory()
        self._follow_shards()

    def instance(self, node: Node) -> Instance:
        return self.pure.get(node, node.instance)

    def only_for(self, name: str, reader: Node) -> bool:
        """Whether `reader` is the tensor's only user."""
        return self.readers[name] == [reader] and name not in self.carried

    def leaving(self, members: Sequence[Node]) -> list[str]:
        """The members' results that are needed outside them. An op that none reads counts too."""
        inside = set(members)
        return [
            name
            for node in members
            for name in node.outputs
            if name in self.carried
            or not inside.issuperset(self.readers[name])
            or not any(self.readers[output] for output in node.outputs)
        ]

    def _follow_memory(self) -> None:
        """Pin ops that read memory which is ever overwritten: they cannot move or be redone."""
        owners: dict[str, set[str]] = {}

        def owner(name: str) -> set[str]:
            return owners.get(name, {name})

        overwritten: set[str] = set()
        ends = {node.block: node for node in self.graph.nodes}
        for node in self.graph.nodes:
            if (block := node.block) and block.carry not in owners:
                owners[block.carry] = {block.carry, *owner(block.input)}
            if node.instance.call.in_place and not self._purify(node):
                overwritten |= owner(node.inputs[0])
            for name, alias in zip(node.outputs, self.instance(node).aliases, strict=True):
                if alias is not None:
                    owners[name] = owner(node.inputs[alias])
            if block and ends[block] is node:
                owners[block.name] = owner(block.output)
                if block.carry in overwritten:
                    overwritten |= owner(block.output)
        for node in self.graph.nodes:
            if any(overwritten & owner(name) for name in node.inputs):
                self.pinned.add(node)

    def _purify(self, node: Node) -> bool:
        """Mark an in-place op pure if it overwrites a fresh result that nothing else reads."""
        call, producer = node.instance.call, self.producers.get(node.inputs[0])
        if not (producer and producer.block is node.block and self.only_for(node.inputs[0], node)):
            return False
        fresh = set(self.instance(producer).aliases) == {None}
        if not fresh or call.op.category not in ("elementwise", "broadcast"):
            return False
        name = call.op.name.removesuffix("_").replace("operator.i", "operator.")
        if name not in builtin().entries:
            return False
        call = call.with_args(inplace=False) if call.get("inplace") else call
        out_of_place = infer(replace(call, op=builtin().op(name)))
        if (out_of_place.outputs, out_of_place.aliases) == (node.instance.outputs, (None,)):
            self.pure[node] = out_of_place
        return node in self.pure

    def _follow_shards(self) -> None:
        """Find the dimensions that may be sharded, and pin the ops that add partial sums.

        Eager all-reduces the total of partial sums once, where a kernel would need each reduced.
        """
        graph, split = self.graph, self.split
        placed = [(tensor.name, tensor.shard) for tensor in graph.inputs]
        for name, shard in placed + [(block.carry, block.shard or {}) for block in graph.blocks]:
            split[name] = {dim % max(graph.types[name].ndim, 1) for dim in shard.values()}
        partial: dict[str, list[str]] = {}  # each partial sum, and those it is made from
        merged: list[str] = []
        for node in graph.nodes:
            if block := node.block:
                if not block.shard:
                    split[block.carry] |= split[block.input]
                split[block.name] = split[block.carry]
            labels, linear = node.instance.labels, node.instance.call.op.linear
            pairs = zip(node.inputs, labels.operands, strict=True)
            live = {dims[dim] for name, dims in pairs for dim in split[name]} - {
                None,
                *labels.whole,
            }
            sums = [name for name in node.inputs if name in partial]
            passes = len(sums) == (len(node.inputs) if linear == "all" else 1) and linear and sums
            for name, dims in zip(node.outputs, labels.outputs, strict=True):
                split[name] = {dim for dim, label in enumerate(dims) if label in live}
                if live - {*dims, *labels.exchanges}:
                    partial[name] = []
                elif passes:
                    partial[name] = sums
                    if len(set(sums)) > 1:
                        merged.append(name)
        while merged:
            if sources := partial.pop(name := merged.pop(), None):
                self.pinned.add(self.producers[name])
                merged += sources
