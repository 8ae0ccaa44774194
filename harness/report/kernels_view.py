"""What `kernels list`, `kernels check` and `kernels bench` show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from math import isfinite
from typing import Any

from harness.graph.fusion.names import arguments_text, shown_name, without_hashes
from harness.graph.graph import Graph, Node
from harness.measure.kernel_bench import DRY, Bench, BenchRow
from harness.ops.call import Call
from harness.report.text import (
    escape,
    markdown_table,
    micros,
    percent,
    plain_table,
    printable,
    rate,
    versions,
)
from harness_kernels.check import Check

TARGET_SHARE = 0.9  # of a plain copy's bandwidth


def regions_data(regions: Sequence[Node], graph: Graph) -> dict[str, Any]:
    """`graph` holds the nodes that the regions replace."""
    return {
        "regions": [
            {
                "name": shown_name(node.instance.call.op.name, graph),
                "kernel": node.kernel_name,
                "arguments": arguments_text(node.instance.call),
                "results": [str(output) for output in node.instance.outputs],
                "ops": list(_statements(node, graph)),
            }
            for node in regions
        ]
    }


def _statements(region: Node, graph: Graph) -> Iterator[str]:
    """The region's ops, on its arguments. Any sizes among them are those of the whole batch."""
    call = region.instance.call
    names = dict(zip(region.inputs, call.operand_names, strict=True))
    for node in map(graph.nodes_by_name.__getitem__, region.replaces):
        own = node.instance.call
        step = Call(own.op, *own.fill(names[name] for name in node.inputs))
        first = len(names) - len(set(region.inputs))
        names |= {name: f"t{first + index}" for index, name in enumerate(node.outputs)}
        yield f"{', '.join(names[name] for name in node.outputs)} = {step}"
    yield f"return {', '.join(names[name] for name in region.outputs)}"


def regions_text(data: dict[str, Any]) -> str:
    lines = []
    for region in data["regions"]:
        lines.append(f"{region['name']} {region['arguments']} -> {', '.join(region['results'])}")
        lines += (f"    {statement}" for statement in region["ops"])
    return "\n".join(map(printable, lines)) or "The graph has no ops to fuse."


def checks_data(checks: Sequence[Check], where: str) -> dict[str, Any]:
    rows = [
        asdict(check) | {"error": check.error if isfinite(check.error) else None}
        for check in checks
    ]
    return {"where": where, "checks": rows}


def checks_table(checks: Sequence[Check], where: str, graph: Graph | None = None) -> str:
    if not checks:
        return "The graph has no ops to fuse."
    rows = (
        (shown_name(check.kernel, graph), "passed" if check.passed else "FAILED", check.detail)
        for check in checks
    )
    table = plain_table(("kernel", "check", "worst case"), rows)
    return f"{table}\n\nForward and backward against float64 torch, in {where}."


def bench_data(bench: Bench) -> dict[str, Any]:
    return asdict(bench)


def bench_markdown(bench: Bench, graph: Graph | None = None) -> str:
    impls = list(dict.fromkeys(row.implementation for row in bench.rows))
    grouped: dict[tuple[str, str], dict[str, BenchRow]] = defaultdict(dict)
    for row in bench.rows:
        grouped[without_hashes(row.case, graph), row.direction][row.implementation] = row
    table = markdown_table(
        ("kernel", "pass", *impls, "meets the target"),
        (
            (*key, *(_cell(rows.get(impl)) for impl in impls), _verdict(rows))
            for key, rows in grouped.items()
        ),
    )
    notes = {
        f"{row.case}, {row.implementation}: {row.note}": None
        for row in bench.rows
        if row.note not in ("", DRY)
    }
    notes |= {f"{case}: {remark}": None for case, remark in bench.remarks.items()}
    method = (
        f"The dry GPU neither times nor checks. It ran under {versions(bench.machine.software)}."
    )
    if bench.copy_gb_per_s:
        method = (
            "Median device time from a cold cache, and the speed as a share of a plain copy that "
            f"moves the kernel's least bytes. A large one does {rate(bench.copy_gb_per_s)} GB/s. "
            f"The target for Triton is {TARGET_SHARE:.0%}, and no slower than torch.compile or "
            f"Liger. Measured in {bench.elapsed_s:.0f} s under {versions(bench.machine.software)}."
        )
    listed = "\n".join(f"- {escape(without_hashes(note, graph))}" for note in notes)
    return "\n\n".join(
        filter(None, (f"# Kernels on {escape(bench.machine.name)}", escape(method), table, listed))
    )


def _cell(row: BenchRow | None) -> str:
    if row is None or row.time_us is None:
        return "failed" if row and row.failed else "ran" if row and row.note == DRY else ""
    return micros(row.time_us) + (f" ({percent(row.copy_share)})" if row.copy_share else "")


def _verdict(rows: dict[str, BenchRow]) -> str:
    """Whether the Triton kernel reaches `TARGET_SHARE`, and is no slower than its baselines."""
    triton = rows.get("triton")
    if not (triton and triton.time_us and triton.copy_share):
        return ""
    baselines_us = [
        row.time_us for name, row in rows.items() if name in ("compile", "liger") and row.time_us
    ]
    is_fastest = triton.time_us <= min(baselines_us, default=triton.time_us)
    return "yes" if triton.copy_share >= TARGET_SHARE and is_fastest else "no"
