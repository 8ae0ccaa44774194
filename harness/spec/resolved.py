"""A spec written out again with every default filled in."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import tomli_w

from harness.spec.meshes import each_mesh
from harness.spec.schema import Spec


def resolved_data(spec: Spec, *assumed: Mapping[str, Any]) -> dict[str, Any]:
    """The spec's tables with every default filled in.

    For each mesh, `assumed` holds the defaults that depend on it or on the model, by dotted key.
    """
    first, *others = map(_resolved, each_mesh(spec), assumed)
    if not others:
        return first
    # A default that differs between the meshes is left out, so that it stays a default.
    train = first["train"].items()
    common = {
        key: value for key, value in train if all(other["train"][key] == value for other in others)
    }
    return first | {"train": common, "mesh": [tables["mesh"] for tables in (first, *others)]}


def _resolved(spec: Spec, assumed: Mapping[str, Any]) -> dict[str, Any]:
    data = spec.model_dump(exclude_none=True)
    data["calibrate"]["impls"] = spec.impls
    if spec.model:
        data["model"] = {"name": spec.name} | spec.model.model_dump(exclude_unset=True)
    if not spec.mesh.axes:
        nodes = spec.mesh.nodes or 1
        data["mesh"] |= {"nodes": nodes, "devices_per_node": spec.mesh.devices // nodes}
    for key, value in assumed.items():
        *tables, name = key.split(".")
        reduce(getitem, tables, data)[name] = value
    return {table: values for table, values in data.items() if values}


def resolved_toml(data: dict[str, Any]) -> str:
    return tomli_w.dumps(data).rstrip()
