"""The time of each piece of a rank program's work, as the cost model estimates it.

Nothing here knows what overlaps or waits. `passes.py` makes passes of these times.
"""

from collections.abc import Iterable, Sequence
from math import nan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.cost_model import PROVENANCES, CannotRun, Estimate
from harness.costs.roofline import Group
from harness.layout.stages import Array
from harness.measure.job import Job
from harness.program.work import Groups, Lane, Launches, LocalSizes, Message, Work, WorkList
from harness.simulate.constants import TRITON_LAUNCHES, Constants
from harness.simulate.cost import Cost, communication_cost, communication_us
from harness.simulate.op_times import OpTimes

Sized = Launches | Message
_CONSTANT_OF = {
    Lane.MATMUL: "matmul",
    Lane.ATTENTION: "attention",
    Lane.OTHER: "pointwise",
    Lane.OPTIMIZER: "optimizer",
}


class Estimates(NamedTuple):
    """Work, and arrays with an entry for each piece: its place in the program, then its `Cost`."""

    work: tuple[Work, ...]
    owner: NDArray[np.intp]
    phase: NDArray[np.intp]
    lane: NDArray[np.intp]
    weight_gradient_share: Array
    hides_dispatch: NDArray[np.bool_]
    host: Array  # with a column for each field of `Host`
    time_us: Array
    provenance: Array
    uncertainty: Array
    launches: Array
    nodes: Array
    ranks: Array
    hops: Array
    groups: Array

    @classmethod
    def of(cls, work: WorkList, costs: Array) -> "Estimates":
        """`costs` are by task and field, and may have a dimension for layouts before those."""
        places = work.owner, work.phase, work.lane, work.weight_gradient_share
        about = *places, work.hides_dispatch, work.host
        return cls(work.items, *about, *costs.swapaxes(0, -2)[work.task_index].T)

    @classmethod
    def joined(cls, parts: Sequence["Estimates"]) -> "Estimates":
        lists, *arrays = zip(*parts, strict=True)
        return cls(sum(lists, ()), *map(np.concatenate, arrays))

    def host_us(self, constants: Constants) -> Array:
        """The host's time for each."""
        eager, modules, per_expert, routings, _ = self.host.T
        launches_us = (
            self.launches * eager * constants["launch_us"] + modules * constants["module_us"]
        )
        for_experts = self.groups * per_expert * constants["expert_launch_us"]
        return launches_us + for_experts + routings * constants["routing_us"]

    def training_us(self, constants: Constants) -> Array:
        """The time that each takes in training, before any of it is hidden."""
        as_op = self.time_us * op_factors(constants)[self.lane]
        is_routed = (self.lane == Lane.DISPATCH) & (self.nodes > 1)
        sent = communication_us(self, constants) * constants["dispatch_network"] ** is_routed
        return np.where(self.lane <= Lane.OPTIMIZER, as_op, sent)


def op_factors(constants: Constants) -> Array:
    """An op's time in training over its time in a benchmark, by lane."""
    factors = np.ones(len(Lane))
    factors[list(_CONSTANT_OF)] = [constants[name] for name in _CONSTANT_OF.values()]
    factors[Lane.ATTENTION] *= constants["matmul"]  # it runs under the same sustained load
    return factors * constants["pace"]


class Estimator:
    def __init__(self, op_times: OpTimes, counts_triton_launches: bool) -> None:
        """Where our kernels only stand in for a trainer's, its `launch_us` covers them."""
        self.op_times, self.cost_model = op_times, op_times.cost_model
        self._counts_triton_launches = counts_triton_launches
        self._costs: dict[tuple[Sized, Lane], Cost] = {}
        self._failures: dict[Sized, CannotRun] = {}

    def estimate(self, work: WorkList, sizes: LocalSizes, groups: Groups) -> Estimates:
        """Raises `CannotRun` if one of the ops has failed on the device."""
        tasks = [task.sized(sizes, groups) for task in work.tasks]
        costs = self.costs(work, [tasks])[0]
        if failed := self._failures and [task for task in tasks if task in self._failures]:
            raise self._failures[failed[0]]
        return Estimates.of(work, costs)

    def costs(self, work: WorkList, sized: Sequence[Sequence[Sized]]) -> Array:
        """By layout, task and field, from each layout's tasks. One that cannot run takes NaN."""
        distinct: dict[tuple[Sized, Lane], int] = {}
        keys = (key for tasks in sized for key in zip(tasks, work.tasks.values(), strict=True))
        places = [distinct.setdefault(key, len(distinct)) for key in keys]
        if new := [key for key in distinct if key not in self._costs]:
            self.prefetch(task for task, _ in new)
            self._costs.update((key, self._cost(*key)) for key in new)
        found = np.array([self._costs[key] for key in distinct], float)[places]
        return found.reshape(len(sized), len(work.tasks), len(Cost._fields))

    def prefetch(self, tasks: Iterable[Sized]) -> None:
        """The cost model is far quicker with many at once."""
        jobs, collectives = [], []
        for task in tasks:
            if isinstance(task, Launches):
                jobs.append(task.job)
            elif not _has_own_kernel(task):
                collectives.append((task.kind, task.group, task.bytes))
        self.op_times.prefetch(jobs)
        self.cost_model.prefetch(collectives=collectives)

    def op(self, job: Job, lane: Lane) -> Estimate:
        return self.op_times.op(job, _CONSTANT_OF.get(lane, "link"))

    def collective(self, kind: str, group: Group, size: float) -> Cost:
        return communication_cost(
            self.cost_model, kind, group, self.cost_model.collective(kind, group, size)
        )

    def _cost(self, task: Sized, lane: Lane) -> Cost:
        if isinstance(task, Message):
            if not (task.routed and _has_own_kernel(task)):
                return self.collective(task.kind, task.group, task.bytes)
            dispatcher, hidden, top_k, is_combine = task.routed
            tokens = max(round(task.bytes / (2 * hidden * top_k)), 1)
            sent = dispatcher, task.group, tokens, hidden, top_k, is_combine
            return communication_cost(
                self.cost_model, task.kind, task.group, self.cost_model.dispatch(*sent)
            )
        job, runs = task
        try:
            time_us, provenance, uncertainty = self.op(job, lane)
        except CannotRun as failure:
            self._failures[task] = failure
            return Cost(nan)
        is_triton = job.impl not in ("eager", "compile")  # as the user's own is taken to be
        launches = (
            TRITON_LAUNCHES if is_triton and self._counts_triton_launches else job.touches_data
        )
        operands = job.instance.call.operands
        groups = operands[0].shape[0] * (1 + job.backward) if lane == Lane.MATMUL else 0
        about = PROVENANCES.index(provenance), uncertainty, runs * launches
        return Cost(runs * time_us, *about, groups=groups)


def _has_own_kernel(message: Message) -> bool:
    return bool(message.routed and message.routed.dispatcher != "alltoall")
