"""Solve a graph on each mesh that it might use, and hand the answers to the planner."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd, inf, prod
from time import monotonic

from harness.costs.cost_model import CannotRun
from harness.layout.layout import MICRO, Layout
from harness.ops.kinds import flops
from harness.search.per_op.costs import TooLarge, problem_of
from harness.search.per_op.integer_program import Choice, IntegerProgram
from harness.search.per_op.meshes import MeshChoice, base_of, settings
from harness.search.per_op.solver import GAP, Solution, solve
from harness.shard.options import Options, sharded_as
from harness.shard.placement import Mesh
from harness.shard.sharded import Sharded
from harness.simulate.plan import Plan, Solved
from harness.simulate.simulator import Simulator

MOST_OPS = 10_000  # a repeated block counts once
UNMERGED = 16  # a graph of no more ops than this is solved with every op free
_LATE = "it ran out of time"
_ROUNDS = 6  # of finding the limit at which the program's memory is the planner's
_FULL = 0.98  # of the limit: an answer that uses this much ends them
_MERGED_GAP = 2e-3  # enough for a larger graph, whose proof would take most of the time
_TIGHT_GAP = 5e-3  # enough under a memory limit, which is itself less exact than that


@dataclass(frozen=True)
class _Answer:
    plan: Plan
    solution: Solution
    fits: bool


def solve_per_op(simulator: Simulator, named: Plan | None) -> Solved:
    """`named` is the best of the named layouts, whose mesh and micro-batches are tried too."""
    began, graph = monotonic(), simulator.graph
    if len(graph.nodes) > MOST_OPS:
        return Solved(None, None, 0.0, f"the graph has over {MOST_OPS:,} distinct ops")
    deadline = began + simulator.spec.plan.per_op_time_s
    search = _Search(simulator)
    tried = settings(
        simulator.spec, graph, simulator.cost_model.cluster, named.layout if named else None
    )
    for index, setting in enumerate(tried):
        # Most settings need far less than their share, so each may take two shares.
        share = min(1, 2 / (len(tried) - index + 1))
        search.attempt(setting, monotonic() + share * (deadline - monotonic()), deadline)
    return search.result(monotonic() - began)


class _Search:
    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.pins = simulator, simulator.spec.plan
        self.answers: list[_Answer] = []
        self.bounds_us: list[float] = []  # one for each setting; 0 where nothing is proved
        self.squeezed: tuple[float, float] | None = None  # the best under a limit: bytes and time
        self.reason = "nothing that it found fits"
        modes = self.pins.recompute or ["none", "full", "selective"]
        self.modes = [mode for mode in modes if mode != "none"] if simulator.graph.blocks else []
        self.recompute = [False] * ("none" in modes or not self.modes) + [True] * bool(self.modes)

    def result(self, seconds: float) -> Solved:
        if not (fitting := [each for each in self.answers if each.fits]):
            least = min((each.plan for each in self.answers), key=_peak, default=None)
            return Solved(None, None, seconds, self.reason, least)
        best = min(fitting, key=lambda each: (each.plan.step_s, each.plan.peak_gib))
        time_us = min(each.solution.time_us for each in fitting)
        gap = Solution(None, time_us, bound_us).gap if (bound_us := min(self.bounds_us)) else None
        return Solved(best.plan, gap, seconds)

    def attempt(self, setting: MeshChoice, deadline: float, last_deadline: float) -> None:
        """Until there is an answer, writing the problem down may take all the time there is."""
        written_by = deadline if self.answers else last_deadline
        if monotonic() > written_by:
            self.bounds_us.append(0.0)
            self.reason = _LATE
            return
        if not (base := base_of(self.simulator.graph, setting)):
            return
        axes = [
            i for i, axis in enumerate(base.mesh.axes) if axis != MICRO and base.mesh.sizes[i] > 1
        ]
        try:
            try:
                self.bounds_us.append(self._solve(base, setting, axes, written_by, deadline)[1])
            except TooLarge:
                self.bounds_us.append(0.0)
                for axis in axes[::-1] if len(axes) > 1 else ():  # with the others as they are
                    base = self._solve(base, setting, [axis], written_by, last_deadline)[0]
                self.reason = self.reason if self.answers else _LATE
        except TooLarge:
            self.reason = _LATE
        except CannotRun as reason:
            self.reason = str(reason)

    def _solve(
        self,
        base: Sharded,
        setting: MeshChoice,
        axes: Sequence[int],
        written: float,
        deadline: float,
    ) -> tuple[Sharded, float]:
        """The last sharding that it tried, and the least that any which fits can take."""
        options = Options(base, axes, merge=len(base.graph.nodes) > UNMERGED)
        problem = problem_of(options, self.simulator, setting.kept, written)
        best_us = min((each.solution.time_us for each in self.answers if each.fits), default=inf)
        gap = _MERGED_GAP if options.merge else GAP
        cutoff_us = best_us * (1 - gap)
        free = solve(problem, deadline, inf, self.recompute[:1], gap=gap, cutoff_us=cutoff_us)
        if not free.choice or free.bound_us > cutoff_us:
            return base, free.bound_us
        answer, bound_us = self._priced(options, setting, free), free.bound_us
        if not answer.fits:
            answer, bound_us = self._squeeze(problem, options, setting, answer, deadline)
        return answer.plan.layout.sharded or base, bound_us

    def _squeeze(
        self,
        problem: IntegerProgram,
        options: Options,
        setting: MeshChoice,
        last: _Answer,
        deadline: float,
    ) -> tuple[_Answer, float]:
        """The program's memory is linear, and leaves out temporaries. So its limit is searched."""
        assert last.solution.choice
        known, bound_us = [last.solution.choice], last.solution.bound_us
        low, high, limit = 0.0, problem.bytes(known[0]), self.simulator.limit_bytes
        guess, best = high * limit / last.plan.memory.total, None
        guess, rival_us = self.squeezed or (guess, inf)
        for _ in range(_ROUNDS):
            solution = solve(
                problem, deadline, guess, self.recompute, known, branch=False, cutoff_us=rival_us
            )
            if solution.bound_us >= rival_us and rival_us < inf:
                return last, solution.bound_us
            rival_us = inf
            if not solution.choice and solution.bound_us < inf:  # rounding broke the limit
                until = (monotonic() + deadline) / 2
                solution = solve(problem, until, guess, self.recompute, known, _TIGHT_GAP)
            if solution.choice:
                known.append(solution.choice)
                last = self._priced(options, setting, solution)
                size, used = problem.bytes(solution.choice), last.plan.memory.total / limit
                low, high, best = (guess, high, last) if last.fits else (low, size, best)
                bound_us = bound_us if last.fits else max(bound_us, solution.bound_us)
                if last.fits and used > _FULL:
                    break
                guess = size / used
            elif (low := guess) > high * _FULL or guess > limit:
                return last, solution.bound_us
            guess = guess if low < guess < high else (low + high) / 2
            if low > high * _FULL or monotonic() > deadline:
                break
        if not (best and best.solution.choice):
            return last, bound_us
        solution = solve(problem, deadline, low, self.recompute, known, _TIGHT_GAP)
        if solution.choice and solution.time_us < best.solution.time_us:
            best = last if (last := self._priced(options, setting, solution)).fits else best
        if not self.squeezed or best.solution.time_us < self.squeezed[1]:
            self.squeezed = low, best.solution.time_us
        return best, max(bound_us, solution.bound_us)

    def _priced(self, options: Options, setting: MeshChoice, solution: Solution) -> _Answer:
        assert solution.choice
        found = []
        for layout in self._layouts(options, setting, solution.choice):
            plan = self.simulator.plan(layout)
            found.append(_Answer(plan, solution, plan.memory.total <= self.simulator.limit_bytes))
        self.answers += found
        return min(found, key=lambda e: (0, e.plan.step_s) if e.fits else (1, _peak(e.plan)))

    def _layouts(self, options: Options, setting: MeshChoice, choice: Choice) -> Iterator[Layout]:
        sharded = sharded_of(options, choice.picks)
        layout = layout_of(sharded, setting.micro_batches)
        if not choice.recomputed:
            yield layout
            return
        for mode in self.modes:
            yield replace(layout, recompute=mode, recompute_blocks=choice.recomputed)


def sharded_of(options: Options, picks: Sequence[int]) -> Sharded:
    base = options.base
    chosen = {node: each[picks[variable]] for node, (variable, each) in options.ops.items()}
    placed = {name: each[picks[variable]] for name, (variable, each) in options.tensors.items()}
    return sharded_as(base.graph, base.mesh, chosen, placed)


def layout_of(sharded: Sharded, micro_batches: int) -> Layout:
    """The ranks that split the batch, for most of the work, count as dp; the others as tp."""
    graph, mesh = sharded.graph, sharded.mesh
    ranks = Mesh(mesh.axes, (1, *mesh.sizes[1:]) if micro_batches > 1 else mesh.sizes)
    votes: Counter[int] = Counter()
    for node in graph.nodes:
        for name in node.outputs:
            if (kind := graph.types[name]).shape[:1] == (graph.batch,):
                work = node.count * (flops(node.instance) + kind.numel)
                votes[ranks.parts(sharded.placements[name], 0)] += work
    dp = gcd(max(votes, key=votes.__getitem__, default=1), graph.batch // micro_batches)
    micro_batch = graph.batch // (dp * micro_batches)
    return Layout(dp, prod(ranks.sizes) // dp, micro_batch=micro_batch, sharded=sharded)


def _peak(plan: Plan) -> float:
    return plan.peak_gib
