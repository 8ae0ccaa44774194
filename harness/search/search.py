"""Find the fastest layouts that fit: a best-first search, which opens only what could still win.

A grid is bounded three times, each more tightly and at more cost, before its layouts are simulated.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from heapq import heappop, heappush
from itertools import count, islice
from math import inf
from operator import itemgetter
from typing import NamedTuple

from harness.costs.cost_model import CannotRun, CostModel
from harness.layout.layout import Layout
from harness.layout.space import Space
from harness.measure.own_kernels import OwnKernel
from harness.program.programs import Programs
from harness.search.bounds import Bounds
from harness.search.essentials import EssentialWork
from harness.simulate.plan import Plan, Ranking
from harness.simulate.simulator import Simulator

Layouts = Space | list[Layout]
_ROUNDING = 1 - 1e-9  # so that a bound which equals a time does not pass for a longer one


class Branch(NamedTuple):
    bound_s: float  # no layout on it is faster
    layout: Layout
    branches: Iterator["Branch"] | None = None  # by ascending bound; None for a layout that fits


class Planner(Simulator):
    def __init__(
        self,
        programs: Programs,
        cost_model: CostModel,
        impls: Collection[str],
        refused: Collection[tuple[str, str]],
        own_kernels: Sequence[OwnKernel] = (),
    ) -> None:
        super().__init__(programs, cost_model, impls, refused, own_kernels)
        self.excluded: dict[str, None] = {}  # why layouts that were looked at cannot run
        self.bounds = cache(partial(Bounds, self, EssentialWork(self)))
        self._peak_bytes = cache(self.peak_bytes)

    def of_programs(self, programs: Programs) -> "Planner":
        """A planner of other programs, with the same cost model and kernels."""
        return Planner(programs, self.cost_model, self.impls, self.refused, self.own_kernels)

    def search(self, space: Layouts, top: int) -> Ranking:
        plans = self.best(space, top)
        fusions = self.fusions(plans[0].layout) if plans and self.spec.kernels != "eager" else ()
        return Ranking(tuple(plans), len(space), self.limit_bytes, tuple(self.excluded), fusions)

    def best(self, space: Layouts, top: int) -> list[Plan]:
        """The best of each kind, fastest first."""
        by_kind: dict[Layout, tuple[float, float, Layout]] = {}
        leaders: list[tuple[float, float, Layout]] = []

        def beaten(bound_s: float) -> bool:
            return len(leaders) == top and bound_s * _ROUNDING > leaders[-1][0]

        for bound_s, layout in self.candidates(space, beaten):
            alike = by_kind.get(kind := self.kind(layout))
            if not alike or bound_s * _ROUNDING <= alike[0]:
                by_kind[kind] = min(filter(None, (alike, self._scored(layout))), key=_score)
                leaders = sorted(by_kind.values(), key=_score)[:top]
        return [self.plan(layout) for _, _, layout in leaders]

    def fastest(
        self,
        space: Layouts,
        most_s: float = inf,
        allowed: Callable[[Layout], bool] = bool,
        limit_bytes: float | None = None,
    ) -> Plan | None:
        """Of the allowed layouts whose step takes no longer than `most_s`."""
        found: list[tuple[float, float, Layout]] = []

        def beaten(bound_s: float) -> bool:
            return bound_s * _ROUNDING > (found[0][0] if found else most_s)

        for _, layout in self.candidates(space, beaten, limit_bytes=limit_bytes):
            if allowed(layout) and not beaten((scored := self._scored(layout))[0]):
                found = [min([*found, scored], key=_score)]
        return self.plan(found[0][2]) if found else None

    def fits(self, layout: Layout, limit_bytes: float | None = None) -> bool:
        return self._peak_bytes(layout) <= (limit_bytes or self.limit_bytes)

    def kind(self, layout: Layout) -> Layout:
        """Layouts that differ only in finer settings that the spec leaves open are of one kind."""
        pins = self.spec.plan
        plain = layout.schedule == "gpipe" and not pins.schedule  # it has 1F1B's bubble
        return replace(
            layout,
            vpp=layout.vpp if pins.vpp else 1,
            schedule="1f1b" if plain else layout.schedule,
            stage_layers=None,
            order=(),
            recompute_modules=pins.modules,
            zero_group=layout.zero_group if pins.zero_group else None,
            recompute_layers=layout.recompute_layers if pins.recompute_layers else None,
        )

    def candidates(
        self,
        space: Layouts,
        beaten: Callable[[float], bool] = lambda _: False,
        wanted: Callable[[Layout], bool] = bool,
        limit_bytes: float | None = None,
    ) -> Iterator[tuple[float, Layout]]:
        """The layouts that fit and can run, each with a lower bound on its step, least first.

        `wanted` is asked of grids too, and rules out all that is on them.
        """
        heap: list[tuple[float, int, Branch, Iterator[Branch]]] = []
        arrivals, limit = count(), limit_bytes or self.limit_bytes

        def add_next(branches: Iterator[Branch]) -> None:
            with self._unless_it_cannot_run():
                for branch in islice(branches, 1):
                    heappush(heap, (branch.bound_s, next(arrivals), branch, branches))

        if isinstance(space, Space):
            add_next(self._grids(space, limit))
        else:
            for layout in space:
                add_next(self._leaf(layout, limit))
        while heap and not beaten(heap[0][0]):
            _, _, branch, siblings = heappop(heap)
            add_next(siblings)
            if not wanted(branch.layout):
                continue
            if branch.branches:
                add_next(branch.branches)
            else:
                yield branch.bound_s, branch.layout

    def fitting(self, space: Layouts) -> Iterator[Layout]:
        """The grids on which some layout fits."""
        for grids in _series(space):
            for grid in grids:
                with self._unless_it_cannot_run():
                    if not any(map(self.fits, smallest(space, grid))):
                        break  # a larger micro-batch never takes less
                    yield grid

    def leanest(self, space: Layouts) -> Layout | None:
        """The layout that takes least memory. None if no layout can run."""
        peaks: dict[Layout, float] = {}
        for grids in _series(space):
            for grid in grids:
                with self._unless_it_cannot_run():
                    peaks |= {layout: self._peak_bytes(layout) for layout in smallest(space, grid)}
                    break  # at the first micro-batch that can run
        return min(peaks, key=peaks.__getitem__, default=None)

    def _scored(self, layout: Layout) -> tuple[float, float, Layout]:
        return self.step(layout).total_us / 1e6, self._peak_bytes(layout), layout

    def _grids(self, space: Space, limit: float) -> Iterator[Branch]:
        for grid, bound_s in sorted(self.bounds(space).of_mean_rank.items(), key=itemgetter(1)):
            yield Branch(bound_s, grid, self._grid(space, grid, limit))

    def _grid(self, space: Space, grid: Layout, limit: float) -> Iterator[Branch]:
        if (bound_s := self.bounds(space).of_essentials(grid, limit)) < inf:
            yield Branch(bound_s, grid, self._layouts(space, grid, limit))

    def _layouts(self, space: Space, grid: Layout, limit: float) -> Iterator[Branch]:
        for bound_s, layout in self.bounds(space).of_all_work(grid, limit).layouts(limit):
            is_partial = space.searches_layers and layout.recompute_layers
            leaf: Callable[[Layout, float], Iterator[Branch]]
            leaf = self._fewest_recomputed if is_partial else self._leaf
            if layout.recompute == "selective" and space.modules:
                leaf = partial(self._cheapest_modules, space.modules)
            yield Branch(bound_s, layout, leaf(layout, limit))

    def _cheapest_modules(
        self, modules: tuple[str, ...], layout: Layout, limit: float
    ) -> Iterator[Branch]:
        """Each module is left out, from the costliest on, if the layout fits without it."""

        def rerunning(chosen: tuple[str, ...]) -> Layout:
            if not chosen:
                return replace(layout, recompute="none")
            return replace(layout, recompute_modules=None if chosen == ("core_attn",) else chosen)

        if self.fits(rerunning(()), limit):
            yield from self._leaf(layout, limit)
        elif self.fits(rerunning(modules), limit):
            for module in reversed(modules):
                fewer = tuple(other for other in modules if other != module)
                modules = fewer if self.fits(rerunning(fewer), limit) else modules
            yield from self._leaf(rerunning(modules), limit)

    def _fewest_recomputed(self, layout: Layout, limit: float) -> Iterator[Branch]:
        """Recomputing only some layers is offered where recomputing none does not fit."""
        spares_copies = self.spec.train.offload_layers  # so recomputing may be faster than not
        plain = replace(layout, recompute="none", recompute_layers=None)
        if not spares_copies and self.fits(plain, limit):
            return
        most = max(self.program(layout).program.owners.order.stage_layers(layout))
        more = [
            replace(layout, recompute_layers=n) for n in range(layout.recompute_layers or 1, most)
        ]
        if spares_copies:
            yield from (branch for one in more for branch in self._leaf(one, limit))
        elif self.fits(more[0], limit):  # as it most often does
            yield from self._leaf(more[0], limit)
        elif (first := bisect_left(more, True, key=lambda one: self.fits(one, limit))) < len(more):
            yield from self._leaf(more[first], limit)

    def _leaf(self, layout: Layout, limit: float) -> Iterator[Branch]:
        if self.fits(layout, limit):
            yield Branch(self.step(layout).bound_us / 1e6, layout)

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
    return space.smallest(grid) if isinstance(space, Space) else iter([grid])


def time_then_memory(plan: Plan) -> tuple[float, float]:
    """The key by which plans are ranked."""
    return plan.step_s, plan.peak_gib


def _score(scored: tuple[float, float, Layout]) -> tuple[float, float]:
    return scored[:2]


def _series(space: Layouts) -> list[list[Layout]]:
    """The grids that differ only in their micro-batch, which ascends."""
    return space.series if isinstance(space, Space) else [[layout] for layout in space]
