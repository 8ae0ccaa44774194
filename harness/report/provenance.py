"""The report's last sections: kernels, measurements, sources and assumptions."""

from collections.abc import Iterator

from harness.costs.calibration import Measured
from harness.costs.cost_model import Estimate
from harness.measure.record import Measurement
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
        yield from _measurements(result.measured, result.planned)
    if result.notes or result.planned:
        yield "## Where the figures came from"
    yield from map(escape, result.notes)
    if result.planned:
        yield from _sources(result.planned)


def _kernels(result: Result) -> Iterator[str]:
    fusions = result.planned.ranking.fusions if result.planned else ()
    if fusions or result.interpreted:
        yield "## Fused kernels"
    if fusions:
        impls, used = list(fusions[0].fused), result.plans[0].program.impls
        yield (
            "One micro-batch through the whole model, forward and backward. Bytes are counted from "
            "the ops' tensors, eager → fused."
        )
        yield markdown_table(
            (
                "kernel",
                "ops",
                "eager",
                *impls,
                "bytes moved",
                "saved for backward",
                "the plan uses",
            ),
            (
                (
                    *(each.kernel, len(each.fused_ops.instructions[0].node.replaces)),
                    *map(_price, (each.eager, *each.fused.values())),
                    f"{size(each.eager_ops.moved_bytes)} → {size(each.fused_ops.moved_bytes)}",
                    f"{size(each.eager_ops.saved_bytes)} → {size(each.fused_ops.saved_bytes)}",
                    used.get(each.kernel, "eager"),
                )
                for each in fusions[:_MOST_ROWS]
            ),
        )
    if result.interpreted:
        yield (
            "With no GPU here, the kernels were checked against torch in Triton's interpreter, at "
            "small shapes. No time was stored for them."
        )
        yield markdown_table(
            ("kernel", "check", "worst case"),
            ((c.kernel, "passed" if c.passed else "FAILED", c.detail) for c in result.interpreted),
        )


def _part(scale: float) -> str:
    return f"1/{scale:,.0f} of its work" if scale >= 2 else "a smaller size"


def _price(price: Estimate | None) -> str:
    return f"{micros(price.time_us)}, {price.provenance}" if price else "failed"


def _measurements(measured: Measured, planned: Planned | None) -> Iterator[str]:
    yield "## Run on the dry GPU" if measured.machine.dry else "## Measured on this machine"
    apart = planned and planned.cost_model.cluster.device.name != measured.device
    cpu = not measured.machine.gpu
    method = "CPU clock, warm cache" if cpu else "device events, cold cache"
    how = "They ran" if measured.machine.dry else f"Medians ({method})"
    yield escape(
        f"{counts(measured)} {how} under {versions(measured.machine.software)}."
        + " These are the winner's ops on another device; the plan does not use them." * bool(apart)
    )
    rows = sorted(measured.rows, key=lambda row: (row.time_us is not None, -(row.time_us or 0)))
    table = markdown_table(
        ("call", "pass", "time", *["cold caches add"] * cpu, "spread", "samples", "source"),
        (
            (
                row.call,
                row.key.direction + f", {row.key.impl}" * (row.key.impl != "eager"),
                micros(row.time_us),
                *[micros(row.launch_us)] * cpu,
                percent(row.spread) if row.spread is not None and row.samples > 2 else "",
                row.samples or "",
                f"fitted from {_part(row.scale)}"
                if row.status == "fitted"
                else ": ".join(filter(None, (row.status, _backend(row), row.flags, row.note))),
            )
            for row in rows[:_MOST_ROWS]
        ),
    )
    yield folded("Each measurement, slowest first", table) if planned else table
    if len(rows) > _MOST_ROWS:
        yield f"The other {len(rows) - _MOST_ROWS:,} are in the cost table."


def _backend(row: Measurement) -> str:
    return row.shape.name if row.shape.name.startswith("sdpa_") else ""


def _cold_starts(planned: Planned) -> str:
    lacking = sum(row.lacks_cold_start for row in planned.cost_model.rows.values())
    return (
        f". {lacking:,} rows lack what cold caches add, so the step is too short: measure again "
        "with a larger --budget"
        if lacking
        else ". A price is the warm time plus, for short ops, what cold caches add"
    )


def _sources(planned: Planned) -> Iterator[str]:
    cluster, profile, known = planned.cost_model.cluster, planned.cost_model.profile, planned.sets
    device, shares = cluster.device, planned.ranking.plans[0].provenance
    table = f"the cost table has nothing for {device.name}"
    if known:
        table = f"this very op on {device.name}, under "
        table += "; ".join(versions(each.software) for each in known)
        table += "" if device.gpu else _cold_starts(planned)
    sheet = f"a roofline of {device.tflops:,g} TFLOP/s and {device.memory_gb_per_s:,g} GB/s"
    if device.nominal:
        sheet = f"{device.name} has no datasheet, so this is a nominal roofline"
        sheet += ", from its multiprocessors and clocks" * device.gpu
    elif profile:
        sheet += ", with the launch costs, tiles and shares of those rates that are usual on GPUs"
    fitted = f"a model of {device.name}, fitted to the cost table"
    if profile and profile.credits:
        makers = "; ".join(dict.fromkeys(profile.credits.values()))
        fitted = f"the profile of {device.name}, fitted to measurements by {makers}"
        fitted += ", and corrected by the cost table" * bool(planned.cost_model.rows)
    links = f"; collectives as rings on {device.link_gb_per_s:,g} GB/s links" * (
        cluster.devices > 1
    )
    if cluster.devices > cluster.node_size:
        links += f" and {cluster.inter_node_gbps:,g} Gbit/s between nodes"
    meanings = {
        "measured": table,
        "fitted": fitted,
        "datasheet": sheet + links,
    }
    rows = ((name, percent(shares[name]), meaning) for name, meaning in meanings.items())
    yield markdown_table(("source", "share of the step", "meaning"), rows)
    constants = planned.ranking.plans[0].step.constants
    yield (
        "The range is a 90 % interval, calibrated on published training runs (docs/accuracy.md). "
        "These constants join the ops' own times to the step; docs/planner.md says what each is."
    )
    yield folded(
        "Constants",
        markdown_table(("constant", "value"), ((k, rate(v)) for k, v in constants.items())),
    )
    if planned.assumed:
        yield markdown_table(("left to its default", "value"), planned.assumed.items())
