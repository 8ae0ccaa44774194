"""Measure the ops that a cost table lacks, and store them in it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Self

from harness.costs.device import device_of
from harness.costs.table import CostTable
from harness.measure import sustained
from harness.measure.job import Job
from harness.measure.machine import require_usable
from harness.measure.pool import Pool
from harness.measure.record import OUT_OF_BUDGET, CostKey, Machine, Measurement
from harness.spec.schema import Spec
from harness_kernels.check import available

Progress = Callable[[int, int, float], None]  # measurements done and known of, and seconds left
log = logging.getLogger("harness")
_OUTCOMES = ("new", "reused", "skipped", "failed", "dry")


@dataclass(frozen=True)
class Measured:
    """What one run did on this machine. Forward and backward each count as a measurement."""

    device: str
    machine: Machine = field(repr=False)
    seconds: float
    new: int
    reused: int
    skipped: int
    failed: int
    rows: tuple[Measurement, ...] = field(repr=False)
    dry: int = 0  # those that ran on the dry GPU, and so have no time

    def data(self) -> dict[str, str | int]:
        """The device and the count of each outcome, as the JSON output gives them."""
        outcomes = (name for name in _OUTCOMES if name != "dry" or self.machine.dry)
        return {"device": self.device, **{name: getattr(self, name) for name in outcomes}}


class Calibration:
    """One measuring session under a time budget. A context manager: its workers end with it."""

    def __init__(
        self,
        spec: Spec,
        table: CostTable,
        machines: Sequence[Machine],
        tag: str = "",
        progress: Progress | None = None,
        in_step: bool = False,
    ) -> None:
        self.spec, self.table, self.machine, self.progress = spec, table, machines[0], progress
        self.device = device_of(self.machine).name
        require_usable(self.machine)
        # The dry GPU has no set: it neither reuses rows nor adds any.
        identity = self.device, self.machine.software, tag
        self.set_id = None if self.machine.dry else table.open_set(*identity)
        self.rows = self.stored()
        # Triton's interpreter, which is all that a CPU has, says nothing of a kernel's time.
        self._impls = {
            impl for impl in spec.impls if impl != "triton" or (self.machine.gpu and available())
        }
        self._pool = Pool(machines, in_step=in_step)
        self._seen: dict[CostKey, tuple[str, Measurement]] = {}
        self._began, self._started = monotonic(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    @property
    def left_s(self) -> float:
        return self.spec.calibrate.budget_s - (monotonic() - self._began)

    def stored(self) -> dict[CostKey, Measurement]:
        return {} if self.set_id is None else self.table.measurements(self.set_id)

    def wants(self, job: Job) -> bool:
        """Whether the spec's categories and implementations include the job."""
        op, categories = job.instance.call.op, self.spec.calibrate.categories
        in_category = categories is None or bool({op.category, op.declared} & set(categories))
        # A fused region is timed whole only as the baseline of another implementation.
        if job.recipe and self._impls <= {"eager"} and not (job.is_swept or job.load):
            return False
        return in_category and (job.impl in self._impls or job.load is not None)

    def lacks(self, job: Job) -> bool:
        """Whether this run should still measure the job.

        An extrapolated or flagged row is retaken only under a larger budget than it had.
        """
        seen = self._seen.get(job.key)  # a round can run out of time before the run does
        if (seen and seen[1].note != OUT_OF_BUDGET) or not self.wants(job):
            return False
        row = self.rows.get(job.key)
        if row is None or row.time_us is None or (self.machine.gpu and row.is_thin):
            return True
        partial = row.lacks_cold_start and not self.machine.gpu
        unreliable = row.status == "fitted" or row.flags or partial
        return bool(unreliable) and row.budget_s < self.spec.calibrate.budget_s

    def ensure(self, jobs: Iterable[Job], share: float = 1.0, to_come: float = 0) -> None:
        """Measure the jobs that the table lacks, and count the others as reused.

        For the progress, `to_come` says how many times as many jobs are still to follow.
        """
        distinct = {job.key: job for job in jobs if self.wants(job)}
        lacking = [job for job in distinct.values() if self.lacks(job)]
        for key, job in distinct.items():
            if key not in self._seen and not self.lacks(job):
                self._seen[key] = "reused", self.rows[key]
        later = round(to_come * len(distinct))
        if later and not lacking:
            self._report(len(self._seen) + later)
        self.measure(lacking, share, later)

    def measure(self, jobs: Sequence[Job], share: float = 1.0, later: int = 0) -> None:
        """Measure the jobs afresh, in at most this share of the time that is left."""
        if not jobs:
            return
        total = len(self._seen.keys() | {job.key for job in jobs}) + later
        self._start()
        self._report(total)
        for row in self._pool.measure_all(jobs, self.left_s * share):
            if self.record(row).note != OUT_OF_BUDGET:  # those come by the thousand
                self._report(total)
        self.rows = self.stored()

    def measure_one(self, job: Job, seconds: float) -> Measurement:
        self._start()
        return self.record(self._pool.measure(job, seconds))

    def ensure_sustained(self) -> None:
        """Measure the slowdown under sustained load, once a set, if the budget is ample."""
        known = self.rows.get(sustained.KEY)
        lacking = not (known and known.time_us) or known.is_thin
        if self.machine.gpu and lacking and self.left_s > 5 * sustained.LOAD_S:
            self._start()
            if (row := self._pool.measure_sustained()).key == sustained.KEY:
                self.record(row)
                self.rows = self.stored()

    def record(self, row: Measurement) -> Measurement:
        """Count the row's outcome, and store it unless it says less than the table does."""
        row = replace(row, budget_s=self.spec.calibrate.budget_s)
        if self.machine.dry:
            row = row.without_times()
        if row.falls_back:
            label = f"{row.call}, {row.key.direction}"
            log.warning("warning: %s: %s. The cost model estimates it.", label, row.note)
        # Running out of the budget says nothing about the op, and timing out less than a time does.
        timed = (old := self.rows.get(row.key)) and old.time_us is not None
        if self.set_id is not None and row.note != OUT_OF_BUDGET and not (row.timed_out and timed):
            self.table.add(self.set_id, row)
        self._seen[row.key] = "new" if row.time_us is not None else row.status, row
        return row

    def summary(self) -> Measured:
        counts = Counter(outcome for outcome, _ in self._seen.values())
        return Measured(
            self.device,
            self.machine,
            monotonic() - self._began,
            **{outcome: counts[outcome] for outcome in _OUTCOMES},
            rows=tuple(row for _, row in self._seen.values()),
        )

    def _start(self) -> None:
        """Start the workers. Their first start is not charged to the budget."""
        if not self._started:
            before, self._started = monotonic(), True
            self._pool.start()
            self._began += monotonic() - before

    def _report(self, total: int) -> None:
        if self.progress:
            self.progress(len(self._seen), total, max(self.left_s, 0))
