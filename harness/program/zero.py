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
from harness.spec.schema import TrainSpec

Bytes = TypeVar("Bytes", float, Array)
WEIGHTS = "weights"  # the axis of a collective among a weight's replicas
REUSE_DISTANCE = 1e9  # DeepSpeed's ZeRO-3 keeps what it needs again within so many parameters
_ACTIVE_CHUNKS = 3  # torch's schedules keep a rank's next so many chunks gathered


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
    return ZeroShards(
        weights=parts if layout.zero == 3 or keeps_gathered(framework, layout) else 1,
        gradients=parts if layout.zero >= 2 and not is_fsdp_pipeline(framework, layout) else 1,
        optimizer_state=parts if layout.zero >= 1 else 1,
    )


def is_resharded(framework: Framework, layout: Layout, group: ParameterGroup) -> bool:
    """Whether whole weights exist only while they are needed.

    Autocast does not work with tp or pp, so on one replica FSDP casts each layer's weights instead.
    """
    only_casts = framework.autocasts and layout.dp * layout.cp == 1 < layout.tp * layout.pp
    return shards(framework, layout, group).weights > 1 or only_casts


def keeps_gathered(framework: Framework, layout: Layout) -> bool:
    """Whether sharded weights stay whole from a micro-batch's forward until its backward."""
    return layout.zero == 2 and framework.zero2_gathers


def is_fsdp_pipeline(framework: Framework, layout: Layout) -> bool:
    """Whether a backward leaves the weights gathered, and the gradients whole."""
    return layout.pp > 1 and framework.pp_keeps_gradients


def active_share(framework: Framework, layout: Layout) -> float:
    """The share of a rank's chunks that such a pipeline has gathered at one time."""
    return min(_ACTIVE_CHUNKS / layout.vpp, 1) if is_fsdp_pipeline(framework, layout) else 1


def offloads_gradients(framework: Framework, layout: Layout, group: ParameterGroup) -> bool:
    """Whether each layer's gradients go to the host as backward makes them."""
    is_stage_2 = layout.zero >= 2 or layout.dp * layout.cp == layout.pp == 1
    with_optimizer = group.offload == "optimizer" and framework.offloads_gradients and is_stage_2
    return group.offload == "weights" or with_optimizer


def autocasts(framework: Framework, layout: Layout, train: TrainSpec) -> bool:
    """Whether the weights are in fp32, and are cast for each micro-batch's matmuls."""
    is_plain = layout.zero == 0 and layout.tp * layout.cp * layout.pp == 1
    has_master = train.optimizer_state != "bf16" and train.dtype != "fp32"
    return framework.autocasts and is_plain and has_master


def reduced_bytes(framework: Framework, layout: Layout, group: ParameterGroup) -> int:
    """Of a group's gradients as they are summed."""
    if framework.ulysses and layout.cp > 1:  # DeepSpeed then sums them in fp32
        return max(group.gradients, 2 * group.mastered)
    reduced = group.trained if framework.reduces_in_16_bits else group.gradients
    return (framework.gathers_from_master and _ddp_bytes(framework, layout, group)) or reduced


def _ddp_bytes(framework: Framework, layout: Layout, group: ParameterGroup) -> int:
    """Of torch's DDP's buckets, which have the dtype of the parameters that it is given."""
    if not framework.buckets_gradients or layout.zero or layout.dp * layout.cp == 1:
        return 0
    return group.gradients if framework.gathers_from_master else group.trained


def group_bytes(
    framework: Framework, layout: Layout, train: TrainSpec, group: ParameterGroup, gpu: bool
) -> GroupBytes[float]:
    parts, whole = shards(framework, layout, group), group.weights
    streams_weights = group.offload == "weights"
    streams_gradients = offloads_gradients(framework, layout, group)
    has_copy = group.offload == "optimizer"  # the master is out of reach
    is_gathered = is_resharded(framework, layout, group) and framework.gathers_from_master
    is_gathered &= not has_copy
    if is_gathered or autocasts(framework, layout, train):
        whole -= group.mastered
    weights, gradients = whole / parts.weights, group.gradients / parts.gradients
    state = group.optimizer_state / parts.optimizer_state
    host = weights * streams_weights + gradients * streams_gradients
    host += state * (group.offload != "none")
    if layout.pp > 1 and framework.pp_accumulates_in_fp32:
        gradients += 4 * group.bf16_elements
    # One layer's whole gradient; its gathered weights, and the prefetched next layer's.
    gathered = group.gradients * (parts.gradients > 1 or streams_gradients)
    if not keeps_gathered(framework, layout):
        gathered += 2 * group.weights * (parts.weights > 1 or streams_weights)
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
        update_copies=group.update_copies / parts.optimizer_state,
        host=host,
        gathered=gathered if gpu and framework.zero_engine == "plain" else 0,
        placeholders=group.distinct_matrices if has_placeholders else 0,
        update_scratch=group.update_scratch,
    )


def parameter_work(framework: Framework, layout: Layout, parameters: Parameters) -> Iterator[Work]:
    """Gathering the weights, and summing, accumulating and applying their gradients."""
    owners = parameters.owners
    for index, group in enumerate(parameters.groups):
        owner, parts = owners.group(index), shards(framework, layout, group)
        segment, first_segment, repeated = group.place
        is_shared = not repeated and (segment != first_segment or owners.order.blocks[segment])
        regathered = _regathered_share(framework, layout, parameters, group)
        between = parameters.bytes - group.weights  # the weights between two uses of shared ones
        for name, phase, message in _collectives(framework, layout, group, parts, regathered):
            per_use = is_shared and phase < Phase.STEP_START
            per_use = per_use and _is_per_use(framework, message, between)
            runs_with = owners.segment(segment) if per_use else owner
            yield Work(name, "other", phase, Lane.DATA, message, runs_with)
            is_regather = (phase, message.kind) == (Phase.BACKWARD, "all_gather")
            is_frozen = repeated and group.trained < group.weights
            if is_regather and is_frozen and framework.zero_engine == "deepspeed":
                # It releases a frozen weight between a layer's recompute and its backward.
                recomputed = owners.segment(segment, "full")
                yield Work(name, "other", phase, Lane.DATA, message, recomputed)
        for name, phase, size in _host_traffic(framework, layout, group, parts):
            yield Work(name, "other", phase, Lane.OFFLOAD, Launches(*host_copies(size)), owner)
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


def _is_per_use(framework: Framework, message: Message, bytes_between: float) -> bool:
    """Whether it runs for each layer that reads shared weights, and not once for them all."""
    if framework.zero_engine == "deepspeed":
        return message.kind == "all_gather" and bytes_between > 2 * REUSE_DISTANCE
    return framework.zero_engine == "plain"


def _regathered_share(
    framework: Framework, layout: Layout, parameters: Parameters, group: ParameterGroup
) -> float:
    """How much of a group's sharded weights is gathered again for backward."""
    if not group.has_backward or keeps_gathered(framework, layout):
        return 0
    if framework.zero_engine == "deepspeed":
        return max(1 - 2 * REUSE_DISTANCE / parameters.bytes, 0)
    places = [other.place for other in parameters.groups]
    last_layer = max((place.segment for place in places if place.repeated), default=-1)
    heads = {place.first_segment for place in places if place.segment > last_layer}
    is_head = group.place.first_segment in heads
    return not (is_head and framework.keeps_head_gathered and layout.pp == 1)


def _gathered_shares(framework: Framework, layout: Layout, regathered: float) -> dict[Phase, float]:
    """How much of a group's sharded weights is gathered in each phase."""
    if not is_fsdp_pipeline(framework, layout):
        return {Phase.FORWARD: 1, Phase.BACKWARD: regathered}
    # A chunk that is not kept is gathered again for each round of pp forwards or backwards.
    active = active_share(framework, layout)
    again = (1 - active) / layout.pp
    return {Phase.STEP_START: active, Phase.FORWARD: again, Phase.BACKWARD: regathered or again}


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
    framework: Framework,
    layout: Layout,
    group: ParameterGroup,
    parts: ZeroShards,
    regathered: float,
) -> Iterator[tuple[str, Phase, Message]]:
    everyone, count = replicas(layout, group), parts.optimizer_state
    sharing = Group(count, everyone.stride)
    reduced = reduced_bytes(framework, layout, group)
    if parts.weights > 1:
        for phase, share in _gathered_shares(framework, layout, regathered).items():
            if share:
                gather = Message(
                    "all_gather", WEIGHTS, sharing, share * (group.weights - group.spared)
                )
                yield "gather weights", phase, gather
    elif count > 1 and group.trained:
        updated = group.trained - group.spared * (group.trained == group.weights)
        yield "gather weights", Phase.STEP_START, Message("all_gather", WEIGHTS, sharing, updated)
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
