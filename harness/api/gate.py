"""The regression gate measures its suspects again, so that one bad moment does not fail it."""

import logging
from dataclasses import replace

from harness.api.calibrations import stored_jobs
from harness.costs.compare import Change, Comparison, is_suspect
from harness.costs.device import device_of
from harness.measure.job import Job
from harness.measure.machine import this_machine
from harness.measure.pool import Pool
from harness.measure.record import OUT_OF_BUDGET, Machine
from harness.spec.schema import Spec

log = logging.getLogger("harness")
RETAKES = 2


def remeasured(comparison: Comparison, spec: Spec, own_spec: bool) -> Comparison:
    """The comparison, once its suspects have been measured again here. Nothing is stored.

    A suspect is cleared by the first retake that passes. Each round has a new worker process.
    """
    machine, changes = this_machine(), list(comparison.changes)
    job_for = stored_jobs(spec, own_spec)
    jobs: dict[int, Job] = {}
    for index, change in enumerate(changes):
        if is_suspect(change):
            assert change.base
            assert change.new
            job = job_for(
                replace(change.new.row, status="measured", time_us=change.base.row.time_us)
            )
            if obstacle := _obstacle(change, job, machine):
                changes[index] = change._replace(not_retaken=obstacle)
            elif job:
                jobs[index] = job
    for _ in range(RETAKES):
        if not (jobs := {index: job for index, job in jobs.items() if is_suspect(changes[index])}):
            break
        distinct = list({job.key: job for job in jobs.values()}.values())
        log.info("Measuring again: %d of the ops, before they fail the gate.", len(distinct))
        pool = Pool([machine])
        try:
            pool.start()
            seconds = spec.calibrate.budget_s / RETAKES
            rows = {row.key: row for row in pool.measure_all(distinct, seconds)}
        finally:
            pool.close()
        for index, job in jobs.items():
            if (row := rows[job.key]).note != OUT_OF_BUDGET:
                changes[index] = changes[index].with_retake(row, comparison.threshold)
            elif not changes[index].retakes:
                changes[index] = changes[index]._replace(not_retaken="--budget ran out")
    return Comparison.of(comparison.threshold, changes)


def _obstacle(change: Change, job: Job | None, machine: Machine) -> str:
    """Why measuring here would say nothing of NEW. Empty if it would."""
    assert change.new
    if machine.dry or machine.fault:
        return "nothing can be timed on this machine"
    if (change.new.device, change.new.software) != (device_of(machine).name, machine.software):
        return "NEW is of another device or other software than this machine's"
    if job is None:
        return "the table alone cannot rebuild the op. If a spec has its code, give --spec"
    return "" if job.key == change.new.row.key else "its source has changed since NEW was measured"
