"""A spec written out again with every default filled in."""

from collections.abc import Mapping
from typing import Any

import tomli_w

from harness.spec.schema import Spec


def resolved_data(spec: Spec, assumed: Mapping[str, Any]) -> dict[str, Any]:
    """`assumed` holds the defaults that depend on the model or the device, by dotted key."""
    data = spec.model_dump(exclude_none=True)
    data["calibrate"]["impls"] = spec.impls
    if spec.model:
        data["model"] = {"name": spec.name} | spec.model.model_dump(exclude_unset=True)
    if not spec.mesh.axes:
        nodes = spec.mesh.nodes or 1
        data["mesh"] |= {"nodes": nodes, "devices_per_node": spec.mesh.devices // nodes}
    for key, value in assumed.items():
        table, name = key.split(".")
        data[table].setdefault(name, value)
    return {table: values for table, values in data.items() if values}


def resolved_toml(data: dict[str, Any]) -> str:
    return tomli_w.dumps(data).rstrip()
