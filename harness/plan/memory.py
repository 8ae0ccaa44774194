"""A stage's peak memory, in parts."""

from typing import NamedTuple

from harness.plan.layout import Layout
from harness.plan.program import Program
from harness.plan.stages import Stage

ALLOCATOR_SLACK = 0.04  # assumed: what a caching allocator reserves beyond what is in use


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
        return sum(self)


def stage_memory(program: Program, layout: Layout, stage: Stage, index: int) -> Memory:
    def shared(size: int, from_stage: int) -> float:
        return size / layout.dp if layout.zero >= from_stage else size

    kept = peak = 0
    for count, each in zip(stage.repeats, program.activations(layout.recompute), strict=True):
        if count:
            peak = max(peak, kept + (count - 1) * each.kept_bytes + each.peak_bytes)
            kept += count * each.kept_bytes
    # Under 1F1B, a stage starts one micro-batch for itself and each stage after it.
    in_flight = min(layout.pp - index, layout.micro_batches(program.graph))
    # ZeRO-2 holds one unit's whole gradient; ZeRO-3 also its weights and the prefetched next.
    whole_units = {2: 1, 3: 3}.get(layout.zero, 0) if layout.dp > 1 else 0
    parts = (
        shared(stage.weight_bytes, 3),
        shared(stage.gradient_bytes, 2),
        shared(stage.state_bytes, 1),
        in_flight * stage.input_bytes,
        in_flight * kept,
        max(peak - kept, 0),
        whole_units * max(stage.unit_bytes),
    )
    return Memory(*parts, allocator=ALLOCATOR_SLACK * sum(parts))
