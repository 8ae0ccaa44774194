"""The results of a dry run. `guest/watcher.py` writes a `Usage` as JSON."""

from dataclasses import dataclass

from pydantic import BaseModel

from harness.costs.device import Device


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


@dataclass(frozen=True)
class DryRun:
    device: Device
    usage: Usage
    failure: str | None  # how the command ended, unless it ended well
    asked_ranks: int | None = None
    asked_rank: int = 0

    @property
    def fits(self) -> bool | None:
        """Whether the job fits in memory. None if the command failed before that could be told."""
        if self.usage.out_of_memory:
            return False
        return None if self.failure else True
