"""One layout's training step: its time, the parts of that time, and how sure it is."""

from dataclasses import dataclass
from functools import cached_property
from math import exp, hypot

import numpy as np

from harness.costs.cost_model import PROVENANCES
from harness.costs.model.fit import Z90
from harness.layout.layout import Layout
from harness.layout.mesh import dimension_of
from harness.layout.stages import Array
from harness.program.work import Communication, Lane, Phase, Work
from harness.simulate import schedule
from harness.simulate.constants import Constants
from harness.simulate.estimate import Estimates
from harness.simulate.passes import (
    DispatchHides,
    LaneTimes,
    Load,
    Running,
    pass_times,
    sums_by_owner,
)
from harness.simulate.schedule import by_rank

WAITING = "host and stragglers"
# Standard deviations of a step's logarithm.
_ANY_STEP = 0.08
ALL_NETWORK = 0.5  # of a step that is all communication between nodes
ALL_WAITING = 0.3  # of one that is all waiting for the host or for stragglers
_OPS_TOGETHER = 0.5  # the share of the ops' own uncertainty that does not cancel between them


@dataclass(frozen=True)
class StepWork:
    """All the work of one layout, with its estimates. It holds none of the fitted constants."""

    layout: Layout
    estimates: Estimates
    counts: Array  # by chunk and owner
    micro_batches: int
    overlaps_data: bool
    dispatch_hides: DispatchHides = ""


def hiding_passes(pp: int, vpp: Array | int, micro_batches: Array | int) -> Array:
    """An interleaved rank takes pp micro-batches through a chunk before it needs the next."""
    return np.where(vpp > 1, np.minimum(pp, micro_batches), 1)


def _parallelism_of(work: Work, ep: int) -> str:
    """Which of "tp", "cp" and "ep" needs an op's collective; "other" if it runs along dp."""
    assert isinstance(work.task, Communication)
    kind, axis = work.task.parts[-1]  # the parts are of one kind
    if ep > 1 and (kind == "all_to_all" or work.role in ("expert", "dispatch")):
        return "ep"
    return dimension if (dimension := dimension_of(axis)) in ("tp", "cp") else "other"


class Step:
    """A layout's step under one set of constants. Its times are in microseconds."""

    def __init__(self, work: StepWork, constants: Constants) -> None:
        self.work, self.constants, layout = work, constants, work.layout
        running = Running(
            work.micro_batches,
            layout.dp * layout.tp * layout.cp,
            layout.schedule == "zero_bubble",
            work.overlaps_data,
            hiding_passes(layout.pp, layout.vpp, work.micro_batches),
            layout.sharded is not None,
            work.dispatch_hides,
        )
        sums = sums_by_owner(work.estimates, work.counts.shape[1], constants) @ work.counts.T
        load = Load.of(sums.reshape(*sums.shape[:2], layout.vpp, layout.pp))
        *passes, self.finish, self._exposed = pass_times(load, running, constants)
        self.times = np.stack(passes, -1).reshape(-1, 3)  # by chunk, and by `schedule.KINDS`

    @property
    def bound_us(self) -> float:
        """A lower bound on `total_us` that needs no simulation."""
        least = schedule.lower_bound(self.work.layout, self.times, self.work.micro_batches)
        return least + float(self.finish.max())

    @cached_property
    def total_us(self) -> float:
        pipeline = schedule.simulate(self.work.layout, self.times, self.work.micro_batches)
        return pipeline + float(self.finish.max())

    def parts_us(self) -> dict[str, float]:
        """The step's parts on its busiest rank, which add up to it. Their names are JSON keys."""
        in_step = self._in_step(np.array(self._exposed))
        lanes, is_rerun = LaneTimes(*in_step), np.arange(len(Phase)) == Phase.RECOMPUTE
        by_phase = {
            "matmuls": lanes.matmul[~is_rerun],
            "attention": lanes.attention[~is_rerun],
            "other ops": lanes.other[~is_rerun],
            "recompute": (lanes.matmul + lanes.attention + lanes.other)[is_rerun],
            "collectives in ops": in_step[Lane.BLOCKING : Lane.DATA],
            "pipeline sends": lanes.pipeline,
            "data-parallel traffic": lanes.data + lanes.offload,
            "optimizer": lanes.optimizer,
        }
        parts = {part: float(times.sum()) for part, times in by_phase.items()}
        busy = float(self.work.micro_batches * self._passes_us.max() + self.finish.max())
        parts["pipeline bubble"] = (
            max(self.total_us - busy, 0.0) if self.work.layout.pp > 1 else 0.0
        )
        waiting = busy - float(in_step.sum())
        return parts | {WAITING: waiting if waiting > 1e-9 * busy else 0.0}

    @property
    def offload_us(self) -> float:
        """How much of the part "data-parallel traffic" is copies to and from the host."""
        return float(self._in_step(np.array(self._exposed))[Lane.OFFLOAD].sum())

    def op_communication_us(self, users_axes: bool) -> dict[str, float]:
        """The part "collectives in ops", split into "tp", "cp", "ep" and, if there is any, "other".

        With `users_axes` the mesh's axes are not named parallelisms, so all of it is "other".
        Collectives that overlap alike share the exposed time in proportion to their own times.
        """
        estimates, ep = self.work.estimates, self.work.layout.ep
        exposed_us = self._shared_out(estimates.training_us(self.constants)).tolist()
        parts = dict.fromkeys(
            ("tp", "cp", "ep", "other") if users_axes else ("tp", "cp", "ep"), 0.0
        )
        for work, time_us in zip(estimates.work, exposed_us, strict=True):
            if time_us and Lane.BLOCKING <= work.lane <= Lane.BEHIND_ATTENTION:
                name = "other" if users_axes else _parallelism_of(work, ep)
                parts[name] = parts.get(name, 0.0) + time_us
        return parts

    @property
    def provenance(self) -> dict[str, float]:
        """The share of the estimated time that is measured, fitted, or from a datasheet."""
        sources, total = self.work.estimates.provenance, self._exposed_us.sum()
        return {
            name: float(self._exposed_us[sources == index].sum() / total)
            for index, name in enumerate(PROVENANCES)
        }

    @property
    def uncertainty(self) -> float:
        """The standard deviation of the step's logarithm, on a cluster that nothing is known of."""
        estimates, exposed_us = self.work.estimates, self._exposed_us
        network = exposed_us[estimates.nodes > 1].sum() / self.total_us
        waiting = self.parts_us()[WAITING] / self.total_us
        # Summed, and not in quadrature: a model that is wrong is wrong in every layer.
        ops = exposed_us @ estimates.uncertainty / exposed_us.sum()
        return hypot(_ANY_STEP, ALL_NETWORK * network, ALL_WAITING * waiting, _OPS_TOGETHER * ops)

    @property
    def range_s(self) -> tuple[float, float]:
        """A 90 % interval."""
        spread = exp(Z90 * self.uncertainty * self.constants["spread"])
        return self.total_us / 1e6 / spread, self.total_us / 1e6 * spread

    @cached_property
    def _passes_us(self) -> Array:
        """Each rank's time for one micro-batch."""
        return by_rank(self.work.layout, self.times).sum(1)

    @cached_property
    def _runs(self) -> Array:
        """By lane, phase and rank, how often it counts: on the busiest rank, or the last to end."""
        runs = np.zeros((len(Lane), len(Phase), 1, self.work.layout.pp))
        busiest = self._passes_us.argmax()
        runs[:, : Phase.STEP_START, :, busiest] = self.work.micro_batches
        runs[Lane.OPTIMIZER, Phase.BACKWARD, :, busiest] -= 1  # as the first is not accumulated
        runs[:, Phase.STEP_START :, :, self.finish.argmax()] = 1
        return runs

    def _in_step(self, times: Array) -> Array:
        """From times by lane, phase, chunk and rank, to a step's by lane and phase."""
        return (times * self._runs).sum((-2, -1))

    @cached_property
    def _exposed_us(self) -> Array:
        return self._shared_out(self.work.estimates.time_us)

    def _shared_out(self, weights: Array) -> Array:
        """What each piece of work adds to the step, if it has this weight in its lane's time."""
        estimates = self.work.estimates
        by_chunk = (self.work.counts[:, estimates.owner] * weights).T
        in_lanes = np.zeros((len(Lane), len(Phase), len(self.work.counts)))
        np.add.at(in_lanes, (estimates.lane, estimates.phase), by_chunk)
        in_step = (np.array(self._exposed) * self._runs).reshape(in_lanes.shape)
        factors = in_step / np.maximum(in_lanes, 1e-30)
        return (by_chunk * factors[estimates.lane, estimates.phase]).sum(1)
