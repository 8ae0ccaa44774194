"""What fusing has to know about a graph's tensors: who reads them, and how they may be held."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from harness.graph.graph import Graph, Node
from harness.ops.infer import infer
from harness.ops.instance import Instance
from harness.ops.registry import builtin


class Facts:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.makers = {name: node for node in graph.nodes for name in node.outputs}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in dict.fromkeys(node.inputs):
                self.readers[name].append(node)
        self.carried = {name for block in graph.blocks for name in (block.input, block.output)}
        # In-place ops that nothing can tell from their out-of-place forms, as those forms.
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
        return self.readers[name] == [reader] and name not in self.carried

    def leaving(self, members: Sequence[Node]) -> list[str]:
        """The members' results that are needed outside them. A result that no op reads is."""
        inside = set(members)
        return [
            name
            for node in members
            for name in node.outputs
            if name in self.carried
            or not inside.issuperset(self.readers[name])
            or not any(self.readers[each] for each in node.outputs)
        ]

    def _follow_memory(self) -> None:
        """An op that reads memory which is ever overwritten can be neither moved nor redone."""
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
        """Whether it overwrites a fresh result that nothing else reads."""
        call, maker = node.instance.call, self.makers.get(node.inputs[0])
        if not (maker and maker.block is node.block and self.only_for(node.inputs[0], node)):
            return False
        fresh = set(self.instance(maker).aliases) == {None}
        if not fresh or call.op.category not in ("elementwise", "broadcast"):
            return False
        name = call.op.name.removesuffix("_").replace("operator.i", "operator.")
        if name not in builtin().entries:
            return False
        call = call.with_args(inplace=False) if call.get("inplace") else call
        twin = infer(replace(call, op=builtin().op(name)))
        if (twin.outputs, twin.aliases) == (node.instance.outputs, (None,)):
            self.pure[node] = twin
        return node in self.pure

    def _follow_shards(self) -> None:
        """Also pin the adding of partial sums: eager reduces their total, a kernel would each."""
        graph, split = self.graph, self.split
        placed = [(each.name, each.shard) for each in graph.inputs]
        for name, shard in placed + [(block.carry, block.shard or {}) for block in graph.blocks]:
            split[name] = {dim % max(graph.types[name].ndim, 1) for dim in shard.values()}
        partial: dict[str, list[str]] = {}  # each one's partial sources, if it is passed on
        merged: list[str] = []
        for node in graph.nodes:
            if block := node.block:
                split[block.carry] |= set() if block.shard else split[block.input]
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
                    merged += [name] * (len(set(sums)) > 1)
        while merged:
            if sources := partial.pop(name := merged.pop(), None):
                self.pinned.add(self.makers[name])
                merged += sources
