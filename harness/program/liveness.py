"""Which tensors are alive when, through one micro-batch's forward and backward.

It reads sizes only to tell equal ones apart from others, so its answers hold for every size.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from harness.layout.mesh import dimension_of
from harness.shard.sharded import Compute, Move, Segment, Sharded, Step, source_name
from harness.spec.framework import Framework

_COSTLY = ("linear", "conv", "attention")


class Buffer(NamedTuple):
    """What an op saves for backward besides its operands and results."""

    step: Compute


class Scratch(NamedTuple):
    """What an op's backward holds for a moment."""

    step: Compute
    is_scratch: bool = True  # so that it differs from the step's buffer


Allocation = str | Buffer | Scratch  # a tensor goes by its name
Event = tuple[Allocation, int]  # it is allocated (1) or freed (-1)


class Saved(NamedTuple):
    """For one repeat of a segment, under one mode of recompute."""

    kept: dict[Allocation, float]  # from forward until backward, each with the share that counts
    rerun: tuple[Step, ...]  # in backward, to bring back what was not kept
    lasting: frozenset[str]  # the tensors that it makes, and that are alive while backward runs


class Liveness:
    """A tensor is charged to the segment that makes it, whichever segment saves it."""

    def __init__(self, sharded: Sharded, gpu: bool, framework: Framework) -> None:
        self.sharded, self.framework = sharded, framework
        self.weights = {tensor.name for tensor in sharded.graph.inputs if tensor.usage != "data"}
        self.roots: dict[str, str] = {}  # for a view, the tensor that owns its memory
        for step in sharded.steps:
            for name, source in self._views(step):
                self.roots[name] = self.root(source)
        self.readers = Counter(name for step in sharded.steps for name in step.inputs)
        self.saves: dict[Step, set[str]] = {step: set() for step in sharded.steps}
        self.buffers: dict[Step, Buffer] = {}
        for step in sharded.computes:
            names, saved = step.inputs + step.outputs, step.instance.saved(gpu)
            self.saves[step] = {self.root(names[index]) for index in saved.tensors}
            if saved.buffers:
                self.buffers[step] = Buffer(step)

    def root(self, name: str) -> str:
        return self.roots.get(name, name)

    def saved(self, recompute: str) -> list[Saved]:
        """For each segment."""
        needed: set[str] = set()  # by this segment's backward, or by a later one's
        found = []
        for segment in reversed(self.sharded.segments):
            block = segment.block
            if block and not self.sharded.graph.types[block.name].requires_grad:
                # Frozen layers have no backward. Only the last repeat's result may be saved.
                share = (block.name in needed) / block.count
                found.append(Saved({segment.output: share}, (), frozenset()))
                continue
            read = set[str]().union(*(self.saves[step] for step in segment.steps))
            rerun = self._rerun(segment, read, recompute if block else "none")
            held = read | {self.root(name) for step in rerun for name in step.inputs}
            held -= {name for step in rerun for name in step.outputs}
            if block and block.carry in held:
                needed.add(self.root(segment.input))
            if block and (block.name in needed or (block.carry in held and block.count > 1)):
                held.add(self.root(segment.output))
            needed |= held
            made = {name for step in segment.steps for name in step.outputs} - self.roots.keys()
            buffered = self.buffers.keys() & set(segment.steps) - set(rerun)
            kept: list[Allocation] = [*made & needed, *(self.buffers[step] for step in buffered)]
            found.append(Saved(dict.fromkeys(kept, 1.0), rerun, frozenset(made & (needed | read))))
        return found[::-1]

    def summed_gradients(self, segment: Segment) -> Iterator[str]:
        """A tensor once for each reader past the first: autograd adds their gradients."""
        for name, count in Counter(n for step in segment.steps for n in step.inputs).items():
            if self._needs_gradient(name) and self.root(name) not in self.weights:
                yield from [name] * (count - 1)

    def events(self, segment: Segment, saved: frozenset[str]) -> list[Event]:
        """What one repeat allocates and frees, in order, if these tensors last until backward."""
        steps = segment.steps
        inside = Counter(name for step in steps for name in step.inputs)
        leaving = [
            name
            for step in steps
            for name in step.outputs
            if name == segment.output or not inside[name] or inside[name] < self.readers[name]
        ]
        lasting = saved | set(map(self.root, leaving))
        last_read = {self.root(name): step for step in steps for name in step.inputs}
        heap = _Heap()
        for step in steps:
            for name in step.outputs:
                if name not in self.roots:
                    heap.hold(name, name)
            if step in self.buffers:
                heap.hold(step, self.buffers[step])
            for root in set(map(self.root, step.inputs)) - lasting:
                if last_read[root] is step:
                    heap.release(root)
        for root in lasting - saved:
            heap.release(root)
        self._run_backward(segment, heap, leaving)
        return heap.events

    def _run_backward(self, segment: Segment, heap: "_Heap", leaving: list[str]) -> None:
        first_saver = {root: step for step in reversed(segment.steps) for root in self.saves[step]}
        # Each tensor's gradient, as a block of the heap. One that is handed on shares its block.
        gradients = {
            name: heap.hold(object(), name) for name in leaving if self._needs_gradient(name)
        }
        for step in reversed(segment.steps):
            arrived = [name for name in step.outputs if name in gradients]
            done = [gradients.pop(name) for name in arrived]
            if isinstance(step, Compute) and step.instance.call.op.overwrites:
                heap.release(self.root(step.inputs[0]))  # its gradient takes its place
            for name in dict.fromkeys(step.inputs) if arrived else ():
                if self._needs_gradient(name):
                    shared = _hands_on(step) and self._same_size(name, arrived[0])
                    block = heap.hold(done[0] if shared else object(), name)
                    # A second gradient is added to the first, and a weight's to the step's.
                    if name in gradients or self.root(name) in self.weights:
                        done.append(block)
                    else:
                        gradients[name] = block
            if arrived and isinstance(step, Compute):
                done.append(heap.hold(object(), Scratch(step)))
            for block in (*done, step, *(r for r in self.saves[step] if first_saver[r] is step)):
                heap.release(block)

    def _views(self, step: Step) -> Iterator[tuple[str, str]]:
        """Each result that shares an operand's memory, with that operand."""
        if isinstance(step, Compute):
            for name, alias in zip(step.outputs, step.instance.aliases, strict=True):
                if alias is not None:
                    yield name, step.inputs[alias]
        elif not step.forward and self._same_size(step.inputs[0], step.outputs[0]):
            yield step.outputs[0], step.inputs[0]

    def _needs_gradient(self, name: str) -> bool:
        return self.sharded.graph.types[source_name(name)].requires_grad

    def _same_size(self, first: str, second: str) -> bool:
        """Whether two tensors are equally large, and split by the same axes of the mesh."""
        sharded = self.sharded
        types = [sharded.graph.types[source_name(name)] for name in (first, second)]
        axes = zip(
            sharded.mesh.sizes, sharded.placements[first], sharded.placements[second], strict=True
        )
        split_alike = all(ranks == 1 or (one < 0) == (other < 0) for ranks, one, other in axes)
        return split_alike and types[0].nbytes == types[1].nbytes

    def _rerun(self, segment: Segment, read: set[str], mode: str) -> tuple[Step, ...]:
        """The steps that are not kept, and that are needed to bring back what backward reads."""
        if mode == "full" and not self.framework.stops_early:
            return segment.steps
        dropped, wanted, found = self._dropped(segment, mode), set(read), []
        for step in reversed(segment.steps):
            if step in dropped:
                needed = step in self.buffers or wanted & set(map(self.root, step.outputs))
                writes = _overwrites(step) or any(name not in self.roots for name in step.outputs)
                if needed and writes:
                    found.append(step)
                    wanted.update(map(self.root, step.inputs))
        return tuple(reversed(found))

    def _dropped(self, segment: Segment, mode: str) -> set[Step]:
        """The steps whose results are not kept."""
        steps, style = segment.steps, self.framework.selective if mode == "selective" else mode
        if style == "full":
            return set(steps)
        found = set(filter(_gathers_sequence, steps)) if self.framework.regathers else set()
        if style == "core":
            found.update(s for s in steps if isinstance(s, Compute) and s.node.role == "mixer")
        elif style != "none":
            found.update(filter(_is_cheap, steps))
        if style == "alternate":
            found.update([step for step in steps if _category(step) == "linear"][1::2])
        return found


class _Heap:
    """Blocks of memory, each alive for as long as anything holds it."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._sizes: dict[object, Allocation] = {}
        self._holders: dict[object, int] = {}

    def hold(self, block: object, size: Allocation) -> object:
        if not (holders := self._holders.get(block, 0)):
            self._sizes[block] = size
            self.events.append((size, 1))
        self._holders[block] = holders + 1
        return block

    def release(self, block: object) -> None:
        """What another segment made is not on this heap, and is left alone."""
        if holders := self._holders.get(block, 0):
            self._holders[block] = holders - 1
            if holders == 1:
                self.events.append((self._sizes[block], -1))


def _category(step: Step) -> str | None:
    return step.instance.call.op.category if isinstance(step, Compute) else None


def _is_cheap(step: Step) -> bool:
    """Whether it is neither a matmul, nor attention, nor a reduction across devices."""
    if isinstance(step, Compute):
        return _category(step) not in _COSTLY
    return all(collective.kind == "all_gather" for collective in step.forward)


def _gathers_sequence(step: Step) -> bool:
    ways = {(collective.kind, dimension_of(collective.axis)) for collective in step.forward}
    return isinstance(step, Move) and ways == {("all_gather", "tp")}


def _hands_on(step: Step) -> bool:
    if isinstance(step, Compute):
        return step.instance.call.op.passes_gradient
    return not step.backward


def _overwrites(step: Step) -> bool:
    return isinstance(step, Compute) and step.instance.call.in_place
