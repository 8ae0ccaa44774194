"""ZeRO: what the replicas of a weight share out, the memory that is left, and the work it takes."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from harness.costs.roofline import Group
from harness.layout.layout import Layout
from harness.layout.stages import Array
from harness.program.optimizer import host_copies
from harness.program.parameters import ParameterGroup, Parameters
from harness.program.work import Lane, Launches, Message, Phase, Work
from harness.spec.framework import Framework

Bytes = TypeVar("Bytes", float, Array)
WEIGHTS = "weights"  # the axis of a collective among a weight's replicas


class ZeroShards(NamedTuple):
    """Into how many parts each is divided."""

    weights: int
    gradients: int
    optimizer_state: int


class GroupBytes(NamedTuple, Generic[Bytes]):
    """What one repeat of a parameter group takes on a rank."""

    weights: Bytes
    gradients: Bytes
    optimizer: Bytes
    buckets: Bytes  # DDP's second copy of the gradients
    updated_elsewhere: Bytes  # the weights that other ranks update under ZeRO-1
    kept_gathered: Bytes  # from forward until backward
    update_copies: Bytes
    host: Bytes  # what is offloaded
    # A rank needs these three for only one group at a time.
    gathered: Bytes
    placeholders: Bytes
    update_scratch: Bytes


def replicas(layout: Layout, group: ParameterGroup) -> Group:
    """The ranks that hold the same weights, or shards of them."""
    ranks = 1 if group.unreplicated else layout.dp * layout.cp // group.spread
    stride = layout.stride("dp") if layout.cp == 1 else min(map(layout.stride, ("dp", "cp")))
    return Group(ranks, stride * group.spread)


def shards(framework: Framework, layout: Layout, group: ParameterGroup) -> ZeroShards:
    everyone = layout.dp * layout.cp
    parts = 1 if group.unreplicated else max((layout.zero_group or everyone) // group.spread, 1)
    keeps_gradients = layout.pp > 1 and framework.pp_keeps_gradients
    return ZeroShards(
        weights=parts if layout.zero == 3 or _keeps_gathered(framework, layout) else 1,
        gradients=parts if layout.zero >= 2 and not keeps_gradients else 1,
        optimizer_state=parts if layout.zero >= 1 else 1,
    )


def _keeps_gathered(framework: Framework, layout: Layout) -> bool:
    """Whether sharded weights stay whole from a micro-batch's forward until its backward."""
    return layout.zero == 2 and layout.pp == 1 and framework.zero2_gathers


def offloads_gradients(framework: Framework, layout: Layout, group: ParameterGroup) -> bool:
    """Whether each layer's gradients go to the host as backward makes them."""
    is_stage_2 = layout.zero >= 2 or layout.dp * layout.cp == layout.pp == 1
    with_optimizer = group.offload == "optimizer" and framework.offloads_gradients and is_stage_2
    return group.offload == "weights" or with_optimizer


def _ddp_bytes(framework: Framework, layout: Layout, group: ParameterGroup) -> int:
    """Of torch's DDP's buckets, which have the dtype of the parameters that it is given."""
    if not framework.buckets_gradients or layout.zero or layout.dp * layout.cp == 1:
        return 0
    return group.gradients if framework.gathers_from_master else group.trained


def group_bytes(
    framework: Framework, layout: Layout, group: ParameterGroup, gpu: bool
) -> GroupBytes[float]:
    parts, whole = shards(framework, layout, group), group.weights
    streams_weights = group.offload == "weights"
    streams_gradients = offloads_gradients(framework, layout, group)
    has_copy = group.offload == "optimizer"  # the master is out of reach
    if parts.weights > 1 and framework.gathers_from_master and not has_copy:
        whole -= group.mastered
    weights, gradients = whole / parts.weights, group.gradients / parts.gradients
    state = group.optimizer_state / parts.optimizer_state
    host = weights * streams_weights + gradients * streams_gradients
    host += state * (group.offload != "none")
    if layout.pp > 1 and framework.pp_accumulates_in_fp32:
        gradients += 4 * group.bf16_elements
    # One layer's whole gradient; its gathered weights, and the prefetched next layer's.
    gathered = group.gradients * (parts.gradients > 1 or streams_gradients)
    is_kept = parts.weights > 1 and _keeps_gathered(framework, layout)
    gathered += 2 * group.weights * (parts.weights > 1 or streams_weights) * (not is_kept)
    if framework.keeps_head_gathered and parts.weights > 1 and not group.place.repeated:
        gathered = group.weights * (not is_kept)  # beside the logits; its gradient comes later
    # Autograd still wants a gradient of a weight whose matmul has accumulated it. Transformer
    # Engine keeps one to hand it, for each shape.
    has_placeholders = framework.fuses_accumulation and group.place.repeated
    return GroupBytes(
        weights=weights * (not streams_weights),
        gradients=gradients * (not streams_gradients),
        optimizer=state * (group.offload == "none"),
        buckets=_ddp_bytes(framework, layout, group),
        updated_elsewhere=group.trained * (1 - 1 / parts.optimizer_state)
        if layout.zero == 1
        else 0,
        kept_gathered=group.weights * is_kept,
        update_copies=group.update_copies / parts.optimizer_state,
        host=host,
        gathered=gathered if gpu else 0,
        placeholders=group.distinct_matrices if has_placeholders else 0,
        update_scratch=group.update_scratch,
    )


def parameter_work(framework: Framework, layout: Layout, parameters: Parameters) -> Iterator[Work]:
    """Gathering the weights, and summing, accumulating and applying their gradients."""
    owners, heads = parameters.owners, _heads(parameters)
    for index, group in enumerate(parameters.groups):
        owner, parts = owners.group(index), shards(framework, layout, group)
        # Weights that several layers share are gathered, and their gradients scattered, for each.
        segment, first_segment, repeated = group.place
        is_shared = not repeated and (segment != first_segment or owners.order.blocks[segment])
        is_head = framework.keeps_head_gathered and index in heads and layout.pp == 1
        for name, phase, message in _collectives(framework, layout, group, parts):
            is_regather = phase == Phase.BACKWARD and message.kind == "all_gather"
            if is_regather and (is_head or _keeps_gathered(framework, layout)):
                continue
            per_use = is_shared and phase < Phase.STEP_START and not is_head
            if is_head and segment != first_segment:  # a tied weight, which has been counted
                continue
            yield Work(
                name,
                "other",
                phase,
                Lane.DATA,
                message,
                owners.segment(segment) if per_use else owner,
            )
        for name, phase, size in _host_traffic(framework, layout, group, parts):
            yield Work(name, "other", phase, Lane.DATA, Launches(*host_copies(size)), owner)
        for runs, job in group.updates:
            update = Launches(job, runs / parts.optimizer_state)
            yield Work("update", "other", Phase.STEP_END, Lane.OPTIMIZER, update, owner)
        for runs, job in () if framework.fuses_accumulation else group.accumulations:
            adding = Launches(job, runs / parts.gradients)
            yield Work("accumulate", "other", Phase.BACKWARD, Lane.OPTIMIZER, adding, owner)
        if first_segment != segment and group.trained and layout.pp > 1:
            ends = Group(2, layout.stride("pp") * (layout.pp - 1))
            summing = Message("all_reduce", "pp", ends, group.gradients)
            yield Work("sum tied gradients", "other", Phase.STEP_END, Lane.PIPELINE, summing, owner)


def _heads(parameters: Parameters) -> set[int]:
    """The groups of weights that are read after the last layer, and those that are tied to them."""
    places = [group.place for group in parameters.groups]
    last_layer = max((place.segment for place in places if place.repeated), default=-1)
    firsts = {place.first_segment for place in places if place.segment > last_layer}
    return {index for index, place in enumerate(places) if place.first_segment in firsts}


def _host_traffic(
    framework: Framework, layout: Layout, group: ParameterGroup, parts: ZeroShards
) -> Iterator[tuple[str, Phase, float]]:
    """The bytes that cross the host's link in every micro-batch."""
    if group.offload == "weights":
        for phase in (Phase.FORWARD, Phase.BACKWARD)[: 1 + group.has_backward]:
            yield "fetch weights", phase, group.weights / parts.weights
    if group.gradients and offloads_gradients(framework, layout, group):
        yield "offload gradients", Phase.BACKWARD, group.gradients / parts.gradients


def _collectives(
    framework: Framework, layout: Layout, group: ParameterGroup, parts: ZeroShards
) -> Iterator[tuple[str, Phase, Message]]:
    everyone, count = replicas(layout, group), parts.optimizer_state
    sharing = Group(count, everyone.stride)
    reduced = group.trained if framework.reduces_in_16_bits else group.gradients
    if framework.gathers_from_master:
        reduced = _ddp_bytes(framework, layout, group) or reduced
    if parts.weights > 1:
        gather = Message("all_gather", WEIGHTS, sharing, group.weights)
        yield "gather weights", Phase.FORWARD, gather
        if group.has_backward:
            yield "gather weights", Phase.BACKWARD, gather
    elif count > 1 and group.trained:
        yield (
            "gather weights",
            Phase.STEP_START,
            Message("all_gather", WEIGHTS, sharing, group.trained),
        )
    if count > 1 and reduced:
        phase = Phase.BACKWARD if parts.gradients > 1 else Phase.STEP_END
        if framework.all_reduces_gradients and layout.zero < 3:
            yield "sum gradients", phase, Message("all_reduce", WEIGHTS, sharing, reduced)
        else:
            yield "scatter gradients", phase, Message("reduce_scatter", WEIGHTS, sharing, reduced)
    if everyone.ranks > count and reduced:
        copies = Group(everyone.ranks // count, everyone.stride * count)
        yield (
            "sum gradients",
            Phase.STEP_END if framework.defers_all_reduce or layout.pp > 1 else Phase.BACKWARD,
            Message("all_reduce", WEIGHTS, copies, reduced / count),
        )
