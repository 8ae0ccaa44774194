"""The least time and memory that the layouts on a grid can take, as arrays by shape and saving.

They leave out all that follows the last backward, and hide what may overlap.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from harness.layout.layout import Layout
from harness.layout.space import Space
from harness.layout.stages import cut
from harness.program import zero
from harness.program.program import Holding, Program
from harness.search.outline import Outlines, Traffic
from harness.search.sample import Slot
from harness.simulate import estimate as demand
from harness.simulate.memory import GIB, state_bytes
from harness.simulate.schedule import Array, by_rank, in_flight
from harness.simulate.simulator import Simulator
from harness.simulate.step import least_passes_us, stragglers, tangent

_ByMode = Callable[[str], Array]  # of recompute


class _Paths(NamedTuple):
    """A grid's shapes, each with the ranks that may end last. Columns are pieces, then sends."""

    own: Array  # by rank, how often a micro-batch runs each column's forward and backward there
    before: Array  # and how often they run while it waits
    starts: NDArray[np.intp]  # by shape, its first rank
    shapes: NDArray[np.intp]  # by rank, its shape
    holdings: Array  # by shape, those of its first rank
    evenness: Array  # by shape, that rank's shortest chunk over the longest of all

    def ends(self, micro_batches: int, times: Array, waits: bool = True) -> Array:
        """`schedule.lower_bound`, by rank and row of `times`."""
        return (micro_batches * self.own + waits * self.before) @ times.reshape(len(times), -1).T


class _Weights(NamedTuple):
    """By saving."""

    traffic_us: Array  # in every pass of each piece
    adding_us: Array  # of gradients, likewise
    state_bytes: Array


# Paths and flights need no prices, and a run searches one space again at others.
_KNOWN = WeakKeyDictionary[Space, tuple[dict[object, _Paths], dict[object, Array]]]()


class Bounds:
    def __init__(self, simulator: Simulator, space: Space) -> None:
        self.simulator, self.space, self.outlines = simulator, space, Outlines(simulator)
        self._paths, self._flights = _KNOWN.setdefault(space, ({}, {}))
        self._weights: dict[object, _Weights] = {}
        self._rough: dict[Layout, float] = {}
        self._adding = cache(self._adding_us)

    def rough_s(self, grids: Sequence[Layout]) -> list[float]:
        """For each grid, from its products, its traffic and its bubble."""
        if not self.space.graph.tp_divides:
            return [0.0] * len(grids)
        new = [grid for grid in grids if grid not in self._rough]
        for grid, times in zip(new, self.outlines.rough_us(new), strict=True):
            paths = self._paths_of(self.outlines.sample(grid).eager, grid)
            ends = paths.ends(grid.micro_batches(self.space.graph), times[None])
            self._rough[grid] = float(self._seconds(grid, paths, ends).min())
        return [self._rough[grid] for grid in grids]

    def products_s(self, grid: Layout, limit_bytes: float) -> float:
        """The same, with what ZeRO and recompute must cost if it is to fit."""
        return self._outlined_s(grid, limit_bytes, whole=False)

    def unlowered_s(self, grid: Layout, limit_bytes: float) -> float:
        """The same, with its other ops."""
        return self._outlined_s(grid, limit_bytes, whole=True)

    def variants_s(self, grid: Layout, limit_bytes: float) -> Array:
        """By shape and saving, from its program. Those that cannot fit take for ever."""
        program = self.simulator.program(grid)
        passes = cache(partial(self._passes_us, program, grid))
        counts = [*(each.segment.count for each in program.pieces), 1]
        weights = tangent(counts @ passes("none"))[:, None]

        def ops(mode: str) -> Array:
            times: Array = (weights * passes(mode)).sum(0)
            return times

        return self._variants_s(program, grid, ops, partial(_kept_bytes, program), limit_bytes)

    def _outlined_s(self, grid: Layout, limit_bytes: float, whole: bool) -> float:
        if not self.space.graph.tp_divides:
            return 0.0
        sample = self.outlines.sample(grid)

        def kept(mode: str) -> Array:
            return grid.micro_batch * np.minimum(sample.kept_bytes[mode], sample.kept_bytes["none"])

        ops = partial(self.outlines.times_us, grid, whole)
        return float(self._variants_s(sample.eager, grid, ops, kept, limit_bytes).min())

    def _variants_s(
        self, program: Program, grid: Layout, ops_us: _ByMode, kept: _ByMode, limit_bytes: float
    ) -> Array:
        paths, room = self._paths_of(program, grid), self._room(limit_bytes)
        savings, (least, most) = self.space.savings(grid), self._sizes(program, grid, kept)
        if least.min() > room:
            return np.full(least.shape, np.inf)
        modes = ["none" if each["recompute_layers"] else each["recompute"] for each in savings]
        ops = {mode: ops_us(mode) for mode in {"none", *modes}}
        ends = self._with_weights(program, grid, np.array([ops[mode] for mode in modes]))
        spared = [self.space.may_spare(mode) for mode in modes]
        if any(spared):  # they recompute at least the share of their layers that makes them fit
            share = np.clip((most - room) / np.maximum(most - least, 1), 0, 1) * paths.evenness
            plain = self._with_weights(program, grid, ops["none"][None])
            ends = plain + (ends - plain) * np.where(spared, share, 1)[paths.shapes]
        return np.where(least <= room, self._seconds(grid, paths, ends), np.inf)

    def _seconds(self, grid: Layout, paths: _Paths, ends: Array) -> Array:
        slower = stragglers(self.simulator.constants, grid.dp * grid.tp * grid.cp)
        return np.maximum.reduceat(ends.reshape(-1, *ends.shape[-2:]).max(0), paths.starts) * (
            slower / 1e6
        )

    def _with_weights(self, program: Program, grid: Layout, ops: Array) -> Array:
        """Each rank's end, if the weights' traffic hides behind the ops and if the ops hide."""
        count, paths = grid.micro_batches(self.space.graph), self._paths_of(program, grid)
        traffic, adding, _ = self._weights_of(program, grid)
        ops, cost = ops + adding * (1 - 1 / count), min(self.simulator.constants["overlap_cost"], 1)
        cost = 1 if self.simulator.spec.train.overlap == "none" else cost
        hidden = paths.ends(count, ops + cost * traffic)
        return np.array([hidden, paths.ends(count, traffic + cost * ops, waits=False)])

    def _passes_us(self, program: Program, grid: Layout, recompute: str) -> Array:
        layout = replace(grid, recompute=recompute)
        lines = self.simulator.demands.of(program, layout, weights=False).lines[
            len(program.pieces) :
        ]
        sends = np.zeros((int(grid.pp == 1), *lines.shape[1:]))
        return least_passes_us(np.concatenate([lines, sends]), self.simulator.constants)

    def _room(self, limit_bytes: float) -> float:
        return limit_bytes * (1 + 1e-9) - self.simulator.constants["allocator_gib"] * GIB

    def _state_bytes(self, program: Program, grid: Layout) -> Array:
        counts, sizes = self._paths_of(program, grid).holdings, self._weights_of(program, grid)[2]
        shared = ((counts > 0)[:, None] * sizes[:, :, 1]).max(2, initial=0)
        return counts @ sizes[:, :, 0].T + shared

    def _sizes(self, program: Program, grid: Layout, kept: _ByMode) -> tuple[Array, Array]:
        """On the first rank, if every layer recomputes and if none does."""
        count, space = grid.micro_batches(self.space.graph), self.space
        if (key := (count, *self._key(program, grid))) not in self._flights:
            self._flights[key] = np.array([_flight(program, s, count) for s in space.shapes(grid)])
        modes = [each["recompute"] for each in space.savings(grid)]
        flights = self._flights[key] * (1 + self.simulator.constants["allocator"])
        held = {mode: flights @ kept(mode) for mode in {"none", *modes}}
        state = self._state_bytes(program, grid)
        return state + np.array([held[mode] for mode in modes]).T, state + held["none"][:, None]

    def _key(self, program: Program, grid: Layout) -> tuple[object, ...]:
        return program.structure, grid.pp, *self.space.pipelines(grid)

    def _paths_of(self, program: Program, grid: Layout) -> _Paths:
        if (key := self._key(program, grid)) not in self._paths:
            self._paths[key] = _paths(program, self.space.shapes(grid))
        return self._paths[key]

    def _weights_of(self, program: Program, grid: Layout) -> _Weights:
        key = program.weights_key, grid.dp, grid.tp, grid.cp, grid.pp, grid.order
        if key not in self._weights:
            stages = [(each["zero"], each["zero_group"]) for each in self.space.savings(grid)]
            layouts = {(z, n): replace(grid, zero=z, zero_group=n) for z, n in stages}
            moved = {stage: [*_each_pass(program, each)] for stage, each in layouts.items()}
            self.simulator.prices.prefetch(
                collectives=(c for own in moved.values() for _, c in own)
            )
            found = {z: self._zero(program, each, moved[z]) for z, each in layouts.items()}
            self._weights[key] = _Weights(*map(np.array, zip(*map(found.get, stages), strict=True)))
        return self._weights[key]

    def _adding_us(self, program: Program) -> list[tuple[Holding, float]]:
        """What it takes to add each layer's whole gradients to those of the step."""
        rate = self.outlines.rates[demand.ACCUMULATE]
        price = partial(self.simulator.demands.price, kind=demand.ACCUMULATE)
        return [
            (each, rate * sum(times * price(job).time_us for times, job in calls))
            for each in program.holdings
            if each.repeated and not program.framework.fuses_accumulation
            for calls in [program.optimizer.accumulation(each.trained)]
        ]

    def _zero(
        self, program: Program, layout: Layout, moved: list[tuple[Slot, Traffic]]
    ) -> _Weights:
        traffic, adding = np.zeros((2, len(program.pieces) + 1, 2))
        for slot, collective in moved:
            traffic[slot] += self.outlines.traffic_us(*collective)
        for holding, time_us in self._adding(program):
            adding[holding.piece, 1] += time_us / zero.shards(program, layout, holding).gradients
        return _Weights(traffic, adding, state_bytes(program, layout))


def _each_pass(program: Program, layout: Layout) -> Iterator[tuple[Slot, Traffic]]:
    """What ZeRO moves of the layers' weights for every micro-batch."""
    for holding in (each for each in program.holdings if each.repeated):
        for moment, kind, group, size in zero.traffic(program, layout, holding):
            if moment <= zero.Moment.EACH_BACKWARD:
                yield (holding.piece, moment), (kind, group, size)


@lru_cache(maxsize=2**12)
def _kept_bytes(program: Program, recompute: str) -> Array:
    """Of each piece, whether or not this one of its repeats recomputes."""
    both = [[each.kept_bytes for each in program.activations(mode)] for mode in (recompute, "none")]
    return np.array(both, float).min(0)


def _flight(program: Program, shape: Layout, micro_batches: int) -> Array:
    """The repeats of each piece that the first rank holds at one of its fullest moments."""
    repeats = [chunk.repeats for chunk in cut(program.sharded, shape)[:: shape.pp]]
    moments = in_flight(shape, micro_batches, 0) @ np.array(repeats)
    return moments[moments.sum(1).argmax()]


def _paths(program: Program, shapes: list[Layout]) -> _Paths:
    owns, befores, holdings, evenness = [], [], [], []
    for shape in shapes:
        chunks = cut(program.sharded, shape)
        repeats = np.array([(*chunk.repeats, 1) for chunk in chunks], float)
        own, before = by_rank(shape, repeats), repeats[: shape.pp].cumsum(0) - repeats[: shape.pp]
        # Of equal ranks, the last waits longest.
        ranks = list({row.tobytes(): rank for rank, row in enumerate(own)}.values())
        owns.append(own[ranks].repeat(2, 1))
        befores.append(np.kron(before[ranks], (1, shape.schedule != "zero_bubble")))
        holdings.append(by_rank(shape, zero.holding_counts(program, shape, chunks))[0])
        layers = [chunk.layers for chunk in chunks]
        alike = len(program.graph.blocks) == 1
        evenness.append([alike * min(layers[:: shape.pp]) / max(*layers, 1)])
    counts = [len(each) for each in owns]
    starts, owners = np.cumsum([0, *counts[:-1]]), np.repeat(range(len(shapes)), counts)
    ranks_of = np.vstack(owns), np.vstack(befores), starts, owners
    return _Paths(*ranks_of, np.array(holdings), np.array(evenness))
