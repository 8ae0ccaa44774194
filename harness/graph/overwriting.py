"""Find the in-place ops that torch would refuse because of the ops before them."""

from collections.abc import Collection

from harness.errors import OpError
from harness.graph.graph import Node

_REMEDY = "Use the op's plain form, or clone the tensor first."


class Overwrites:
    """Tracks a graph's aliases and saved tensors node by node, to check each in-place op."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._owners: dict[str, str] = {}  # the tensor that owns each view's memory
        self._pieces: set[str] = set()  # one of several views that an op gave, or a view of one
        self._savers: dict[str, str] = {}  # the first op whose backward needs this memory

    def add(self, node: Node, weights: Collection[str]) -> None:
        instance = node.instance
        if instance.call.in_place and not instance.is_view:
            self._check(node, weights)
        for name, alias in zip(node.outputs, instance.aliases, strict=True):
            if alias is not None:
                self._owners[name] = self._owner(source := node.inputs[alias])
                if len(node.outputs) > 1 or source in self._pieces:
                    self._pieces.add(name)
        for index in instance.saved_on_gpu.tensors:
            self._savers.setdefault(self._owner((node.inputs + node.outputs)[index]), node.name)

    def _owner(self, name: str) -> str:
        return self._owners.get(name, name)

    def _check(self, node: Node, weights: Collection[str]) -> None:
        target, operand = node.inputs[0], node.instance.call.operands[0]
        if operand.extent < operand.numel:
            raise OpError(f"{target!r} is expanded, so its elements share memory.", _REMEDY)
        if operand.requires_grad and self._owner(target) in weights:
            raise OpError(f"autograd lets nothing overwrite the weight {target!r}.", _REMEDY)
        if operand.requires_grad and target in self._pieces:
            raise OpError(
                f"autograd lets nothing overwrite {target!r}, one of several views.", _REMEDY
            )
        if saver := self._savers.pop(self._owner(target), None):
            self.warnings.append(
                f"{node.name!r} overwrites a tensor that the backward of {saver!r} needs, so torch "
                f"could run this graph forward only. {_REMEDY}"
            )
