"""A layout as the keys of torchtitan's `parallelism` that 0.2.2 and 0.4 share."""

from itertools import accumulate, pairwise
from math import ceil
from typing import Annotated, Literal

from pydantic import Field

from harness.spec.fields import Devices, Layers
from harness.trainers.config_keys import Config, Key, Unknown, key_error, only_at, same_as
from harness.trainers.launch import Launch

REPLICATE = "parallelism.data_parallel_replicate_degree"
SHARD = "parallelism.data_parallel_shard_degree"
RESHARD = "parallelism.fsdp_reshard_after_forward"
SCHEDULE = "parallelism.pipeline_parallel_schedule"
_LAYERS_PER_STAGE = "parallelism.pipeline_parallel_layers_per_stage"
# The layers that the embedding and the head count for.
_ENDS = [f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last")]
_SCHEDULES = {
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "gpipe": "GPipe",
    "zero_bubble": "InterleavedZeroBubble",
}


def async_tp(launch: Launch) -> bool:
    return launch.train.overlap == "all" and launch.layout.tp > 1


def uses_deepep(launch: Launch) -> bool:
    """Without ep there is nothing to dispatch, and torchtitan refuses DeepEP."""
    return launch.train.dispatcher == "deepep" and launch.layout.ep > 1


def has_pipeline(config: Config) -> bool:
    return bool(config.spec("plan.pp") > 1)


def layers_of(config: Config, needed_by: str) -> int:
    if not config.sizes:
        raise Unknown(f"it follows from {needed_by} and the model's layers")
    return int(config.sizes["layers"])


def _written_shards(launch: Launch) -> int:
    return launch.shard_ranks // launch.layout.cp if launch.layout.zero else 1


def _shards(config: Config) -> int:
    """The ranks of one FSDP group. A degree of -1 takes those that the other degrees leave."""
    if (degree := config[SHARD]) < 1:
        degree, left = divmod(config.dp, config[REPLICATE])
        if left:
            cause = f"{config[REPLICATE]} does not divide the {config.dp} data-parallel ranks"
            raise key_error(config.file, REPLICATE, cause)
    return int(degree * config.spec("plan.cp"))


def _dp(config: Config) -> int | None:
    return config[REPLICATE] * config[SHARD] if config[SHARD] > 0 else None


def _zero(config: Config) -> int:
    is_replicated = config[REPLICATE] > 1
    # On one rank nothing is sharded, and only a config that asks for a stage has one.
    is_alone = config[SHARD] == 1 and config.values.get(RESHARD, "default") == "default"
    if (is_replicated or is_alone) and _shards(config) == 1:
        return 0
    reshards = {"always": True, "never": False, "default": not has_pipeline(config)}
    return 3 if reshards[config[RESHARD]] else 2


def _zero_group(config: Config) -> int | None:
    return _shards(config) if config[REPLICATE] > 1 and _shards(config) > 1 else None


def _schedule(config: Config) -> str | None:
    known = {theirs.lower(): ours for ours, theirs in _SCHEDULES.items()}
    return known.get(config[SCHEDULE].lower()) if has_pipeline(config) else None


DEGREES = (
    Key(
        REPLICATE,
        Devices,
        1,
        lambda launch: launch.layout.dp // _written_shards(launch),
        {"plan.dp": _dp, "plan.zero_group": _zero_group},
    ),
    Key(SHARD, Devices | Literal[-1], -1, _written_shards),
    Key(
        RESHARD,
        Literal["default", "always", "never"],
        "default",
        lambda launch: {3: "always", 2: "never"}.get(launch.layout.zero),
        {"plan.zero": _zero},
    ),
    Key(
        "parallelism.tensor_parallel_degree",
        Devices,
        1,
        lambda launch: launch.layout.tp,
        {
            "plan.tp": lambda config: config["parallelism.tensor_parallel_degree"],
            "plan.sp": lambda config: config.spec("plan.tp") > 1,
        },
    ),
    same_as("parallelism.context_parallel_degree", "plan.cp", Devices, 1),
    same_as(
        "parallelism.expert_parallel_degree",
        "plan.ep",
        Devices,
        1,
        when=lambda launch: launch.graph.experts,
    ),
    same_as("parallelism.pipeline_parallel_degree", "plan.pp", Devices, 1),
    Key(
        SCHEDULE,
        str,
        "1F1B",
        lambda launch: _SCHEDULES[launch.layout.schedule] if launch.layout.pp > 1 else None,
        {"plan.schedule": _schedule},
        lambda config: _schedule(config) or not has_pipeline(config),
    ),
    only_at("parallelism.pipeline_parallel_schedule_csv", ""),
)


def stage_keys(name: str, head: str) -> tuple[Key, ...]:
    """The keys that cut a pipeline. `name` lists each stage's modules, and `head` is the last."""

    def modules(launch: Launch) -> list[list[str]] | None:
        """`layers_per_stage` counts the ends as layers, so it is not exact."""
        if launch.layout.pp == 1:
            return None
        edges = pairwise(accumulate(launch.stage_layers, initial=0))
        parts = [[f"layers.{index}" for index in range(*edge)] for edge in edges]
        parts[0].insert(0, "tok_embeddings")
        parts[-1] += ["norm", head]
        return parts

    def vpp(config: Config) -> int | None:
        if not has_pipeline(config):
            return None
        pp, source = config.spec("plan.pp"), name if config[name] else _LAYERS_PER_STAGE
        if config[name]:
            stages = len(config[name])
        elif config[source]:
            weight = layers_of(config, source) + sum(config[end] for end in _ENDS)
            stages = ceil(weight / config[source])
        else:
            return 1 if config[SCHEDULE].lower() in ("1f1b", "gpipe") else 2
        if stages % pp:
            raise key_error(config.file, source, f"its {stages} stages are no multiple of pp, {pp}")
        return int(stages // pp)

    def stage_layers(config: Config) -> list[int] | None:
        if not has_pipeline(config):
            return None
        if config[name]:
            return [sum(part.startswith("layers.") for part in stage) for stage in config[name]]
        if not config.sizes:
            return None
        stages = config.spec("plan.pp") * config.spec("plan.vpp")
        return default_stages(config.sizes["layers"], stages, *(config[end] for end in _ENDS))

    reads = {"plan.vpp": vpp, "plan.stage_layers": stage_layers}
    return (
        Key(name, list[list[str]], None, modules, reads),
        Key(_LAYERS_PER_STAGE, Layers),
        *(Key(end, Annotated[int, Field(ge=0)], 1) for end in _ENDS),
    )


def default_stages(layers: int, stages: int, first: int = 1, last: int = 1) -> list[int] | None:
    """torchtitan's own cut, in which the two ends count for so many layers. None if it has none."""
    share, extra = divmod(layers + first + last, stages)
    if share < max(first, last, 1):
        return None
    counts = [share + (stage < extra) for stage in range(stages)]
    counts[0] -= first
    counts[-1] -= last
    return counts
