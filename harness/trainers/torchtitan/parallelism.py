"""A layout as the keys of torchtitan's `parallelism` that 0.2.2 and 0.4 share."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from harness.trainers.launch import Launch

_SCHEDULES = {
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "gpipe": "GPipe",
    "zero_bubble": "InterleavedZeroBubble",
}


def async_tp(launch: Launch) -> bool:
    return launch.train.overlap == "all" and launch.layout.tp > 1


def shared_keys(launch: Launch) -> Iterator[tuple[str, object]]:
    layout = launch.layout
    shards = launch.shard_ranks // layout.cp if layout.zero else 1
    yield "data_parallel_replicate_degree", layout.dp // shards
    yield "data_parallel_shard_degree", shards
    if layout.zero:
        yield "fsdp_reshard_after_forward", "always" if layout.zero == 3 else "never"
    yield "tensor_parallel_degree", layout.tp
    yield "context_parallel_degree", layout.cp
    if launch.graph.experts:
        yield "expert_parallel_degree", layout.ep
    yield "pipeline_parallel_degree", layout.pp
    if layout.pp > 1:
        yield "pipeline_parallel_schedule", _SCHEDULES[layout.schedule]


def stage_modules(launch: Launch, head: str) -> list[list[str]]:
    """Each stage's modules. `layers_per_stage` counts the ends as layers, so it is not exact."""
    edges = pairwise(accumulate(launch.stage_layers, initial=0))
    parts = [[f"layers.{index}" for index in range(*edge)] for edge in edges]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", head]
    return parts


def uses_deepep(launch: Launch) -> bool:
    """Without ep there is nothing to dispatch, and torchtitan refuses DeepEP."""
    return launch.train.dispatcher == "deepep" and launch.layout.ep > 1
