"""The choice as plain numbers: variables, and what their options cost alone and in pairs."""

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


# Of these, each block has its own:
FORWARD = "forward"  # which recompute runs again
KEPT = "kept"  # bytes, from forward until backward, in all its repeats
CARRIED = "carried"  # the bytes that it keeps instead, if it is recomputed
# And these are for the whole graph:
BACKWARD = "backward"
ONCE = "once"  # after the last backward
GATHERS = "gathers"  # of weights, beside each forward
SCATTERS = "scatters"  # of their gradients, beside each backward
SUMS = "sums"  # of their gradients, beside the last backward
HELD = "held"  # bytes, throughout
BYTES = (KEPT, CARRIED, HELD)


class Side(NamedTuple):
    """A variable as one tensor sees it: options that place the tensor alike are of one class."""

    variable: int
    classes: Indices


class Link(NamedTuple):
    """Costs by the classes of a source and a reader. Readers of one class pay once between them."""

    source: Side | None  # None for costs that depend on the readers alone
    readers: tuple[Side, ...]
    costs: Mapping[Account, Array]  # infinite where the pair is not allowed
    needs: Mapping[int, NDArray[np.bool_]] = {}  # for some of the `fixed` costs, the pairs that do


class Choice(NamedTuple):
    picks: tuple[int, ...]  # an option for each variable
    recomputed: frozenset[str] = frozenset()


@dataclass
class IntegerProgram:
    sizes: Sequence[int]  # each variable's number of options
    starts: Sequence[int]
    repeats: Mapping[str, int]  # of each block, in their order
    micro_batches: int = 1
    hidden: float = 0.0  # the share that is saved of traffic that has compute to run beside
    own: list[tuple[int, Account, Array]] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    fixed: list[tuple[Account, float]] = field(default_factory=list)  # paid once, if any link needs

    def __post_init__(self) -> None:
        self.accounts = lru_cache(maxsize=64)(self._accounts)

    def _accounts(self, picks: tuple[int, ...]) -> dict[Account, float]:
        totals: dict[Account, float] = defaultdict(float)
        for variable, account, costs in self.own:
            totals[account] += costs[picks[variable]]
        needed: set[int] = set()
        for source, readers, tables, needs in self.links:
            row = source.classes[picks[source.variable]] if source else 0
            for column in {each.classes[picks[each.variable]] for each in readers}:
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
        """A recomputed block has one repeat's tensors again, when the later blocks' are gone."""
        totals = self.accounts(choice.picks)
        held = peak = totals[Account(HELD)] + totals[Account(KEPT)]
        for block, repeats in self.repeats.items():
            again, kept = block in choice.recomputed, totals[Account(KEPT, block)]
            held += totals[Account(CARRIED, block)] if again else kept
            peak = max(peak, held + again * kept / repeats)
        return float(peak)


def classes_of(values: Sequence[T], known: dict[T, int]) -> Indices:
    """Equal values get one number. `known` gains those that are new."""
    return np.array([known.setdefault(each, len(known)) for each in values], np.intp)
