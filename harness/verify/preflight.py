"""Whether this machine has the memory and the time for a trial, and for its unsharded check."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from harness.errors import InputError, NoFitError
from harness.graph.graph import Graph
from harness.shard.sharded import Sharded
from harness.simulate.memory import Memory
from harness.simulate.plan import Plan
from harness.spec.schema import Spec, TrainSpec

GIB = 2**30
UNTIMED_STEPS = 3  # the check, the warm-up and the count of memory


class Limits(NamedTuple):
    """The memory and the time that a verification may use."""

    free_bytes: float  # for each rank
    limit_s: float  # for each plan


class ReferenceCheck(NamedTuple):
    """How the unsharded model is run to check a plan, or why it is not."""

    sliced: Sharded | None = None  # how the unsharded model takes the batch, if not at once
    refusal: str | None = None


def require_resident(spec: Spec) -> None:
    """Refuse the settings that only a real trainer runs."""
    train = spec.train
    if train.fused_optimizer is False and "fused_optimizer" in train.model_fields_set:
        cause, remedy = "verify runs the fused AdamW.", "Remove it, or use `harness verify --dry`."
        raise spec.error(("train", "fused_optimizer"), cause, remedy)
    for key in ("fp8_recipe", "dispatcher", "ep_overlap", "cuda_graphs"):
        if getattr(train, key) != (usual := getattr(TrainSpec(), key)):
            cause = f"verify runs only {key} = {json.dumps(usual)}."
            raise spec.error(("train", key), cause, "Remove it, or use `harness verify --dry`.")
    if train.offload == "weights" or train.offload_layers:
        key = "offload_layers" if train.offload_layers else "offload"
        cause = "verify keeps weights and activations on the device."
        raise spec.error(("train", key), cause, "Remove it, or use `harness verify --dry`.")


def require_memory(plan: Plan, memory: Memory, limits: Limits) -> None:
    if memory.total > limits.free_bytes:
        raise NoFitError(
            f"a rank's share of {plan.layout} needs {memory.total / GIB:,.1f} GiB, and "
            f"{limits.free_bytes / GIB:,.1f} GiB are free for it here.\n"
            "  Verify it on a larger device, or with fewer layers (--set model.layers=2)."
        )


def require_time(plan: Plan, step_s: float, steps: int, limits: Limits) -> None:
    if (total_s := step_s * (steps + UNTIMED_STEPS)) > limits.limit_s:
        raise InputError(
            f"{steps + UNTIMED_STEPS} steps of {plan.layout} would take about {total_s:,.0f} s "
            f"here, over the limit of {limits.limit_s:,.0f} s.\n"
            "  Raise --time-limit, or lower --steps, train.global_batch or model.layers."
        )


def reference_check(
    plan: Plan, whole: Graph, in_slices: Callable[[int], Sharded], devices: int, limits: Limits
) -> ReferenceCheck:
    """Find the fewest slices of the batch in which the unsharded model fits.

    Every rank runs that model beside its own share of the plan.
    """
    if (whole_s := plan.step_s * devices) > limits.limit_s:
        return ReferenceCheck(refusal=f"the unsharded step would take about {whole_s:,.0f} s")
    weights = sum(tensor.type.nbytes * tensor.count for tensor in whole.inputs)
    activations = sum(
        node.count * (node.instance.new_bytes + node.instance.buffer_bytes(False))
        for node in whole.nodes
    )
    needed = 0.0
    for count in _slice_counts(plan, whole):
        # Weights and two sets of gradients; forward's activations, and half as much for backward.
        if (
            needed := plan.memory.total + 3 * weights + 1.5 * activations / count
        ) <= limits.free_bytes:
            return ReferenceCheck(in_slices(count) if count > 1 else None)
    return ReferenceCheck(
        refusal=f"with the unsharded model, a rank would need {needed / GIB:,.1f} GiB"
    )


def _slice_counts(plan: Plan, whole: Graph) -> Iterator[int]:
    """The numbers of slices that leave the model's result unchanged, fewest first.

    Batch norm's statistics are those of one micro-batch on all ranks, so a slice must be just that.
    """
    count = plan.layout.micro_batches(whole)
    calls = (node.instance.call for node in whole.nodes)
    if any(call.op.category == "batchnorm" and call.get("training") for call in calls):
        yield count
    elif plan.program.graph.placed or plan.program.program.couples_samples:
        yield from (1, count)
    else:
        yield from (1, count, count * plan.layout.dp)
