"""Write runs as the rows that `read_runs` reads."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.costs.export import quoted
from harness.runs.columns import COLUMNS
from harness.runs.table import figures_of
from harness.spec.schema import Spec
from harness.tabular.files import Refusal, decoded, read_bytes
from harness.tabular.sheet import Sheet

_ALWAYS = """id source group framework device nodes devices_per_node inter_node_gbps family layers
hidden heads kv_heads head_dim ffn vocab experts top_k tied_embeddings seq global_batch micro_batch
dtype attention compiled overlap dp tp pp vpp cp ep zero zero_group sp recompute schedule step_s
peak_gib peak_kind oom fabric recompute_layers stage_layers spec"""
_OF_THE_FILE = ("name", "preset", "hf_config", "exported", "module", "grid")


def spec_cells(spec: Spec, folder: Path, with_file: bool = False) -> dict[str, Any]:
    """The cells for all of a spec but its layout, with its path if columns cannot say it all."""
    cells: dict[str, Any] = {}
    for name, column in COLUMNS.items():
        if column.key[:1] not in ((), ("plan",)) and name not in _OF_THE_FILE:
            table: Any = spec
            for key in column.key[:-1]:
                table = getattr(table, str(key), None)
            value = getattr(table, str(column.key[-1]), None)
            stated = value is not None and column.key[-1] in table.model_fields_set
            if stated or name in _ALWAYS.split():
                cells[name] = value
    if spec.mesh.axes:
        cells["nodes"] = None
    if spec.model and spec.model.family and not (with_file or spec.categories or spec.mesh.axes):
        return cells
    path = spec.source.path.resolve()
    same_drive = path.anchor == folder.resolve().anchor
    shown = os.path.join(".", os.path.relpath(path, folder.resolve())) if same_drive else path
    return cells | {"spec": shown, "family": None}


def with_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> bytes:
    """The file with these rows after its own, and with the delimiter and decimal mark that it has.

    An id that it has already gets a number.
    """
    try:
        text = decoded(data := read_bytes(path) if path.exists() else b"")
        sheet = Sheet(path, text if text.strip() else ",".join(_ALWAYS.split()), COLUMNS)
        if not {"id", "step_s"} <= sheet.columns.keys():
            raise Refusal("it is not a table of runs, with the columns id and step_s")
    except Refusal as refusal:
        raise Refusal(refusal.cause, "Name another file with --rows.").at(path) from None
    ids, mark = set(sheet.read(lambda cells: cells["id"].strip())), figures_of(sheet).mark
    records = []
    for row in rows:
        name, number = row["id"], 1
        while quoted(name) in ids:
            name = f"{row['id']}-{(number := number + 1)}"
        ids.add(quoted(name))
        records.append({key: _cell(value, mark) for key, value in {**row, "id": name}.items()})
    encoding = json.detect_encoding(data)
    if encoding == "utf-8" and text.encode() != data:  # Excel takes UTF-8 only with its mark
        encoding = "utf-8-sig"
    return sheet.with_rows(records).encode(encoding, "replace")


def _cell(value: Any, decimal_mark: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | int | float):
        return str(value).lower().replace(".", decimal_mark)
    words = value if isinstance(value, list | tuple) else [value]
    return quoted(" ".join(map(str, words)).strip())
