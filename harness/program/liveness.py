"""Which activations are alive when, through one micro-batch's forward and backward."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from harness.ops.work import scratch_bytes
from harness.shard.sharded import Compute, Move, Segment, Sharded, Step
from harness.spec.framework import Framework

_COSTLY = ("linear", "conv", "attention")


@dataclass(frozen=True)
class Activations:
    """For one repeat of a segment."""

    kept_bytes: int  # from its forward until its backward
    rerun: tuple[Step, ...]  # in backward, to bring back what was not kept
    find_peak: Callable[[], int]  # which is slow, and which most searched layouts never need
    kept: frozenset[str] = frozenset()  # the tensors that count towards `kept_bytes`

    @cached_property
    def peak_bytes(self) -> int:
        """While it runs, with what it keeps."""
        return self.find_peak()


class Liveness:
    """A tensor is charged to the segment that makes it, whichever segment saves it."""

    def __init__(self, sharded: Sharded, gpu: bool, framework: Framework) -> None:
        self.sharded, self.gpu, self.framework = sharded, gpu, framework
        self.weights = {each.name for each in sharded.graph.inputs if each.role != "data"}
        self.roots: dict[str, str] = {}  # for a view, the tensor that owns its memory
        for step in sharded.steps:
            for name, source in self._views(step):
                self.roots[name] = self.root(source)
        self.readers = Counter(name for step in sharded.steps for name in step.inputs)

    def root(self, name: str) -> str:
        return self.roots.get(name, name)

    def activations(self, recompute: str) -> list[Activations]:
        saved: set[str] = set()
        found = []
        for segment in reversed(self.sharded.segments):  # so that later readers are known
            block = segment.block
            if block and not self.sharded.graph.types[block.name].requires_grad:
                # Frozen layers have no backward. Only the last repeat's result may be saved.
                last = self._bytes(segment.output) * (block.name in saved)
                found.append(
                    Activations(last // block.count, (), partial(self._peak, segment, set()))
                )
                continue
            mode = recompute if block else "none"
            own = {root for step in segment.steps for root in self._saves(step)}
            rerun = self._rerun(segment, own, mode)
            remade = {name for step in rerun for name in step.outputs}
            held = own | {self.root(name) for step in rerun for name in step.inputs}
            held -= remade
            if block and block.carry in held:
                saved.add(self.root(segment.input))
            if block and (block.name in saved or (block.carry in held and block.count > 1)):
                held.add(self.root(segment.output))
            saved |= held
            made = {name for step in segment.steps for name in step.outputs} - self.roots.keys()
            buffers = sum(map(self._buffer, set(segment.steps) - set(rerun)))
            kept = buffers + sum(self._bytes(name) for name in made & saved)
            peak = partial(self._peak, segment, made & (saved | own))
            found.append(Activations(kept, rerun, peak, frozenset(made & saved)))
        return found[::-1]

    def summed_gradients(self, segment: Segment) -> Iterator[str]:
        """A tensor once for each reader past the first: autograd adds their gradients."""
        for name, count in Counter(n for step in segment.steps for n in step.inputs).items():
            if self.sharded.types[name].requires_grad and self.root(name) not in self.weights:
                yield from [name] * (count - 1)

    def _views(self, step: Step) -> Iterator[tuple[str, str]]:
        if isinstance(step, Compute):
            for name, alias in zip(step.outputs, step.instance.aliases, strict=True):
                if alias is not None:
                    yield name, step.inputs[alias]
        elif not step.forward and self._bytes(step.inputs[0]) == self._bytes(step.outputs[0]):
            yield step.outputs[0], step.inputs[0]

    def _saves(self, step: Step) -> set[str]:
        if not isinstance(step, Compute):
            return set()
        names = step.inputs + step.outputs
        return {self.root(names[index]) for index in step.instance.saved(self.gpu).tensors}

    def _buffer(self, step: Step) -> int:
        return step.instance.buffer_bytes(self.gpu) if isinstance(step, Compute) else 0

    def _scratch(self, step: Compute) -> int:
        """Attention that keeps its scores, as torch's math back end does, has their gradient."""
        instance = step.instance
        buffers = instance.saved(self.gpu).buffers
        fused_on_gpu = self.gpu and len(buffers) < 2  # it has one buffer: a statistic for each row
        if fused_on_gpu or _category(step) != "attention":
            return scratch_bytes(instance)
        return max((int(instance.tensors[like].numel * rate) for like, rate in buffers), default=0)

    def _bytes(self, name: str) -> int:
        return self.sharded.types[name].nbytes

    def _rerun(self, segment: Segment, saved: set[str], mode: str) -> tuple[Step, ...]:
        """What is not kept, and is needed to bring back what backward reads."""
        if mode == "full" and not self.framework.stops_early:
            return segment.steps
        dropped, wanted, found = self._dropped(segment, mode), set(saved), []
        for step in reversed(segment.steps):
            needed = self._buffer(step) or wanted & set(map(self.root, step.outputs))
            writes = _overwrites(step) or any(self.root(name) == name for name in step.outputs)
            if needed and writes and step in dropped:
                found.append(step)
                wanted |= set(map(self.root, step.inputs))
        return tuple(reversed(found))

    def _dropped(self, segment: Segment, mode: str) -> set[Step]:
        """The steps whose results are not kept."""
        steps, style = segment.steps, self.framework.selective if mode == "selective" else mode
        found = {step for step in steps if self.framework.regathers and _gathers_sequence(step)}
        if style == "core":
            return found | {step for step in steps if in_core(step)}
        if style == "alternate":
            found.update([step for step in steps if _category(step) == "linear"][1::2])
        return found | {
            step for step in steps if style != "none" and (style == "full" or _cheap(step))
        }

    def _peak(self, segment: Segment, kept: set[str]) -> int:
        steps = segment.steps
        inside = Counter(name for step in steps for name in step.inputs)
        leaving = [
            name
            for step in steps
            for name in step.outputs
            if name == segment.output or not inside[name] or inside[name] < self.readers[name]
        ]
        lasting = kept | set(map(self.root, leaving))
        last_read = {self.root(name): step for step in steps for name in step.inputs}
        heap = _Heap()
        for step in steps:
            for name in step.outputs:
                heap.hold(name, 0 if name in self.roots else self._bytes(name))
            heap.hold(step, self._buffer(step))
            for root in set(map(self.root, step.inputs)) - lasting:
                if last_read[root] is step:
                    heap.release(root)
        for root in lasting - kept:
            heap.release(root)
        self._run_backward(segment, heap, leaving)
        return heap.peak

    def _run_backward(self, segment: Segment, heap: "_Heap", leaving: list[str]) -> None:
        types = self.sharded.types
        first_saver = {root: step for step in reversed(segment.steps) for root in self._saves(step)}
        # Each tensor's gradient, as a block of the heap. One that is handed on shares its block.
        grads = {n: heap.hold(object(), self._bytes(n)) for n in leaving if types[n].requires_grad}
        for step in reversed(segment.steps):
            arrived = [grads.pop(name) for name in step.outputs if name in grads]
            done = list(arrived)
            if isinstance(step, Compute) and step.instance.call.op.overwrites:
                heap.release(self.root(step.inputs[0]))  # its gradient takes its place
            for name in dict.fromkeys(step.inputs) if arrived else ():
                if types[name].requires_grad:
                    shared = _hands_on(step) and self._bytes(name) == heap.sizes[arrived[0]]
                    block = heap.hold(arrived[0] if shared else object(), self._bytes(name))
                    # A second gradient is added to the first, and a weight's to the step's.
                    if name in grads or self.root(name) in self.weights:
                        done.append(block)
                    else:
                        grads[name] = block
            if arrived and isinstance(step, Compute):
                done.append(heap.hold(object(), self._scratch(step)))
            for block in (*done, step, *(r for r in self._saves(step) if first_saver[r] is step)):
                heap.release(block)


class _Heap:
    """Blocks of memory, each alive for as long as anything holds it."""

    def __init__(self) -> None:
        self.sizes: dict[object, int] = {}
        self.holders: Counter[object] = Counter()
        self.total = self.peak = 0

    def hold(self, block: object, size: int) -> object:
        if not self.holders[block]:
            self.sizes[block], self.total = size, self.total + size
            self.peak = max(self.peak, self.total)
        self.holders[block] += 1
        return block

    def release(self, block: object) -> None:
        """What another segment made is not on this heap, and is left alone."""
        if self.holders[block]:
            self.holders[block] -= 1
            self.total -= 0 if self.holders[block] else self.sizes[block]


def in_core(step: Step) -> bool:
    """Whether it is attention, or one of the ops that unfused attention is made of."""
    return isinstance(step, Compute) and (
        _category(step) == "attention" or "core" in step.node.name.split(".")
    )


def _category(step: Step) -> str | None:
    return step.instance.call.op.category if isinstance(step, Compute) else None


def _cheap(step: Step) -> bool:
    """It is neither a product nor a reduction across devices."""
    if isinstance(step, Compute):
        return _category(step) not in _COSTLY
    return all(each.kind == "all_gather" for each in step.forward)


def _gathers_sequence(step: Step) -> bool:
    return isinstance(step, Move) and [each[:2] for each in step.forward] == [("all_gather", "tp")]


def _hands_on(step: Step) -> bool:
    if isinstance(step, Compute):
        return step.instance.call.op.passes_gradient
    return isinstance(step, Move) and not step.backward


def _overwrites(step: Step) -> bool:
    return isinstance(step, Compute) and step.instance.call.in_place
