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
from harness.verify.comm import MeshComm
from harness.verify.deterministic import deterministic_instruction, deterministic_node
from harness.verify.gradient_sync import GradientSync
from harness.verify.interpreter import Interpreter, laid_out
from harness.verify.values import Values, results_of

Gradients = dict[tuple[str, int], Tensor]  # by input and repeat

# Rounding alone stays well within these, unless a model is ill-conditioned: see `Reference.judge`.
TOLERANCES = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
_FP8_TOLERANCE = 0.4  # each shard has its own scale, so it rounds its 2 or 3 bits afresh
_FLOOR = 0.01  # a gradient that should be zero is compared with this share of the overall RMS
# Pairs: by how many rounding errors the inputs are perturbed, and how many times the effect of that
# is tolerated.
_PERTURBATIONS = [(1, 4.0)]
# In fp32 few branches flip, so one perturbation may miss the branch that did. Of two opposite ones
# that are larger than a shard's rounding error, one flips it.
_FP32_PERTURBATIONS = [(32, 1.5), (-32, 1.5)]


class Unsharded(NamedTuple):
    loss: float
    scale: float  # the sum of the magnitudes of the loss's terms
    gradients: Gradients


class Difference(NamedTuple):
    """A gradient's RMS error and its tolerance, relative to the unsharded gradient's RMS."""

    name: str
    error: float
    tolerance: float

    def excess(self) -> float:
        return self.error / self.tolerance if isfinite(self.error + self.tolerance) else inf


class InputShards:
    """Cuts a rank's shards from the whole inputs, and collects the gradients of its data."""

    def __init__(self, sharded: Sharded, values: Values) -> None:
        self.sharded, self.values = sharded, values
        self.gradients: list[tuple[Input, Tensor, MeshComm]] = []
        self._whole_data: dict[Input, Tensor] = {}

    def cut(self, name: str, whole: Tensor, comm: MeshComm) -> Tensor:
        placement = gradient_of(self.sharded.placements[name])
        return comm.reshard(whole, (WHOLE,) * len(placement), placement)

    def weight(self, graph_input: Input, repeat: int, comm: MeshComm) -> Tensor:
        return self.cut(graph_input.name, self.values.draw(graph_input, repeat), comm)

    def data(self, graph_input: Input, comm: MeshComm) -> Tensor:
        if graph_input not in self._whole_data:
            self._whole_data[graph_input] = self.values.draw(graph_input)
        shard = self.cut(graph_input.name, self._whole_data[graph_input], comm)
        return laid_out(shard.clone(), self.sharded.types[graph_input.name])

    def loss_gradient(self, name: str, comm: MeshComm) -> Tensor:
        return self.cut(name, self.values.loss_gradient(name), comm)

    def add_data_gradient(self, graph_input: Input, gradient: Tensor, comm: MeshComm) -> None:
        self.gradients.append((graph_input, gradient, comm))

    def clear(self) -> None:
        self.gradients, self._whole_data = [], {}


class Reference:
    """The unsharded model's loss and gradients.

    With `sliced`, the batch goes through in slices along that mesh's one axis.
    """

    def __init__(self, graph: Graph, sliced: Sharded | None, values: Values) -> None:
        self.graph, self.sliced, self.values = graph, sliced, values
        self.exact = self._compute(roundings=0)
        self._effects: dict[int, dict[tuple[str, int], float]] = {}
        dtypes = (t.dtype for t in graph.types.values() if t.dtype.is_floating_point)
        self.tolerance = max((TOLERANCES.get(dtype, 0.2) for dtype in dtypes), default=0.0)
        if any(node.op == "recipe.fp8_matmul" for node in graph.nodes):
            self.tolerance = _FP8_TOLERANCE
        self._perturbations = list(_PERTURBATIONS)
        if self.tolerance <= TOLERANCES[torch.float32]:
            self._perturbations += _FP32_PERTURBATIONS
        gradients = self.exact.gradients.values()
        squares = sum(
            float(torch.linalg.vector_norm(grad, dtype=torch.float64)) ** 2 for grad in gradients
        )
        self.is_finite = isfinite(self.exact.scale + squares)
        self._floor = _FLOOR * (squares / max(sum(grad.numel() for grad in gradients), 1)) ** 0.5

    def judge(self, key: tuple[str, int], actual: Tensor, expected: Tensor) -> Difference:
        """Compare a rank's part of a gradient with the same part of the unsharded one.

        A ReLU or a router turns a rounding error into a different branch. So before a gradient
        fails, its tolerance grows by what rounding does to the unsharded model itself.
        """
        whole = self.exact.gradients[key]
        scale = max(_rms(whole), self._floor, 1e-30)
        error, tolerance = _rms(actual.float() - expected.float()) / scale, self.tolerance
        for roundings, times in self._perturbations:
            if error > tolerance:
                explained = self.tolerance + times * self._effect(roundings)[key] / scale
                tolerance = max(explained, tolerance)
        return Difference(key[0], error, tolerance)

    def _effect(self, roundings: int) -> dict[tuple[str, int], float]:
        """The RMS change of each gradient when the inputs move by so many rounding errors."""
        if roundings not in self._effects:
            exact, perturbed = self.exact.gradients, self._compute(roundings).gradients
            self._effects[roundings] = {
                key: _rms(perturbed[key].float() - exact[key]) for key in exact
            }
        return self._effects[roundings]

    def _compute(self, roundings: int) -> Unsharded:
        leaves = {
            (graph_input.name, repeat): self._leaf(graph_input, repeat, roundings)
            for graph_input in self.graph.inputs
            for repeat in range(graph_input.count)
        }
        loss = scale = 0.0
        for terms in self._loss_terms(leaves):
            if (total := torch.stack([term.sum() for term in terms]).sum()).requires_grad:
                total.backward()
            loss += float(total.detach())
            scale += sum(float(term.detach().abs().sum()) for term in terms)
        gradients = {
            key: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            for key, leaf in leaves.items()
            if leaf.requires_grad
        }
        return Unsharded(loss, scale, gradients)

    def _leaf(self, graph_input: Input, repeat: int, roundings: int) -> Tensor:
        drawn = self.values.draw(graph_input, repeat)
        if roundings and graph_input.type.requires_grad:
            signs = self.values.signs(graph_input, repeat)
            drawn = drawn * (1 + roundings * torch.finfo(drawn.dtype).eps * signs)
        return drawn.requires_grad_(graph_input.type.requires_grad)

    def _loss_terms(self, leaves: Gradients) -> Iterator[list[Tensor]]:
        """The terms of the loss, for each slice of the batch."""
        graph, results, device = self.graph, results_of(self.graph), self.values.device
        inputs: dict[str, Any] = {
            tensor.name: [leaves[tensor.name, repeat] for repeat in range(tensor.count)]
            if tensor.block
            else leaves[tensor.name, 0]
            for tensor in graph.inputs
        }
        data = [tensor.name for tensor in graph.inputs if tensor.usage == "data"]
        if not (sliced := self.sliced):
            deterministic = replace(graph, nodes=tuple(map(deterministic_node, graph.nodes)))
            outputs = execute(
                deterministic, inputs | {name: inputs[name].clone() for name in data}, device
            )
            yield [outputs[name].float() * self.values.loss_gradient(name) for name in results]
            return
        gradient_sync = GradientSync(sliced, sliced.mesh.axes)
        shards = InputShards(sliced, self.values)
        interpreter = Interpreter(sliced, device, deterministic_instruction, gradient_sync)
        [slices] = sliced.mesh.sizes
        for index in range(slices):
            comm = MeshComm(sliced.mesh, (index,), {})
            data_slice = {name: shards.cut(name, inputs[name], comm).clone() for name in data}
            outputs = interpreter.forward(inputs | data_slice, comm)
            copies = (slices if sliced.placements[name] == (WHOLE,) else 1 for name in results)
            yield [
                outputs[name].float() * shards.loss_gradient(name, comm) / count
                for name, count in zip(results, copies, strict=True)
            ]
            del outputs


def _rms(tensor: Tensor) -> float:
    return float(tensor.float().square().mean().sqrt()) if tensor.numel() else 0.0
