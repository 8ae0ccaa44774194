"""The report: the answer first, then its parts, then where its figures came from."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from harness.errors import InputError
from harness.plan.plan import Plan
from harness.report.provenance import provenance
from harness.report.result import Planned, Result
from harness.report.summary import (
    PLAN_HEADERS,
    SWEEP_HEADERS,
    outlook,
    plan_rows,
    sources,
    sweep_rows,
    title,
)
from harness.report.text import duration, escape, markdown_table, micros, percent, rate, size
from harness.spec.schema import Spec

_MEMORY_PARTS = {
    "optimizer": "optimizer state",
    "activations": "saved activations",
    "communication": "ZeRO buffers",
    "allocator": "allocator slack",
}
MOST_OPS = 60
_NO_TIME_US = 0.01  # as a view takes on a GPU


def write_report(result: Result, out: str | os.PathLike[str] = "reports") -> Path:
    """Write the markdown report into the folder `out`, and return its path."""
    return write_file(report_path(result.spec, out), "\n\n".join(_sections(result)) + "\n")


def report_path(spec: Spec, out: str | os.PathLike[str]) -> Path:
    suffix = "-".join(spec.source.overrides.values())
    safe = re.sub(r"[^A-Za-z0-9_.=-]+", "_", suffix)
    if safe != suffix or len(safe) > 80:  # two sets of overrides never share a file
        safe = f"{safe[:60]}-{sha256(suffix.encode(errors='replace')).hexdigest()[:8]}"
    return Path(out) / f"{spec.source.path.stem}{'-' * bool(safe)}{safe}.md"


def write_file(path: Path, text: str) -> Path:
    """Whole or not at all, so that a failure leaves the last report as it was."""
    draft = path.with_name(f".{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="replace")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"{path}: cannot write it: {error.strerror}.\n  Name another folder with --out."
        ) from None
    return path


def _sections(result: Result) -> Iterator[str]:
    planned = result.planned
    yield f"# {escape(title(result.spec.name, planned) if planned else result.spec.name)}"
    if planned:
        best = result.plans[0]
        yield from _recommendation(best, planned)
        yield from _runners_up(planned)
        yield from _time(best)
        yield from _memory(best, planned)
        yield from _ops(best, planned)
    if result.points:
        yield "## Sweeps"
        yield markdown_table(SWEEP_HEADERS, sweep_rows(result))
    yield from provenance(result)


def _recommendation(best: Plan, planned: Planned) -> Iterator[str]:
    graph, layout = planned.graph, best.layout
    yield "## Recommended layout"
    yield f"**{layout}**: {outlook(best)}."
    rows = [
        ("throughput", f"{rate(best.tokens_per_s)} {'tokens' if graph.seq > 1 else 'samples'}/s"),
        ("MFU", percent(best.mfu)),
        ("parameters", f"{graph.params:,}"),
        ("global batch", f"{graph.batch:,}" + f" × {graph.seq:,} tokens" * (graph.seq > 1)),
        ("micro-batches a step", f"{layout.micro_batches(graph):,}"),
        ("figures behind the time", sources(best)),
    ]
    if layout.pp > 1:
        rows.insert(5, ("layers in each 1F1B stage", ", ".join(map(str, best.stage_layers))))
    yield markdown_table(("", "prediction"), rows)
    if graph.placed:
        yield "The spec places its own tensors, so this one layout was priced as it is written."
    if not planned.sets:
        device = escape(planned.prices.cluster.device.name)
        yield (
            f"The cost table has no measurements of {device}. To measure the ops under your own "
            "software, use `harness run` on a machine with one such device."
        )


def _runners_up(planned: Planned) -> Iterator[str]:
    ranking = planned.ranking
    yield "## Runners-up"
    yield f"The fastest that fit, of {ranking.searched:,} layouts:"
    slower = (f"+{percent(each.step_s / ranking.plans[0].step_s - 1)}" for each in ranking.plans)
    rows = zip(plan_rows(ranking.plans), slower, strict=True)
    yield markdown_table((*PLAN_HEADERS, "slower"), ([*row, gap] for row, gap in rows))
    if ranking.excluded:
        yield markdown_table(
            ("some layouts were excluded because",), zip(ranking.excluded[:MOST_OPS])
        )


def _time(best: Plan) -> Iterator[str]:
    yield "## Where the time goes"
    yield "One step on the busiest stage. Traffic counts only where compute does not hide it."
    parts = [*((part, s) for part, s in best.parts_s.items() if s), ("step", best.step_s)]
    rows = ((part, duration(s), percent(s / best.step_s)) for part, s in parts)
    yield markdown_table(("part", "time", "share"), rows)


def _memory(best: Plan, planned: Planned) -> Iterator[str]:
    device, memory = planned.prices.cluster.device, best.memory
    yield "## Where the memory goes"
    yield (
        f"One device of the fullest stage. It has {size(device.memory_bytes)}, of which a layout "
        f"may fill {size(planned.ranking.limit_bytes)}."
    )
    parts = [*((part, n) for part, n in memory._asdict().items() if n), ("peak", memory.total)]
    rows = (
        (_MEMORY_PARTS.get(part, part), size(n), percent(n / memory.total)) for part, n in parts
    )
    yield markdown_table(("part", "memory", "share"), rows)
    if best.layout.pp > 1:
        yield f"Peak by stage: {', '.join(size(each.total) for each in best.stage_memory)}."


def _ops(best: Plan, planned: Planned) -> Iterator[str]:
    """Ops with one signature share a row."""
    names: dict[str, list[str]] = defaultdict(list)
    calls: dict[str, int] = defaultdict(int)
    prices: dict[str, dict[bool, tuple[float, str]]] = defaultdict(dict)
    shown = {}
    for piece in best.program.pieces:
        for name, job, _ in piece.uses:
            price, key = planned.prices.op(job), job.key.signature
            prices[key][job.backward], shown[key] = price[:2], job.instance.call
            if not job.backward:
                names[key].append(name.rpartition(".")[2])
                calls[key] += piece.segment.count
    totals = {key: calls[key] * sum(t for t, _ in prices[key].values()) for key in shown}
    keys = sorted(
        (key for key in totals if totals[key] > _NO_TIME_US * calls[key]),
        key=totals.__getitem__,
        reverse=True,
    )
    yield "## Ops"
    yield (
        "One micro-batch through the whole model, at one device's shapes, costliest first"
        + (f" (the first {MOST_OPS} of {len(keys):,})." if len(keys) > MOST_OPS else ".")
    )
    yield markdown_table(
        ("name", "op", "inputs", "calls", "forward", "backward", "share", "source"),
        (
            (
                ", ".join([*dict.fromkeys(names[key])][:4]),
                shown[key].op.name,
                " ".join(map(str, shown[key].operands)),
                calls[key],
                *(micros(prices[key].get(back, (None,))[0]) for back in (False, True)),
                percent(totals[key] / sum(totals.values())),
                ", ".join(dict.fromkeys(source for _, source in prices[key].values())),
            )
            for key in keys[:MOST_OPS]
        ),
    )
