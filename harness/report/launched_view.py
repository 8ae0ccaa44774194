"""What `harness verify --dry` shows."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.report.data import plan_data
from harness.report.dry_view import GIB, dry_run_data, error_of, step_notes
from harness.report.text import duration, plain_table, printable, size
from harness.verify.launching import Launched

_LOCAL_LAYERS = (
    "It ran Megatron's local layers, whose attention, RoPE and gradient accumulation are not "
    "fused. The plan's step is with Transformer Engine, and so is shorter."
)


def launched_data(launches: Sequence[Launched]) -> dict[str, Any]:
    plans = [
        {
            "framework": one.export.framework,
            "plan": plan_data(one.plan),
            "dry_run": dry_run_data(one.run, one.step),
            "collectives": {
                kind: {"planned_bytes": planned, "observed_bytes": observed}
                for kind, (planned, observed) in _step_traffic(one).items()
            },
        }
        for one in launches
    ]
    return {"ok": not launch_failures(launches), "plans": plans}


def launch_failures(launches: Sequence[Launched]) -> list[str]:
    return [f"{one.plan.layout}: {error}" for one in launches if (error := error_of(one.run))]


def launched_summary(launched: Launched) -> str:
    run = launched.run
    title = (
        f"{launched.plan.layout}\n{launched.export.trainer.NAME}, as rank {launched.rank} on a dry "
        f"{run.device.name}"
    )
    if error := error_of(run):
        return f"{title}: {error}"
    rows = [
        (name, size(planned), size(observed), f"{planned / observed - 1:+.1%}" if observed else "")
        for name, planned, observed in _figures(launched)
    ]
    if step_s := launched.step.step_s:
        planned_s = launched.plan.step_s
        times = duration(planned_s), duration(step_s), f"{planned_s / step_s - 1:+.1%}"
        rows.append(("step, from its ops", *times))
    low, high = launched.peak_gib_range
    where = "inside" if low <= run.usage.reserved_bytes / GIB <= high else "outside"
    table = plain_table(("", "planned", "observed", "error"), rows)
    lines = [title, table, f"The peak is {where} the plan's range of {low:.1f} to {high:.1f} GiB."]
    if launched.step.step_s and launched.export.framework == "megatron":
        lines.append(_LOCAL_LAYERS)
    if untimed := ", ".join(op.name for op in launched.step.untimed):
        lines.append(printable(f"Ops that cannot be timed: {untimed}."))
    return "\n".join([*lines, *step_notes(launched.step)])


def _figures(launched: Launched) -> Iterator[tuple[str, float, float]]:
    memory, usage = launched.memory, launched.run.usage
    yield "allocated", memory.allocated, usage.allocated_bytes
    yield "reserved", memory.total, usage.reserved_bytes
    yield from ((f"{kind}, a step", *sizes) for kind, sizes in _step_traffic(launched).items())


def _step_traffic(launched: Launched) -> dict[str, tuple[float, float]]:
    """None with fewer than two steps, when the dry run's collectives are the whole run's."""
    return launched.traffic if launched.run.usage.steps > 1 else {}
