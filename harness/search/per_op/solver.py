"""Solve the per-op integer program with HiGHS."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from math import inf
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.search.per_op.integer_program import (
    BACKWARD,
    BYTES,
    CARRIED,
    FORWARD,
    GATHERS,
    HELD,
    KEPT,
    ONCE,
    SCATTERS,
    SUMS,
    Account,
    Array,
    Choice,
    Edge,
    Indices,
    IntegerProgram,
)

GAP = 1e-4  # an answer this near its bound counts as the best
_TIGHTER_LIMITS = (0.97, 0.8)  # shares of the memory limit to try when rounding breaks it
_ROUNDED_GAP = 0.2  # a rounded answer this near its bound needs no tighter limit
_MOST_BLOCKS_TRIED = 200
_INFEASIBLE = 2  # milp's status
_RECOMPUTED = "remade"  # bytes that a block would keep, were it not recomputed
Columns = Callable[[int], Indices]  # a variable's columns, one for each option
Sum = list[tuple[Indices, Array]]  # columns, with their coefficients


class Solution(NamedTuple):
    choice: Choice | None  # None if nothing fits, or nothing that fits was found in time
    time_us: float
    bound_us: float  # no choice that fits is faster

    @property
    def gap(self) -> float:
        gap = 1 - self.bound_us / self.time_us if self.time_us > self.bound_us else 0.0
        return float(gap) if gap > 1e-9 else 0.0


def solve(
    problem: IntegerProgram,
    deadline: float,
    limit_bytes: float = inf,
    recompute: Sequence[bool] = (False,),
    known: Sequence[Choice] = (),
    gap: float = GAP,
    branch: bool = True,
    cutoff_us: float = inf,
) -> Solution:
    """Find the fastest choice that fits in `limit_bytes`.

    `recompute` says what a block may do: be kept (False), recomputed (True) or either. `known` are
    choices to fall back on. Without `branch`, this only rounds the relaxation. It gives up once the
    bound reaches `cutoff_us`.
    """
    blocks = frozenset(problem.repeats)
    modes = [blocks if allowed else frozenset[str]() for allowed in recompute]
    candidates = [*known, *(Choice(tuple(problem.starts), mode) for mode in modes)]

    def best(bound_us: float) -> Solution:
        fitting = (
            choice for choice in candidates if problem.bytes(choice) <= limit_bytes * (1 + 1e-6)
        )
        timed = [(problem.time_us(choice), choice) for choice in fitting]
        time_us, choice = min(timed, key=lambda pair: pair[0], default=(inf, None))
        return Solution(choice if time_us < inf else None, time_us, min(bound_us, time_us))

    def run_model(model: _Milp, integral: bool) -> float:
        """Add the model's answer to the candidates, and return the bound that it proves."""
        if (left_s := deadline - monotonic()) <= 0:
            return 0.0
        with _silenced():
            result = model.run(integral, left_s, gap)
        if result.x is not None:
            candidates.append(choice := model.rounded(result.x))
            candidates.extend(choice._replace(recomputed=mode) for mode in modes)
            if len(modes) > 1:
                candidates.append(_with_least_recompute(problem, choice.picks, limit_bytes))
        bound = result.get("mip_dual_bound") if integral else result.success and result.fun
        return inf if result.status == _INFEASIBLE else (bound or 0) * model.unit_us

    # The relaxation is often integral already, and then far quicker than the search.
    model = _Milp(problem, limit_bytes, recompute)
    bound_us = max(_least_us(problem), run_model(model, integral=False))
    for share in _TIGHTER_LIMITS if limit_bytes < inf and bound_us < cutoff_us else ():
        if best(bound_us).gap < _ROUNDED_GAP:
            break
        # Rounding broke the limit. It may not under a tighter one, with recompute decided.
        if run_model(_Milp(problem, limit_bytes * share, recompute[-1:]), integral=False) == inf:
            break
    if branch and bound_us < cutoff_us and best(bound_us).gap > gap:
        bound_us = max(bound_us, run_model(model, integral=True))
    return best(bound_us)


@contextmanager
def _silenced() -> Iterator[None]:
    """Some builds of HiGHS print a line of debugging to stdout, where it would break the JSON."""
    try:
        stdout = os.dup(1)
    except OSError:  # there is no stdout
        yield
        return
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)


def _with_least_recompute(
    problem: IntegerProgram, picks: tuple[int, ...], limit_bytes: float
) -> Choice:
    """Recompute every block, then undo that where it fits, by most time saved for a byte."""
    totals, choice = problem.accounts(picks), Choice(picks, frozenset(problem.repeats))

    def us_per_byte(block: str) -> float:
        freed = totals[Account(KEPT, block)] - totals[Account(CARRIED, block)]
        return totals[Account(FORWARD, block)] / max(freed, 1)

    for block in sorted(problem.repeats, key=us_per_byte, reverse=True)[:_MOST_BLOCKS_TRIED]:
        if problem.bytes(fewer := Choice(picks, choice.recomputed - {block})) <= limit_bytes:
            choice = fewer
    return choice


def _least_us(problem: IntegerProgram) -> float:
    """A lower bound on the time: every op at its fastest option, and no communication."""
    times: dict[int, Array] = defaultdict(lambda: np.zeros(1))
    for variable, account, costs in problem.option_costs:
        if account.kind in (FORWARD, BACKWARD):
            times[variable] = times[variable] + costs
    return sum(float(costs.min()) for costs in times.values())


class _Milp:
    """The program as a matrix: a binary for each option, and flows between each edge's ends."""

    def __init__(
        self, problem: IntegerProgram, limit_bytes: float, recompute: Sequence[bool]
    ) -> None:
        self.problem, self.width, self.height = problem, 0, 0
        self.entries: list[tuple[Indices, Indices, Array]] = []
        self.lows: list[Array] = []
        self.highs: list[Array] = []
        self.banned: list[Indices] = []
        self.accounts: dict[Account, Sum] = defaultdict(list)
        self.moves: dict[Account, Sum] = defaultdict(list)  # each account's part that edges charge
        self.unit_us = max(_least_us(problem), 1.0) / 1000  # so that costs are of a modest size

        self.options = [self._columns(size) for size in problem.sizes]
        self.recompute_columns = dict(
            zip(problem.repeats, self._columns(len(problem.repeats)), strict=True)
        )
        self.needed = self._columns(len(problem.fixed))
        self.binaries = self.width
        for index, (account, cost) in enumerate(problem.fixed):
            self._charge(account, *_term(self.needed[index], cost))
        for columns in self.options:
            self._row([(columns, np.ones(len(columns)))], 1, 1)
        for column in self.recompute_columns.values():
            self._row([_term(column)], min(recompute), max(recompute))
        self._splits: dict[tuple[int, str], tuple[Indices, Indices]] = {}
        self.recomputes = any(recompute)
        for variable, account, costs in problem.option_costs:
            if limit_bytes < inf or account.kind not in BYTES:
                for part, options in self._parts(account):
                    self._charge(part, options(variable), costs)
        for edge in problem.edges:
            if (first := next(iter(edge.costs))).kind not in BYTES:
                self._add_edge(edge, self.options.__getitem__)
            elif limit_bytes < inf:
                for part, options in self._parts(first):
                    self._add_edge(edge._replace(costs={part: edge.costs[first]}), options)
        self.fractions = self.width
        self.objective = self._dense(self._time())
        if limit_bytes < inf:
            self._memory(limit_bytes)

    def _parts(self, account: Account) -> list[tuple[Account, Columns]]:
        """The accounts that a cost goes to, with the columns that it is charged on."""
        kind, block = account
        if not (block and self.recomputes):
            return [] if kind == CARRIED else [(account, self.options.__getitem__)]
        kept, recomputed = (partial(self._split_columns, block, half) for half in (False, True))
        if kind == KEPT:
            return [(account, kept), (Account(_RECOMPUTED, block), recomputed)]
        if kind == CARRIED:
            return [(account, recomputed)]
        return [(account, self.options.__getitem__), (Account(BACKWARD), recomputed)]

    def _split_columns(self, block: str, recomputed: bool, variable: int) -> Indices:
        """A variable's columns for when its block is recomputed, or for when it is not.

        An option's column is the sum of those two.
        """
        if (variable, block) not in self._splits:
            whole = self.options[variable]
            self._splits[variable, block] = kept, redone = (
                self._columns(len(whole)),
                self._columns(len(whole)),
            )
            rows = np.arange(len(whole))
            self._rows(len(rows), [(rows, kept, 1), (rows, redone, 1), (rows, whole, -1)], 0, 0)
            self._row(
                [(redone, np.ones(len(rows))), _term(self.recompute_columns[block], -1)], 0, 0
            )
        return self._splits[variable, block][recomputed]

    def run(self, integral: bool, seconds: float, gap: float) -> Any:
        # These take half a second to load, and most plans never solve.
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import coo_array

        rows, columns, values = map(np.concatenate, zip(*self.entries, strict=True))
        matrix = coo_array((values, (rows.astype(np.int32), columns.astype(np.int32))))
        matrix.resize(self.height, self.width)
        upper = np.where(np.arange(self.width) < self.fractions, 1.0, inf)
        upper[np.concatenate([np.zeros(0, int), *self.banned])] = 0
        return milp(
            np.pad(self.objective, (0, self.width - len(self.objective))),
            constraints=LinearConstraint(matrix, *map(np.concatenate, (self.lows, self.highs))),
            integrality=np.arange(self.width) < (self.binaries if integral else 0),
            bounds=Bounds(0, upper),
            options={"time_limit": seconds, "mip_rel_gap": gap},
        )

    def rounded(self, values: Array) -> Choice:
        picks = tuple(int(values[columns].argmax()) for columns in self.options)
        return Choice(
            picks,
            frozenset(
                block for block, column in self.recompute_columns.items() if values[column] > 0.5
            ),
        )

    def _add_edge(self, edge: Edge, options: Columns) -> None:
        allowed = np.isfinite(sum(edge.costs.values()))
        pays = np.any([table != 0 for table in edge.costs.values()], axis=0).ravel()
        uses = [self._pairs(edge, index, allowed, options) for index in range(len(edge.readers))]
        readers = sum(np.bincount(np.unique(pairs), minlength=allowed.size) for pairs, _ in uses)
        for (index, needing), (pairs, columns) in product(edge.needs.items(), uses):
            needing_columns = columns[needing.ravel()[pairs]]
            self._row(
                [_term(self.needed[index]), (needing_columns, -np.ones(len(needing_columns)))],
                0,
                inf,
            )
        # A pair that several readers may take has a column that is 1 if any of them does.
        shared = np.flatnonzero((readers > 1) & pays & allowed.ravel())
        any_of = self._columns(len(shared))
        row_of = np.full(allowed.size, -1)
        row_of[shared] = np.arange(len(shared))
        taken = [
            (row_of[pairs][row_of[pairs] >= 0], columns[row_of[pairs] >= 0])
            for pairs, columns in uses
        ]
        rows = np.arange(len(shared))
        for shared_rows, columns in taken:
            self._rows(len(rows), [(rows, any_of, 1.0), (shared_rows, columns, -1.0)], 0, inf)
        if any((table.ravel()[shared] < 0).any() for table in edge.costs.values()):
            terms = [(shared_rows, columns, -1.0) for shared_rows, columns in taken]
            self._rows(len(rows), [(rows, any_of, 1.0), *terms], -inf, 0)
        for account, table in edge.costs.items():
            before = len(self.accounts[account])
            self._charge(account, any_of, table.ravel()[shared])
            for pairs, columns in uses:
                alone = row_of[pairs] < 0
                self._charge(account, columns[alone], table.ravel()[pairs[alone]])
            self.moves[account] += self.accounts[account][before:]

    def _pairs(
        self, edge: Edge, index: int, allowed: NDArray[np.bool_], options: Columns
    ) -> tuple[Indices, Indices]:
        """The pairs that the source and this reader can take, with a column for each.

        A pair's columns add up to 1 when it is taken.
        """
        source, reader, width = edge.source, edge.readers[index], allowed.shape[1]
        if source is None or len(allowed) == 1:
            return reader.classes, options(reader.variable)
        taken = np.unique(reader.classes)
        if source.variable == reader.variable or len(taken) == 1:
            classes = reader.classes if source.variable == reader.variable else taken[0]
            return source.classes * width + classes, options(source.variable)
        rows, columns = np.nonzero(allowed & np.isin(np.arange(width), taken))
        flows = self._columns(len(rows))
        for end, classes_at_end, count in ((source, rows, len(allowed)), (reader, columns, width)):
            terms = [(classes_at_end, flows, 1.0), (end.classes, options(end.variable), -1.0)]
            self._rows(count, terms, 0, 0)
        return rows * width + columns, flows

    def _time(self) -> Sum:
        """The objective, as `IntegerProgram.time_us` counts it."""
        unit = 1 / self.unit_us
        forwards, backward = self._sum({FORWARD: unit}), self._sum({BACKWARD: unit})
        for block, column in self.recompute_columns.items() if self.recomputes else ():
            # Its moves run again too. This is their time if it is recomputed, and otherwise zero.
            moves, rerun_moves = _scaled(self.moves[Account(FORWARD, block)], -unit), self._column()
            most = -sum(float(values.min(initial=0)) for _, values in moves)
            most *= max((len(edge.readers) for edge in self.problem.edges), default=1)
            self._row([rerun_moves, *moves, _term(column, -most)], -most, inf)
            backward.append(rerun_moves)
        total = [*forwards, *backward, *self._sum({ONCE: unit})]
        last = _scaled(backward, 1 / self.problem.micro_batches)
        for kind, window in ((GATHERS, forwards), (SCATTERS, backward), (SUMS, last)):
            total += (communication := self._sum({kind: unit}))
            if self.problem.hidden and communication:
                overlapped = self._column()
                for limit in (communication, window):
                    self._row([overlapped, *_scaled(limit, -1)], -inf, 0)
                total += _scaled([overlapped], -self.problem.hidden)
        return total

    def _memory(self, limit_bytes: float) -> None:
        """Limit the peak memory, as `IntegerProgram.bytes` counts it."""
        unit = 1000 / max(limit_bytes, 1.0)

        def part(kind: str, block: str = "") -> Sum:
            return _scaled(self.accounts[Account(kind, block)], unit)

        held = part(HELD) + part(KEPT)
        self._row(held, -inf, limit_bytes * unit)
        for block, repeats in self.problem.repeats.items():
            more, held = held + part(KEPT, block) + part(CARRIED, block), [self._column()]
            self._row([*held, *_scaled(more, -1)], 0, inf)
            self._row(
                held + _scaled(part(_RECOMPUTED, block), 1 / repeats), -inf, limit_bytes * unit
            )

    def _sum(self, weights: Mapping[str, float]) -> Sum:
        weighted = ((weights.get(account.kind), terms) for account, terms in self.accounts.items())
        return [term for weight, terms in weighted if weight for term in _scaled(terms, weight)]

    def _charge(self, account: Account, columns: Indices, costs: Array) -> None:
        self.banned.append(columns[~np.isfinite(costs)])
        used = np.isfinite(costs) & (costs != 0)
        self.accounts[account].append((columns[used], costs[used]))

    def _columns(self, count: int) -> Indices:
        self.width += count
        return np.arange(self.width - count, self.width)

    def _column(self) -> tuple[Indices, Array]:
        return _term(self._columns(1)[0])

    def _dense(self, terms: Sum) -> Array:
        columns, values = map(np.concatenate, zip(*terms, strict=True))
        return np.bincount(columns, values, self.width).astype(float)

    def _row(self, terms: Sum, low: float, high: float) -> None:
        self._rows(
            1, [(np.zeros_like(columns), columns, values) for columns, values in terms], low, high
        )

    def _rows(
        self,
        count: int,
        terms: Sequence[tuple[Indices, Indices, Array | float]],
        low: float,
        high: float,
    ) -> None:
        for rows, columns, values in terms:
            self.entries.append((rows + self.height, columns, values * np.ones(len(rows))))
        self.lows.append(np.full(count, float(low)))
        self.highs.append(np.full(count, float(high)))
        self.height += count


def _term(column: int, coefficient: float = 1.0) -> tuple[Indices, Array]:
    return np.array([column]), np.array([coefficient], float)


def _scaled(terms: Sum, factor: float) -> Sum:
    return [(columns, values * factor) for columns, values in terms]
