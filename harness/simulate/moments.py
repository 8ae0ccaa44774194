"""What a pipeline's ranks hold at the moments of a step at which they may be fullest."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from harness.layout.layout import Layout
from harness.layout.stages import Array
from harness.program import zero
from harness.program.program import LocalProgram
from harness.simulate.schedule import in_flight, progress


class Moments(NamedTuple):
    """By rank and moment."""

    held: Array  # micro-batches, by chunk of that rank
    buffers: Array  # bytes, beyond those of the ZeRO engine
    absent_gradients: Array  # bytes of the step's that are not yet made, or are reduced already


def moments_of(
    local: LocalProgram, layout: Layout, micro_batches: int, groups: Array, gradients: Array
) -> Moments:
    """`groups` counts each chunk's parameter groups, and `gradients` has each group's bytes."""
    framework, carry = local.framework, local.program.carry
    if layout.pp == 1 or not (framework.runs_in_rounds and carry):
        held = in_flight(layout.schedule, layout.pp, layout.vpp, micro_batches)
        return Moments(held, np.zeros(held.shape[:2]), np.zeros(held.shape[:2]))

    def of_chunks(chosen: Array, by_group: Iterable[float]) -> Array:
        by_chunk = (groups @ list(by_group)).reshape(layout.vpp, layout.pp).T
        return (chosen * by_chunk[:, None]).sum(-1)

    # torch.distributed.pipelining gives each micro-batch its own buffers to receive in, for good.
    # All its schedules but 1F1B also hold what they have sent until the step ends.
    held, finished = progress(layout, micro_batches)
    neighbours = np.full((layout.pp, 1, layout.vpp), 2.0)
    neighbours[0, :, 0] = neighbours[-1, :, -1] = 1
    messages = neighbours * (micro_batches + finished * (layout.schedule != "1f1b"))
    buffers = messages.sum(-1) * local.sizes.tensor(carry).nbytes

    parameters = local.parameters.groups
    absent = of_chunks(finished == 0, gradients) * framework.frees_gradients
    if zero.is_fsdp_pipeline(framework, layout) and framework.zero_engine == "fsdp":
        # After a chunk's last backward, its gradients and its weights are sharded again.
        is_done, active = finished == micro_batches, zero.active_share(framework, layout)
        shards = np.array([zero.shards(framework, layout, g).optimizer_state for g in parameters])
        absent += of_chunks(is_done, gradients * (1 - 1 / shards))
        gathered = (g.weights * zero.is_resharded(framework, layout, g) for g in parameters)
        buffers -= active * of_chunks(is_done, gathered)
    return Moments(held, buffers, absent)
