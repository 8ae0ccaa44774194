"""What a trainer's ZeRO engine holds beside its shards, and when. Each was seen on the dry GPU.

torch's allocator keeps a pool for each stream, and one stream cannot use what another has freed.
So it matters on which stream an engine allocates.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from harness.graph.arguments import torch_dtype
from harness.layout.layout import Layout
from harness.layout.stages import Array
from harness.program import zero
from harness.program.owners import MODES
from harness.program.parameters import ParameterGroup
from harness.program.program import LocalProgram
from harness.trainers.deepspeed.zero import zero_stage

# DeepSpeed's defaults, in elements.
_REDUCE_BUCKET, _SUB_GROUP = 5e8, 1e9


class Buffers(NamedTuple):
    """In bytes."""

    # By owner, for one repeat of a segment.
    during: Array | float = 0.0  # beside its own peak
    after: Array | float = 0.0  # when its backward has ended, and has freed what it kept
    left: Array | float = 0.0  # from then until the whole backward has ended
    largest: Array | float = 0.0  # tensor of those
    # By pipeline rank.
    lasting: Array | float = 0.0  # through the whole step
    pools: Array | float = 0.0  # reserved on other streams than the computation's
    update_copies: Array | float = 0.0  # of the gradients, for the update
    update_blocks: tuple[Array, ...] = ()  # those of them that are each one flat tensor
    gradients_apart: bool = False  # their shards are on the stream that reduces them


def buffers_of(local: LocalProgram, layout: Layout, groups: Array, micro_batches: int) -> Buffers:
    """`groups` has a row for each pipeline rank, which counts its parameter groups."""
    if not local.gpu:
        return _gloo(local, layout) if layout.zero else Buffers()
    if local.framework.zero_engine == "deepspeed":
        return _deepspeed(local, layout, groups, micro_batches)
    if local.framework.zero_engine == "fsdp":
        return _fsdp(local, layout, groups, micro_batches)
    return Buffers()  # a plain engine's are `GroupBytes.gathered`


def by_segment(local: LocalProgram, by_group: Iterable[float], once: bool = False) -> Array:
    """By owner, the sum over a segment's parameter groups.

    With `once`, tied weights count only at their last reader.
    """
    owners, sums = local.program.owners, np.zeros(len(local.program.owners))
    for group, size in zip(local.parameters.groups, by_group, strict=True):
        segment, first_segment, _ = group.place
        sums[[owners.segment(segment, mode) for mode in MODES]] += size
        if once and first_segment != segment:
            sums[[owners.segment(first_segment, mode) for mode in MODES]] -= size
    return np.maximum(sums, 0)


def _summed(local: LocalProgram, size: Callable[[ParameterGroup], float]) -> Array:
    return by_segment(local, map(size, local.parameters.groups))


def _fsdp(local: LocalProgram, layout: Layout, groups: Array, micro_batches: int) -> Buffers:
    """Beside a layer's backward are its weights, the next layer's, and the last one's gradients."""
    framework, shards = local.framework, layout.zero_group or layout.dp * layout.cp

    def gathered(group: ParameterGroup) -> float:
        is_sharded = zero.is_resharded(framework, layout, group)
        return group.weights * (is_sharded or group.offload == "weights")

    def scattered(group: ParameterGroup) -> float:
        is_sharded = zero.shards(framework, layout, group).gradients > 1
        reduced = zero.reduced_bytes(framework, layout, group)
        return reduced * (is_sharded or group.offload == "weights")

    weights, inputs = _summed(local, gathered), _summed(local, scattered)
    is_layer = _summed(local, lambda group: group.place.repeated) > 0
    pools = 2 * weights.max()  # for two all-gathers at a time
    if zero.is_fsdp_pipeline(framework, layout):
        # Its backward frees no weights. Whole gradients are reduced into shards once a step.
        pools = pools + groups @ [group.gradients for group in local.parameters.groups] / shards
        if layout.zero == 3 and layout.vpp == 1:  # but its forward does
            return Buffers(during=weights + (weights * is_layer).max(), left=weights, pools=pools)
        whole = groups @ [gathered(group) for group in local.parameters.groups]
        return Buffers(lasting=zero.active_share(framework, layout) * whole, pools=pools)
    if zero.keeps_gathered(framework, layout):
        weights = 0 * weights
    next_weights, last_input = ((own * is_layer).max() for own in (weights, inputs))
    head = weights * ~is_layer * framework.keeps_head_gathered
    frozen_head = (head * (inputs == 0)).max()  # no gradient's arrival frees it
    unreduced = _summed(local, lambda group: group.trained * bool(scattered(group)))
    # The head's gradient of tied weights waits for the embedding's.
    tied = (unreduced * _summed(local, lambda g: g.place.segment != g.place.first_segment)).max()
    # FSDP1 hooks a frozen layer's input, and so keeps a reentrant checkpoint's copy of it and that
    # copy's gradient.
    is_hooked = framework.checkpoints_around_fsdp1 and layout.zero and layout.recompute == "full"
    is_frozen = _summed(local, lambda group: group.trained < group.weights) > 0
    # DTensor makes the gradient of the whole embedding table, and then takes tp's shard of it.
    table = (layout.tp - 1) * unreduced * _summed(local, lambda group: group.place.segment == 0)
    # An all-gather's output is copied into the weights, and is freed only after the next one's.
    new = _summed(local, lambda g: gathered(g) * (g.place.segment == g.place.first_segment))
    gathering = 2 * (np.minimum(new, weights) + next_weights) * ~is_layer
    return Buffers(
        during=np.where(is_layer, weights + next_weights + last_input + frozen_head + tied, head),
        after=np.maximum(unreduced + inputs + next_weights + tied + table, gathering),
        left=2 * local.activation_bytes.carried * is_frozen * bool(is_hooked),
        largest=inputs,
        # With accumulation, each reduced shard is made before it is added to the step's.
        pools=pools + inputs.max() / shards * (micro_batches > 1),
        gradients_apart=bool(pools),
    )


def _deepspeed(local: LocalProgram, layout: Layout, groups: Array, micro_batches: int) -> Buffers:
    """Gradients are reduced through buckets of a fixed size, and copied to fp32 for the update."""
    train, framework = local.optimizer.train, local.framework
    stage, item = zero_stage(train, layout), torch_dtype(train.dtype).itemsize
    updated = [
        group.trained / zero.shards(framework, layout, group).optimizer_state
        for group in local.parameters.groups
    ]
    shard = groups @ updated * (train.offload == "none")  # of the gradients that this rank applies
    widening = 4 / item if item < 4 and train.optimizer_state != "bf16" else 0
    if stage == 0:
        return Buffers(update_copies=widening * shard)
    flat = np.minimum(shard, _SUB_GROUP * item) if stage == 3 else shard
    blocks, bucket = (flat, widening * flat), _REDUCE_BUCKET * item
    sent = min(bucket, (groups @ [group.trained for group in local.parameters.groups]).max())
    buffers = Buffers(pools=sent, update_copies=sum(blocks), update_blocks=blocks)
    if stage == 3:
        live = min(local.parameters.bytes, zero.REUSE_DISTANCE * item)
        # Gathers of unlike sizes come and go in one pool, which grows to about twice what is live.
        return buffers._replace(during=live, after=live, lasting=bucket, pools=sent + live)
    if layout.pp > 1:  # it reduces after the last backward
        return buffers
    # The buckets are made when the first gradient is. What is in flight is copied once more.
    buckets, accumulates = bucket * (1 if train.overlap == "none" else 2), micro_batches > 1
    is_layer = _summed(local, lambda group: group.place.repeated) > 0
    return buffers._replace(
        during=np.where(is_layer, buckets + sent, buckets * (stage == 1 and accumulates)),
        after=buckets + sent + _summed(local, lambda group: group.trained),
        largest=bucket,
        pools=sent + shard * accumulates,  # each micro-batch's shard is new
        gradients_apart=True,
    )


def _gloo(local: LocalProgram, layout: Layout) -> Buffers:
    """Nothing is prefetched on a CPU, but gloo stages a gather or a scatter in a second buffer."""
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
        gather[own] = np.maximum(gather[own], weights)
        scatter[own] = np.maximum(scatter[own], staged)
    before = sizes.kept + sizes.carried + gather - sizes.peak  # its backward starts
    return Buffers(during=gathered + np.maximum(before, arriving), after=arriving + scatter)
