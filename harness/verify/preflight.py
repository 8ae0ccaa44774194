"""Whether this machine has the memory and the time for a trial, and for its unsharded check."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from harness.errors import InputError, NoFitError
from harness.graph.graph import Graph
from harness.shard.sharded import Sharded
from harness.simulate.memory import Memory
from harness.simulate.plan import Plan

GIB = 2**30
UNTIMED_STEPS = 3  # the check, the warm-up and the count of memory


class Room(NamedTuple):
    free_bytes: float  # for each rank
    limit_s: float  # for each plan


class Check(NamedTuple):
    sliced: Sharded | None = None  # how the unsharded model takes the batch, if not at once
    refusal: str | None = None


def require_memory(plan: Plan, memory: Memory, room: Room) -> None:
    if memory.total > room.free_bytes:
        raise NoFitError(
            f"a rank's share of {plan.layout} needs {memory.total / GIB:,.1f} GiB, and "
            f"{room.free_bytes / GIB:,.1f} GiB are free for it here.\n"
            "  Verify it on a larger device, or with fewer layers (--set model.layers=2)."
        )


def require_time(plan: Plan, step_s: float, steps: int, room: Room) -> None:
    if (total_s := step_s * (steps + UNTIMED_STEPS)) > room.limit_s:
        raise InputError(
            f"{steps + UNTIMED_STEPS} steps of {plan.layout} would take about {total_s:,.0f} s "
            f"here, over the limit of {room.limit_s:,.0f} s.\n"
            "  Raise --time-limit, or lower --steps, train.global_batch or model.layers."
        )


def check_of(
    plan: Plan, whole: Graph, in_slices: Callable[[int], Sharded], devices: int, room: Room
) -> Check:
    """Every rank runs the unsharded model beside its own share, in the fewest slices that fit."""
    if (whole_s := plan.step_s * devices) > room.limit_s:
        return Check(refusal=f"the unsharded step would take about {whole_s:,.0f} s")
    weights = sum(each.type.nbytes * each.count for each in whole.inputs)
    made = sum(
        n.count * (n.instance.new_bytes + n.instance.buffer_bytes(False)) for n in whole.nodes
    )
    needed = 0.0
    for count in _slices(plan, whole):
        # Weights, two sets of gradients, and all that forward makes with half as much for backward.
        if (needed := plan.memory.total + 3 * weights + 1.5 * made / count) <= room.free_bytes:
            return Check(in_slices(count) if count > 1 else None)
    return Check(refusal=f"with the unsharded model, a rank would need {needed / GIB:,.1f} GiB")


def _slices(plan: Plan, whole: Graph) -> Iterator[int]:
    """Batch norm's statistics are those of one micro-batch on all ranks, so its slices are too."""
    count = plan.layout.micro_batches(whole)
    calls = (node.instance.call for node in whole.nodes)
    if any(call.op.category == "batchnorm" and call.get("training") for call in calls):
        yield count
    elif plan.program.graph.placed or plan.program.program.couples_samples:
        yield from (1, count)
    else:
        yield from (1, count, count * plan.layout.dp)
