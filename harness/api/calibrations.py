"""The calibrations that need no plan: measuring a stored set again, and measuring collectives."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.api.measuring import benchmark_jobs
from harness.costs.calibration import Calibration, Progress
from harness.costs.device import device_of
from harness.costs.rows import collective_row
from harness.costs.table import CostTable
from harness.errors import InputError, suggest
from harness.graph.categories import registry_of
from harness.measure.collectives import (
    GroupShape,
    Timed,
    joined,
    measure_collectives,
    whole_bytes,
    with_links,
)
from harness.measure.job import Job
from harness.measure.machine import machines
from harness.measure.record import Machine, Measurement
from harness.measure.replay import job_of
from harness.report.result import Result
from harness.spec.schema import Spec

log = logging.getLogger("harness")


def stored_jobs(spec: Spec, own_spec: bool) -> Callable[[Measurement], Job | None]:
    """A function from a stored row to the job that times it again, if that can be rebuilt.

    With `own_spec`, the spec is the user's, and supplies the code of its model and kernels. A
    kernel goes by its name, so that an edited one is compared with the old one.
    """
    registry, known = registry_of(spec), benchmark_jobs(spec) if own_spec else []
    by_key = {job.key._replace(impl=job.key.impl_name): job for job in known}
    kernels = {(job.instance.call.op.name, job.key.impl_name): job for job in known if job.load}

    def job_for(row: Measurement) -> Job | None:
        name = row.key.impl_name
        job = by_key.get(row.key._replace(impl=name)) or job_of(row, registry)
        if not job and (kernel := kernels.get((row.op, name))):  # at another layout's shapes
            eager = job_of(replace(row, key=row.key._replace(impl="eager")), registry)
            job = eager and replace(eager, impl=kernel.impl, load=kernel.load)
        return job and replace(job, known_us=row.time_us if row.status == "measured" else None)

    return job_for


def calibrate_like(
    spec: Spec,
    table: CostTable,
    like: str,
    tag: str,
    devices: str | None,
    progress: Progress | None,
    own_spec: bool,
) -> Result:
    """Measure again what the sets tagged `like` hold.

    With `own_spec`, the spec is the user's, and supplies the code of its model and kernels.
    """
    sets = table.sets()
    if not (chosen := [stored for stored in sets if stored.tag == like]):
        remedy = suggest(like, {stored.tag for stored in sets if stored.tag})
        raise InputError(f"--like: {table.path} has no set tagged {like!r}.\n  {remedy}")
    if tag == like:
        raise InputError(f"--tag {tag} would overwrite the set that it repeats.\n  Use a new tag.")
    rows = {
        key: row for stored in chosen[::-1] for key, row in table.measurements(stored.id).items()
    }
    job_for, jobs, lost = stored_jobs(spec, own_spec), [], 0
    for row in rows.values():
        if job := job_for(row):
            jobs.append(job)
        elif row.shape.kind != "sustained":
            lost += 1
    notes = []
    if lost:
        notes.append(
            f"{lost} of the {len(rows)} rows tagged {like!r} cannot be measured from the table "
            "alone. For an imported model or your own kernels, name their spec too; for "
            "collectives, use --collectives."
        )
        log.warning("warning: %s", notes[0])
    # A regression gate must not miss ops for lack of time.
    if "budget_s" not in spec.calibrate.model_fields_set:
        spec = spec.with_budget(max(60.0, *(3 * row.budget_s for row in rows.values())))
    with Calibration(spec, table, machines(devices), tag, progress) as calibration:
        calibration.measure(jobs)
        if any(row.shape.kind == "sustained" for row in rows.values()):
            calibration.ensure_sustained()
        return Result(spec, table.path, measured=calibration.summary(), notes=tuple(notes))


def calibrate_collectives(
    spec: Spec, table: CostTable, tag: str, progress: Progress | None
) -> Result | None:
    """Measure collectives. Every rank calls this; rank 0 writes the table and gets the result."""
    with joined() as hosts:
        mesh = spec.mesh.model_copy(
            update={"axes": {"all": hosts.size}, "devices_per_node": hosts.node_size}
        )
        world = replace(hosts, node_size=mesh.domain_size(device_of(hosts.machine).nvlink_domain))
        timings = measure_collectives(world, world.points, spec.calibrate.budget_s)
        if world.rank:
            list(timings)
            return None
        total = len(world.points)
        with links_calibration(spec, table, world.machine, tag) as calibration:
            for done, timed in enumerate(timings):
                calibration.record(timed_row(timed))
                if progress:
                    progress(done + 1, total, max(calibration.left_s, 0))
            return Result(spec, table.path, measured=calibration.summary())


def links_calibration(spec: Spec, table: CostTable, machine: Machine, tag: str = "") -> Calibration:
    return Calibration(spec, table, [with_links(machine, spec.mesh.fabric)], tag)


def point_row(size: int, shape: GroupShape, kind: str, **figures: Any) -> Measurement:
    return collective_row(kind, *shape, whole_bytes(size, shape.ranks), **figures)


def timed_row(timed: Timed) -> Measurement:
    kind, shape, size, timing = timed
    row = point_row(size, shape, kind, time_us=timing.median_us)
    return replace(
        row, spread=timing.spread, samples=len(timing.samples), launch_us=timing.launch_us
    )
