"""What one of a run's files says of it. Each trainer's `read.py` makes these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Tables = dict[str, dict[str, Any]]  # a spec's `model`, `train`, `mesh` and `plan`, or some of them


@dataclass(frozen=True)
class Observed:
    """What a run measured of itself, once it had warmed up."""

    step_s: float | None = None
    tokens_per_s_per_device: float | None = None  # where the trainer prints no step time
    peak_gib: float | None = None
    peak_kind: str | None = None  # allocated or reserved
    params: int | None = None  # of the whole model


@dataclass(frozen=True)
class Reading:
    kind: str  # of file, as in "a Megatron launch script"
    # What the file states, and the trainer's defaults for what it could state. A pin is one value.
    tables: Tables = field(default_factory=dict)
    devices: int | None = None  # the job's ranks, where the file has those but not its nodes
    observed: Observed = Observed()
    unmodelled: tuple[str, ...] = ()  # its flags or keys that harness does not model
    # By dotted key, why a value that the file should give is unknown, as in "$TP is not set".
    unknown: Mapping[str, str] = field(default_factory=dict)
    # By dotted key, a value to take if nothing else gives one, and a note that says so.
    assumed: Mapping[str, tuple[Any, str]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    is_fork: bool = False  # of the trainer, such as Megatron-DeepSpeed, with flags of its own
    # The keys that follow once the number of devices is known, such as a global batch.
    given_devices: Callable[[int], Tables] = lambda devices: {}
