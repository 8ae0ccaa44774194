"""Each pipeline rank's peak memory, in parts.

This is the only statement of that model. The search's lower bound takes two of its terms:
`state_of` and what is kept for backward.
"""

from typing import Generic, NamedTuple

import numpy as np

from harness.layout.layout import Layout
from harness.layout.stages import Array
from harness.program import zero
from harness.program.owners import MODES
from harness.program.program import LocalProgram
from harness.program.zero import Bytes
from harness.simulate.constants import Constants
from harness.simulate.schedule import by_rank, in_flight
from harness.spec.framework import Framework

GIB = 2**30


class MemoryParts(NamedTuple, Generic[Bytes]):
    """Memory in bytes: numbers for one device, or arrays for several. The names are JSON keys."""

    weights: Bytes
    gradients: Bytes
    optimizer: Bytes
    inputs: Bytes
    activations: Bytes
    temporaries: Bytes
    communication: Bytes
    allocator: Bytes

    @property
    def total(self) -> Bytes:
        """What the allocator reserves."""
        return self.allocated + self.allocator

    @property
    def allocated(self) -> Bytes:
        return sum(self[1:-1], self.weights)


Memory = MemoryParts[float]


class State(NamedTuple):
    """What a rank holds for its weights, in bytes."""

    weights: Array
    gradients: Array
    optimizer: Array
    communication: Array
    gathered: Array  # the part of that which is gone by the update
    update_scratch: Array  # for a moment, when no activation is left
    updated_elsewhere: Array  # of the weights that other ranks update under ZeRO-1
    host: Array  # what is offloaded


class Footprint(NamedTuple):
    """Ranks' tensors at their fullest, in bytes. It holds none of the fitted constants."""

    state: State
    activations: Array
    inputs: Array = np.zeros(1)
    temporaries: Array = np.zeros(1)
    regathered: Array = np.zeros(1)  # what sp gathers and drops, while the host may be ahead
    # The gradients do not outlast a step, so `temporaries` has those that exist at backward's peak.
    makes_gradients: bool = False

    def memory(self, constants: Constants) -> MemoryParts[Array]:
        state = self.state
        made = state.gradients * self.makes_gradients
        freed = self.activations + state.gathered  # by the time of the update
        beyond = np.maximum(self.temporaries, made + state.update_scratch - freed)
        temporaries = np.maximum(beyond - made, 0)
        state = state._replace(gradients=state.gradients - made + np.minimum(made, beyond))
        slack = (
            # What lasts from step to step is allocated once, and leaves no holes.
            constants["allocator"] * (self.activations + temporaries)
            + constants["allocator_gib"] * GIB
            + constants["held_gathers"] * self.regathered
            + constants["zero_buffers"] * state.updated_elsewhere
        )
        passing = self.inputs, self.activations, temporaries
        return MemoryParts(*state[:3], *passing, state.communication, slack)


def peak_range(peak: float, framework: Framework) -> tuple[float, float]:
    """A 90 % interval around a predicted peak."""
    return peak / (1 + framework.memory_margin), peak * (1 + framework.memory_margin)


def state_of(counts: Array, held: Array) -> State:
    """The state of ranks with these `counts` of parameter groups. `held` is `bytes_by_group`."""
    summed = zero.GroupBytes[Array](*np.moveaxis(counts @ held, -1, 0))
    largest = ((counts > 0)[..., None] * held[..., None, :, :]).max(-2, initial=0)
    one_at_a_time = zero.GroupBytes[Array](*np.moveaxis(largest, -1, 0))
    gathered = one_at_a_time.gathered + summed.kept_gathered
    return State(
        summed.weights,
        summed.gradients + one_at_a_time.placeholders,
        summed.optimizer,
        summed.buckets + gathered,
        gathered,
        np.maximum(one_at_a_time.update_scratch, summed.update_copies),
        summed.updated_elsewhere,
        summed.host,
    )


def bytes_by_group(local: LocalProgram, layout: Layout) -> Array:
    """`zero.group_bytes` of each parameter group, as the rows of an array."""
    groups = local.parameters.groups
    held = [zero.group_bytes(local.framework, layout, group, local.gpu) for group in groups]
    return np.array(held, float).reshape(-1, len(zero.GroupBytes._fields))


def footprint(local: LocalProgram, layout: Layout, micro_batches: int) -> Footprint:
    """A layout's tensors at their fullest, with an entry for each pipeline rank."""
    owners, sizes = local.program.owners, local.activation_bytes
    counts = owners.counts(layout)
    by_group = bytes_by_group(local, layout)
    state = state_of(by_rank(layout, counts)[:, owners.group_columns], by_group)
    offloaded = local.offloaded_bytes
    sizes = sizes._replace(kept=sizes.kept - offloaded)

    def by_rank_and_chunk(by_chunk: Array) -> Array:
        return by_chunk.reshape(layout.vpp, layout.pp).T

    # For one micro-batch: its data, what it keeps, and the most that it needs beyond that.
    inputs = by_rank_and_chunk(local.program.activations.input_bytes(local.sizes, counts))
    kept, regathered = (by_rank_and_chunk(counts @ own) for own in (sizes.kept, sizes.regathered))
    beyond = np.maximum(by_rank_and_chunk(_peak(counts, sizes.kept, sizes.peak)) - kept, 0)

    moments = in_flight(layout.schedule, layout.pp, layout.vpp, micro_batches)
    temporaries = ((moments > 0) * beyond[:, None]).max(-1)
    fullest = ((moments * (inputs + kept)[:, None]).sum(-1) + temporaries).argmax(-1)
    ranks = np.arange(layout.pp)
    held, temporaries = moments[ranks, fullest], temporaries[ranks, fullest]
    activations = (held * kept).sum(-1)
    state = state._replace(host=state.host + (held * by_rank_and_chunk(counts @ offloaded)).sum(-1))

    makes_gradients = local.framework.frees_gradients and micro_batches == layout.pp == 1
    if makes_gradients:
        held_by_group = zero.GroupBytes[Array](*by_group.T)
        made = _by_segment(local, held_by_group.gradients)
        whole = _by_segment(local, held_by_group.kept_gathered)
        peak = _peak(counts, sizes.kept + whole, sizes.peak + whole, made)
        temporaries = np.maximum(peak - kept[:, 0] - counts @ whole, 0)
    if layout.zero and not local.gpu:
        with_buffers = _peak(counts, sizes.kept, _with_gloo_buffers(local, layout))
        buffers = (by_rank_and_chunk(with_buffers) - kept - beyond).max(-1)
        state = state._replace(communication=state.communication + buffers)
    if layout.schedule == "zero_bubble" and layout.vpp == 1:
        # A later rank holds some of its micro-batches only for their weights' gradients.
        late = np.maximum(held[:, 0] - (layout.pp - ranks), 0)
        activations = activations + late * (counts @ sizes.deferred - kept[:, 0])
        own = np.maximum(sizes.peak, np.maximum(sizes.kept, sizes.deferred) + sizes.carried)
        temporaries = _peak(counts, sizes.kept, own, sizes.deferred) - kept[:, 0]

    # A block that NCCL has read is free again only when the device has caught up with the host.
    # A pipeline's host waits for its neighbour, and gets ahead only while it warms up.
    ahead = 1 - 2 / layout.pp if layout.pp > 1 else 1
    data, unfreed = (held * inputs).sum(-1), ahead * (held * regathered).sum(-1)
    return Footprint(state, activations, data, temporaries, unfreed, makes_gradients)


def _by_segment(local: LocalProgram, by_group: Array) -> Array:
    """By owner, the sum over a segment's parameter groups. A tied one counts at its last reader."""
    owners, sums = local.program.owners, np.zeros(len(local.program.owners))
    for group, size in zip(local.parameters.groups, by_group, strict=True):
        segment, first_segment, _ = group.place
        sums[[owners.segment(segment, mode) for mode in MODES]] += size
        if first_segment != segment:
            sums[[owners.segment(first_segment, mode) for mode in MODES]] -= size
    return np.maximum(sums, 0)


def _peak(counts: Array, kept: Array, own: Array, deferred: Array | float = 0.0) -> Array:
    """The most that one micro-batch holds in each chunk, from bytes by owner.

    While a layer runs and needs its `own`, the earlier ones hold what they have `kept`, and the
    later ones what they have `deferred`.
    """
    all_kept, all_deferred = counts * kept, counts * deferred
    earlier = all_kept.cumsum(1) - all_kept
    later = all_deferred.sum(1, keepdims=True) - all_deferred.cumsum(1)
    alike = (counts - 1) * np.maximum(kept, deferred)
    return ((earlier + alike + own + later) * (counts > 0)).max(1)


def _with_gloo_buffers(local: LocalProgram, layout: Layout) -> Array:
    """The most that each owner needs under ZeRO on a CPU.

    Nothing is prefetched there, but gloo stages a gather or a scatter in a whole second buffer.
    """
    owners, sizes = local.program.owners, local.activation_bytes
    gathered, arriving, gather, scatter = np.zeros((4, len(owners)))
    for group in local.parameters.groups:
        parts = zero.shards(local.framework, layout, group)
        weights = group.weights * (parts.weights > 1)
        whole = group.gradients * (parts.gradients > 1)
        staged = group.gradients * (parts.optimizer_state > 1) + whole / parts.gradients
        own = [owners.segment(group.place.segment, mode) for mode in MODES]
        gathered[own] += weights
        arriving[own] += whole
        gather[own], scatter[own] = (
            np.maximum(gather[own], weights),
            np.maximum(scatter[own], staged),
        )
    before = sizes.kept + sizes.carried + gathered + gather
    during = sizes.peak + gathered + arriving
    after = sizes.carried + arriving + scatter
    return np.maximum(before, np.maximum(during, after))
