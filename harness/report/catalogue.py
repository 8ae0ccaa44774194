"""What harness ships, for `harness list`. Each list imports only what it needs."""

import textwrap
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from harness.report.text import plain_table

Rows = list[dict[str, Any]]


def _ops() -> Rows:
    from harness.ops.registry import builtin

    registry = builtin()
    return [
        {"name": name, "category": registry.op(name).category} for name in sorted(registry.entries)
    ]


def _presets() -> Rows:
    from harness.spec.load import load_spec, presets

    specs = {name: load_spec(path, trust_code=True) for name, path in presets().items()}
    return [
        {
            "name": name,
            "model": spec.model and spec.name,
            "kind": (spec.model.family or ("hf_config" if spec.model.hf_config else "ops"))
            if spec.model
            else "sweeps",
            "device": spec.mesh.device,
            "devices": spec.mesh.devices,
        }
        for name, spec in specs.items()
    ]


def _devices() -> Rows:
    from harness.costs.device import shipped

    return [
        {
            "name": device.name,
            "aliases": list(device.aliases),
            "tflops": device.tflops,
            "memory_gib": round(device.memory_mib / 1024, 1),
            "memory_gb_per_s": device.memory_gb_per_s,
            "link_gb_per_s": device.link_gb_per_s,
            "nic_gbps": device.nic_gbps,
        }
        for device in shipped().values()
    ]


def _frameworks() -> Rows:
    from harness.spec.framework import shipped_frameworks

    shown = {"name", "axes", "zero", "schedules", "recompute"}
    rows = [framework.model_dump(include=shown) for framework in shipped_frameworks().values()]
    return [row if "pp" in row["axes"] else row | {"schedules": []} for row in rows]


def _architectures() -> Rows:
    from harness.graph.hf_config import model_types

    return [{"name": name} for name in model_types()]


CATALOGUES: dict[str, Callable[[], Rows]] = {
    "ops": _ops,
    "presets": _presets,
    "devices": _devices,
    "frameworks": _frameworks,
    "architectures": _architectures,
}


def catalogue_text(catalogue: str, rows: Rows) -> str:
    """A catalogue as a table or, for the many ops, as their names under each category."""
    if catalogue != "ops":
        return plain_table(list(rows[0]), [list(map(_cell, row.values())) for row in rows])
    names = defaultdict(list)
    for row in rows:
        names[row["category"]].append(row["name"])
    return "\n\n".join(
        f"{category}\n{textwrap.indent(textwrap.fill(' '.join(ops), 96), '  ')}"
        for category, ops in sorted(names.items())
    )


def _cell(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value or "")
