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
from harness.verify.channels import Seat
from harness.verify.interpreter import Interpreter
from harness.verify.layer_autograd import Pass, Routine, Tensors
from harness.verify.links import Links
from harness.verify.ring import folded_axis
from harness.verify.sends import BACKWARD, FORWARD, Sends
from harness.verify.task import Task, Unit
from harness.verify.values import results_of
from harness.verify.weights import Weights
from harness.verify.wiring import Wiring


class Feed(Protocol):
    """A micro-batch's data, and the loss's gradient for each of the graph's results."""

    def data(self, each: Input, links: Links) -> Tensor: ...
    def slope(self, name: str, links: Links) -> Tensor: ...
    def returned(self, each: Input, gradient: Tensor, links: Links) -> None: ...


class _Flight(NamedTuple):
    """A micro-batch in one chunk, from its forward until its backward."""

    links: Links
    gradients: Tensors
    passes: dict[Unit, Pass]


@dataclass(eq=False)
class Trainer:
    task: Task
    seat: Seat
    rank: int  # in the plan, which for a rank that runs alone need not be its seat's
    draw: Callable[[Input, int, Links], Tensor]
    _flights: dict[tuple[int, int], _Flight] = field(default_factory=dict)
    _steps: int = 0

    def __post_init__(self) -> None:
        task, rank, mesh = self.task, self.rank, self.task.sharded.mesh
        groups = (self.seat.group(task.grid.members(axis), rank) for axis in mesh.axes)
        channels = {axis: group for axis, group in enumerate(groups) if group}
        at = tuple(task.grid.index(rank, axis) for axis in mesh.axes)
        self.links = Links(mesh, at, channels, folded=folded_axis(task.sharded))
        self.log, self.device = self.links.log, self.seat.machine.torch_device
        self.sends = Sends(task.grid, self.seat, rank, self.log)
        links, draw = self.links, self.draw
        self.weights = Weights(
            task, self.seat, rank, channels, lambda each, at: draw(each, at, links), self.log
        )
        self.stage = task.grid.index(rank, "pp")
        self.results = results_of(task.whole)
        self.wiring = Wiring(task, self.results)
        self._anchor = torch.empty(0, device=self.device, requires_grad=True)
        self._routines: dict[tuple[object, ...], Routine] = {}

    def use(self, prepare: Callable[[Compute], Compute]) -> None:
        """Before the first step, and to change how the instructions compute."""
        self._interpreter = Interpreter(self.task.sharded, self.device, prepare, self.task.summing)
        self._routines.clear()

    def compute_gradients(self, feed: Feed) -> Tensor:
        """Returns this rank's term of the loss. `weights.update()` completes the step."""
        self._steps += 1
        loss = torch.zeros((), device=self.device)
        self.weights.begin_step()
        for kind, chunk, micro in self.task.actions[self.stage]:
            if kind == "F":
                self._forward(chunk, micro, feed, loss)
            elif kind == "B":
                self._backward(chunk, micro, feed)
            else:
                self._weights_backward(chunk, micro)
        self.sends.settle(everything=True)
        self.weights.finish_gradients()
        return loss

    def _forward(self, chunk: int, micro: int, feed: Feed, loss: Tensor) -> None:
        links, wiring = self._links(micro), self.wiring
        flight = self._flights[chunk, micro] = _Flight(links, {}, {})
        known = {each.name: feed.data(each, links) for each in wiring.data[chunk]}
        known |= {
            key: self.sends.receive(kind, FORWARD) for key, kind in wiring.cuts[chunk].items()
        }
        for unit, following in _with_next(self.task.chunks[chunk]):
            self.sends.settle()
            self.weights.gather(unit, following)
            wires, seed = wiring.units[unit], hash((self._steps, unit.repeat))
            how = seed, flight.gradients, self._anchor, self.task.layout.schedule == "zero_bubble"
            flight.passes[unit] = run = Pass(self._routine(unit), links, *how)
            values = self.weights.leaves(unit)
            for name, key in wires.reads.items():
                if key in values:
                    values[name] = values[key]
                else:
                    trained = self.task.sharded.types[name].requires_grad
                    values[name] = run.enter(known[key], key) if trained else known[key]
            for key in wires.last_reads:
                known.pop(key, None)
            known |= run.forward(values, wires.writes)
            self.weights.release(unit)
        for key in wiring.cuts[chunk + 1] if chunk + 1 < len(self.task.chunks) else ():
            self.sends.send(known[key], FORWARD)
        for name in self.results if chunk + 1 == len(self.task.chunks) else ():
            loss += (known[name] * feed.slope(name, links)).sum() / self._copies(name)

    def _backward(self, chunk: int, micro: int, feed: Feed) -> None:
        links, gradients, passes = self._flights[chunk, micro]
        if chunk + 1 < len(self.task.chunks):
            for key, kind in _trained(self.wiring.cuts[chunk + 1]).items():
                gradients[key] = self.sends.receive(kind, BACKWARD)
        else:
            for name in self.results:
                shares = prod(links.mesh.sizes[a] for a in self.task.summing.waiting(name))
                gradients[name] = feed.slope(name, links) / shares
        splits = self.task.layout.schedule == "zero_bubble"
        types = self.task.sharded.types
        for ran in list(passes):  # frozen layers at the start have no backward
            if not any(
                types[n].requires_grad
                for instruction in ran.segment.instructions
                for n in instruction.outputs
            ):
                del passes[ran]
        for unit, following in _with_next([*reversed(passes)]):
            self.sends.settle()
            self.weights.gather(unit, following)
            if not splits:
                self.weights.expect(unit)
            (passes[unit] if splits else passes.pop(unit)).backward()
            self.weights.release(unit)
            if not splits:
                self.weights.reduce(unit)
        for key in _trained(self.wiring.cuts[chunk]):
            self.sends.send(gradients.pop(key), BACKWARD)
        for each in self.wiring.data[chunk]:
            if each.name in gradients:
                feed.returned(each, gradients.pop(each.name), links)
        if not splits:
            del self._flights[chunk, micro]

    def _weights_backward(self, chunk: int, micro: int) -> None:
        passes = self._flights.pop((chunk, micro)).passes
        for unit in list(reversed(passes)):
            self.weights.expect(unit)
            passes.pop(unit).weights_backward()
            self.weights.reduce(unit)

    def _links(self, micro: int) -> Links:
        """The samples of one micro-batch on all ranks lie side by side in the batch."""
        if not micro:
            return self.links
        at, axis = list(self.links.at), self.links.mesh.axes.index(self.task.data_axes[0])
        at[axis] += micro * self.links.ranks(axis)
        return replace(self.links, at=tuple(at))

    def _routine(self, unit: Unit) -> Routine:
        if (key := (unit.segment, unit.rerun)) not in self._routines:
            kept = self.wiring.kept[unit.segment]
            self._routines[key] = Routine(self._interpreter, unit.segment, unit.rerun, kept)
        return self._routines[key]

    def _copies(self, name: str) -> int:
        states = zip(self.links.mesh.sizes, self.task.sharded.placements[name], strict=True)
        return prod(size for size, state in states if state == WHOLE)


def _with_next(units: Sequence[Unit]) -> Iterator[tuple[Unit, Unit | None]]:
    return zip(units, [*units[1:], None], strict=False)


def _trained(kinds: Mapping[str, TensorType]) -> dict[str, TensorType]:
    return {key: kind for key, kind in kinds.items() if kind.requires_grad}
