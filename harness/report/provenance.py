"""The report's last sections: kernels, measurements, sources and assumptions."""

from collections.abc import Iterator

from harness.costs.calibration import Measured
from harness.costs.cost_model import Estimate
from harness.graph.fusion.names import without_hashes
from harness.measure.record import Measurement
from harness.report.caveats import assumptions
from harness.report.result import Planned, Result
from harness.report.summary import counts
from harness.report.text import (
    escape,
    folded,
    markdown_table,
    micros,
    percent,
    rate,
    size,
    versions,
)

_MOST_ROWS = 200


def provenance(result: Result) -> Iterator[str]:
    yield from _kernels(result)
    if result.measured:
        yield from _measurements(result, result.measured)
    if result.notes or result.planned:
        yield "## Where the figures came from"
        yield from _sources(result.planned) if result.planned else map(escape, result.notes)


def _kernels(result: Result) -> Iterator[str]:
    fusions = result.planned.ranking.fusions if result.planned else ()
    if fusions or result.interpreted:
        yield "## Fused kernels"
    if fusions and result.planned:
        yield from _fusions(result, result.planned)
    if result.interpreted:
        failed = sum(not check.passed for check in result.interpreted)
        yield (
            "With no GPU here, harness's kernels were checked against torch in an interpreter, at "
            f"small shapes, and {failed or 'none'} failed. No time was stored for them."
        )
        rows = (
            (result.shown(check.kernel), "passed" if check.passed else "FAILED", check.detail)
            for check in result.interpreted
        )
        yield folded("Each check", markdown_table(("kernel", "check", "worst case"), rows))


def _fusions(result: Result, planned: Planned) -> Iterator[str]:
    fusions, used = planned.ranking.fusions[:_MOST_ROWS], planned.best.program.impls
    fused = ", ".join(
        result.shown(fusion.kernel)
        for fusion in fusions
        if used.get(fusion.kernel) in ("triton", "compile")
    )
    if not fused:
        yield "The plan fuses none of these regions."
    elif result.spec.trainer_fuses is None:
        yield escape(f"The plan fuses {fused}.")
    else:
        yield escape(
            f"{result.spec.framework.name} has its own kernels for {fused}. Their times are those "
            "of harness's kernels for the same ops, which stand in for them."
        )
    impls = (_impl_name(result, impl) for impl in fusions[0].fused)
    headers = "region", "ops", "eager", *impls, "bytes moved", "saved for backward", "the plan uses"
    rows = (
        (
            result.shown(fusion.kernel),
            len(fusion.fused_ops.instructions[0].node.replaces),
            *map(_estimate_cell, (fusion.eager, *fusion.fused.values())),
            f"{size(fusion.eager_ops.moved_bytes)} → {size(fusion.fused_ops.moved_bytes)}",
            f"{size(fusion.eager_ops.saved_bytes)} → {size(fusion.fused_ops.saved_bytes)}",
            _impl_name(result, used.get(fusion.kernel, "eager")),
        )
        for fusion in fusions
    )
    caption = "Each region over one micro-batch, forward and backward; bytes are eager → fused"
    yield folded(caption, markdown_table(headers, rows))


def _impl_name(result: Result, impl: str) -> str:
    """Under a trainer that has its own kernels, ours only stand in for those."""
    name = impl.rpartition("@")[0] or impl
    return "fused" if impl == "triton" and result.spec.trainer_fuses is not None else name


def _smaller_size(scale: float) -> str:
    """Names the smaller version of an op from which its time was extrapolated."""
    return f"1/{scale:,.0f} of its work" if scale >= 2 else "a smaller size"


def _estimate_cell(estimate: Estimate | None) -> str:
    return f"{micros(estimate.time_us)}, {estimate.provenance}" if estimate else "failed"


def _measurements(result: Result, measured: Measured) -> Iterator[str]:
    planned = result.planned
    yield "## Run on the dry GPU" if measured.machine.dry else "## Measured on this machine"
    cpu = not measured.machine.gpu
    timer = "CPU clock, warm cache" if cpu else "device events, cold cache"
    method = "They ran" if measured.machine.dry else f"Medians ({timer})"
    caption = f"{counts(measured)} {method} under {versions(measured.machine.software)}."
    if planned and planned.cost_model.cluster.device.name != measured.device:
        caption += " These are the winner's ops on another device; the plan does not use them."
    yield escape(caption)
    rows = sorted(measured.rows, key=lambda row: (row.time_us is not None, -(row.time_us or 0)))
    times = ("time", "cold caches add") if cpu else ("time",)
    table = markdown_table(
        ("call", "pass", *times, "spread", "samples", "source"),
        (_measurement_cells(result, row, cpu) for row in rows[:_MOST_ROWS]),
    )
    yield folded("Each measurement, slowest first", table) if planned or result.points else table
    if len(rows) > _MOST_ROWS:
        yield f"The other {len(rows) - _MOST_ROWS:,} are in the cost table."


def _measurement_cells(result: Result, row: Measurement, cpu: bool) -> tuple[object, ...]:
    direction, impl = row.key.direction, _impl_name(result, row.key.impl)
    times_us = (row.time_us, row.launch_us) if cpu else (row.time_us,)
    if row.status == "fitted":
        source = f"fitted from {_smaller_size(row.scale)}"
    else:
        source = ": ".join(
            filter(None, (row.status, _backend(row), row.flags, without_hashes(row.note)))
        )
    return (
        row.shown_call,
        direction if impl == "eager" else f"{direction}, {impl}",
        *map(micros, times_us),
        percent(row.spread) if row.spread is not None and row.samples > 2 else "",
        row.samples or "",
        source,
    )


def _backend(row: Measurement) -> str:
    return row.shape.name if row.shape.name.startswith("sdpa_") else ""


def _cold_starts(planned: Planned) -> str:
    """How a CPU's measured times allow for cold caches, to append to another sentence."""
    lacking = sum(row.lacks_cold_start for row in planned.cost_model.rows.values())
    return (
        f". {lacking:,} rows lack what cold caches add, so the step is too short: measure again "
        "with a larger --budget"
        if lacking
        else ". An op's estimate is its warm time plus, for short ops, what cold caches add"
    )


def _sources(planned: Planned) -> Iterator[str]:
    """What share of the step is measured, fitted and from a datasheet, and what was assumed."""
    cluster, profile, sets = planned.cost_model.cluster, planned.cost_model.profile, planned.sets
    device, shares = cluster.device, planned.best.provenance
    table = f"the cost table has nothing for {device.name}"
    if sets:
        table = f"this very op on {device.name}, under "
        table += "; ".join(versions(measured.software) for measured in sets)
        table += "" if device.gpu else _cold_starts(planned)
    datasheet = f"a roofline of {device.tflops:,g} TFLOP/s and {device.memory_gb_per_s:,g} GB/s"
    if device.nominal:
        datasheet = f"{device.name} has no datasheet, so this is a nominal roofline"
        if device.gpu:
            datasheet += ", from its multiprocessors and clocks"
    elif profile:
        datasheet += (
            ", with the launch costs, tiles and shares of those rates that are usual on GPUs"
        )
    fitted = f"a model of {device.name}, fitted to the cost table"
    if profile and profile.credits:
        makers = "; ".join(dict.fromkeys(profile.credits.values()))
        fitted = f"the profile of {device.like or device.name}, fitted to measurements by {makers}"
        if device.like and device.like != device.name:
            fitted += f", scaled to the datasheet of {device.name}"
        if planned.cost_model.rows:
            fitted += ", and corrected by the cost table"
    links = ""
    if cluster.devices > 1:
        links = f"; collectives as rings on {device.link_gb_per_s:,g} GB/s links"
    if cluster.devices > cluster.node_size:
        apart = f"NVLink domains of {cluster.node_size}" if cluster.node_size > 8 else "nodes"
        links += f" and {cluster.inter_node_gbps:,g} Gbit/s between {apart}"
    meanings = {
        "measured": table,
        "fitted": fitted,
        "datasheet": datasheet + links,
    }
    rows = ((name, percent(shares[name]), meaning) for name, meaning in meanings.items())
    yield markdown_table(("source", "share of the step", "meaning"), rows)
    constants = planned.best.step.constants
    if assumed := assumptions(planned):
        yield folded(
            "Every default that was assumed", markdown_table(("key", "value"), assumed.items())
        )
    yield folded(
        "The constants that join the ops' times to the step (docs/planner.md says what each is)",
        markdown_table(
            ("constant", "value"), ((name, rate(value)) for name, value in constants.items())
        ),
    )
