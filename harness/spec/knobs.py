"""The knobs of a layout, each declared once.

The keys of `[plan]`, `--why`, a runs table's columns, a plan's JSON and the planner's cache keys
all follow from these fields. `layout/space.py` says which values are searched, and
`layout/rules.py` which are legal.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from operator import attrgetter
from typing import Annotated, Any

from pydantic import Field

from harness.spec.fields import Devices, Layers, OneOrMore, Size
from harness.spec.framework import Module, Recompute, Schedule


class Affects(Flag):
    """What has to be worked out again when a knob changes."""

    SHARDING = auto()  # the rank program: which shard of each op and weight a rank has
    SAVED = auto()  # which of that program's tensors selective recompute drops
    MICRO_BATCH = auto()  # the sizes of that program's work
    GROUPS = auto()  # which ranks communicate
    ZERO = auto()  # what the replicas of a weight share out
    STAGES = auto()  # which layers a pipeline stage holds and recomputes
    SCHEDULE = auto()  # the order in which it runs them


def _knob(
    default: Any, pin: Any, affects: Affects, meaning: str, example: str = "", **options: Any
) -> Any:
    """`pin` is the type of its key under [plan], and `example` what `harness init` shows."""
    about = {"pin": pin, "affects": affects, "meaning": meaning, "example": example}
    return field(default=default, metadata=about, **options)


_DEGREE, _LAYERS = OneOrMore[Devices], OneOrMore[Layers]
_SHARDS_RANKS = Affects.SHARDING | Affects.GROUPS


@dataclass(frozen=True)
class Knobs:
    """The order of the fields is released, so a new knob is keyword-only."""

    dp: int = _knob(
        1, _DEGREE, Affects.GROUPS, "data parallelism; dp x tp x pp x cp is the number of devices"
    )
    tp: int = _knob(1, _DEGREE, _SHARDS_RANKS, "tensor parallelism", "[1, 2]")
    pp: int = _knob(1, _DEGREE, Affects.GROUPS | Affects.STAGES, "pipeline stages", "1")
    zero: int = _knob(
        0,
        OneOrMore[Annotated[int, Field(ge=0, le=3)]],
        Affects.ZERO,
        "the ZeRO stage, 0 to 3",
        "[1, 3]",
    )
    sp: bool = _knob(False, OneOrMore[bool], Affects.SHARDING, "sequence parallelism beside tp")
    recompute: str = _knob(
        "none", OneOrMore[Recompute], Affects.STAGES, "of activations in backward", '"none"'
    )
    micro_batch: int = _knob(
        1, OneOrMore[Size], Affects.MICRO_BATCH, "sequences in a micro-batch", "1"
    )
    schedule: str = _knob("1f1b", OneOrMore[Schedule], Affects.SCHEDULE, "the pipeline's schedule")
    vpp: int = _knob(1, _LAYERS, Affects.STAGES, "chunks on each pipeline rank")
    cp: int = _knob(1, _DEGREE, _SHARDS_RANKS, "context parallelism", "1")
    ep: int = _knob(1, _DEGREE, Affects.SHARDING, "expert parallelism; it divides dp x tp x cp")
    zero_group: int | None = _knob(
        None, _DEGREE, Affects.ZERO, "the ranks that one set of ZeRO shards spans; default: dp x cp"
    )
    recompute_layers: int | None = _knob(
        None, _LAYERS, Affects.STAGES, "how many of a stage's layers are recomputed"
    )
    stage_layers: tuple[int, ...] | None = _knob(
        None, list[Annotated[int, Field(ge=0)]], Affects.STAGES, "the layers of each pipeline stage"
    )
    etp: int | None = _knob(
        None,
        _DEGREE,
        Affects.SHARDING,
        "tensor parallelism within an expert; it divides tp",
        kw_only=True,
    )
    recompute_modules: tuple[str, ...] | None = _knob(
        None,
        OneOrMore[Module],
        Affects.SAVED,
        "all that selective recompute reruns; default: the cheapest that fit",
        '["core_attn", "layernorm"]',
        kw_only=True,
    )


KNOBS = {knob.name: knob for knob in fields(Knobs)}


def knobs_affecting(affected: Affects) -> list[str]:
    return [name for name, knob in KNOBS.items() if knob.metadata["affects"] & affected]


def cache_key(affected: Affects, *others: str) -> Callable[[Any], tuple[Any, ...]]:
    """Gives a layout's values of the knobs that affect this, and of these other attributes."""
    return attrgetter(*knobs_affecting(affected), *others)
