"""A pipeline rank's peak memory, in parts."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from harness.layout.layout import Layout
from harness.layout.stages import Chunk, cut
from harness.program import zero
from harness.program.program import Program
from harness.shard.sharded import Move
from harness.simulate import backward
from harness.simulate.constants import Constants
from harness.simulate.schedule import Array, by_rank, in_flight

GIB = 2**30


class Memory(NamedTuple):
    """In bytes, on one device."""

    weights: float
    gradients: float
    optimizer: float
    inputs: float
    activations: float
    temporaries: float
    communication: float
    allocator: float

    @property
    def total(self) -> float:
        """What the allocator reserves."""
        return sum(self)

    @property
    def allocated(self) -> float:
        return self.total - self.allocator


class Footprint(NamedTuple):
    """A rank's tensors at its fullest, with the sizes that its allocator's slack grows with."""

    tensors: Memory
    regathered_bytes: float  # of what sp gathers and drops, while the host may be ahead
    foreign_bytes: float  # of the weights that other ranks update under ZeRO-1

    def memory(self, constants: Constants) -> Memory:
        slack = (
            # What lasts from step to step is allocated once, and leaves no holes.
            constants["allocator"] * (self.tensors.activations + self.tensors.temporaries)
            + constants["allocator_gib"] * GIB
            + constants["held_gathers"] * self.regathered_bytes
            + constants["zero_buffers"] * self.foreign_bytes
        )
        return self.tensors._replace(allocator=slack)


def footprints(
    program: Program, layout: Layout, ranks: Iterable[int] | None = None
) -> Iterator[Footprint]:
    """By default, of only the first of the ranks with equal chunks, which holds the most."""
    chunks = cut(program.sharded, layout)
    counts = by_rank(layout, zero.holding_counts(program, layout, chunks))
    held = _held(program, layout.dp, layout.cp, layout.pp > 1, layout.zero, layout.zero_group)
    states, buffers = (
        counts @ held[:, :-3],
        ((counts > 0)[..., None] * held[:, -3:]).max(1, initial=0),
    )
    splits = layout.schedule == "zero_bubble" and layout.vpp == 1
    if ranks is None:
        firsts = {chunks[rank :: layout.pp]: rank for rank in reversed(range(layout.pp))}
        # What is put off grows with the rank, so then the last of them may hold the most.
        lasts = {chunks[rank]: rank for rank in range(layout.pp) if splits}
        ranks = sorted({*firsts.values(), *lasts.values()})
    for rank in ranks:
        own = [_activations(program, layout.recompute, each) for each in chunks[rank :: layout.pp]]
        moments = in_flight(layout, layout.micro_batches(program.graph), rank)
        sizes = moments @ np.array(own, float)
        sizes[:, 2] = ((moments > 0) * [each[2] for each in own]).max(1)
        *passing, regathered = sizes[sizes[:, :3].sum(1).argmax()].tolist()
        weights, gradients, state, buckets, foreign = states[rank].tolist()
        gathered, placeholders, updating = buffers[rank].tolist()
        if not program.gpu and layout.zero:
            besides = backward.blocking(program, layout)
            gathered = max(
                backward.peak_bytes(program, layout.recompute, chunk, besides) - kept - beyond
                for chunk, (_, kept, beyond, _) in zip(chunks[rank :: layout.pp], own, strict=True)
            )
        if splits:  # a later rank holds some of its micro-batches only for their weights' gradients
            late = max(float(moments[0, 0]) - (layout.pp - rank), 0)
            passing[1] += late * (backward.owed_bytes(program, chunks[rank]) - own[0][1])
            besides = backward.put_off(program)
            peak = backward.peak_bytes(program, layout.recompute, chunks[rank], besides)
            passing[2] = peak - own[0][1]
        passing[2] = max(passing[2], updating - passing[1])  # by then no activation is left
        tensors = Memory(
            weights, gradients + placeholders, state, *passing, buckets + gathered, 0.0
        )  # type: ignore[call-arg]
        # A block that NCCL has read is free again only when the device has caught up with the host.
        # A pipeline's host waits for its neighbour, and gets ahead only while it warms up.
        ahead = 1 - 2 / layout.pp * (layout.pp > 1)
        yield Footprint(tensors, regathered * ahead, foreign)


def state_bytes(program: Program, layout: Layout) -> Array:
    """For each holding, the bytes of each of its repeats, and those that it needs in passing."""
    held = _held(program, layout.dp, layout.cp, layout.pp > 1, layout.zero, layout.zero_group)
    return np.stack([held[:, :4].sum(1), held[:, -3:-1].sum(1)], 1)


@lru_cache(maxsize=2**12)
def _held(program: Program, dp: int, cp: int, piped: bool, stage: int, group: int | None) -> Array:
    """For each holding, what adds up over its repeats, then three sizes that all of them share."""
    layout = Layout(dp, pp=1 + piped, zero=stage, cp=cp, zero_group=group)
    framework, found = program.framework, []
    for holding, sizes in zip(program.holdings, _sizes(program), strict=True):
        weights, trained, gradients, state, mastered, half, shapes = sizes
        parts = zero.shards(program, layout, holding)
        spared = mastered * (parts.weights > 1 and framework.gathers_from_master)
        found.append(
            (
                (weights - spared) / parts.weights,
                gradients / parts.gradients
                + 4 * half * (piped and framework.pp_accumulates_in_fp32),
                state / parts.state,
                trained * (framework.buckets_gradients and dp * cp > 1 and not stage),
                trained * (1 - 1 / parts.state) * (stage == 1),
                # One unit's whole gradient; its gathered weights, and the prefetched next unit's.
                program.gpu
                * (gradients * (parts.gradients > 1) + 2 * weights * (parts.weights > 1)),
                # Autograd still wants a gradient of a weight whose matmul has accumulated it.
                # Transformer Engine keeps one to hand it, for each shape.
                shapes * (framework.fuses_accumulation and holding.repeated),
                program.optimizer.scratch_bytes(holding.trained),
            )
        )
    return np.array(found, float).reshape(-1, 8)


@lru_cache(maxsize=2**10)
def _sizes(program: Program) -> list[tuple[int, ...]]:
    """For each holding, the sums that `_held` divides."""
    return [
        (
            sum(each.nbytes for each in holding.weights),
            sum(each.nbytes for each in holding.trained),
            sum(map(program.optimizer.gradient_bytes, holding.trained)),
            sum(map(program.optimizer.state_bytes, holding.trained)),
            sum(each.nbytes for each in holding.trained if each.dtype.itemsize < 4),
            sum(each.numel for each in holding.trained if each.dtype == torch.bfloat16),
            sum(each.nbytes for each in set(holding.trained) if each.ndim == 2),
        )
        for holding in program.holdings
    ]


@lru_cache(maxsize=2**14)
def _activations(program: Program, recompute: str, chunk: Chunk) -> tuple[int, int, int, int]:
    """For one micro-batch: its inputs, what it keeps, the most beyond that, what it regathers."""
    types, kept, peak, regathered = program.sharded.types, 0, 0, 0
    for index, (count, again) in enumerate(zip(chunk.repeats, chunk.recomputed, strict=True)):
        for repeats, mode in ((again, recompute), (count - again, "none")):
            if repeats:
                each = program.activations(mode)[index]
                peak = max(peak, kept + (repeats - 1) * each.kept_bytes + each.peak_bytes)
                kept += repeats * each.kept_bytes
                moves = (step for step in each.rerun if isinstance(step, Move) and mode != "full")
                regathered += repeats * sum(
                    types[s.outputs[0]].nbytes - types[s.inputs[0]].nbytes
                    for s in moves
                    if s.forward
                )
    pieces = zip(program.pieces, chunk.repeats, strict=True)
    data = {each.name for piece, count in pieces if count for each in piece.data}
    return sum(types[name].nbytes for name in data), kept, max(peak - kept, 0), regathered
