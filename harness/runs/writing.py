"""Write runs as the rows that `read_runs` reads."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.runs.columns import COLUMNS
from harness.spec.schema import Spec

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


def with_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> str:
    """The file's text with these rows after its own. An id that it has already gets a number."""
    try:
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        reader = csv.DictReader(io.StringIO(text, newline=""))
        records: list[dict[str, Any]] = list(reader)
    except (OSError, ValueError, csv.Error):
        reader, records = None, [{}]
    header = list(reader.fieldnames or ()) if reader else []
    if (records or header) and (
        {"id", "step_s"} - set(header) or any(None in record for record in records)
    ):
        raise InputError(f"{path}: it is not a table of runs.\n  Name another file with --rows.")
    ids = {row["id"] for row in records}
    for row in rows:
        name, number = row["id"], 1
        while name in ids:
            name = f"{row['id']}-{(number := number + 1)}"
        ids.add(name)
        records.append({key: _cell(value) for key, value in row.items()} | {"id": name})
    names = dict.fromkeys([*header, *_ALWAYS.split(), *(key for row in records for key in row)])
    writer = csv.DictWriter(out := io.StringIO(), list(names), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else value
