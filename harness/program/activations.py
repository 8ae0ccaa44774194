"""A rank program's activations as sums of allocations, which give bytes at any sizes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.graph.graph import Graph
from harness.layout.stages import Array
from harness.ops.kinds import kind_of
from harness.program.deferral import deferred_factors
from harness.program.liveness import Allocation, Buffer, Liveness, SavedForBackward, Scratch
from harness.program.owners import MODES, Owners
from harness.program.work import LocalSizes, ShardedOp, Tensor
from harness.shard.sharded import Compute, Move, Segment, Sharded, source_name


class ActivationBytes(NamedTuple):
    """For one repeat of each owner. Those that are not a segment under some mode have none."""

    kept: Array  # from forward until backward
    peak: Array  # the most that is alive while it runs, with what it keeps
    largest: Array  # of its tensors
    regathered: Array  # what sp gathers in forward, drops, and gathers again in backward
    carried: Array  # the tensor that passes from one layer to the next
    deferred: Array  # what the weights' gradients need, if a schedule puts those off


class TensorSums:
    """For each owner, a weighted sum of the bytes of some tensors."""

    def __init__(self, terms: Mapping[int, Mapping[Tensor, float]], owners: int) -> None:
        self.terms = terms
        tensors = list(dict.fromkeys(tensor for own in terms.values() for tensor in own))
        rows = {tensor: row for row, tensor in enumerate(tensors)}
        self._weights = np.zeros((len(tensors), owners))
        for owner, own in terms.items():
            self._weights[[rows[tensor] for tensor in own], owner] = list(own.values())
        self._tensors = TensorTable(tensors)

    def bytes(self, graph: Graph, mesh_sizes: Sequence[int] | Array) -> Array:
        """By owner. `mesh_sizes` may have a row for each of several meshes."""
        return self._tensors.bytes(graph, mesh_sizes) @ self._weights


class TensorTable:
    """Gives the local bytes of many tensors at once."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._names = [tensor.name for tensor in tensors]
        self._is_split = np.array([tensor.placement for tensor in tensors]) >= 0
        self._whole: dict[Graph, Array] = {}

    def bytes(self, graph: Graph, mesh_sizes: Sequence[int] | Array) -> Array:
        sizes = np.asarray(mesh_sizes, float)
        if not self._names:
            return np.zeros((*sizes.shape[:-1], 0))
        if graph not in self._whole:
            self._whole[graph] = np.array([graph.types[name].nbytes for name in self._names], float)
        return self._whole[graph] / np.where(self._is_split, sizes[..., None, :], 1).prod(-1)


class Activations:
    def __init__(self, liveness: Liveness, owners: Owners, gpu: bool, adapters_cast: bool) -> None:
        self._liveness, self._sharded, self._gpu = liveness, liveness.sharded, gpu
        self._count, self._adapters_cast = len(owners), adapters_cast
        self.saved = {mode: liveness.saved(mode) for mode in MODES}  # and then by segment
        self._owned = [
            (owners.segment(index, mode), segment, mode, self.saved[mode][index])
            for index, segment in enumerate(self._sharded.segments)
            for mode in MODES
        ]

    @cached_property
    def kept_tensors(self) -> TensorSums:
        """What is kept for backward, without the ops' own buffers."""
        return self._sums({owner: saved.kept for owner, _, _, saved in self._owned})

    def bytes(self, sizes: LocalSizes) -> ActivationBytes:
        kept, *others = (
            sums.bytes(sizes.graph, sizes.mesh.sizes) for sums in (self.kept_tensors, *self._others)
        )
        (peak, largest), allocated = np.zeros((2, self._count)), self._allocation_bytes(sizes)
        for owner, (buffers, allocations, signs) in self._timelines.items():
            kept[owner] += allocated[buffers].sum()
            peak[owner] = (signs * allocated[allocations]).cumsum().max(initial=0)
            largest[owner] = allocated[allocations].max(initial=0)
        return ActivationBytes(kept, peak, largest, *others)

    @cached_property
    def autocast(self) -> TensorSums:
        """How much more is kept if the weights are in fp32, and the matmuls run under autocast."""
        factors = self._liveness.under_autocast(self._adapters_cast)
        more = {
            owner: {name: share * (factors.get(name, 1) - 1) for name, share in saved.kept.items()}
            for owner, _, _, saved in self._owned
        }
        return self._sums(more)

    def input_bytes(self, sizes: LocalSizes, counts: Array) -> Array:
        """The data that one micro-batch needs in each chunk that has these counts of the owners."""
        table, is_read = self._inputs
        return (counts @ is_read > 0) @ table.bytes(sizes.graph, sizes.mesh.sizes)

    def _sums(self, terms: Mapping[int, Mapping[Allocation, float]]) -> TensorSums:
        """Of the tensors among these allocations."""
        summed: dict[int, Counter[Tensor]] = {owner: Counter() for owner in terms}
        for owner, own in terms.items():
            for name, weight in own.items():
                if isinstance(name, str):
                    summed[owner][tensor_of(self._sharded, name)] += weight  # type: ignore[assignment]
        return TensorSums(summed, self._count)

    @cached_property
    def _others(self) -> list[TensorSums]:
        """The last three fields of `ActivationBytes`."""
        owned = self._owned
        regathered = {o: _regathered(saved) for o, _, mode, saved in owned if mode != "full"}
        carried = {o: {segment.block.carry: 1.0} for o, segment, _, _ in owned if segment.block}
        deferred = {o: self._deferred(segment) for o, segment, _, _ in owned}
        return [self._sums(terms) for terms in (regathered, carried, deferred)]  # type: ignore[arg-type]

    def _deferred(self, segment: Segment) -> dict[Allocation, float]:
        """A weight's gradient needs its matmul's input, and the gradient of the result."""
        return {
            name: 1.0
            for instruction in segment.instructions
            if isinstance(instruction, Compute)
            if (factors := deferred_factors(self._sharded.graph, instruction.node))
            for name in (instruction.inputs[factors.input], *instruction.outputs)
        }

    @cached_property
    def _inputs(self) -> tuple[TensorTable, Array]:
        """The graph's data, and which owners read each."""
        names = [tensor.name for tensor in self._sharded.graph.inputs if tensor.usage == "data"]
        is_read = np.zeros((self._count, len(names)))
        for index, segment in enumerate(self._sharded.segments):
            read = {
                segment.input,
                *(name for instruction in segment.instructions for name in instruction.inputs),
            }
            is_read[Owners.segment(index)] = [name in read for name in names]
        return TensorTable([tensor_of(self._sharded, name) for name in names]), is_read

    @cached_property
    def _allocations(self) -> dict[Allocation, int]:
        """Numbers the tensors, then the buffers, then the scratch."""
        scratch = map(Scratch, self._sharded.computes)
        ordered: Iterable[Allocation]
        ordered = (*self._sharded.placements, *self._liveness.buffers.values(), *scratch)
        return {allocation: index for index, allocation in enumerate(ordered)}

    @cached_property
    def _sources(self) -> tuple[TensorTable, list[ShardedOp], list[ShardedOp]]:
        """What gives the sizes of those three."""
        sharded, buffers = self._sharded, self._liveness.buffers.values()
        tensors = TensorTable([tensor_of(sharded, name) for name in sharded.placements])
        return (
            tensors,
            [op_of(buffer.instruction) for buffer in buffers],
            list(map(op_of, sharded.computes)),
        )

    def _allocation_bytes(self, sizes: LocalSizes) -> Array:
        tensors, buffered, ops = self._sources
        buffers = [sizes.op(op)[0].buffer_bytes(self._gpu) for op in buffered]
        instances = [sizes.op(op)[0] for op in ops]
        scratch = [kind_of(op).backward_scratch_bytes(op, self._gpu) for op in instances]
        return np.concatenate([tensors.bytes(sizes.graph, sizes.mesh.sizes), buffers, scratch])

    @cached_property
    def _timelines(self) -> dict[int, tuple[list[int], np.ndarray, np.ndarray]]:
        """For each owner, the buffers that it keeps, and the allocation and sign of each event."""
        numbers, found = self._allocations, {}
        known: dict[tuple[Segment, frozenset[str]], np.ndarray] = {}
        for owner, segment, _, saved in self._owned:
            if (key := (segment, saved.lasting)) not in known:
                events = [(numbers[size], sign) for size, sign in self._liveness.events(*key)]
                known[key] = np.array(events, int).reshape(-1, 2).T
            buffers = [numbers[kept] for kept in saved.kept if isinstance(kept, Buffer)]
            found[owner] = buffers, known[key][0], known[key][1]
        return found


def tensor_of(sharded: Sharded, name: str) -> Tensor:
    return Tensor(source_name(name), sharded.placements[name])


def op_of(instruction: Compute) -> ShardedOp:
    return ShardedOp(instruction.node.name, instruction.strategies)


def _regathered(saved: SavedForBackward) -> Counter[Allocation]:
    """What each gather that is run again adds to its input."""
    terms: Counter[Allocation] = Counter()
    for instruction in saved.rerun:
        if isinstance(instruction, Move) and instruction.forward:
            terms[instruction.outputs[0]] += 1
            terms[instruction.inputs[0]] -= 1
    return terms
