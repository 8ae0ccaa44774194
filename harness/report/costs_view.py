"""What `costs list` shows."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.costs.table import CostTable
from harness.report.text import micros, plain_table, printable

_SHOWN = ("op", "call", "status", "time_us", "spread", "samples", "launch_us", "note")


def costs_data(table: CostTable) -> dict[str, Any]:
    sets = []
    for each in table.sets():
        rows = [
            {"pass": row.key.direction, "impl": row.key.impl}
            | {name: getattr(row, name) for name in _SHOWN}
            for row in table.measurements(each.id).values()
        ]
        sets.append(asdict(each) | {"rows": rows})
    return {"sets": sets}


def costs_table(path: Path, data: dict[str, Any]) -> str:
    parts = []
    for each in data["sets"]:
        versions = ", ".join(f"{name} {version}" for name, version in each["software"].items())
        parts.append(printable(f"{each['device']} ({versions}), updated {each['updated'][:19]}Z"))
        rows = (
            (micros(row["time_us"]), row["status"], row["pass"], row["impl"], row["call"])
            for row in each["rows"]
        )
        parts.append(plain_table(("time", "source", "pass", "impl", "call"), rows))
    return (
        "\n\n".join(parts) or f"{path} holds no measurements. `harness calibrate SPEC` adds some."
    )
