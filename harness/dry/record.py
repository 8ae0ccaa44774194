"""The results of a dry run. `guest/watcher.py` writes a `Usage` as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel

from harness.costs.device import Device
from harness.tabular.saved import SavedFile


class SourceLine(BaseModel, frozen=True):
    """The innermost line outside torch. It has no file in autograd's backward thread."""

    file: str
    line: int
    function: str
    code: str


class Holder(SourceLine, frozen=True):
    bytes: int
    tensors: int


class Read(SourceLine, frozen=True):
    calls: int


class FailedAllocation(SourceLine, frozen=True):
    bytes: int
    allocated_bytes: int
    reserved_bytes: int
    free_bytes: int


class CollectiveTotal(BaseModel, frozen=True):
    kind: str
    ranks: int
    calls: int
    bytes: int  # whole buffers, summed over the calls


class Usage(BaseModel, frozen=True):
    """One process's memory and communication, on its fullest card."""

    rank: int = 0
    ranks: int = 1
    node_size: int | None = None  # if the launcher says
    steps: int = 0
    finished: bool = False  # the process took all the steps that were asked for, and was stopped
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    holders: tuple[Holder, ...] = ()  # at the peak, or when memory ran out
    out_of_memory: FailedAllocation | None = None  # unless a step was completed after it
    caught_out_of_memory: bool = False
    # The last step's collectives or, with fewer than two steps, the whole run's.
    collectives: tuple[CollectiveTotal, ...] = ()
    all_collectives: tuple[CollectiveTotal, ...] = ()
    reads: tuple[Read, ...] = ()
    notes: tuple[str, ...] = ()
    trace: str | None = None  # the path of one step's, while the run's folder lasts
    untraced: str | None = None  # why there is none, if the steps are not just too few


@dataclass(frozen=True)
class DryRun:
    device: Device
    usage: Usage
    failure: str | None  # how the command ended, unless it ended well
    asked_ranks: int | None = None
    asked_rank: int = 0
    trace: SavedFile | None = None  # of one steady step

    @property
    def fits(self) -> bool | None:
        """Whether the job fits in memory. None if the command failed before that could be told."""
        if self.usage.out_of_memory:
            return False
        return None if self.failure else True


class UntimedOp(NamedTuple):
    """An op with no rule. It is counted as one pass over its inputs, which is a lower bound."""

    name: str
    calls: int
    counted_s: float


@dataclass(frozen=True)
class DryStep:
    step_s: float | None = None
    obstacle: str | None = None  # why there is no `step_s`
    parts_s: Mapping[str, float] = field(default_factory=dict)  # which add up to it
    provenance: Mapping[str, float] = field(default_factory=dict)  # shares of the kernels' time
    untimed: tuple[UntimedOp, ...] = ()  # the longest first
