"""Find the fastest layouts that fit. A branch is opened only while its bound allows a win."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cache, partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any, NamedTuple

from harness.costs.cost_model import CannotRun, CostModel
from harness.layout.layout import Layout
from harness.layout.space import Space
from harness.program.program import Programs
from harness.search.bounds import Bounds
from harness.simulate.memory import Memory
from harness.simulate.plan import Plan, Ranking
from harness.simulate.schedule import Array
from harness.simulate.simulator import Simulator

Layouts = Space | list[Layout]
GridBound = Callable[[Layout, float], float]  # under a limit on memory


class Branch(NamedTuple):
    bound_s: float  # no layout on it is faster
    layout: Layout
    opened: Callable[[], Iterable["Branch"]] | None = None  # None for a layout that fits


class Planner(Simulator):
    def __init__(
        self,
        programs: Programs,
        prices: CostModel,
        impls: Collection[str],
        refused: Collection[tuple[str, str]],
    ) -> None:
        super().__init__(programs, prices, impls, refused)
        self.excluded: dict[str, None] = {}  # why layouts that were looked at cannot run
        self.bounds = cache(partial(Bounds, self))
        self._peak = cache(self._peak_bytes)

    def search(self, space: Layouts, top: int) -> Ranking:
        plans = self.best(space, top)
        fusions = self.fusions(plans[0].layout) if plans and self.spec.kernels != "eager" else ()
        return Ranking(tuple(plans), len(space), self.limit_bytes, tuple(self.excluded), fusions)

    def best(self, space: Layouts, top: int) -> list[Plan]:
        """The best of each kind, fastest first."""
        best: dict[Layout, Plan] = {}
        plans: list[Plan] = []

        def beaten(bound_s: float) -> bool:
            return len(plans) == top and bound_s * (1 - 1e-9) > plans[-1].step_s

        for bound_s, layout in self.candidates(space, beaten=beaten):
            rival = best.get(kind := self.kind(layout))
            if rival and bound_s * (1 - 1e-9) > rival.step_s:
                continue
            if not beaten(self.step(layout).total_us / 1e6):
                best[kind] = min(filter(None, (rival, self.plan(layout))), key=rank)
                plans = sorted(best.values(), key=rank)[:top]
        return plans

    def fastest(
        self, space: Layouts, most_s: float = inf, allowed: Callable[[Layout], bool] = bool
    ) -> Plan | None:
        """Of the allowed layouts whose step takes no longer than `most_s`."""
        found: list[Plan] = []

        def beaten(bound_s: float) -> bool:
            return bound_s * (1 - 1e-9) > (found[0].step_s if found else most_s)

        for _, layout in self.candidates(space, beaten=beaten):
            if allowed(layout) and not beaten(self.step(layout).total_us / 1e6):
                found = [min([*found, self.plan(layout)], key=rank)]
        return found[0] if found else None

    def within(self, limit_bytes: float) -> "Planner":
        """With another limit on memory. It shares all that this one has worked out."""
        other = copy(self)
        other.limit_bytes = limit_bytes
        return other

    def fits(self, layout: Layout) -> bool:
        return all(self._peak(layout, ranks) <= self.limit_bytes for ranks in ((0,), None))

    def kind(self, layout: Layout) -> Layout:
        """Layouts that differ only in finer settings that the spec leaves open are of one kind."""
        pins = self.spec.plan
        plain = layout.schedule == "gpipe" and not pins.schedule  # it has 1F1B's bubble
        return replace(
            layout,
            schedule="1f1b" if plain else layout.schedule,
            stage_layers=None,
            order=(),
            zero_group=layout.zero_group if pins.zero_group else None,
            recompute_layers=layout.recompute_layers if pins.recompute_layers else None,
        )

    def candidates(
        self,
        space: Layouts,
        beaten: Callable[[float], bool] = lambda _: False,
        wanted: Callable[[Layout], bool] = bool,
    ) -> Iterator[tuple[float, Layout]]:
        """The layouts that fit and can run, in the order of the least that their steps can take.

        `wanted` is asked of grids and shapes too, and rules out all that is on them.
        """
        heap: list[tuple[float, int, Branch]] = []
        arrivals = count()

        def add(branches: Callable[[], Iterable[Branch]]) -> None:
            with self._unless_it_cannot_run():
                for each in branches():
                    if each.bound_s < inf:
                        heappush(heap, (each.bound_s, next(arrivals), each))

        if isinstance(space, Space):
            add(partial(self._grids, space))
        else:
            for layout in space:
                add(partial(self._leaf, layout))
        while heap and not beaten(heap[0][0]):
            bound_s, _, branch = heappop(heap)
            if not wanted(branch.layout):
                continue
            if branch.opened:
                add(branch.opened)
            else:
                yield bound_s, branch.layout

    def fitting(self, space: Layouts) -> Iterator[Layout]:
        """The grids on which some layout fits."""
        chains = _by_micro_batch(space.grids) if isinstance(space, Space) else [[e] for e in space]
        for chain in chains:
            for grid in chain:
                with self._unless_it_cannot_run():
                    if not any(map(self.fits, smallest(space, grid))):
                        break  # a larger micro-batch never takes less
                    yield grid

    def try_memory(self, layout: Layout) -> tuple[Memory, ...] | None:
        with self._unless_it_cannot_run():
            return self.memory(layout)
        return None

    def _peak_bytes(self, layout: Layout, ranks: tuple[int, ...] | None) -> float:
        return max(each.total for each in self.memory(layout, ranks))

    def _grids(self, space: Space) -> Iterator[Branch]:
        bounds = self.bounds(space)
        tighter = bounds.products_s, bounds.unlowered_s
        for bound_s, grid in zip(bounds.rough_s(space.grids), space.grids, strict=True):
            yield Branch(bound_s, grid, partial(self._grid, space, grid, *tighter))

    def _grid(
        self, space: Space, grid: Layout, bound: GridBound, *tighter: GridBound
    ) -> Iterator[Branch]:
        opened = partial(self._grid if tighter else self._shapes, space, grid, *tighter)
        yield Branch(bound(grid, self.limit_bytes), grid, opened)

    def _shapes(self, space: Space, grid: Layout) -> Iterator[Branch]:
        bounds = self.bounds(space)
        times = bounds.variants_s(grid, self.limit_bytes)
        for row, shape in zip(times, space.shapes(grid), strict=True):
            yield Branch(float(row.min()), shape, partial(self._variants, space, shape, row))

    def _variants(self, space: Space, shape: Layout, bounds: Array) -> Iterator[Branch]:
        for bound_s, saving in zip(bounds.tolist(), space.savings(shape), strict=True):
            yield Branch(bound_s, shape, partial(self._variant, space, shape, saving))

    def _variant(self, space: Space, shape: Layout, saving: dict[str, Any]) -> Iterator[Branch]:
        """Recomputing only some layers is offered where recomputing none does not fit."""
        partials = space.partials(layout := replace(shape, **saving))
        if partials and self.fits(layout) and not self.fits(replace(layout, recompute="none")):
            fewer = partial(replace, layout)
            at = bisect_left(partials, True, key=lambda n: self.fits(fewer(recompute_layers=n)))
            layout = fewer(recompute_layers=partials[at]) if at < len(partials) else layout
        return self._leaf(layout)

    def _leaf(self, layout: Layout) -> Iterator[Branch]:
        """The first rank is most often the fullest, and a deep pipeline has many to look at."""
        if self._peak(layout, (0,)) <= self.limit_bytes:
            fitting = Branch(self.step(layout).bound_us / 1e6, layout)
            yield fitting._replace(opened=lambda: [fitting] * self.fits(layout))

    @contextmanager
    def _unless_it_cannot_run(self) -> Iterator[None]:
        try:
            yield
        except CannotRun as reason:
            self.excluded[str(reason)] = None


def grids_of(space: Layouts) -> list[Layout]:
    return space.grids if isinstance(space, Space) else space


def smallest(space: Layouts, grid: Layout) -> Iterator[Layout]:
    """Layouts on the grid, among which is the one that takes least memory."""
    if not isinstance(space, Space):
        yield grid
        return
    shapes = space.shapes(grid)
    # No schedule holds fewer micro-batches than 1F1B.
    for shape in [each for each in shapes if each.schedule == "1f1b"] or shapes:
        yield from space.thriftiest(shape)


def _by_micro_batch(grids: list[Layout]) -> list[list[Layout]]:
    chains: dict[Layout, list[Layout]] = defaultdict(list)
    for grid in grids:
        chains[replace(grid, micro_batch=0)].append(grid)
    return list(chains.values())


def rank(plan: Plan) -> tuple[float, float]:
    return plan.step_s, plan.peak_gib
