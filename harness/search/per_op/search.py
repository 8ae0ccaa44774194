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
from harness.search.per_op.meshes import MeshChoice, base_of, mesh_choices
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
_FULL = 0.98  # an answer that uses this share of the memory limit ends the rounds
_MERGED_GAP = 2e-3  # enough for a larger graph, whose proof would take most of the time
_TIGHT_GAP = 5e-3  # enough under a memory limit, which is itself less exact than that


@dataclass(frozen=True)
class _Answer:
    plan: Plan
    solution: Solution
    fits: bool


def solve_per_op(simulator: Simulator, named: Plan | None) -> Solved:
    """Find the best per-op plan.

    The mesh and micro-batches of the best `named` plan are tried too.
    """
    began, graph = monotonic(), simulator.graph
    if len(graph.nodes) > MOST_OPS:
        return Solved(None, None, 0.0, f"the graph has over {MOST_OPS:,} distinct ops")
    deadline = began + simulator.spec.plan.per_op_time_s
    search = _PerOpSearch(simulator)
    tried = mesh_choices(
        simulator.spec, graph, simulator.cost_model.cluster, named.layout if named else None
    )
    for index, mesh_choice in enumerate(tried):
        # Most meshes need far less than their share of the time, so each may take two shares.
        share = min(1, 2 / (len(tried) - index + 1))
        search.attempt(mesh_choice, monotonic() + share * (deadline - monotonic()), deadline)
    return search.result(monotonic() - began)


class _PerOpSearch:
    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.pins = simulator, simulator.spec.plan
        self.answers: list[_Answer] = []
        self.bounds_us: list[float] = []  # one for each mesh choice; 0 where nothing is proved
        # The memory limit in bytes, and the time, of the best answer that needed a limit.
        self.best_under_limit: tuple[float, float] | None = None
        self.reason = "nothing that it found fits"
        modes = self.pins.recompute or ["none", "full", "selective"]
        self.modes = [mode for mode in modes if mode != "none"] if simulator.graph.blocks else []
        self.recompute = [False] if "none" in modes or not self.modes else []
        if self.modes:
            self.recompute.append(True)

    def result(self, seconds: float) -> Solved:
        if not (fitting := [answer for answer in self.answers if answer.fits]):
            least = min((answer.plan for answer in self.answers), key=_peak, default=None)
            return Solved(None, None, seconds, self.reason, least)
        best = min(fitting, key=lambda answer: (answer.plan.step_s, answer.plan.peak_gib))
        time_us = min(answer.solution.time_us for answer in fitting)
        gap = Solution(None, time_us, bound_us).gap if (bound_us := min(self.bounds_us)) else None
        return Solved(best.plan, gap, seconds)

    def attempt(self, mesh_choice: MeshChoice, deadline: float, last_deadline: float) -> None:
        """Solve for one mesh. Until there is an answer, building may run to `last_deadline`."""
        build_deadline = deadline if self.answers else last_deadline
        if monotonic() > build_deadline:
            self.bounds_us.append(0.0)
            self.reason = _LATE
            return
        if not (base := base_of(self.simulator.graph, mesh_choice)):
            return
        axes = [
            i for i, axis in enumerate(base.mesh.axes) if axis != MICRO and base.mesh.sizes[i] > 1
        ]
        try:
            try:
                self.bounds_us.append(
                    self._solve(base, mesh_choice, axes, build_deadline, deadline)[1]
                )
            except TooLarge:
                self.bounds_us.append(0.0)
                for axis in axes[::-1] if len(axes) > 1 else ():  # with the others as they are
                    base = self._solve(base, mesh_choice, [axis], build_deadline, last_deadline)[0]
                self.reason = self.reason if self.answers else _LATE
        except TooLarge:
            self.reason = _LATE
        except CannotRun as reason:
            self.reason = str(reason)

    def _solve(
        self,
        base: Sharded,
        mesh_choice: MeshChoice,
        axes: Sequence[int],
        build_deadline: float,
        deadline: float,
    ) -> tuple[Sharded, float]:
        """Solve over these axes. Returns the last sharding tried, and a lower bound on the time."""
        options = Options(base, axes, merge=len(base.graph.nodes) > UNMERGED)
        problem = problem_of(options, self.simulator, mesh_choice.kept, build_deadline)
        best_us = min(
            (answer.solution.time_us for answer in self.answers if answer.fits), default=inf
        )
        gap = _MERGED_GAP if options.merge else GAP
        cutoff_us = best_us * (1 - gap)
        unlimited = solve(problem, deadline, inf, self.recompute[:1], gap=gap, cutoff_us=cutoff_us)
        if not unlimited.choice or unlimited.bound_us > cutoff_us:
            return base, unlimited.bound_us
        answer, bound_us = self._simulate(options, mesh_choice, unlimited), unlimited.bound_us
        if not answer.fits:
            answer, bound_us = self._fit_in_memory(problem, options, mesh_choice, answer, deadline)
        return answer.plan.layout.sharded or base, bound_us

    def _fit_in_memory(
        self,
        problem: IntegerProgram,
        options: Options,
        mesh_choice: MeshChoice,
        last: _Answer,
        deadline: float,
    ) -> tuple[_Answer, float]:
        """Search for the program's memory limit at which the full plan fits.

        The program's memory is linear, and leaves out temporaries.
        """
        assert last.solution.choice
        known, bound_us = [last.solution.choice], last.solution.bound_us
        low, high, limit = 0.0, problem.bytes(known[0]), self.simulator.limit_bytes
        guess, best = high * limit / last.plan.memory.total, None
        guess, to_beat_us = self.best_under_limit or (guess, inf)
        for _ in range(_ROUNDS):
            solution = solve(
                problem, deadline, guess, self.recompute, known, branch=False, cutoff_us=to_beat_us
            )
            if solution.bound_us >= to_beat_us and to_beat_us < inf:
                return last, solution.bound_us
            to_beat_us = inf
            if not solution.choice and solution.bound_us < inf:  # rounding broke the limit
                until = (monotonic() + deadline) / 2
                solution = solve(problem, until, guess, self.recompute, known, _TIGHT_GAP)
            if solution.choice:
                known.append(solution.choice)
                last = self._simulate(options, mesh_choice, solution)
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
            best = last if (last := self._simulate(options, mesh_choice, solution)).fits else best
        if not self.best_under_limit or best.solution.time_us < self.best_under_limit[1]:
            self.best_under_limit = low, best.solution.time_us
        return best, max(bound_us, solution.bound_us)

    def _simulate(self, options: Options, mesh_choice: MeshChoice, solution: Solution) -> _Answer:
        """Simulate the solution's layouts. Returns the fastest that fits, or else the smallest."""
        assert solution.choice
        answers = []
        for layout in self._layouts(options, mesh_choice, solution.choice):
            plan = self.simulator.plan(layout)
            answers.append(_Answer(plan, solution, plan.memory.total <= self.simulator.limit_bytes))
        self.answers += answers
        return min(
            answers,
            key=lambda answer: (0, answer.plan.step_s) if answer.fits else (1, _peak(answer.plan)),
        )

    def _layouts(
        self, options: Options, mesh_choice: MeshChoice, choice: Choice
    ) -> Iterator[Layout]:
        sharded = sharded_of(options, choice.picks)
        layout = layout_of(sharded, mesh_choice.micro_batches)
        if not choice.recomputed:
            yield layout
            return
        for mode in self.modes:
            yield replace(layout, recompute=mode, recompute_blocks=choice.recomputed)


def sharded_of(options: Options, picks: Sequence[int]) -> Sharded:
    base = options.base
    chosen = {
        node: by_option[picks[variable]] for node, (variable, by_option) in options.ops.items()
    }
    placed = {
        name: by_option[picks[variable]] for name, (variable, by_option) in options.tensors.items()
    }
    return sharded_as(base.graph, base.mesh, chosen, placed)


def layout_of(sharded: Sharded, micro_batches: int) -> Layout:
    """A sharding's layout. Ranks that split the batch for most of the work are dp, the rest tp."""
    graph, mesh = sharded.graph, sharded.mesh
    ranks = Mesh(mesh.axes, (1, *mesh.sizes[1:]) if micro_batches > 1 else mesh.sizes)
    votes: Counter[int] = Counter()
    for node in graph.nodes:
        for name in node.outputs:
            if (output := graph.types[name]).shape[:1] == (graph.batch,):
                work = node.count * (flops(node.instance) + output.numel)
                votes[ranks.parts(sharded.placements[name], 0)] += work
    dp = gcd(max(votes, key=votes.__getitem__, default=1), graph.batch // micro_batches)
    micro_batch = graph.batch // (dp * micro_batches)
    return Layout(dp, prod(ranks.sizes) // dp, micro_batch=micro_batch, sharded=sharded)


def _peak(plan: Plan) -> float:
    return plan.peak_gib
