"""Measure what a table lacks, into that table."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from time import monotonic

from harness.costs.device import device_of
from harness.costs.table import CostTable
from harness.measure.job import Job
from harness.measure.record import CostKey, Machine, Measurement
from harness.measure.runner import OUT_OF_BUDGET, Runner
from harness.spec.schema import CalibrateSpec

Progress = Callable[[int, int, float], None]  # measurements done and known of, and seconds left


@dataclass(frozen=True)
class Measured:
    """What one run did on this machine. Forward and backward each count as a measurement."""

    device: str
    machine: Machine
    seconds: float
    new: int
    reused: int
    skipped: int
    failed: int
    rows: tuple[Measurement, ...]


class Calibration:
    def __init__(
        self,
        table: CostTable,
        machine: Machine,
        settings: CalibrateSpec,
        progress: Progress | None = None,
    ) -> None:
        self.table, self.machine, self.settings, self.progress = table, machine, settings, progress
        self.device = device_of(machine).name
        self.set_id = table.open_set(self.device, machine.software)
        self.rows = table.measurements(self.set_id)
        self._runner = Runner.on(machine)
        self._seen: dict[CostKey, tuple[str, Measurement]] = {}
        self._began = monotonic()

    @property
    def left_s(self) -> float:
        return self.settings.budget_s - (monotonic() - self._began)

    def wants(self, job: Job) -> bool:
        """Triton's interpreter, which is all that a CPU has, says nothing of a kernel's time."""
        op, categories = job.instance.call.op, self.settings.categories
        in_category = categories is None or bool({op.category, op.declared} & set(categories))
        runs_here = self.machine.gpu or not job.kernel
        return in_category and runs_here and job.key.impl in self.settings.impls

    def lacking(self, jobs: Iterable[Job]) -> list[Job]:
        """The distinct jobs that are still to be measured. The others count as reused."""
        found = {}
        for job in filter(self.wants, jobs):
            row = self.rows.get(job.key)
            if job.key in self._seen:
                continue
            # Only a larger budget could do better than an extrapolation.
            if (
                row
                and row.time_us is not None
                and (row.status == "measured" or row.budget_s >= self.settings.budget_s)
            ):
                self._seen[job.key] = "reused", row
            else:
                found[job.key] = job
        return list(found.values())

    def measure(self, jobs: list[Job], share: float = 1.0) -> None:
        """Spend at most this share of the time that is left."""
        total = len(self._seen) + len(jobs)
        self._report(total)
        for row in self._runner.measure_all(jobs, self.left_s * share):
            self.record(row)
            self._report(total)
        self.rows = self.table.measurements(self.set_id)

    def measure_afresh(self, job: Job, seconds: float) -> Measurement:
        self.record(row := self._runner.measure(job, seconds))
        return row

    def record(self, row: Measurement) -> None:
        row = replace(row, budget_s=self.settings.budget_s)
        if row.note != OUT_OF_BUDGET:  # which says nothing about the op
            self.table.add(self.set_id, row)
        self._seen[row.key] = "new" if row.time_us is not None else row.status, row

    def summary(self) -> Measured:
        counts = Counter(outcome for outcome, _ in self._seen.values())
        return Measured(
            self.device,
            self.machine,
            monotonic() - self._began,
            **{outcome: counts[outcome] for outcome in ("new", "reused", "skipped", "failed")},
            rows=tuple(row for _, row in self._seen.values()),
        )

    def _report(self, total: int) -> None:
        if self.progress:
            self.progress(len(self._seen), total, max(self.left_s, 0))
