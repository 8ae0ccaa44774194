"""The time of a forward pass, a backward pass and the end of a step: what overlaps, what waits.

This is the only statement of that model. A step evaluates it for each pipeline chunk, and the
search's lower bounds for a part of the work of many layouts at once. docs/planner.md has it too.
"""

from math import prod
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.layout.stages import Array
from harness.program.work import Lane, Phase
from harness.simulate.constants import Constants
from harness.simulate.estimate import Estimates

_OFFLOAD_HIDDEN = 0.9  # assumed: the first copy and the last have nothing beside them
DispatchHides = Literal["behind_micro_batch", "behind_shared_experts", ""]


class LaneTimes(NamedTuple):
    """Microseconds in each `Lane`. Each array's first dimension is the `Phase`."""

    matmul: Array
    attention: Array
    other: Array
    optimizer: Array
    blocking: Array
    behind_matmul: Array
    dispatch: Array
    behind_attention: Array
    data: Array
    pipeline: Array
    offload: Array


class Load(NamedTuple):
    """The sums over some work that the model needs, by phase."""

    lanes: LaneTimes
    weight_gradient_us: Array  # the part of the matmuls that a schedule may put off
    shared_experts_us: Array  # the part of the ops that their own layer's dispatch may hide behind
    host_us: Array  # for ops and their collectives
    readbacks: Array
    ranks: Array  # of those collectives
    send_hops: Array  # between nodes
    data_units: Array  # layers and other groups of weights that have data-parallel communication

    @classmethod
    def of(cls, sums: Array) -> "Load":
        """From `sums_by_owner`, multiplied by each chunk's counts of the owners."""
        return cls(LaneTimes(*sums[: len(Lane)]), *sums[len(Lane) :])


class Running(NamedTuple):
    """How a step runs its work. Each may be an array, with an entry for each layout."""

    micro_batches: Array | int
    ranks_in_step: Array | int  # dp × tp × cp, which wait for each other
    defers_weight_gradients: NDArray[np.bool_] | bool = False
    overlaps_data: NDArray[np.bool_] | bool = False
    hiding_passes: Array | int = 1  # how many passes once-a-step DP communication can overlap
    per_op: bool = False
    dispatch_hides: DispatchHides = ""


class PassTimes(NamedTuple):
    """In microseconds. The first three are by chunk, and for one micro-batch."""

    forward: Array
    backward: Array
    weight_gradient: Array  # what a zero-bubble schedule takes out of backward
    finish: Array  # by rank: what follows the last backward, once a step
    exposed: LaneTimes  # what is left of each lane after overlap


def sums_by_owner(estimates: Estimates, owners: int, constants: Constants) -> Array:
    """By field of `Load`, phase and owner. Layouts, if it has several, come before the owners."""
    time_us, lane = estimates.training_us(constants), estimates.lane
    in_ops = (lane != Lane.OPTIMIZER) & (lane < Lane.DATA)
    terms = np.array(
        [
            time_us,  # which goes to the field of its lane
            time_us * estimates.weight_gradient_share,
            time_us * estimates.hides_dispatch * (lane <= Lane.OTHER),
            estimates.host_us(constants) * in_ops,
            np.broadcast_to(estimates.host[:, -1], time_us.shape),
            estimates.ranks * in_ops,
            estimates.hops * (lane == Lane.PIPELINE),
            estimates.launches * (lane == Lane.DATA),
        ]
    )
    layouts, fields = prod(time_us.shape[:-1]), len(Lane) + len(terms) - 1
    field = np.vstack([lane, *np.arange(len(Lane), fields)[:, None] + 0 * lane])[:, None]
    slots = (
        (field * len(Phase) + estimates.phase) * layouts + np.arange(layouts)[:, None]
    ) * owners
    sums = np.bincount(
        (slots + estimates.owner).ravel(), terms.ravel(), fields * len(Phase) * layouts * owners
    )
    by_owner = sums.astype(float, copy=False).reshape(
        fields, len(Phase), *time_us.shape[:-1], owners
    )
    by_owner[-1] = by_owner[-1] > 0
    return by_owner


def pass_times(load: Load, running: Running, constants: Constants) -> PassTimes:
    """The passes' times under a load, whose last two dimensions are a rank's chunk and the rank."""
    lanes, count = load.lanes, running.micro_batches

    # Tensor-parallel collectives and a ring's hide behind the ops of their own phase, and slow
    # those down. So what sp gathers again counts whole, unless matmuls are recomputed too.
    gain = max(1 - constants["tensor_overlap_cost"], 0)
    tensor = lanes.behind_matmul - gain * np.minimum(lanes.behind_matmul, lanes.matmul)
    ring = lanes.behind_attention - gain * np.minimum(lanes.behind_attention, lanes.attention)
    busy = lanes.matmul + lanes.attention + lanes.other + lanes.blocking + tensor + ring
    dispatch = lanes.dispatch * (1 - _hidden_dispatch(load, busy, running, constants))
    # After reading the experts' token counts, the host has nothing queued for the device.
    device = _by_pass(busy + dispatch + load.readbacks * constants["readback_us"])

    # The ops take as long as the device or the host needs, whichever is slower.
    stall_us = constants["stall_us"] * (load.send_hops[Phase.FORWARD] > 0)
    host = _by_pass(load.host_us + load.ranks * stall_us)
    ops = np.maximum(device, _smooth_max(device, constants["pace"] * host) * (host > 0))

    data = lanes.data
    if np.any(running.overlaps_data):
        data = data * (1 - _hidden_share(load, ops, running, constants))
    # The first micro-batch's gradients have nothing to be added to.
    accumulation = lanes.optimizer[Phase.BACKWARD] * (1 - 1 / count)
    beside = np.zeros((len(Phase), *np.broadcast_shapes(ops.shape[1:], lanes.offload.shape[1:])))
    beside[: Phase.RECOMPUTE] = ops
    offload = lanes.offload - _OFFLOAD_HIDDEN * np.minimum(lanes.offload, beside)
    forward, backward = ops + _by_pass(data) + _by_pass(lanes.pipeline) + _by_pass(offload)
    once = sum(
        lane[Phase.STEP_START :].sum(0)
        for lane in (data, lanes.optimizer, lanes.pipeline, lanes.blocking)
    )

    # Ranks that work in step go at the pace of the slowest, which falls with their number.
    slowest = 1 + constants["stragglers"] * np.log2(running.ranks_in_step)
    deferred = load.weight_gradient_us[Phase.BACKWARD] * running.defers_weight_gradients
    return PassTimes(
        slowest * forward,
        slowest * (backward + accumulation - deferred),
        slowest * deferred,
        finish=np.sum(once, -2) + constants["pace"] * constants["step_us"],
        exposed=lanes._replace(
            behind_matmul=tensor,
            dispatch=dispatch,
            behind_attention=ring,
            data=data,
            offload=offload,
        ),
    )


def _hidden_dispatch(load: Load, busy: Array, running: Running, constants: Constants) -> Array:
    """What is hidden of dispatch. One micro-batch's forward may run beside another's backward."""
    moved, gain = load.lanes.dispatch, max(1 - constants["dispatch_overlap_cost"], 0)
    if running.dispatch_hides == "behind_micro_batch":
        moved, window = moved[: Phase.STEP_START].sum(0), busy[: Phase.STEP_START].sum(0)
        paired = 1 - 1 / np.asarray(running.micro_batches)
    else:
        window, paired = load.shared_experts_us, np.asarray(bool(running.dispatch_hides))
    hidden: Array = gain * paired * np.minimum(1, window / np.maximum(moved, 1e-9))
    return hidden


def _hidden_share(load: Load, ops: Array, running: Running, constants: Constants) -> Array:
    """What a rank's passes hide of its weights' communication.

    One unit has no compute to hide behind: the first to be gathered, or the last to be reduced.
    """
    (forward, backward), passes = ops.sum(-2, keepdims=True), running.hiding_passes
    windows = np.broadcast_arrays(forward, backward, backward, forward * passes, backward * passes)
    moved = load.lanes.data.sum(-2, keepdims=True)
    units = load.data_units.sum(-2, keepdims=True)
    if running.per_op:  # a unit whose weights need no gathering is compute to hide behind too
        units = units.max(0)
    gain = max(1 - constants["overlap_cost"], 0) * running.overlaps_data
    covered = np.minimum(1, np.array(windows) / np.maximum(moved, 1e-9))
    hidden: Array = gain * (1 - 1 / np.maximum(units, 1)) * covered
    return hidden


def _by_pass(by_phase: Array) -> Array:
    """Forward, and backward with what it recomputes."""
    return np.array([by_phase[Phase.FORWARD], by_phase[Phase.BACKWARD] + by_phase[Phase.RECOMPUTE]])


def _smooth_max(first: Array, second: Array) -> Array:
    """The 8-norm, in squares and roots, which are far quicker than powers."""
    eighths = np.square(np.square(np.square([first, second]))).sum(0)
    return np.sqrt(np.sqrt(np.sqrt(eighths)))
