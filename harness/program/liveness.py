"""Which tensors are alive when, through one micro-batch's forward and backward.

It reads sizes only to tell equal ones apart from others, so its answers hold for every size.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from harness.layout.mesh import dimension_of
from harness.layout.modules import modules_of
from harness.program.fp8 import is_fp8
from harness.shard.sharded import Compute, Instruction, Move, Segment, Sharded, source_name
from harness.spec.schema import Spec

_COSTLY = ("linear", "conv", "attention", "scan")


class Buffer(NamedTuple):
    """What an op saves for backward besides its operands and results."""

    instruction: Compute


class Scratch(NamedTuple):
    """What an op's backward holds for a moment."""

    instruction: Compute
    is_scratch: bool = True  # so that it differs from the instruction's buffer


Allocation = str | Buffer | Scratch  # a tensor goes by its name
Event = tuple[Allocation, int]  # it is allocated (1) or freed (-1)


class SavedForBackward(NamedTuple):
    """For one repeat of a segment, under one mode of recompute."""

    kept: dict[Allocation, float]  # from forward until backward, each with the share that counts
    rerun: tuple[Instruction, ...]  # in backward, to bring back what was not kept
    lasting: frozenset[str]  # the tensors that it makes, and that are alive while backward runs


class Liveness:
    """A tensor is charged to the segment that makes it, whichever segment saves it."""

    def __init__(
        self, sharded: Sharded, gpu: bool, spec: Spec, modules: tuple[str, ...] | None
    ) -> None:
        """`modules` are those that selective recompute reruns, if not the trainer's usual ones."""
        self.sharded, self.framework, self.modules = sharded, spec.framework, modules
        self.compiled = spec.kernels == "compile"
        self.weights = {tensor.name for tensor in sharded.graph.inputs if tensor.usage != "data"}
        self.roots: dict[str, str] = {}  # for a view, the tensor that owns its memory
        for instruction in sharded.instructions:
            for name, source in self._views(instruction):
                self.roots[name] = self.root(source)
        self.readers = Counter(
            name for instruction in sharded.instructions for name in instruction.inputs
        )
        self.saves: dict[Instruction, set[str]] = {
            instruction: set() for instruction in sharded.instructions
        }
        self.buffers: dict[Instruction, Buffer] = {}
        for instruction in sharded.computes:
            if instruction.node.role == "dispatch" and self.framework.fuses_permutation:
                continue
            names, saved = instruction.inputs + instruction.outputs, instruction.instance.saved(gpu)
            self.saves[instruction] = {self.root(names[index]) for index in saved.tensors}
            if saved.buffers:
                self.buffers[instruction] = Buffer(instruction)

    def root(self, name: str) -> str:
        return self.roots.get(name, name)

    @cached_property
    def fp8_inputs(self) -> set[str]:
        return {self.root(op.inputs[0]) for op in self.sharded.computes if is_fp8(op.node)}

    @cached_property
    def fp8_results(self) -> set[str]:
        return {op.outputs[0] for op in self.sharded.computes if is_fp8(op.node)}

    def saved(self, recompute: str) -> list[SavedForBackward]:
        """For each segment."""
        needed: set[str] = set()  # by this segment's backward, or by a later one's
        found = []
        for segment in reversed(self.sharded.segments):
            block = segment.block
            if block and not self.sharded.graph.types[block.name].requires_grad:
                # Frozen layers have no backward. Only the last repeat's result may be saved.
                share = (block.name in needed) / block.count
                found.append(SavedForBackward({segment.output: share}, (), frozenset()))
                continue
            read = set[str]().union(
                *(self.saves[instruction] for instruction in segment.instructions)
            )
            rerun = self._rerun(segment, read, recompute if block else "none")
            held = read | {self.root(name) for instruction in rerun for name in instruction.inputs}
            held -= {name for instruction in rerun for name in instruction.outputs}
            if block and recompute == "selective":
                held |= self._saved_by_policy(segment) | self._attention_results(segment, rerun)
            if block and block.carry in held:
                needed.add(self.root(segment.input))
            if block and (block.name in needed or (block.carry in held and block.count > 1)):
                held.add(self.root(segment.output))
            needed |= held
            made = {
                name for instruction in segment.instructions for name in instruction.outputs
            } - self.roots.keys()
            buffered = self.buffers.keys() & set(segment.instructions) - set(rerun)
            kept: list[Allocation] = [
                *made & needed,
                *(self.buffers[instruction] for instruction in buffered),
            ]
            shares = dict.fromkeys(kept, 1.0) | self._saved_in_fp8(segment, rerun, made & needed)
            found.append(SavedForBackward(shares, rerun, frozenset(made & (needed | read))))
        return found[::-1]

    def under_autocast(self, adapters_cast: bool) -> dict[Allocation, int]:
        """For 16-bit tensors, how many times their bytes are saved if the weights are in fp32.

        All that a weight reaches without a matmul is in fp32 too, and each matmul casts it anew.
        """
        graph = self.sharded.graph
        wide = {weight.name for weight in graph.parameters if weight.type.requires_grad}
        for segment in self.sharded.segments:
            if (block := segment.block) and segment.input in wide:
                wide |= {block.carry, block.name}
            for instruction in segment.instructions:
                if _is_cheap(instruction) and not wide.isdisjoint(instruction.inputs):
                    wide.update(instruction.outputs)
        savers = defaultdict(list)
        for instruction, names in self.saves.items():
            for name in names:
                savers[name].append(instruction)
        factors: dict[Allocation, int] = {}
        for name in savers.keys() | wide:
            casts = [
                not _is_cheap(saver)
                and (name in wide or (adapters_cast and saver.inputs[-1] in wide))
                for saver in savers[name]
            ]
            is_saved_too = not (casts and all(casts))
            if graph.types[source_name(name)].dtype.itemsize == 2:
                factors[name] = sum(casts) + is_saved_too * (2 if name in wide else 1)
        return factors

    def summed_gradients(self, segment: Segment) -> Iterator[str]:
        """A tensor once for each reader past the first: autograd adds their gradients."""
        for name, count in Counter(
            n for instruction in segment.instructions for n in instruction.inputs
        ).items():
            if self._needs_gradient(name) and self.root(name) not in self.weights:
                yield from [name] * (count - 1)

    def events(self, segment: Segment, saved: frozenset[str]) -> list[Event]:
        """What one repeat allocates and frees, in order, if these tensors last until backward."""
        instructions = segment.instructions
        inside = Counter(name for instruction in instructions for name in instruction.inputs)
        leaving = [
            name
            for instruction in instructions
            for name in instruction.outputs
            if name == segment.output or not inside[name] or inside[name] < self.readers[name]
        ]
        lasting = saved | set(map(self.root, leaving))
        last_read = {
            self.root(name): instruction
            for instruction in instructions
            for name in instruction.inputs
        }
        heap = _Heap()
        for instruction in instructions:
            for name in instruction.outputs:
                if name not in self.roots:
                    heap.hold(name, name)
            if instruction in self.buffers:
                heap.hold(instruction, self.buffers[instruction])
            for root in set(map(self.root, instruction.inputs)) - lasting:
                if last_read[root] is instruction:
                    heap.release(root)
        for root in lasting - saved:
            heap.release(root)
        self._run_backward(segment, heap, leaving)
        return heap.events

    def _run_backward(self, segment: Segment, heap: "_Heap", leaving: list[str]) -> None:
        first_saver = {
            root: instruction
            for instruction in reversed(segment.instructions)
            for root in self.saves[instruction]
        }
        # Each tensor's gradient, as a block of the heap. One that is handed on shares its block.
        gradients = {
            name: heap.hold(object(), name) for name in leaving if self._needs_gradient(name)
        }
        for instruction in reversed(segment.instructions):
            arrived = [name for name in instruction.outputs if name in gradients]
            done = [gradients.pop(name) for name in arrived]
            if isinstance(instruction, Compute) and instruction.instance.call.op.overwrites:
                heap.release(self.root(instruction.inputs[0]))  # its gradient takes its place
            for name in dict.fromkeys(instruction.inputs) if arrived else ():
                if self._needs_gradient(name):
                    shared = _hands_on(instruction) and self._same_size(name, arrived[0])
                    block = heap.hold(done[0] if shared else object(), name)
                    # A second gradient is added to the first, and a weight's to the step's.
                    if name in gradients or self.root(name) in self.weights:
                        done.append(block)
                    else:
                        gradients[name] = block
            if arrived and isinstance(instruction, Compute):
                done.append(heap.hold(object(), Scratch(instruction)))
            for block in (
                *done,
                instruction,
                *(r for r in self.saves[instruction] if first_saver[r] is instruction),
            ):
                heap.release(block)

    def _views(self, instruction: Instruction) -> Iterator[tuple[str, str]]:
        """Each result that shares an operand's memory, with that operand."""
        if isinstance(instruction, Compute):
            for name, alias in zip(instruction.outputs, instruction.instance.aliases, strict=True):
                if alias is not None:
                    yield name, instruction.inputs[alias]
        elif not instruction.forward and self._same_size(
            instruction.inputs[0], instruction.outputs[0]
        ):
            yield instruction.outputs[0], instruction.inputs[0]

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

    def _rerun(self, segment: Segment, read: set[str], mode: str) -> tuple[Instruction, ...]:
        """The instructions that must run again to bring back what backward reads."""
        if mode == "full" and not self.framework.stops_early:
            return segment.instructions
        dropped, wanted, found = self._dropped(segment, mode), set(read), []
        for instruction in reversed(segment.instructions):
            if instruction in dropped:
                needed = instruction in self.buffers or wanted & set(
                    map(self.root, instruction.outputs)
                )
                writes = _overwrites(instruction) or any(
                    name not in self.roots for name in instruction.outputs
                )
                if needed and writes:
                    found.append(instruction)
                    wanted.update(map(self.root, instruction.inputs))
        return tuple(reversed(found))

    def _saved_in_fp8(
        self, segment: Segment, rerun: tuple[Instruction, ...], kept: set[str]
    ) -> dict[Allocation, float]:
        """Half of what an FP8 matmul saves, beside the whole if something else needs it too."""
        if not (self.framework.keeps_fp8 and self.fp8_inputs):
            return {}
        computed = (op for op in rerun if isinstance(op, Compute))
        again = {self.root(name) for op in computed for name in op.inputs}
        # Under sp it is a shard that is saved, and gathered again.
        shards = {op.inputs[0] for op in rerun if self.fp8_inputs.issuperset(op.outputs)}
        shares: dict[Allocation, float] = dict.fromkeys((kept & shards) - again, 0.5)
        for name in (kept & self.fp8_inputs) - again:
            savers = [is_fp8(op.node) for op in segment.instructions if name in self.saves[op]]
            shares[name] = 0.5 * any(savers) + (not savers or not all(savers))
        return shares

    def _attention_results(self, segment: Segment, rerun: tuple[Instruction, ...]) -> set[str]:
        """A checkpoint around attention's core leaves its result to whatever saves that."""
        if not (self.modules or self.framework.selective == "core"):
            return set()
        results = {name for op in rerun if op.node.role == "mixer" for name in op.outputs}
        others = (op for op in segment.instructions if op not in rerun)
        return {name for op in others for name in self.saves[op] & results}

    def _saved_by_policy(self, segment: Segment) -> set[str]:
        """An eager selective checkpoint saves its policy's results, though backward reads none."""
        if self.framework.selective != "alternate" or self.compiled or self.modules:
            return set()
        dropped = self._dropped(segment, "selective")
        kept = (instruction for instruction in segment.instructions if instruction not in dropped)
        return {self.root(name) for instruction in kept for name in instruction.outputs}

    def _dropped(self, segment: Segment, mode: str) -> set[Instruction]:
        """The instructions whose results are not kept."""
        instructions, style = (
            segment.instructions,
            self.framework.selective if mode == "selective" else mode,
        )
        if style == "full":
            return set(instructions)
        found = set(filter(_gathers_sequence, instructions)) if self.framework.regathers else set()
        if mode == "selective" and (self.modules or style == "core"):
            modules = set(self.modules or ["core_attn"])
            # Only whole blocks run their collectives again.
            blocks = modules & {"mlp", "moe"}
            return found | {
                op
                for op in instructions
                if modules_of(op.node) & (modules if isinstance(op, Compute) else blocks)
            }
        if style != "none":
            found.update(filter(_is_cheap, instructions))
        if style == "alternate":
            found.update(
                [instruction for instruction in instructions if _category(instruction) == "linear"][
                    1::2
                ]
            )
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


def _category(instruction: Instruction) -> str | None:
    return instruction.instance.call.op.category if isinstance(instruction, Compute) else None


def _is_cheap(instruction: Instruction) -> bool:
    """Whether it is neither a matmul, nor attention, nor a reduction across devices."""
    if isinstance(instruction, Compute):
        return _category(instruction) not in _COSTLY
    return all(collective.kind == "all_gather" for collective in instruction.forward)


def _gathers_sequence(instruction: Instruction) -> bool:
    ways = {(collective.kind, dimension_of(collective.axis)) for collective in instruction.forward}
    return isinstance(instruction, Move) and ways == {("all_gather", "tp")}


def _hands_on(instruction: Instruction) -> bool:
    if isinstance(instruction, Compute):
        return instruction.instance.call.op.passes_gradient
    return not instruction.backward


def _overwrites(instruction: Instruction) -> bool:
    return isinstance(instruction, Compute) and instruction.instance.call.in_place
