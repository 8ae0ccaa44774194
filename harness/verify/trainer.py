"""One rank's training step: its stage's actions, in the order of the plan's schedule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from harness.graph.graph import Input
from harness.ops.call import TensorType
from harness.shard.placement import WHOLE
from harness.shard.sharded import Compute
from harness.verify.channels import RankProcess
from harness.verify.comm import MeshComm
from harness.verify.dataflow import Dataflow
from harness.verify.interpreter import Interpreter
from harness.verify.layer_autograd import LayerAutograd, LayerPass, Tensors
from harness.verify.ring import zigzag_axes_of
from harness.verify.sends import BACKWARD, FORWARD, Sends
from harness.verify.task import StageLayer, Task
from harness.verify.values import results_of
from harness.verify.weights import Weights


class DataSource(Protocol):
    """A micro-batch's data, and the loss's gradient for each of the graph's results."""

    def data(self, graph_input: Input, comm: MeshComm) -> Tensor: ...
    def loss_gradient(self, name: str, comm: MeshComm) -> Tensor: ...
    def add_data_gradient(self, graph_input: Input, gradient: Tensor, comm: MeshComm) -> None: ...


class _InFlight(NamedTuple):
    """A micro-batch in one chunk, from its forward until its backward."""

    comm: MeshComm
    gradients: Tensors
    passes: dict[StageLayer, LayerPass]


@dataclass(eq=False)
class Trainer:
    """One rank's weights and training step. `draw` gives a weight's initial shard."""

    task: Task
    process: RankProcess
    rank: int  # in the plan; for a rank that runs alone, this need not be its process's rank
    draw: Callable[[Input, int, MeshComm], Tensor]
    _in_flight: dict[tuple[int, int], _InFlight] = field(default_factory=dict)
    _steps: int = 0

    def __post_init__(self) -> None:
        task, rank, mesh = self.task, self.rank, self.task.sharded.mesh
        groups = (self.process.group(task.grid.members(axis), rank) for axis in mesh.axes)
        channels = {axis: group for axis, group in enumerate(groups) if group}
        coordinate = tuple(task.grid.index(rank, axis) for axis in mesh.axes)
        self.comm = MeshComm(mesh, coordinate, channels, zigzag_axes=zigzag_axes_of(task.sharded))
        self.log, self.device = self.comm.log, self.process.machine.torch_device
        self.sends = Sends(task.grid, self.process, rank, self.log)
        comm, draw = self.comm, self.draw
        self.weights = Weights(
            task,
            self.process,
            rank,
            channels,
            lambda weight, repeat: draw(weight, repeat, comm),
            self.log,
        )
        self.stage = task.grid.index(rank, "pp")
        self.results = results_of(task.whole)
        self.dataflow = Dataflow(task, self.results)
        self._anchor = torch.empty(0, device=self.device, requires_grad=True)
        self._autograds: dict[tuple[object, ...], LayerAutograd] = {}

    def use(self, prepare: Callable[[Compute], Compute]) -> None:
        """Set how the instructions compute. Call this before the first step, and to change it."""
        self._interpreter = Interpreter(
            self.task.sharded, self.device, prepare, self.task.gradient_sync
        )
        self._autograds.clear()

    def compute_gradients(self, source: DataSource) -> Tensor:
        """Run a step's passes, and return this rank's term of the loss.

        `weights.update()` completes the step.
        """
        self._steps += 1
        loss = torch.zeros((), device=self.device)
        self.weights.begin_step()
        for kind, chunk, micro in self.task.actions[self.stage]:
            if kind == "F":
                self._forward(chunk, micro, source, loss)
            elif kind == "B":
                self._backward(chunk, micro, source)
            else:
                self._weights_backward(chunk, micro)
        self.sends.release_finished(wait=True)
        self.weights.finish_gradients()
        return loss

    def _forward(self, chunk: int, micro: int, source: DataSource, loss: Tensor) -> None:
        comm, dataflow = self._comm_for(micro), self.dataflow
        in_flight = self._in_flight[chunk, micro] = _InFlight(comm, {}, {})
        tensors = {
            graph_input.name: source.data(graph_input, comm) for graph_input in dataflow.data[chunk]
        }
        tensors |= {
            key: self.sends.receive(tensor_type, FORWARD)
            for key, tensor_type in dataflow.received[chunk].items()
        }
        for layer, next_layer in _with_next(self.task.chunks[chunk]):
            self.sends.release_finished()
            self.weights.gather(layer, next_layer)
            layer_io, seed = dataflow.layers[layer], hash((self._steps, layer.repeat))
            defers = self.task.layout.schedule == "zero_bubble"
            in_flight.passes[layer] = layer_pass = LayerPass(
                self._autograd(layer), comm, seed, in_flight.gradients, self._anchor, defers
            )
            values = self.weights.leaves(layer)
            for name, key in layer_io.reads.items():
                if key in values:
                    values[name] = values[key]
                else:
                    trained = self.task.sharded.types[name].requires_grad
                    values[name] = layer_pass.enter(tensors[key], key) if trained else tensors[key]
            for key in layer_io.last_reads:
                tensors.pop(key, None)
            tensors |= layer_pass.forward(values, layer_io.writes)
            self.weights.release(layer)
        if chunk + 1 < len(self.task.chunks):
            for key in dataflow.received[chunk + 1]:
                self.sends.send(tensors[key], FORWARD)
        else:
            for name in self.results:
                term = (tensors[name] * source.loss_gradient(name, comm)).sum()
                loss += term / self._replicas(name)

    def _backward(self, chunk: int, micro: int, source: DataSource) -> None:
        comm, gradients, passes = self._in_flight[chunk, micro]
        if chunk + 1 < len(self.task.chunks):
            for key, tensor_type in _trained(self.dataflow.received[chunk + 1]).items():
                gradients[key] = self.sends.receive(tensor_type, BACKWARD)
        else:
            for name in self.results:
                shares = prod(
                    comm.mesh.sizes[axis] for axis in self.task.gradient_sync.partial_axes(name)
                )
                gradients[name] = source.loss_gradient(name, comm) / shares
        defers = self.task.layout.schedule == "zero_bubble"
        types = self.task.sharded.types
        for layer in list(passes):  # frozen layers at the start have no backward
            if not any(
                types[name].requires_grad
                for instruction in layer.segment.instructions
                for name in instruction.outputs
            ):
                del passes[layer]
        for layer, next_layer in _with_next([*reversed(passes)]):
            self.sends.release_finished()
            self.weights.gather(layer, next_layer)
            if not defers:
                self.weights.prepare_for_gradients(layer)
            (passes[layer] if defers else passes.pop(layer)).backward()
            self.weights.release(layer)
            if not defers:
                self.weights.reduce(layer)
        for key in _trained(self.dataflow.received[chunk]):
            self.sends.send(gradients.pop(key), BACKWARD)
        for graph_input in self.dataflow.data[chunk]:
            if graph_input.name in gradients:
                source.add_data_gradient(graph_input, gradients.pop(graph_input.name), comm)
        if not defers:
            del self._in_flight[chunk, micro]

    def _weights_backward(self, chunk: int, micro: int) -> None:
        passes = self._in_flight.pop((chunk, micro)).passes
        for layer in list(reversed(passes)):
            self.weights.prepare_for_gradients(layer)
            passes.pop(layer).weights_backward()
            self.weights.reduce(layer)

    def _comm_for(self, micro: int) -> MeshComm:
        """The rank's collectives, with its coordinate moved to that micro-batch.

        The samples of one micro-batch on all ranks lie side by side in the batch.
        """
        if not micro:
            return self.comm
        coordinate = list(self.comm.coordinate)
        axis = self.comm.mesh.axes.index(self.task.data_axes[0])
        coordinate[axis] += micro * self.comm.ranks(axis)
        return replace(self.comm, coordinate=tuple(coordinate))

    def _autograd(self, layer: StageLayer) -> LayerAutograd:
        if (key := (layer.segment, layer.rerun)) not in self._autograds:
            kept = self.dataflow.kept[layer.segment]
            self._autograds[key] = LayerAutograd(
                self._interpreter, layer.segment, layer.rerun, kept
            )
        return self._autograds[key]

    def _replicas(self, name: str) -> int:
        states = zip(self.comm.mesh.sizes, self.task.sharded.placements[name], strict=True)
        return prod(size for size, state in states if state == WHOLE)


def _with_next(layers: Sequence[StageLayer]) -> Iterator[tuple[StageLayer, StageLayer | None]]:
    return zip(layers, [*layers[1:], None], strict=False)


def _trained(types: Mapping[str, TensorType]) -> dict[str, TensorType]:
    return {key: tensor_type for key, tensor_type in types.items() if tensor_type.requires_grad}
