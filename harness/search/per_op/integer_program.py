"""The per-op problem as numbers: variables, and the costs of their options alone and in pairs."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
T = TypeVar("T", bound=Hashable)


class Account(NamedTuple):
    """A sum of costs: microseconds of a step, or bytes on a device."""

    kind: str
    block: str = ""


# Kinds of account that each block has for itself:
FORWARD = "forward"  # time; recompute runs it again
KEPT = "kept"  # bytes, from forward until backward, in all its repeats
CARRIED = "carried"  # bytes that a recomputed block keeps instead
# Kinds of account for the whole graph:
BACKWARD = "backward"
ONCE = "once"  # after the last backward
GATHERS = "gathers"  # all-gathers of weights, which overlap each forward
SCATTERS = "scatters"  # reductions of weight gradients, which overlap each backward
SUMS = "sums"  # all-reduces of weight gradients, which overlap the last backward
HELD = "held"  # bytes, throughout the step
BYTES = (KEPT, CARRIED, HELD)


class EdgeEnd(NamedTuple):
    """A variable at one end of an edge. Options that place the tensor alike share a class."""

    variable: int
    classes: Indices


class Edge(NamedTuple):
    """A tensor's costs, by the classes of its source and reader.

    Readers of one class share the cost.
    """

    source: EdgeEnd | None  # None for costs that depend on the readers alone
    readers: tuple[EdgeEnd, ...]
    costs: Mapping[Account, Array]  # infinite where the pair is not allowed
    # By index into the problem's `fixed` costs, the pairs that incur that cost.
    needs: Mapping[int, NDArray[np.bool_]] = {}


class Choice(NamedTuple):
    """An answer: each variable's option, and the blocks that are recomputed."""

    picks: tuple[int, ...]  # an option for each variable
    recomputed: frozenset[str] = frozenset()


@dataclass
class IntegerProgram:
    """The variables and their costs, with the time and memory of any choice."""

    sizes: Sequence[int]  # each variable's number of options
    starts: Sequence[int]  # each variable's option in the base sharding
    repeats: Mapping[str, int]  # of each block, in their order
    micro_batches: int = 1
    hidden: float = 0.0  # the share of overlapped communication that takes no time
    option_costs: list[tuple[int, Account, Array]] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    # Costs that count once, if any edge needs them.
    fixed: list[tuple[Account, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.accounts = lru_cache(maxsize=64)(self._accounts)

    def _accounts(self, picks: tuple[int, ...]) -> dict[Account, float]:
        totals: dict[Account, float] = defaultdict(float)
        for variable, account, costs in self.option_costs:
            totals[account] += costs[picks[variable]]
        needed: set[int] = set()
        for source, readers, tables, needs in self.edges:
            row = source.classes[picks[source.variable]] if source else 0
            for column in {reader.classes[picks[reader.variable]] for reader in readers}:
                for account, table in tables.items():
                    totals[account] += table[row, column]
                needed.update(index for index, pairs in needs.items() if pairs[row, column])
        for account, cost in (self.fixed[index] for index in sorted(needed)):
            totals[account] += cost
        return totals

    def time_us(self, choice: Choice) -> float:
        totals = self.accounts(choice.picks)
        forward = sum(us for (kind, _), us in totals.items() if kind == FORWARD)
        backward = totals[Account(BACKWARD)]
        backward += sum(totals[Account(FORWARD, block)] for block in choice.recomputed)
        total = forward + backward + totals[Account(ONCE)]
        windows = {GATHERS: forward, SCATTERS: backward, SUMS: backward / self.micro_batches}
        total += sum(totals[Account(kind)] for kind in windows)
        hidden = sum(min(totals[Account(kind)], window) for kind, window in windows.items())
        return float(total - self.hidden * hidden if np.isfinite(total) else np.inf)

    def bytes(self, choice: Choice) -> float:
        """Peak memory. A recomputed block rebuilds one repeat after later blocks are freed."""
        totals = self.accounts(choice.picks)
        held = peak = totals[Account(HELD)] + totals[Account(KEPT)]
        for block, repeats in self.repeats.items():
            recomputed, kept = block in choice.recomputed, totals[Account(KEPT, block)]
            held += totals[Account(CARRIED, block)] if recomputed else kept
            peak = max(peak, held + (kept / repeats if recomputed else 0))
        return float(peak)


def classes_of(values: Sequence[T], known: dict[T, int]) -> Indices:
    """Number the values, so that equal ones get one number. New values are added to `known`."""
    return np.array([known.setdefault(value, len(known)) for value in values], np.intp)
