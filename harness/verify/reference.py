"""The unsharded model's loss and gradients, and how far a rank's are from them."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf, isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.graph.execute import execute
from harness.graph.graph import Graph, Input
from harness.shard.placement import WHOLE, gradient_of
from harness.shard.sharded import Sharded
from harness.verify.deterministic import steady_node, steady_step
from harness.verify.gradient_sync import Summing
from harness.verify.interpreter import Interpreter, laid_out
from harness.verify.links import Links
from harness.verify.values import Values, results_of

Gradients = dict[tuple[str, int], Tensor]  # by input and repeat

# Rounding alone stays well within these, unless a model is ill-conditioned: see `Reference.judge`.
TOLERANCES = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
_FP8_TOLERANCE = 0.4  # each shard has its own scale, so it rounds its 2 or 3 bits afresh
_FLOOR = 0.01  # a gradient that should be zero is held against this share of the usual one
# By how many roundings the inputs are moved, and how many times the effect of that is allowed.
_NUDGES = [(1, 4.0)]
# In 32 bits few branches turn, so one nudge may miss the one that did. Of two opposite ones that
# are larger than a shard's rounding, one turns it.
_FINE_NUDGES = [(32, 1.5), (-32, 1.5)]


class Unsharded(NamedTuple):
    loss: float
    scale: float  # the sum of its terms' magnitudes
    gradients: Gradients


class Difference(NamedTuple):
    """Root mean square, relative to that of the unsharded gradient."""

    name: str
    error: float
    tolerance: float

    def excess(self) -> float:
        return self.error / self.tolerance if isfinite(self.error + self.tolerance) else inf


class Shards:
    """Cuts a rank's inputs from the whole ones, and keeps the gradients of its data."""

    def __init__(self, sharded: Sharded, values: Values) -> None:
        self.sharded, self.values = sharded, values
        self.gradients: list[tuple[Input, Tensor, Links]] = []
        self._data: dict[Input, Tensor] = {}

    def cut(self, name: str, whole: Tensor, links: Links) -> Tensor:
        at = gradient_of(self.sharded.placements[name])
        return links.reshard(whole, (WHOLE,) * len(at), at)

    def weight(self, each: Input, repeat: int, links: Links) -> Tensor:
        return self.cut(each.name, self.values.draw(each, repeat), links)

    def data(self, each: Input, links: Links) -> Tensor:
        if each not in self._data:
            self._data[each] = self.values.draw(each)
        shard = self.cut(each.name, self._data[each], links)
        return laid_out(shard.clone(), self.sharded.types[each.name])

    def slope(self, name: str, links: Links) -> Tensor:
        return self.cut(name, self.values.slope(name), links)

    def returned(self, each: Input, gradient: Tensor, links: Links) -> None:
        self.gradients.append((each, gradient, links))

    def forget(self) -> None:
        self.gradients, self._data = [], {}


class Reference:
    """With `sliced`, the batch goes through in slices along that mesh's one axis."""

    def __init__(self, graph: Graph, sliced: Sharded | None, values: Values) -> None:
        self.graph, self.sliced, self.values = graph, sliced, values
        self.exact = self._compute(nudge=0)
        self._effects: dict[int, dict[tuple[str, int], float]] = {}
        kinds = (each.dtype for each in graph.types.values() if each.dtype.is_floating_point)
        self.tolerance = max((TOLERANCES.get(each, 0.2) for each in kinds), default=0.0)
        if any(node.op == "recipe.fp8_matmul" for node in graph.nodes):
            self.tolerance = _FP8_TOLERANCE
        self._nudges = _NUDGES + _FINE_NUDGES * (self.tolerance <= TOLERANCES[torch.float32])
        gradients = self.exact.gradients.values()
        squares = sum(
            float(torch.linalg.vector_norm(each, dtype=torch.float64)) ** 2 for each in gradients
        )
        self.is_finite = isfinite(self.exact.scale + squares)
        self._floor = _FLOOR * (squares / max(sum(each.numel() for each in gradients), 1)) ** 0.5

    def judge(self, key: tuple[str, int], found: Tensor, wanted: Tensor) -> Difference:
        """`wanted` is a part of that gradient.

        A ReLU or a router turns a rounding error into a different branch. So before a gradient
        fails, it is also held against what rounding does to the unsharded model itself.
        """
        whole = self.exact.gradients[key]
        scale = max(_rms(whole), self._floor, 1e-30)
        error, tolerance = _rms(found.float() - wanted.float()) / scale, self.tolerance
        for nudge, times in self._nudges:
            if error > tolerance:
                explained = self.tolerance + times * self._effect(nudge)[key] / scale
                tolerance = max(explained, tolerance)
        return Difference(key[0], error, tolerance)

    def _effect(self, nudge: int) -> dict[tuple[str, int], float]:
        if nudge not in self._effects:
            exact, moved = self.exact.gradients, self._compute(nudge).gradients
            self._effects[nudge] = {key: _rms(moved[key].float() - exact[key]) for key in exact}
        return self._effects[nudge]

    def _compute(self, nudge: int) -> Unsharded:
        leaves = {
            (each.name, repeat): self._leaf(each, repeat, nudge)
            for each in self.graph.inputs
            for repeat in range(each.count)
        }
        loss = scale = 0.0
        for terms in self._terms(leaves):
            if (total := torch.stack([each.sum() for each in terms]).sum()).requires_grad:
                total.backward()
            loss += float(total.detach())
            scale += sum(float(each.detach().abs().sum()) for each in terms)
        gradients = {
            key: torch.zeros_like(each) if each.grad is None else each.grad
            for key, each in leaves.items()
            if each.requires_grad
        }
        return Unsharded(loss, scale, gradients)

    def _leaf(self, each: Input, repeat: int, nudge: int) -> Tensor:
        drawn = self.values.draw(each, repeat)
        if nudge and each.type.requires_grad:
            way = self.values.signs(each, repeat)
            drawn = drawn * (1 + nudge * torch.finfo(drawn.dtype).eps * way)
        return drawn.requires_grad_(each.type.requires_grad)

    def _terms(self, leaves: Gradients) -> Iterator[list[Tensor]]:
        """Of the loss, for each slice of the batch."""
        graph, results, device = self.graph, results_of(self.graph), self.values.device
        inputs: dict[str, Any] = {
            each.name: [leaves[each.name, repeat] for repeat in range(each.count)]
            if each.block
            else leaves[each.name, 0]
            for each in graph.inputs
        }
        data = [each.name for each in graph.inputs if each.usage == "data"]
        if not (sliced := self.sliced):
            steady = replace(graph, nodes=tuple(map(steady_node, graph.nodes)))
            found = execute(steady, inputs | {name: inputs[name].clone() for name in data}, device)
            yield [found[name].float() * self.values.slope(name) for name in results]
            return
        summing, shards = Summing(sliced, sliced.mesh.axes), Shards(sliced, self.values)
        interpreter, [slices] = Interpreter(sliced, device, steady_step, summing), sliced.mesh.sizes
        for index in range(slices):
            links = Links(sliced.mesh, (index,), {})
            own = {name: shards.cut(name, inputs[name], links).clone() for name in data}
            found = interpreter.forward(inputs | own, links)
            copies = (slices if sliced.placements[name] == (WHOLE,) else 1 for name in results)
            yield [
                found[name].float() * shards.slope(name, links) / count
                for name, count in zip(results, copies, strict=True)
            ]
            del found


def _rms(tensor: Tensor) -> float:
    return float(tensor.float().square().mean().sqrt()) if tensor.numel() else 0.0
