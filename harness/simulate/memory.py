"""Each pipeline rank's peak memory, in parts.

With `moments.py`, this is the only statement of that model. The search's lower bound,
`least_bytes`, takes two of its terms: `state_of` and what is kept for backward.
"""

from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np

from harness.layout.layout import Layout
from harness.layout.stages import Array
from harness.program import zero
from harness.program.activations import ActivationBytes
from harness.program.buffers import buffers_of, by_segment
from harness.program.owners import MODES, Owners
from harness.program.program import LocalProgram
from harness.program.zero import Bytes
from harness.simulate.constants import Constants
from harness.simulate.moments import moments_of
from harness.simulate.schedule import by_rank
from harness.spec.framework import Framework
from harness.trainers.deepspeed.zero import zero_stage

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
    buckets: Array
    gathered: Array  # which is gone by the update
    update_scratch: Array  # for a moment, when no activation is left
    updated_elsewhere: Array  # of the weights that other ranks update under ZeRO-1
    host: Array  # what is offloaded


class Footprint(NamedTuple):
    """Ranks' tensors at their fullest, in bytes. It holds none of the fitted constants."""

    tensors: MemoryParts[Array]  # in which `allocator` is what other streams have reserved
    state: State
    passing: Array  # the most that forward and backward hold beside what lasts from step to step
    largest: Array  # the largest tensor of that
    spare: Array  # how much more than that the update needs; less than 0 if it can't reuse blocks
    regathered: Array  # what sp gathers and drops, while the host may be ahead

    def memory(self, constants: Constants) -> MemoryParts[Array]:
        # What lasts is allocated once, and leaves no holes. A hole takes no larger tensor than
        # the one that left it, so the largest finds none.
        holes = constants["allocator"] * self.passing + constants["largest_hole"] * self.largest
        slack = np.maximum(holes - self.spare, 0) + constants["held_gathers"] * self.regathered
        slack += self.tensors.allocator + _fixed_slack(self.state, constants)
        return self.tensors._replace(allocator=slack)

    def needed(self, constants: Constants) -> Array:
        """What must fit. A full device takes back the other pools, and about half of the holes."""
        whole = self.tensors._replace(allocator=0 * self.tensors.allocator)
        tight = self._replace(tensors=whole, spare=np.maximum(self.spare, 0))
        return tight.memory({**constants, "allocator": constants["allocator"] / 2}).total


def least_bytes(state: State, activations: Array, framework: Framework, known: Constants) -> Array:
    """A lower bound on what ranks reserve that hold this state and keep these activations."""
    gradients = state.gradients * (not framework.frees_gradients)
    lasting = state.weights + gradients + state.optimizer + state.buckets
    passing = (1 + known["allocator"]) * (activations + state.gathered)
    return lasting + np.maximum(passing, state.update_scratch) + _fixed_slack(state, known)


def _fixed_slack(state: State, constants: Constants) -> Array:
    return constants["allocator_gib"] * GIB + constants["zero_buffers"] * state.updated_elsewhere


def peak_range(peak: float, framework: Framework) -> tuple[float, float]:
    """A 90 % interval around a predicted peak."""
    return peak / (1 + framework.memory_margin), peak * (1 + framework.memory_margin)


def state_of(counts: Array, held: Array) -> State:
    """The state of ranks with these `counts` of parameter groups. `held` is `bytes_by_group`."""
    summed = zero.GroupBytes[Array](*np.moveaxis(counts @ held, -1, 0))
    largest = ((counts > 0)[..., None] * held[..., None, :, :]).max(-2, initial=0)
    one_at_a_time = zero.GroupBytes[Array](*np.moveaxis(largest, -1, 0))
    return State(
        summed.weights,
        summed.gradients + one_at_a_time.placeholders,
        summed.optimizer,
        summed.buckets,
        one_at_a_time.gathered,
        np.maximum(one_at_a_time.update_scratch, summed.update_copies),
        summed.updated_elsewhere,
        summed.host,
    )


def bytes_by_group(local: LocalProgram, layout: Layout) -> Array:
    """`zero.group_bytes` of each parameter group, as the rows of an array."""
    groups, train = local.parameters.groups, local.optimizer.train
    held = [zero.group_bytes(local.framework, layout, train, group, local.gpu) for group in groups]
    return np.array(held, float).reshape(-1, len(zero.GroupBytes._fields))


def footprint(local: LocalProgram, layout: Layout, micro_batches: int) -> Footprint:
    """A layout's tensors at their fullest, with an entry for each pipeline rank."""
    owners = local.program.owners
    counts, sizes = owners.counts(layout), _activation_bytes(local, layout)
    groups = by_rank(layout, counts)[:, owners.group_columns]
    by_group = bytes_by_group(local, layout)
    state, buffers = state_of(groups, by_group), buffers_of(local, layout, groups, micro_batches)

    def by_rank_and_chunk(by_chunk: Array) -> Array:
        return by_chunk.reshape(layout.vpp, layout.pp).T

    def beyond_kept(own_kept: Array, own: Array, left: Array | float = 0.0) -> Array:
        """The most that one micro-batch needs beyond its activations."""
        return np.maximum(by_rank_and_chunk(_peak(counts, own_kept, own, left)) - kept, 0)

    inputs = by_rank_and_chunk(local.program.activations.input_bytes(local.sizes, counts))
    kept, regathered = (by_rank_and_chunk(counts @ own) for own in (sizes.kept, sizes.regathered))
    beyond = beyond_kept(sizes.kept, sizes.peak)
    chunk_groups, group_bytes = counts[:, owners.group_columns], zero.GroupBytes(*by_group.T)
    moments = moments_of(local, layout, micro_batches, chunk_groups, group_bytes.gradients)
    temporaries = ((moments.held > 0) * beyond[:, None]).max(-1)
    varying = (moments.held * (inputs + kept)[:, None]).sum(-1) + temporaries + moments.buffers
    ranks, fullest = np.arange(layout.pp), (varying - moments.absent_gradients).argmax(-1)
    held, messages, absent, temporaries = (own[ranks, fullest] for own in (*moments, temporaries))
    # Gradients are too large for the blocks that activations leave, so both stay reserved.
    unshared = varying.max(-1) - (varying[ranks, fullest] - absent)
    activations, data = (held * kept).sum(-1), (held * inputs).sum(-1)
    offloaded = (held * by_rank_and_chunk(counts @ local.offloaded_bytes)).sum(-1)
    if layout.schedule == "zero_bubble" and layout.vpp == 1:
        # A later rank holds some of its micro-batches only for their weights' gradients.
        late = np.maximum(held[:, 0] - (layout.pp - ranks), 0)
        activations = activations + late * (counts @ sizes.deferred - kept[:, 0])
        own = np.maximum(sizes.peak, np.maximum(sizes.kept, sizes.deferred) + sizes.carried)
        temporaries = _peak(counts, sizes.kept, own, sizes.deferred) - kept[:, 0]

    # Whole weights and the engine's buffers come and go with the layers. So may the gradients.
    whole = _kept_weights(local, layout)
    own = np.maximum(sizes.peak + whole + buffers.during, sizes.carried + buffers.after)
    buffered = (beyond_kept(sizes.kept + whole, own, buffers.left) - beyond).max(-1)
    passing = computing = activations + temporaries + buffered + state.gathered
    made: Array = np.zeros(layout.pp)
    if (left := _gradients_made(local, layout, by_group, micro_batches)) is not None:
        made = counts @ left
        passing = beyond_kept(sizes.kept + whole, own, left + buffers.left)[:, 0]
        passing += activations + state.gathered
        state = state._replace(gradients=np.zeros(1))
    peak = np.maximum(passing, made + state.update_scratch + buffers.update_copies)

    # The parts are those of the loss's moment. Gradients, and then temporaries, fill up the peak.
    communication = buffered + state.gathered
    gradients = np.minimum(made, peak - activations - communication)
    temporaries = peak - activations - communication - gradients
    tensors = MemoryParts(
        state.weights,
        state.gradients + gradients - absent,
        state.optimizer,
        data,
        activations,
        temporaries,
        state.buckets + communication + buffers.lasting + local.dispatcher_bytes + messages,
        allocator=unshared + buffers.pools,
    )
    by_chunk = (counts > 0) * np.maximum(sizes.largest, buffers.largest)
    largest = by_rank_and_chunk(by_chunk.max(-1)).max(-1)
    reserved = computing + made if buffers.gradients_apart else passing
    reserved = reserved + sum(block * (block > largest) for block in buffers.update_blocks)
    # A block that NCCL has read is free again only when the device has caught up with the host.
    # A pipeline's host waits for its neighbour, and gets ahead only while it warms up.
    ahead = 1 - 2 / layout.pp if layout.pp > 1 else 1
    unfreed = ahead * (held * regathered).sum(-1)
    state = state._replace(host=state.host + offloaded)
    return Footprint(tensors, state, computing, largest, peak - reserved, unfreed)


def _activation_bytes(local: LocalProgram, layout: Layout) -> ActivationBytes:
    """What is on the device, with the copies that the trainer makes and the graph does not show."""
    sizes, train, framework = local.activation_bytes, local.optimizer.train, local.framework
    kept, peak = sizes.kept - local.offloaded_bytes, sizes.peak.copy()
    if zero.autocasts(framework, layout, train):
        more = local.program.activations.autocast.bytes(local.graph, local.sizes.mesh.sizes)
        kept += more
        for segment in range(len(local.program.example.segments)):  # recompute makes them again
            peak[[Owners.segment(segment, m) for m in MODES]] += more[
                Owners.segment(segment, "none")
            ]
    if framework.copies_split_logits and layout.tp > 1 and train.loss == "plain":
        head = local.program.owners.segment(len(local.program.example.segments) - 1, "none")
        peak[head] += sizes.largest[head] * (not train.compiled)
    return sizes._replace(kept=kept, peak=peak)


def _kept_weights(local: LocalProgram, layout: Layout) -> Array | float:
    """By owner, the gathered or cast weights that last from its forward until its backward."""
    framework, groups = local.framework, local.parameters.groups
    if zero.autocasts(framework, layout, local.optimizer.train):
        return by_segment(local, (group.mastered for group in groups), once=True)
    if zero.keeps_gathered(framework, layout) and not zero.is_fsdp_pipeline(framework, layout):
        sharded = (g.weights * zero.is_resharded(framework, layout, g) for g in groups)
        return by_segment(local, sharded, once=True)
    return 0.0


def _gradients_made(
    local: LocalProgram, layout: Layout, by_group: Array, micro_batches: int
) -> Array | None:
    """By owner, the gradients that its backward leaves. None if they are there before it."""
    framework = local.framework
    if not framework.frees_gradients or micro_batches > 1 or layout.pp > 1:
        return None
    if framework.zero_engine == "deepspeed":
        if zero_stage(local.optimizer.train, layout) == 3:
            return None
        if layout.zero == 1:  # with nothing to accumulate, it keeps only its shard, as stage 2 does
            by_group = bytes_by_group(local, replace(layout, zero=2))
    return by_segment(local, zero.GroupBytes[Array](*by_group.T).gradients, once=True)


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
