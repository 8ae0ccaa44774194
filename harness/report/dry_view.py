"""What `harness dry-run` shows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.dry.record import DryRun, DryStep, FailedAllocation, SourceLine
from harness.report.text import duration, percent, plain_table, printable, size

GIB = 2**30
_MOST_LINES = 8
_WIDEST_CODE = 60
_NOT_IN_JSON = {"allocated_bytes", "reserved_bytes", "node_size", "trace", "untraced"}
_NCCL_GIB = 3  # with less than this to spare, NCCL's own buffers may not fit


def dry_run_data(run: DryRun, step: DryStep) -> dict[str, Any]:
    usage = run.usage.model_dump(mode="json", exclude=_NOT_IN_JSON)
    return {
        "fits": run.fits,
        "peak_gib": run.usage.reserved_bytes / GIB,
        "allocated_gib": run.usage.allocated_bytes / GIB,
        "step_s": step.step_s,
        "parts_s": step.parts_s,
        "provenance": step.provenance,
        "untimed_ops": [op._asdict() for op in step.untimed],
        "device": run.device.name,
        "device_gib": run.device.memory_bytes / GIB,
        "error": error_of(run),
        **usage,
        "notes": [*_notes(run), *step_notes(step)],
    }


def error_of(run: DryRun) -> str | None:
    if failed := run.usage.out_of_memory:
        return f"out of memory on {run.device.name}: {_allocation(failed)}"
    return run.failure and f"the command {run.failure}."


def dry_run_summary(run: DryRun, step: DryStep) -> str:
    return "\n\n".join(_blocks(run, step))


def _blocks(run: DryRun, step: DryStep) -> Iterator[str]:
    usage = run.usage
    verdict = {True: "It fits", False: "It does not fit", None: "It failed"}[run.fits]
    if run.fits and not usage.reserved_bytes:
        verdict = "It did not use the GPU"
    steps = "1 optimizer step" if usage.steps == 1 else f"{usage.steps} optimizer steps"
    yield (
        f"Rank {usage.rank} of {usage.ranks:,} on a dry {run.device.name}, after {steps}\n"
        f"{verdict}: {'the peak is' if run.fits else 'by then it had reached'} "
        f"{usage.reserved_bytes / GIB:,.2f} GiB reserved and "
        f"{usage.allocated_bytes / GIB:,.2f} GiB allocated, "
        f"of {run.device.memory_bytes / GIB:,.2f} GiB"
    )
    if step.step_s:
        yield from _step_blocks(step, step.step_s)
    if usage.holders:
        shown, rest = usage.holders[:_MOST_LINES], usage.holders[_MOST_LINES:]
        rows = [(size(holder.bytes), holder.tensors, *_source(holder)) for holder in shown]
        if rest:
            rest_bytes = sum(holder.bytes for holder in rest)
            rest_tensors = sum(holder.tensors for holder in rest)
            rows.append((size(rest_bytes), rest_tensors, f"{len(rest)} other lines", ""))
        held = "held when it ran out" if usage.out_of_memory else "held at the peak"
        yield plain_table((held, "tensors", "allocated at", ""), rows)
    if usage.collectives:
        headers = ("collectives of " + ("the last step" if usage.steps > 1 else "the run"), "ranks")
        cells = (
            (collective.kind, collective.ranks, collective.calls, size(collective.bytes))
            for collective in usage.collectives
        )
        yield plain_table((*headers, "calls", "bytes"), cells)
    if usage.reads:
        reads = ((read.calls, *_source(read)) for read in usage.reads[:_MOST_LINES])
        yield plain_table(("reads from the device", "at", ""), reads)
    if notes := [*_notes(run), *step_notes(step)]:
        yield "\n".join(map(printable, notes))


def _step_blocks(step: DryStep, step_s: float) -> Iterator[str]:
    parts = [(part, time_s) for part, time_s in step.parts_s.items() if time_s]
    rows = [(part, duration(time_s), percent(time_s / step_s)) for part, time_s in parts]
    shares = step.provenance.items()
    sources = (f"{percent(share)} {name}" for name, share in shares if share >= 0.001)
    yield (
        f"A step takes about {duration(step_s)}, without loading its data. "
        f"Its ops' and collectives' times are {', '.join(sources)}.\n\n"
        + plain_table(("part of the step", "time", "share"), rows)
    )
    if step.untimed:
        ops = [(op.name, op.calls, duration(op.counted_s)) for op in step.untimed]
        yield plain_table(("ops that cannot be timed", "calls", "counted as"), ops)


def step_notes(step: DryStep) -> Iterator[str]:
    if step.obstacle:
        yield f"The step's time is not estimated: {step.obstacle}."
    if step.untimed:
        yield (
            "An op that cannot be timed is counted as one pass over its inputs, so the step may "
            "take longer."
        )
    if step.parts_s.get("pipeline bubble"):
        yield "The pipeline bubble is that of a 1F1B schedule whose stages are all like this one."


def _notes(run: DryRun) -> Iterator[str]:
    usage = run.usage
    if usage.reads:
        lines = "1 line" if len(usage.reads) == 1 else f"{len(usage.reads)} lines"
        yield (
            f"The script read values from the device, on {lines}. No kernel ran to compute them, "
            "so it may have taken another path than on a real GPU. A read that is only logged does "
            "no harm."
        )
    yield from usage.notes
    if run.asked_rank != usage.rank and usage.reserved_bytes:
        yield f"--rank {run.asked_rank} needs --ranks or torchrun, and a process group."
    if usage.caught_out_of_memory and not usage.out_of_memory:
        yield "The script ran out of memory, caught the error, and went on."
    if run.fits is None:
        yield from _dry_only_causes(run)
    if not run.fits:
        return
    if usage.steps < 2:
        yield (
            "Fewer than two steps of a torch optimizer were seen. The peak usually comes in the "
            "second, once the optimizer has its state, which is also the step that is timed."
        )
    if usage.all_collectives and run.device.memory_bytes - usage.reserved_bytes < _NCCL_GIB * GIB:
        yield "NCCL's own buffers are not counted, and may need more memory than is left."


def _dry_only_causes(run: DryRun) -> Iterator[str]:
    """Possible causes of a failure that a real cluster would not have."""
    if run.usage.ranks > 1:
        hint = " Try --rank 0, which needs least from the others." if run.usage.rank else ""
        yield (
            "No other rank ran, and each was taken to hold what this one does. A check across "
            f"ranks, such as a sharded checkpoint's, can fail for that alone.{hint}"
        )
    elif not run.asked_ranks:
        yield "One card was visible. If the command counts on more, give --ranks."


def _allocation(failed: FailedAllocation) -> str:
    place = f"{failed.file}:{failed.line}" if failed.file else _source(failed)[0]
    code = f" ({failed.code})" if failed.code else ""
    return printable(
        f"{place}{code} asked for {size(failed.bytes)}, with {size(failed.free_bytes)} free, "
        f"{size(failed.allocated_bytes)} allocated and {size(failed.reserved_bytes)} reserved."
    )


def _source(line: SourceLine) -> tuple[str, str]:
    """A source line's place and its code, both shortened for a table."""
    if not line.file:
        return "the backward pass", ""
    code = line.code if len(line.code) <= _WIDEST_CODE else line.code[: _WIDEST_CODE - 1] + "…"
    return f"{Path(*Path(line.file).parts[-2:])}:{line.line}", code
