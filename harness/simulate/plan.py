"""The planner's results."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from harness.layout.layout import Layout
from harness.layout.stages import Chunk
from harness.program.program import LocalProgram
from harness.simulate.fusion import Fusion
from harness.simulate.memory import Memory, peak_range
from harness.simulate.schedule import TimedAction, timeline
from harness.simulate.step import Step


@dataclass(frozen=True)
class Plan:
    """A layout with its predicted step. Its parts add up to its totals."""

    layout: Layout
    step_s: float
    step_s_range: tuple[float, float]  # a 90 % interval
    # The next five are those of `Throughput`.
    mfu: float
    mfu_causal: float
    tflops_per_device: float
    tokens_per_s: float
    tokens_per_s_per_device: float
    provenance: Mapping[str, float]  # shares of the time, outside the bubble and the waits
    parts_s: Mapping[str, float]  # on the busiest stage
    chunks: tuple[Chunk, ...]  # pp × vpp of them, in the model's order
    stage_memory: tuple[Memory, ...]  # of each pipeline rank
    program: LocalProgram = field(repr=False, compare=False)
    step: Step = field(repr=False, compare=False)
    host_gib: float = 0.0  # what one device offloads, on the stage that offloads the most
    days: float | None = None  # to train on the spec's `tokens`, if it gives them
    usd: float | None = None  # for those days, if it also gives a price

    def __repr__(self) -> str:
        figures = f"{self.step_s:.3g} s a step, {self.peak_gib:.1f} GiB, MFU {self.mfu:.1%}"
        figures += f", {self.days:.3g} days" if self.days else ""
        figures += f", ${self.usd:,.0f}" if self.usd else ""
        return f"<Plan {self.layout}: {figures}>"

    @property
    def stage_layers(self) -> tuple[int, ...]:
        return tuple(chunk.layers for chunk in self.chunks)

    @cached_property
    def communication_s(self) -> Mapping[str, float]:
        """The part "collectives in ops" of `parts_s`, by "tp", "cp", "ep" and perhaps "other"."""
        users_axes = self.program.graph.placed or self.layout.sharded is not None
        return {name: us / 1e6 for name, us in self.step.op_communication_us(users_axes).items()}

    @cached_property
    def offload_s(self) -> float:
        """How much of the part "data-parallel traffic" is copies to and from the host."""
        return self.step.offload_us / 1e6

    def timeline(self) -> list[TimedAction]:
        """The simulated step's actions. With very many micro-batches, only the simulated ones."""
        spans = timeline(self.layout, self.step.times / 1e6, self.step.work.micro_batches)
        end_s = max(span.end_s for span in spans)
        finishes = enumerate((self.step.finish / 1e6).tolist())
        return spans + [
            TimedAction(rank, "O", rank, 0, end_s, end_s + finish_s) for rank, finish_s in finishes
        ]

    @property
    def memory(self) -> Memory:
        """The memory of the fullest pipeline stage."""
        return max(self.stage_memory, key=lambda memory: memory.total)

    @property
    def peak_gib(self) -> float:
        return self.memory.total / 2**30

    @property
    def peak_gib_range(self) -> tuple[float, float]:
        """A 90 % interval."""
        return peak_range(self.peak_gib, self.program.framework)


@dataclass(frozen=True)
class Solved:
    """The result of the per-op sharding search, whether or not it is among the fastest plans."""

    plan: Plan | None
    gap: float | None  # how far below its time the solver's bound lies; None if it has no bound
    seconds: float
    reason: str = ""  # why there is no plan
    smallest: Plan | None = None  # the plan with the least memory, of those that do not fit


@dataclass(frozen=True)
class Ranking:
    """The result of the layout search: the fastest plans, and what was searched or excluded."""

    plans: tuple[Plan, ...]  # fastest first, but for a module: see `Planning._applicable_first`
    searched: int
    limit_bytes: float
    excluded: tuple[str, ...]  # why some layouts cannot run
    fusions: tuple[Fusion, ...]  # under the first plan
    solved: Solved | None = None
