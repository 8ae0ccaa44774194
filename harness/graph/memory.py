"""Which of a graph's tensors share memory, and which nodes write over it."""

from collections.abc import Iterable, Sequence

from harness.graph.graph import Node


class Memory:
    """For each tensor, the one that owns its memory; and the nodes that write over each owner."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._owners: dict[str, str] = {}
        self.writers: dict[str, list[Node]] = {}
        for node in nodes:
            for name, alias in zip(node.outputs, node.instance.aliases, strict=True):
                if alias is not None:
                    self._owners[name] = self.owner(node.inputs[alias])
            if node.instance.call.in_place:
                self.writers.setdefault(self.owner(node.inputs[0]), []).append(node)

    def owner(self, name: str) -> str:
        return self._owners.get(name, name)

    def is_overwritten(self, *names: str) -> bool:
        return any(self.owner(name) in self.writers for name in names)

    def needed(self, nodes: Sequence[Node], results: Iterable[str]) -> list[Node]:
        """The nodes that `results` need. A write counts if any view of its memory is read later."""
        wanted = set(results)
        owners, kept = set(map(self.owner, wanted)), []
        for node in reversed(nodes):
            writes = node.instance.call.in_place and self.owner(node.inputs[0]) in owners
            if writes or not node.outputs or not wanted.isdisjoint(node.outputs):
                kept.append(node)
                wanted.update(node.inputs)
                owners.update(map(self.owner, node.inputs))
        return kept[::-1]
