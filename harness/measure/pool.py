"""Share jobs and a budget out among this machine's workers."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from math import inf

from harness.measure.job import Job
from harness.measure.record import OUT_OF_BUDGET, Machine, Measurement
from harness.measure.runner import Runner
from harness.measure.sustained import LOAD_S, load_job, sustained
from harness.measure.worker import LockstepWorkers, Worker

_HEAVY_SHARE = 6  # matmuls and attention decide a plan, so they get this many shares of time
GRACE_S = 15.0  # beyond an allowance or the budget, before an op counts as hung
_KNOWN_RUNS = 20
_COMPILE_S = 120.0  # torch.compile's first use takes half a minute on a small machine


def budget_shares(job: Job) -> int:
    return _HEAVY_SHARE if job.work.flops else 1


class Pool:
    def __init__(
        self,
        machines: Sequence[Machine],
        clock: Callable[[], float] = time.monotonic,
        in_step: bool = False,
    ) -> None:
        """A worker for each machine. They share the jobs out, or if `in_step` all run each one."""
        workers = [Worker(machine) for machine in machines]
        self.workers: Sequence[Worker | LockstepWorkers] = (
            [LockstepWorkers(workers)] if in_step else workers
        )
        self.gpu = machines[0].gpu
        self.clock, self._threads = clock, ThreadPoolExecutor(len(self.workers))

    def start(self) -> None:
        list(self._threads.map(lambda worker: worker.start(), self.workers))

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self._threads.shutdown(cancel_futures=True)
        for worker in self.workers:  # one may have been starting
            worker.close()

    def measure_all(self, jobs: Sequence[Job], seconds: float) -> Iterator[Measurement]:
        """Measure the jobs within `seconds`. Small ones go first, and pass on their spare time."""
        deadline, shares = self.clock() + seconds, sum(map(budget_shares, jobs))
        idle = list(self.workers)
        busy: dict[Future[Measurement], Worker | LockstepWorkers] = {}

        def finished() -> Iterator[Measurement]:
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                idle.append(busy.pop(future))
                yield future.result()

        # Compiling takes longest and cannot be sized to a budget, so it comes last.
        for job in sorted(
            jobs,
            key=lambda job: (
                job.key.impl_name == "compile",
                job.key.impl_name != "eager",
                job.compiles(self.gpu),
                job.work,
            ),
        ):
            if not idle:
                yield from finished()
            if (left := deadline - self.clock()) > 0:
                allowance = left * min(1, len(self.workers) * budget_shares(job) / shares)
                worker = idle.pop()
                busy[self._threads.submit(self.measure, job, allowance, left, worker)] = worker
            else:
                yield job.record(note=OUT_OF_BUDGET)
            shares -= budget_shares(job)
        while busy:
            yield from finished()

    def measure(
        self,
        job: Job,
        seconds: float,
        left_s: float = inf,
        worker: Worker | LockstepWorkers | None = None,
    ) -> Measurement:
        """Measure one job. `seconds` are its allowance, and `left_s` what remains of the budget."""
        patient_s = seconds + GRACE_S + _KNOWN_RUNS * (job.known_us or 0) / 1e6
        timeout_s = patient_s
        if job.compiles(self.gpu):
            patient_s += _COMPILE_S
            timeout_s = min(patient_s, left_s + GRACE_S)
        task = partial(Runner.measure, job=job, seconds=seconds)
        row = (worker or self.workers[0]).run(task, job, timeout_s)
        cut_short = timeout_s < patient_s and row.timed_out
        return job.record(note=OUT_OF_BUDGET) if cut_short else row

    def measure_sustained(self) -> Measurement:
        job = load_job()
        return self.workers[0].run(partial(sustained, job=job), job, LOAD_S + 2 * GRACE_S)
